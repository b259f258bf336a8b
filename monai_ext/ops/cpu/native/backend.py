"""The back end whose native kernels take a box through a whole stage in one pass through the cache.

The native code has one kind of convolution, with its origin, taps and stride as arguments. This file expresses the
network's convolutions, and the gradients of their inputs, in those terms.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from monai_ext.ops.backend import Backend, Kernel, Speed, WorkSpace
from monai_ext.ops.cpu.native import operators
from monai_ext.ops.cpu.native.library import Convolution, Source, Target, Volume, load, problem
from monai_ext.ops.cpu.pytorch import TorchBackend
from monai_ext.ops.geometry import TILE, Borders, Conv, ceil_div, cut, no_borders
from monai_ext.ops.memory import Buffer, empty
from monai_ext.ops.norm import Norm
from monai_ext.ops.stage import Stage

# With fewer voxels, transforming the weights costs more than it saves. With fewer channels, transforming the voxels.
WINOGRAD_VOXELS = 64
_WINOGRAD_CHANNELS = 3
_FEW_TILES = 96
# The multiply-adds that one thread does in less than a second. Ctrl-C has to wait for the end of a call.
_CALL_PRODUCTS = {"portable": 6e9, "avx2": 2e10, "avx512": 3e10}
# For each thread, how much of the gradient of an upsampled volume exists at a time.
FINE_ELEMENTS = 1 << 21


class Filter(NamedTuple):
    """How the native convolution reads its input: the taps along each axis, the stride, and the algorithm."""

    taps: tuple[int, ...]
    stride: int
    winograd: bool = False
    few_tiles: bool = False


def has_few_tiles(shape: Sequence[int], outputs: int) -> bool:
    """Whether the transformed input is smaller than the transformed weights would be, and stays in the cache."""
    return shape[0] * math.prod(ceil_div(length, TILE) for length in shape[2:]) <= min(outputs, _FEW_TILES)


def _filter(conv: Conv, inputs: int, outputs: int, shape: Sequence[int]) -> Filter:
    """For a convolution between so many channels, in a stage whose whole result has this `shape`."""
    pays = inputs >= _WINOGRAD_CHANNELS and shape[0] * math.prod(shape[2:]) >= WINOGRAD_VOXELS
    winograd = pays and conv.kernel == 3 and conv.stride == 1
    return Filter((conv.kernel,) * 3, conv.stride, winograd, winograd and has_few_tiles(shape, outputs))


def _factors(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, bool]:
    return (None, None, False) if norm is None else (norm.scale, norm.shift, norm.silu)


class NativeKernel(Kernel):
    """Prepares the weights for each direction when it is first asked to go that way."""

    def __init__(
        self, backend: NativeBackend, stage: Stage, weight: Tensor, bias: Tensor, shape: Sequence[int]
    ) -> None:
        self._backend = backend
        self._conv = stage.conv
        self._shape = shape
        self._runner = backend.instructions_for(stage), backend.threads
        self._filter = _filter(stage.conv, stage.in_channels, stage.out_channels, shape)
        self._weight = weight.detach().float().flatten(2)
        self._bias = bias.detach().float().contiguous()
        self._prepared: dict[tuple[bool, Sequence[int]], Tensor] = {}
        self._gradients: tuple[Tensor, Tensor] | None = None
        self._scratch = operators.scratch()  # Keeps it from one call to the next.

    def forward(
        self,
        footprint: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        out: Tensor,
        measure: bool,
    ) -> Tensor | None:
        moments = out.new_empty((3, *out.shape[:2], 1), dtype=torch.float64) if measure else None
        weights = self._prepare(range(self._weight.shape[2]), self._filter, backward=False)
        operators.convolve(
            *self._runner, out, moments, *weights, self._bias, residual, *self._input(footprint, borders, norm)
        )
        return moments

    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int], into: Tensor | None) -> Tensor:
        result = empty(shape, self._backend.dtype, self._backend.device) if into is None else into
        if self._conv.halves:
            self._backward_strided(grad, borders, result, add=into is not None)
        elif self._conv.upsamples:
            self._backward_upsampled(grad, borders, result.zero_() if into is None else result)
        else:
            self._backward_plain(grad, borders, (0, 0, 0), result, into)
        return result

    def backward_weights(self, footprint: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> None:
        if self._gradients is None:
            room = empty([self._weight.numel()], torch.float32, self._backend.device)
            weight = room.zero_().view(*self._weight.shape[:2], *self._filter.taps)
            self._gradients = weight, torch.zeros_like(self._bias, dtype=torch.float64)
        operators.weight_gradient(*self._runner, *self._gradients, grad, *self._input(footprint, borders, norm))

    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        assert self._gradients is not None
        return self._gradients

    def _origin(self, borders: Borders) -> list[int]:
        """Where the first tap of the box's first voxel lies in the footprint, after any upsampling."""
        if self._conv.upsamples:
            return [-1 if before else 1 for before, _ in borders]
        return [-before for before, _ in borders]

    def _input(self, footprint: Tensor, borders: Borders, norm: Norm | None) -> tuple:
        if norm is not None and self._conv.upsamples:  # Here, the norm has an eighth of the voxels to go through.
            footprint, norm = self._backend.activate(footprint, no_borders(3), norm), None
        return footprint, *_factors(norm), self._conv.resampling, self._origin(borders), *self._filter

    def _prepare(self, taps: Sequence[int], how: Filter, backward: bool) -> tuple[Tensor, list[int]]:
        weight = self._weight.transpose(0, 1) if backward else self._weight
        if not how.few_tiles and (backward, taps) not in self._prepared:
            library = load(self._runner[0])
            floats = library.prepared_floats(weight.shape[1], len(weight), len(taps), how.winograd)
            prepared = empty([floats], torch.float32, self._backend.device)
            operators.prepare(*self._runner, weight, list(taps), how.winograd, prepared)
            self._prepared[backward, taps] = prepared
        return self._prepared.get((backward, taps), weight), list(taps)

    def _convolve_back(
        self, grad: Tensor, taps: Sequence[int], origin: Sequence[int], how: Filter, out: Tensor, added: Tensor | None
    ) -> None:
        weights = self._prepare(taps, how, backward=True)
        operators.convolve(*self._runner, out, None, *weights, None, added, grad, *_factors(None), "", origin, *how)

    def _backward_plain(
        self, grad: Tensor, borders: Borders, start: Sequence[int], out: Tensor, added: Tensor | None
    ) -> None:
        """With a stride of 1, the footprint's gradient from `start` on is a convolution with the taps reversed."""
        how = _filter(self._conv, grad.shape[1], out.shape[1], self._shape)
        origin = [
            first - at - (taps - 1) for first, at, taps in zip(start, self._origin(borders), how.taps, strict=True)
        ]
        self._convolve_back(grad, range(self._weight.shape[2])[::-1], origin, how, out, added)

    def _backward_strided(self, grad: Tensor, borders: Borders, out: Tensor, add: bool) -> None:
        """With a stride of 2, the taps 2 and 0 read the padded input's even planes, and the tap 1 its odd ones."""
        for x, y, z in itertools.product((0, 1), repeat=3):
            starts = [first + before for first, (before, _) in zip((x, y, z), borders, strict=True)]
            along = [(1,) if start % 2 else (2, 0) for start in starts]
            taps = tuple(9 * i + 3 * j + k for i, j, k in itertools.product(*along))
            origin = [(start - 1) // 2 for start in starts]
            part = out[..., x::2, y::2, z::2]
            if part.numel():
                self._convolve_back(grad, taps, origin, Filter(tuple(map(len, along)), 1), part, part if add else None)

    def _backward_upsampled(self, grad: Tensor, borders: Borders, into: Tensor) -> None:
        """Go back through the convolution and then through the upsampling, one slab at a time."""
        lengths = zip(borders, into.shape[2:], strict=True)
        read = [range(1 - before, 2 * length - 1 + after) for (before, after), length in lengths]
        axis = max(range(3), key=lambda axis: len(read[axis]))
        elements = math.prod([*into.shape[:2], *map(len, read)])
        buffer = Buffer(torch.float32, self._backend.device)
        for planes in cut(read[axis], ceil_div(elements, FINE_ELEMENTS * self._backend.threads)):
            region = [*read[:axis], planes, *read[axis + 1 :]]
            fine = buffer.volume([*into.shape[:2], *map(len, region)])
            start = [part.start for part in region]
            self._backward_plain(grad, borders, start, fine, None)
            operators.upsampling_gradient(*self._runner, into, fine, start, self._conv.resampling)


@dataclass(frozen=True)
class NativeBackend(Backend):
    """For 3D volumes of 16 or 32-bit floats. It leaves the transposed convolution to PyTorch's operators.

    Attributes:
        instructions: the name of the instruction set to use.
        threads: how many threads a call may run on.
    """

    instructions: str
    threads: int

    name = "native code"
    speed = Speed(flops=8e11, bandwidth=8e9, box_seconds=3e-4, tile=TILE)
    slab_elements = 1 << 23

    @property
    def _fallback(self) -> TorchBackend:
        return TorchBackend(self.dtype, self.device)

    def instructions_for(self, stage: Stage) -> str:
        """Eight channels fill a vector of AVX2. With AVX-512 they would be read one by one, at half the speed."""
        is_too_wide = self.instructions == "avx512" and stage.in_channels == 8 and problem("avx2") is None
        return "avx2" if is_too_wide else self.instructions

    def kernel(self, stage: Stage, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> Kernel:
        if stage.conv.transposed:
            return self._fallback.kernel(stage, weight, bias, shape)
        return NativeKernel(self, stage, weight, bias, shape)

    def box_voxels(self, stage: Stage) -> int:
        if stage.conv.transposed:
            return self._fallback.box_voxels(stage)
        # For each voxel and pair of channels. The transforms and the way through memory cost as much as 32 channels.
        products = 1 if stage.conv.kernel <= 1 else 27 if stage.conv.halves else 216 / TILE**3
        pairs = (stage.in_channels + 32) * (stage.out_channels + 32)
        return int(_CALL_PRODUCTS[self.instructions] * self.threads / (products * pairs))

    def work_space(self, stage: Stage, shape: Sequence[int], footprint: Sequence[int], box: Sequence[int]) -> WorkSpace:
        if stage.conv.transposed:
            return self._fallback.work_space(stage, shape, footprint, box)
        library = load(self.instructions_for(stage))
        how = _filter(stage.conv, stage.in_channels, stage.out_channels, shape)
        read, written = (Volume(None, 0, *sizes[:2], tuple(sizes[2:])) for sizes in (footprint, box))
        call = Convolution(Source(read), Target(written), (0, 0, 0), *how, self.threads)
        held = library.prepared_floats(stage.in_channels, stage.out_channels, math.prod(how.taps), how.winograd)
        held = 0 if how.few_tiles else held
        if self.dtype != torch.float32:  # The weights may need a copy in float32.
            held += stage.weight_elements(3)
        activated = math.prod(footprint) * self.dtype.itemsize if stage.conv.upsamples and stage.groups else 0
        return WorkSpace(4 * held, 4 * library.convolve_scratch(call) + activated)

    def allowance(self, counted: int) -> int:
        return 12_000_000 + counted // 50  # The kernels take next to nothing from the heap.

    def moments(self, x: Tensor) -> Tensor:
        result = x.new_empty((3, *x.shape[:2], 1), dtype=torch.float64)
        operators.moments(self.instructions, self.threads, result, x)
        return result

    def norm_sums_(self, x: Tensor, grad: Tensor, norm: Norm) -> Tensor:
        sums = x.new_zeros((2, *x.shape[:2]), dtype=torch.float64)
        operators.norm_sums(self.instructions, self.threads, sums, x, grad, norm.mean, *_factors(norm))
        return sums

    def norm_backward_(self, x: Tensor, grad: Tensor, norm: Norm, offset: Tensor, slope: Tensor) -> None:
        operators.norm_backward(self.instructions, self.threads, offset, slope, x, grad, norm.mean, *_factors(norm))
