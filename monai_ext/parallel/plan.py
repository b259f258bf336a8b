"""How one volume is laid out for one pass through the encoder or the decoder."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_ext.ops.geometry import ConvKind, ceil_div
from monai_ext.ops.memory import empty
from monai_ext.parallel.ranks import Ranks
from monai_ext.parallel.scratch import Scratch
from monai_ext.parallel.tiling import Box, Tiling, choose_counts

# On a CPU, a box and its Winograd transforms should stay in the cache, but hold enough tiles to be worth a pass over
# the weights. On a GPU, it must only stay well below the 2³¹ elements at which convolution and upsampling break.
_CPU_BOX_ELEMENTS = 1 << 19
_CPU_BOX_VOXELS = 16384
_GPU_BOX_ELEMENTS = 1 << 27
_PARKED_SLAB_PLANES = 32


@dataclass(frozen=True)
class Plan:
    """Slabs, ranks and memory budgets are one idea: ranges of planes with a halo, and statistics merged over them all.

    A plan belongs to one call and doesn't change, so a checkpointed block recomputes under the plan it first ran under.

    Attributes:
        dtype: the precision in which activations are stored.
        device: where the arithmetic happens.
        dim: the spatial axis along which the volume is split.
        slabs: the least number of ranges along `dim` on this rank.
        ranks: the group that shares the volume, if any.
        scratch: where large activations are parked, if anywhere.
        shrink: by how much boxes are smaller than the fastest size, to save memory.
    """

    dtype: torch.dtype
    device: torch.device
    dim: int = 0
    slabs: int = 1
    ranks: Ranks | None = None
    scratch: Scratch | None = None
    shrink: int = 1

    def tiling(
        self, kind: ConvKind, shape: Sequence[int], out_channels: int, neighbours: tuple[bool, bool] = (False, False)
    ) -> Tiling:
        """The boxes for a convolution of an input of this shape, with or without halos from its neighbours."""
        lengths = [kind.output_length(length) for length in shape[2:]]
        channels = max(shape[1], out_channels)
        if self.device.type == "cpu":
            voxels = max(_CPU_BOX_ELEMENTS // channels, _CPU_BOX_VOXELS)
        else:
            voxels = _GPU_BOX_ELEMENTS // channels
        if kind is ConvKind.DOWN:  # Its window is eight times its box.
            voxels //= 4
        at_least = [self.slabs if axis == self.dim else 1 for axis in range(len(lengths))]
        if self.scratch is not None:  # A whole slab of each parked operand is in memory at a time.
            at_least[self.dim] = max(self.slabs, ceil_div(lengths[self.dim] * self.shrink, _PARKED_SLAB_PLANES))
        counts = choose_counts(lengths, at_least, voxels // (shape[0] * self.shrink))
        outer = self.dim if self.scratch is not None else counts.index(max(counts))
        sides = [neighbours if axis == self.dim else (False, False) for axis in range(len(lengths))]
        return Tiling(kind, shape[2:], counts, outer, sides)

    def walk(self, tiling: Tiling) -> Iterator[Box]:
        """The boxes in order. What they touched of parked activations leaves memory after each slab."""
        for slab in tiling.slabs():
            yield from slab
            if self.scratch is not None:
                self.scratch.release()

    def parks(self, shape: Sequence[int]) -> bool:
        """Whether an activation of this shape goes to a scratch file."""
        return self.scratch is not None and math.prod(shape) * self.dtype.itemsize > self.scratch.above

    def empty(self, shape: Sequence[int]) -> Tensor:
        """Room for an activation."""
        if self.scratch is not None and self.parks(shape):
            return self.scratch.empty(shape, self.dtype, self.dim + 2)
        return empty(shape, self.dtype, self.device)
