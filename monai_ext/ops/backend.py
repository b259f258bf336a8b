"""What a back end implements: one stage on one box, forward and backward.

Boxes, ranks and memory budgets are the business of `monai_ext.execution`, which calls these methods.

Every volume that a back end is given has the shape `[N, C, ...]`, is not empty, and has the back end's type and
device. It is channels-last: the channels of a voxel lie side by side, and all other strides are multiples of C. It is
often a view into a larger volume, whose axes may lie in memory in any order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.ops.geometry import Borders, interior, padded_shape
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import Norm, finish_norm_backward, norm_factors
from monai_ext.ops.stage import Stage, Weights, per_channel


class WorkSpace(NamedTuple):
    """The bytes that a kernel needs to go forward, beside the volumes that it is given."""

    held: int
    """From the kernel's making to its end, such as its prepared weights."""
    temporary: int
    """In addition, during one call."""


class Speed(NamedTuple):
    """Rough rates, with which the planner compares one plan with another."""

    flops: float
    """Floating-point operations a second, counted as for a direct convolution."""
    bandwidth: float
    """Bytes of activations a second."""
    box_seconds: float
    """The fixed cost of a box."""
    tile: int
    """A thinner box takes as long as one of this many planes."""


class Kernel(ABC):
    """One stage with its weights prepared. It serves the boxes of one volume, or of several while the weights stay."""

    @abstractmethod
    def forward(
        self,
        footprint: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        out: Tensor,
        measure: bool,
    ) -> Tensor | None:
        """Write `conv(silu(norm(footprint))) + residual` to `out`.

        Args:
            footprint: the input that `footprint_of` names for this box.
            borders: where the volume ends. The convolution sees zeros there, which are not normalised.
            norm: the norm with its SiLU, if the stage has one.
            residual: has the shape of `out`, and may be the same memory.
            out: the box.
            measure: whether a norm will need the statistics of the result.

        Returns:
            If `measure` is set, the moments of the values stored in `out`, as `Backend.moments` gives them.
        """

    def forward_whole(
        self,
        x: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        shape: Sequence[int],
        measure: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`forward` for a volume that is one box. It returns a new result of this `shape`, and the moments."""
        out = empty(shape, x.dtype, x.device)
        return out, self.forward(x, borders, norm, residual, out, measure)

    @abstractmethod
    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int], into: Tensor | None) -> Tensor:
        """Take a box's gradient back through the convolution, to a footprint of this `shape`. The norm comes later.

        Returns:
            `into` with the footprint's gradient added to it or, if that is None, a new channels-last tensor.
        """

    @abstractmethod
    def backward_weights(self, footprint: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> None:
        """Add one box's part to the gradients of the convolution's weight and bias."""

    @abstractmethod
    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        """The sums over one or more calls of `backward_weights`, in the shapes of the weight and the bias."""

    def backward_whole(self, x: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> Sequence[Tensor]:
        """For a volume that is one box: the results of `backward_input` and of `weight_gradients`."""
        self.backward_weights(x, borders, norm, grad)
        return self.backward_input(grad, borders, x.shape, None), *self.weight_gradients()


@dataclass(frozen=True)
class Backend(ABC):
    """A way to compute stages. It has no state, so plans can be cached by it and threads can share it.

    Attributes:
        dtype: the type in which activations are stored.
        device: where they are computed.
    """

    dtype: torch.dtype
    device: torch.device

    name: ClassVar[str]
    speed: ClassVar[Speed]
    slab_elements: ClassVar[int]
    """Slabs of an activation that is streamed gain little from having more elements than this."""
    allows_tapes: ClassVar[bool] = False
    """Whether a `TorchFunctionMode` sees all its work, and its calls don't depend on the weights' type or layout."""

    @abstractmethod
    def kernel(self, stage: Stage, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> Kernel:
        """Prepare a stage whose whole result has this `shape`. The weights may have any type and layout."""

    @abstractmethod
    def box_voxels(self, stage: Stage) -> int:
        """The most output voxels, over the whole batch, that a box of this stage should have."""

    @abstractmethod
    def work_space(self, stage: Stage, shape: Sequence[int], footprint: Sequence[int], box: Sequence[int]) -> WorkSpace:
        """What the kernel for a result of this `shape` needs for a footprint and a box of these shapes."""

    def allowance(self, counted: int) -> int:
        """The bytes that libraries and the allocator take in a pass, beyond the `counted` bytes of its tensors."""
        return 16_000_000 + counted // 25

    def empty(self, shape: Sequence[int]) -> Tensor:
        """An uninitialised dense volume."""
        return empty(shape, self.dtype, self.device)

    def norm(self, stage: Stage, weights: Weights, moments: Tensor) -> Norm:
        """The stage's norm, from the moments `[3, N, C, parts]` of its whole input."""
        return Norm(norm_factors(stage, weights, moments, self.dtype), stage.silu)

    def activate(self, x: Tensor, pads: Borders, norm: Norm | None) -> Tensor:
        """A dense copy of `x` after the norm and its SiLU, if there is one, with `pads` planes of zeros around it."""
        out = self.empty(padded_shape(x.shape, pads))
        for dim, (before, after) in enumerate(pads, 2):
            if before:
                out.select(dim, 0).zero_()
            if after:
                out.select(dim, -1).zero_()
        if norm is None:
            interior(out, pads).copy_(x)
            return out
        torch.addcmul(per_channel(norm.shift, x), x, per_channel(norm.scale, x), out=interior(out, pads))
        return F.silu(out, inplace=True) if norm.silu else out  # SiLU leaves the zeros alone.

    @abstractmethod
    def moments(self, x: Tensor) -> Tensor:
        """The moments of each channel, `[3, N, C, parts]`, for any number of parts that together make up `x`."""

    @abstractmethod
    def norm_sums_(self, x: Tensor, grad: Tensor, norm: Norm) -> Tensor:
        """The first half of the norm's backward pass: sum g and g·(x − mean), where g is `grad` taken through SiLU.

        It may overwrite `grad` with anything that this back end's `norm_backward_` then expects there.

        Returns:
            `[2, N, C]`.
        """

    @abstractmethod
    def norm_backward_(self, x: Tensor, grad: Tensor, norm: Norm, offset: Tensor, slope: Tensor) -> None:
        """The second half: overwrite `grad` with `g * scale + offset + slope * (x − mean)`. Factors are `[N, C]`."""

    def norm_backward_whole_(self, x: Tensor, grad: Tensor, norm: Norm, groups: int) -> Sequence[Tensor | None]:
        """Both halves, for a volume that is one box. Returns the gradients of the norm's weight and bias."""
        sums = self.norm_sums_(x, grad, norm)
        if not groups:
            self.norm_backward_(x, grad, norm, *[torch.zeros_like(norm.scale)] * 2)
            return None, None
        *grads, offset, slope = finish_norm_backward(norm, groups, math.prod(x.shape[2:]), sums)
        self.norm_backward_(x, grad, norm, offset, slope)
        return grads
