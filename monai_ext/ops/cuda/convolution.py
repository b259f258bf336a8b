"""A stage on a GPU: cuDNN's convolution in channels-last, between the element-wise operators of a back end."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from monai_ext.ops.backend import Backend, Kernel, Speed, WorkSpace
from monai_ext.ops.geometry import Borders, Conv, crop_like, interior, no_borders, padded_shape
from monai_ext.ops.memory import empty, is_channels_last
from monai_ext.ops.norm import Norm, as_wide, wide
from monai_ext.ops.stage import Stage

# A box fills the device many times over, and stays far below the 2³¹ elements at which convolutions break.
_BOX_ELEMENTS = 1 << 27
# One call for all three gradients saves the host's time, but holds one more activation. So it is for the smaller ones.
_ONE_CALL_ELEMENTS = 1 << 25
_convolution_backward = torch.ops.aten.convolution_backward.default


def upsampled_shape(shape: Sequence[int], borders: Borders) -> tuple[int, ...]:
    """The shape of a footprint after upsampling, with the one plane at each end that the convolution reads."""
    return *shape[:2], *(2 * length - 2 for length in padded_shape(shape, borders)[2:])


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last_3d) if x.ndim == 5 else x.movedim(1, -1).is_contiguous()


class _Call(NamedTuple):
    """How PyTorch's convolution is called for a box.

    Attributes:
        pads: the zeros that we add to the footprint, because the convolution can only pad both ends alike.
        grad_pads: the zeros that bring a box's gradient to the shape of the convolution's own result.
        arguments: of `torch.convolution`, from the stride on.
        adjoint: the same for the way back. The adjoint of a convolution is the transposed one, and the other way round.
    """

    pads: Borders
    grad_pads: Borders
    arguments: tuple
    adjoint: tuple


@cache
def _call_for(conv: Conv, borders: Borders) -> _Call:
    dims = len(borders)
    pads = grad_pads = no_borders(dims)
    padding = extra = zeros = [0] * dims
    if conv.transposed:  # A halo plane makes the result one plane too long. That plane is cropped.
        padding = [conv.padding[0]] * dims
        extra = [after for _, after in borders]
        grad_pads = tuple((0, conv.halo[1] - after) for after in extra)
    elif not conv.upsamples:
        pads = tuple((0, 0) if min(ends) else ends for ends in borders)
        padding = [min(ends) for ends in borders]
    common = [conv.stride] * dims, padding, [1] * dims
    return _Call(pads, grad_pads, (*common, conv.transposed, extra, 1), (*common, not conv.transposed, zeros, 1))


@dataclass(frozen=True)
class GpuBackend(Backend):
    """What the two back ends for GPUs share. They differ in how they run the operators between convolutions."""

    speed = Speed(flops=5e14, bandwidth=1e12, box_seconds=1e-4, tile=1)
    slab_elements = _BOX_ELEMENTS

    def kernel(self, stage: Stage, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> Kernel:
        return GpuKernel(self, stage, weight, bias)

    def box_voxels(self, stage: Stage) -> int:
        footprint = stage.in_channels * (8 if stage.conv.halves else 1)
        return _BOX_ELEMENTS // max(footprint, stage.out_channels)

    def work_space(self, stage: Stage, shape: Sequence[int], footprint: Sequence[int], box: Sequence[int]) -> WorkSpace:
        lengths = [length + 2 for length in box[2:]] if stage.conv.upsamples else footprint[2:]
        elements = math.prod(footprint[:2]) * math.prod(lengths) + math.prod(box)
        if self.dtype.itemsize > 2:  # Without tensor cores, cuDNN may transpose both in its work space.
            elements *= 2
        return WorkSpace(stage.weight_elements(len(box) - 2) * self.dtype.itemsize, elements * self.dtype.itemsize)

    def allowance(self, counted: int) -> int:
        return 128_000_000 + counted // 16  # For cuDNN's work space, and for the holes between the allocator's blocks.

    @abstractmethod
    def upsample(self, x: Tensor, borders: Borders, far_weight: float) -> Tensor:
        """A footprint in its `upsampled_shape`. At a border, the outermost plane is the convolution's zeros."""

    @abstractmethod
    def upsample_backward(self, grad: Tensor, borders: Borders, far_weight: float, shape: Sequence[int]) -> Tensor:
        """The adjoint of `upsample`, for a footprint of this shape."""

    @abstractmethod
    def finish(self, y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, measure: bool) -> Tensor | None:
        """Write `y + bias + residual` to `out`, which may be `y`. Return its moments if `measure`. `y` is lost."""


class GpuKernel(Kernel):
    """Convolutions are PyTorch's own operators, so cuDNN chooses their algorithms, and profilers see them.

    Attributes:
        weight: as cuDNN takes it. Another kernel that is given this has nothing to convert.
    """

    def __init__(self, backend: GpuBackend, stage: Stage, weight: Tensor, bias: Tensor) -> None:
        self._backend = backend
        self._conv = stage.conv
        if weight.ndim == 5:
            self.weight = weight.to(backend.dtype, memory_format=torch.channels_last_3d)
        else:
            self.weight = backend.empty(weight.shape).copy_(weight)
        self._bias = as_wide(bias, backend.dtype)
        self._grads: list[Tensor] = []

    def forward(
        self,
        footprint: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        out: Tensor,
        measure: bool,
    ) -> Tensor | None:
        y = crop_like(self._convolve(footprint, borders, norm), out)
        return self._backend.finish(y, self._bias, residual, out, measure)

    def forward_whole(
        self,
        x: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        shape: Sequence[int],
        measure: bool,
    ) -> tuple[Tensor, Tensor | None]:
        y = self._convolve(x, borders, norm)
        return y, self._backend.finish(y, self._bias, residual, y, measure)

    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int], into: Tensor | None) -> Tensor:
        call = _call_for(self._conv, borders)
        result = torch.convolution(self._dense(grad, call.grad_pads, None), self.weight, None, *call.adjoint)
        result = self._to_footprint(result, borders, call, shape)
        return result if into is None else into.add_(result)

    def backward_weights(self, footprint: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> None:
        call = _call_for(self._conv, borders)
        x = self._input(footprint, borders, call, norm)
        dense = self._dense(grad, call.grad_pads, None)
        _, of_weight, _ = _convolution_backward(dense, x, self.weight, None, *call.arguments, (False, True, False))
        dtype = wide(grad.dtype)
        of_bias = grad.sum([0, *range(2, grad.ndim)], dtype=dtype)
        if self._grads:
            self._grads[0] += of_weight
            self._grads[1] += of_bias
        else:
            self._grads = [of_weight.to(dtype, memory_format=torch.contiguous_format), of_bias]

    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        return self._grads[0], self._grads[1]

    def backward_whole(self, x: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> Sequence[Tensor]:
        if max(x.numel(), grad.numel()) > _ONE_CALL_ELEMENTS:
            return super().backward_whole(x, borders, norm, grad)
        call = _call_for(self._conv, borders)
        tensors = self._dense(grad, call.grad_pads, None), self._input(x, borders, call, norm), self.weight
        result, of_weight, of_bias = _convolution_backward(*tensors, self._bias.shape, *call.arguments, (True,) * 3)
        of_weight = of_weight.to(self._bias.dtype, memory_format=torch.contiguous_format)
        return self._to_footprint(result, borders, call, x.shape), of_weight, of_bias

    def _to_footprint(self, grad: Tensor, borders: Borders, call: _Call, shape: Sequence[int]) -> Tensor:
        """Take the gradient of what `_input` makes back through its upsampling or its padding."""
        if self._conv.upsamples:
            return self._backend.upsample_backward(_channels_last(grad), borders, self._conv.far_weight, shape)
        return interior(_channels_last(grad), call.pads)

    def _convolve(self, footprint: Tensor, borders: Borders, norm: Norm | None) -> Tensor:
        call = _call_for(self._conv, borders)
        x = self._input(footprint, borders, call, norm)
        return _channels_last(torch.convolution(x, self.weight, None, *call.arguments))

    def _input(self, footprint: Tensor, borders: Borders, call: _Call, norm: Norm | None) -> Tensor:
        if not self._conv.upsamples:
            return self._dense(footprint, call.pads, norm)
        x = footprint if norm is None else self._backend.activate(footprint, call.pads, norm)
        return self._backend.upsample(x, borders, self._conv.far_weight)

    def _dense(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        if norm is None and not any(map(any, pads)) and _is_dense(x):
            return x
        return self._backend.activate(x, pads, norm)


def _channels_last(y: Tensor) -> Tensor:
    """cuDNN answers in the layout that it is asked in. Where it is switched off or absent, PyTorch may not."""
    if y.ndim == 5:
        return y.contiguous(memory_format=torch.channels_last_3d)
    return y if is_channels_last(y) else empty(y.shape, y.dtype, y.device).copy_(y)
