"""The GPU back end with Triton's kernels between the convolutions. Importing this module needs Triton."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from monai_ext.ops.cuda import operators
from monai_ext.ops.cuda.convolution import GpuBackend, upsampled_shape
from monai_ext.ops.geometry import Borders, padded_shape
from monai_ext.ops.norm import Norm
from monai_ext.ops.stage import Stage, Weights


@cache
def _starts(borders: Borders) -> list[int]:
    return [before for before, _ in borders]


@dataclass(frozen=True)
class TritonBackend(GpuBackend):
    """For volumes with three spatial axes, in float32, float16 or bfloat16."""

    name = "cuDNN with Triton's kernels"
    allows_tapes = True

    def norm(self, stage: Stage, weights: Weights, moments: Tensor) -> Norm:
        _, batch, channels, _ = moments.shape
        factors = torch.empty(4, batch, channels, dtype=torch.float32, device=self.device)
        if moments.dtype != torch.float32 or not moments.is_contiguous():
            moments = moments.float().contiguous()
        inputs = [tensor if tensor is None else tensor.float().contiguous() for tensor in weights[2:]]
        operators.norm_factors(moments, *inputs, stage.groups, stage.eps, factors)
        return Norm(factors, stage.silu)

    def activate(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        out = self.empty(padded_shape(x.shape, pads))
        operators.activate(x, *(norm or (None, False)), _starts(pads), out)
        return out

    def upsample(self, x: Tensor, borders: Borders, far_weight: float) -> Tensor:
        out = self.empty(upsampled_shape(x.shape, borders))
        operators.upsample(x, _starts(borders), far_weight, out)
        return out

    def upsample_backward(self, grad: Tensor, borders: Borders, far_weight: float, shape: Sequence[int]) -> Tensor:
        out = self.empty(shape)
        operators.upsample_backward(grad, _starts(borders), far_weight, out)
        return out

    def finish(self, y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, measure: bool) -> Tensor | None:
        moments = self._sums(3, out.shape) if measure else None
        operators.finish(y, bias, residual, out, moments)
        return moments

    def moments(self, x: Tensor) -> Tensor:
        moments = self._sums(3, x.shape)
        operators.measure(x, moments)
        return moments

    def norm_sums_(self, x: Tensor, grad: Tensor, norm: Norm) -> Tensor:
        sums = self._sums(2, x.shape)
        operators.norm_sums(x, grad, *norm, sums)
        return sums.sum(3)

    def norm_backward_(self, x: Tensor, grad: Tensor, norm: Norm, offset: Tensor, slope: Tensor) -> None:
        operators.norm_backward(x, grad, *norm, offset, slope)

    def norm_backward_whole_(self, x: Tensor, grad: Tensor, norm: Norm, groups: int) -> Sequence[Tensor | None]:
        if not groups:
            return super().norm_backward_whole_(x, grad, norm, groups)
        shape = x.shape
        sums = self._sums(2, shape)
        operators.norm_sums(x, grad, *norm, sums)
        of_weight = sums.new_empty(shape[1])
        offset = sums.new_empty(shape[:2])
        outs = [of_weight, torch.empty_like(of_weight), offset, torch.empty_like(offset)]
        operators.norm_terms(sums, norm.factors, groups, math.prod(shape[2:]), *outs)
        operators.norm_backward(x, grad, *norm, *outs[2:])
        return outs[:2]

    def _sums(self, count: int, shape: torch.Size) -> Tensor:
        """Room for `count` numbers from each program of a kernel that sums over a volume of this shape."""
        programs = operators.summing_programs(shape)
        return torch.empty(count, shape[0], shape[1], programs, dtype=torch.float32, device=self.device)
