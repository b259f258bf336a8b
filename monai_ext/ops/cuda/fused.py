"""The GPU back end with Triton's kernels between the convolutions. Importing this module needs Triton."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_ext.ops.cuda import operators
from monai_ext.ops.cuda.convolution import GpuBackend, padded_shape, upsampled_shape
from monai_ext.ops.geometry import Borders
from monai_ext.ops.norm import Norm


def _starts(borders: Borders) -> list[int]:
    return [before for before, _ in borders]


@dataclass(frozen=True)
class TritonBackend(GpuBackend):
    """For volumes with three spatial axes, in float32, float16 or bfloat16."""

    name = "cuDNN with Triton's kernels"

    def activate(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        out = self.empty(padded_shape(x.shape, pads))
        factors = (None, None, False) if norm is None else (norm.scale, norm.shift, norm.silu)
        operators.activate(x, *factors, _starts(pads), out)
        return out

    def upsample(self, x: Tensor, borders: Borders) -> Tensor:
        out = self.empty(upsampled_shape(x.shape, borders))
        operators.upsample(x, _starts(borders), out)
        return out

    def upsample_backward(self, grad: Tensor, borders: Borders, shape: Sequence[int]) -> Tensor:
        out = self.empty(shape)
        operators.upsample_backward(grad, _starts(borders), out)
        return out

    def finish(self, y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, measure: bool) -> Tensor | None:
        moments = self._sums(3, out)
        operators.finish(y, bias, residual, out, moments)
        return moments if measure else None

    def moments(self, x: Tensor) -> Tensor:
        moments = self._sums(3, x)
        operators.measure(x, moments)
        return moments

    def norm_sums_(self, x: Tensor, grad: Tensor, norm: Norm) -> Tensor:
        sums = self._sums(2, x)
        operators.norm_sums(x, grad, norm.mean, norm.scale, norm.shift, norm.silu, sums)
        return sums.sum(3)

    def norm_backward_(self, x: Tensor, grad: Tensor, norm: Norm, offset: Tensor, slope: Tensor) -> None:
        operators.norm_backward(x, grad, norm.mean, norm.scale, norm.shift, offset, slope, norm.silu)

    def _sums(self, count: int, x: Tensor) -> Tensor:
        """Room for `count` numbers from each program of a kernel that sums over `x`."""
        return torch.empty(count, *x.shape[:2], operators.summing_programs(x), dtype=torch.float32, device=self.device)
