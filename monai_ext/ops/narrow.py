"""Convolutions with very few channels on one side, which PyTorch's CPU kernels run at a tenth of their usual speed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_ext.ops.direct import DirectKernel, pad
from monai_ext.ops.geometry import Borders, ConvKind
from monai_ext.ops.memory import Buffer


class NarrowKernel(DirectKernel):
    """`DirectKernel` for the kind `SAME` in 3D. The 27 taps join the narrow side, which makes one matrix product."""

    def __init__(self, kind: ConvKind, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__(kind, weight, bias, dtype)
        self._taps, self._result = Buffer(dtype, weight.device), Buffer(dtype, weight.device)
        self._widens = weight.shape[1] <= weight.shape[0]
        # [in channels × taps, out channels], or [taps × out channels, in channels]
        order = (1, 2, 3, 4, 0) if self._widens else (2, 3, 4, 0, 1)
        self._matrix = self.weight.permute(order).flatten(0, 3)

    @staticmethod
    def work_size(kind: ConvKind, weight: Sequence[int], window: Sequence[int], out: Sequence[int]) -> int:
        return 2 * math.prod(weight) + math.prod(out) + 2 * 27 * min(weight[:2]) * math.prod(window) // window[1]

    def forward(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        if self._widens:
            self._gather_then_mix(window, borders, out)
        else:
            self._mix_then_sum(window, borders, out)

    def _gather_then_mix(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        shifted = pad(window, borders).unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1).permute(1, 5, 6, 7, 0, 2, 3, 4)
        taps = self._taps.take(*shifted.shape).copy_(shifted).view(len(self._matrix), -1)
        result = self._result.volume(out.shape)
        torch.mm(taps.T, self._matrix, out=result.movedim(1, -1).view(-1, out.shape[1]))
        torch.add(result, self.bias.view(-1, 1, 1, 1), out=out)

    def _mix_then_sum(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        voxels = window.movedim(1, -1).flatten(0, 3)
        taps = torch.mm(self._matrix, voxels.T, out=self._taps.take(len(self._matrix), len(voxels)))
        taps = pad(taps.view(3, 3, 3, out.shape[1], out.shape[0], *window.shape[2:]), borders)
        for axis in (-3, -2, -1):
            first, second, third = (taps[tap].narrow(axis, tap, out.shape[axis]) for tap in range(3))
            taps = (first + second).add_(third)
        torch.add(taps.transpose(0, 1), self.bias.view(-1, 1, 1, 1), out=out)
