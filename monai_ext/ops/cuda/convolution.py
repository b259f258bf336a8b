"""A stage on a GPU: cuDNN's convolution in channels-last, between the element-wise operators of a back end."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_ext.ops.backend import Backend, Kernel, Speed, WorkSpace
from monai_ext.ops.geometry import Borders, ConvKind, crop_like
from monai_ext.ops.memory import empty, is_channels_last
from monai_ext.ops.norm import Norm, wide
from monai_ext.ops.stage import Stage

# A box fills the device many times over, and stays far below the 2³¹ elements at which convolutions break.
_BOX_ELEMENTS = 1 << 27


def interior(padded: Tensor, pads: Borders) -> Tensor:
    """A view of a volume without its padding."""
    for dim, (before, after) in enumerate(pads, 2):
        if before or after:
            padded = padded.narrow(dim, before, padded.shape[dim] - before - after)
    return padded


def padded_shape(shape: Sequence[int], pads: Borders) -> tuple[int, ...]:
    return *shape[:2], *(length + sum(amounts) for length, amounts in zip(shape[2:], pads, strict=True))


def upsampled_shape(shape: Sequence[int], borders: Borders) -> tuple[int, ...]:
    """The shape of a window after upsampling, with the one plane at each end that the convolution reads."""
    return *shape[:2], *(2 * length - 2 for length in padded_shape(shape, borders)[2:])


def _is_dense(x: Tensor) -> bool:
    return x.movedim(1, -1).is_contiguous()


@dataclass(frozen=True)
class GpuBackend(Backend):
    """What the two back ends for GPUs share. They differ in how they run the operators between convolutions."""

    speed = Speed(flops=5e14, bandwidth=1e12, box_seconds=1e-4, tile=1)
    slab_elements = _BOX_ELEMENTS

    def kernel(self, stage: Stage, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> Kernel:
        return GpuKernel(self, stage, weight, bias)

    def box_voxels(self, stage: Stage) -> int:
        window = stage.in_channels * (8 if stage.kind is ConvKind.DOWN else 1)
        return _BOX_ELEMENTS // max(window, stage.out_channels)

    def work_space(self, stage: Stage, shape: Sequence[int], window: Sequence[int], box: Sequence[int]) -> WorkSpace:
        lengths = [length + 2 for length in box[2:]] if stage.kind is ConvKind.UP else window[2:]
        elements = math.prod(window[:2]) * math.prod(lengths) + math.prod(box)
        if self.dtype.itemsize > 2:  # Without tensor cores, cuDNN may transpose both in its work space.
            elements *= 2
        return WorkSpace(stage.weight_elements(len(box) - 2) * self.dtype.itemsize, elements * self.dtype.itemsize)

    def allowance(self, counted: int) -> int:
        return 128_000_000 + counted // 16  # For cuDNN's work space, and for the holes between the allocator's blocks.

    def empty(self, shape: Sequence[int]) -> Tensor:
        return empty(shape, self.dtype, self.device)

    @abstractmethod
    def activate(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        """A dense copy of `x` after the norm and its SiLU, if there is one, with `pads` planes of zeros around it."""

    @abstractmethod
    def upsample(self, x: Tensor, borders: Borders) -> Tensor:
        """A window upsampled to its `upsampled_shape`. At a border, the outermost plane is the convolution's zeros."""

    @abstractmethod
    def upsample_backward(self, grad: Tensor, borders: Borders, shape: Sequence[int]) -> Tensor:
        """The adjoint of `upsample`, for a window of this shape."""

    @abstractmethod
    def finish(self, y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, measure: bool) -> Tensor | None:
        """Write `y + bias + residual` to `out`, and return its moments if `measure` is set. `y` may be overwritten."""


class GpuKernel(Kernel):
    """Convolutions are PyTorch's own operators, so cuDNN chooses their algorithms, and profilers see them."""

    def __init__(self, backend: GpuBackend, stage: Stage, weight: Tensor, bias: Tensor) -> None:
        self._backend, self._kind = backend, stage.kind
        self._weight = backend.empty(weight.shape).copy_(weight)
        self._bias = bias.to(wide(backend.dtype)).contiguous()
        self._grads: list[Tensor] = []
        self._zeros, self._ones, twos = ([value] * (weight.ndim - 2) for value in range(3))
        self._transposed = stage.kind is ConvKind.TRANSPOSED
        self._stride = twos if stage.kind in (ConvKind.DOWN, ConvKind.TRANSPOSED) else self._ones

    def forward(
        self, window: Tensor, borders: Borders, norm: Norm | None, residual: Tensor | None, out: Tensor, measure: bool
    ) -> Tensor | None:
        y = torch.convolution(self._input(window, borders, norm), self._weight, None, *self._settings(borders))
        return self._backend.finish(crop_like(_channels_last(y), out), self._bias, residual, out, measure)

    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int], into: Tensor | None) -> Tensor:
        pads, padding = self._padding(borders)
        # The adjoint of a convolution is the transposed one, and the other way round.
        settings = self._stride, padding, self._ones, not self._transposed, self._zeros, 1
        result = _channels_last(torch.convolution(self._dense(grad, borders), self._weight, None, *settings))
        if self._kind is ConvKind.UP:
            result = self._backend.upsample_backward(result, borders, shape)
        else:
            result = interior(result, pads)
        return result if into is None else into.add_(result)

    def backward_weights(self, window: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> None:
        x, dense, dtype = self._input(window, borders, norm), self._dense(grad, borders), wide(grad.dtype)
        settings, wanted = self._settings(borders), (False, True, False)
        _, of_weight, _ = torch.ops.aten.convolution_backward(dense, x, self._weight, None, *settings, wanted)
        of_bias = grad.sum([0, *range(2, grad.ndim)], dtype=dtype)
        if self._grads:
            self._grads[0] += of_weight
            self._grads[1] += of_bias
        else:
            self._grads = [of_weight.to(dtype, memory_format=torch.contiguous_format), of_bias]

    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        return self._grads[0], self._grads[1]

    def _padding(self, borders: Borders) -> tuple[Borders, list[int]]:
        """The zeros that we add to a window, and those that the convolution adds. It can only pad both ends alike."""
        nothing = ((0, 0),) * len(borders)
        if self._transposed:
            return nothing, self._ones
        if self._kind is ConvKind.UP:
            return nothing, self._zeros
        return tuple((0, 0) if min(ends) else ends for ends in borders), [min(ends) for ends in borders]

    def _settings(self, borders: Borders) -> tuple:
        """The arguments of `torch.convolution` from the stride on."""
        # A halo plane makes a transposed convolution's result one plane too long. That plane is cropped.
        extra = [after for _, after in borders] if self._transposed else self._zeros
        return self._stride, self._padding(borders)[1], self._ones, self._transposed, extra, 1

    def _input(self, window: Tensor, borders: Borders, norm: Norm | None) -> Tensor:
        if self._kind is ConvKind.UP:
            return self._backend.upsample(window, borders)
        return self._activated(window, self._padding(borders)[0], norm)

    def _dense(self, grad: Tensor, borders: Borders) -> Tensor:
        """A box's gradient in the shape of the convolution's own result."""
        return self._activated(grad, tuple((0, 1 - after if self._transposed else 0) for _, after in borders), None)

    def _activated(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        if norm is None and not any(map(any, pads)) and _is_dense(x):
            return x
        return self._backend.activate(x, pads, norm)


def _channels_last(y: Tensor) -> Tensor:
    """cuDNN answers in the layout that it is asked in. Where it is switched off or absent, PyTorch may not."""
    return y if is_channels_last(y) else empty(y.shape, y.dtype, y.device).copy_(y)
