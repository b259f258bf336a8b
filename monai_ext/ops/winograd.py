"""Winograd's convolution F(4, 3) on all three axes: a tile of 64 voxels costs 216 channel mixings instead of 1728."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_ext.ops.geometry import Borders, ConvKind, ceil_div
from monai_ext.ops.memory import Buffer, empty
from monai_ext.ops.transforms import POINTS, TILE, Axis, Transform, filter_matrix


class WinogradKernel:
    """`DirectKernel` for the kinds `SAME` and `UP`, in 3D, on a CPU. It is made for channels-last data.

    The weight is transformed anew for every volume. That costs little, and can't go stale.
    """

    def __init__(self, kind: ConvKind, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.kind, self.dtype, self.bias = kind, dtype, bias.to(dtype)
        out_channels, in_channels = weight.shape[:2]
        flat = empty([POINTS**3 * out_channels * in_channels], dtype, weight.device).view(POINTS**3, -1)
        torch.mm(filter_matrix(dtype), weight.to(dtype).transpose(0, 1).reshape(-1, 27).T, out=flat)
        self.weight = flat.view(POINTS, POINTS**2, in_channels, out_channels)
        self._weight_grad: Tensor | None = None
        self._products, self._planes = Buffer(dtype, weight.device), Buffer(dtype, weight.device)

    @staticmethod
    def work_size(kind: ConvKind, weight: Sequence[int], window: Sequence[int], out: Sequence[int]) -> int:
        tiles = out[0] * math.prod(ceil_div(length, TILE) for length in out[2:])
        planes, rows, layer, box = TILE**2, POINTS * TILE, POINTS**2, TILE**3  # Values of one tile and one channel.
        inward, outward = planes + rows + layer, box + rows + planes + POINTS * planes
        return POINTS**3 * weight[0] * weight[1] + tiles * (inward * weight[1] + outward * weight[0])

    def forward(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        inputs, outputs = self._transforms(window, borders, out)
        planes = self._planes.take(POINTS, *outputs.planes, out.shape[1])
        for point, weight in enumerate(self.weight):
            outputs.fold(self._mix(inputs.layer(window, point), weight), planes[point])
        torch.add(outputs.join(planes, self._products), self.bias.view(-1, 1, 1, 1), out=out)

    def backward(
        self, window: Tensor, borders: Borders, grad: Tensor, *, for_input: bool, for_weight: bool
    ) -> Tensor | None:
        inputs, outputs = self._transforms(window, borders, grad)
        planes = self._planes.take(POINTS, *inputs.planes, window.shape[1])
        for point, weight in enumerate(self.weight):
            layer = outputs.layer(grad, point)
            if for_weight:
                self._accumulator()[point].baddbmm_(inputs.layer(window, point).mT, layer)
            if for_input:
                inputs.fold(self._mix(layer, weight.mT), planes[point])
        return inputs.join(planes, self._products) if for_input else None

    def weight_grad(self) -> Tensor:
        grad = self._accumulator().view(POINTS**3, -1).T @ filter_matrix(self.dtype)
        return grad.view(*self.weight.shape[2:], 3, 3, 3).transpose(0, 1)

    def _accumulator(self) -> Tensor:
        if self._weight_grad is None:
            self._weight_grad = empty([self.weight.numel()], self.dtype, self.weight.device).zero_()
        return self._weight_grad.view_as(self.weight)

    def _transforms(self, window: Tensor, borders: Borders, out: Tensor) -> tuple[Transform, Transform]:
        reads = [Axis(length, self.kind, border) for length, border in zip(window.shape[2:], borders, strict=True)]
        writes = [Axis(length) for length in out.shape[2:]]
        return Transform(len(out), reads, self.dtype), Transform(len(out), writes, self.dtype)

    def _mix(self, layer: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(layer, weight, out=self._products.take(*layer.shape[:2], weight.shape[2]))
