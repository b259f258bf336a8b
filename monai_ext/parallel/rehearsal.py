"""A pass on tensors without data, to learn how much memory the real one needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from monai_ext.ops.kernels import arithmetic, choose_kernel
from monai_ext.ops.norm import wide
from monai_ext.parallel.plan import Plan
from monai_ext.parallel.runner import Runner
from monai_ext.parallel.stage import Operands, Stage

# What the maths libraries, the heap and Winograd's tables take beyond the tensors counted here: bytes, and a factor.
_ALLOWANCE = 16_000_000
_MARGIN = 1.04
# A kernel's temporaries leave about this many boxes' worth of memory in the heap. Only parking hands that back.
_HEAP_BOXES = 2
# The system maps a file in pieces of up to 2 MiB, so a slab drags in that much at each end.
_MAPPING_SLACK = 4 << 20


class _Volume(NamedTuple):
    """An activation that is alive during a step."""

    size: int
    """The bytes that could go to a file."""
    resident: int
    """The bytes of memory that it takes if it isn't parked."""
    parked: int
    """The bytes of memory that it takes if it is."""


class Rehearsal(Runner):
    """Notes what would be in memory at each step of an inference pass.

    Python's own reference counts tell which activations are alive, so the estimate follows the network's code.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._steps: list[tuple[int, list[_Volume]]] = []  # The bytes needed in any case, and the activations.
        self._live = WeakIdKeyDictionary()  # For each activation, whether it can be parked.
        self._largest_box = 0

    def peak(self, above: float = math.inf) -> int:
        """The memory needed if activations of more bytes than `above` are parked."""
        counted = max(
            fixed + sum(v.parked if v.size > above else v.resident for v in volumes) for fixed, volumes in self._steps
        )
        return _ALLOWANCE + round(_MARGIN * counted)

    def disk(self, above: float) -> int:
        """The scratch space needed for that."""
        return max(sum(v.size for v in volumes if v.size > above) for _, volumes in self._steps)

    def thresholds(self) -> list[int]:
        """The values of `above` that make a difference, from parking nothing to parking all."""
        return sorted({0, *(v.size for _, volumes in self._steps for v in volumes)}, reverse=True)

    def stage(self, stage: Stage, operands: Operands) -> Tensor:
        plan, x = self.plan, operands.x
        shape, axis, shared = operands.output_shape(stage.kind), plan.dim + 2, plan.ranks is not None
        tiling = plan.tiling(stage.kind, x.shape, shape[1], (shared, shared))
        box, window = [*shape[:2], *tiling.largest[0]], [*x.shape[:2], *tiling.largest[1]]
        dtype = arithmetic(plan.dtype, plan.device)
        kernel = choose_kernel(stage.kind, x.shape[1], shape, dtype, plan.device)
        fixed = kernel.work_size(stage.kind, operands.weight.shape, window, box) * dtype.itemsize
        fixed += math.prod(window) * wide(dtype).itemsize * (1 if plan.device.type == "cpu" else 2)
        fixed += self._size(box)
        if plan.device.type == "cpu" and plan.scratch is None:  # The heap keeps the room of earlier, larger boxes.
            self._largest_box = max(self._largest_box, math.prod(box) * dtype.itemsize)
            fixed += _HEAP_BOXES * (self._largest_box - math.prod(box) * dtype.itemsize)
        if stage.groups:  # Every box's moments, and the temporaries that merge them.
            fixed += 6 * len(tiling) * math.prod(x.shape[:2]) * torch.float64.itemsize
        if shared:  # Halos on their way out and in.
            fixed += 2 * sum(stage.kind.halo) * self._size(x.shape) // x.shape[axis]

        out = getattr(operands, stage.spare) if stage.spare else self._empty(shape)
        if stage.final:  # With a group, the whole follows, and one more share on its way there.
            fixed += self._size(shape) * (1 if plan.ranks is None else len(plan.ranks.shares) + 2)
        else:
            self._live[out] = True
        volumes = self._volumes({id(operands.residual): box[axis], id(out): box[axis], id(x): window[axis]})
        if out is x:  # In memory, results wait to overwrite x. Parked, they go to a file of their own.
            volumes.append(_Volume(self._size(shape), self._size(box) * tiling.reach, self._mapped(out, box[axis])))
        self._steps.append((fixed, volumes))
        return out

    def attend(self, qkv: Tensor, scale: float, residual: Tensor | None = None) -> Tensor:
        # Every query reads every key, so nothing can be parked: all three, their copies as tokens, and the result.
        out = self._empty([qkv.shape[0], qkv.shape[1] // 3, *qkv.shape[2:]])
        gathered = 0 if self.plan.ranks is None else 4 * len(self.plan.ranks.shares)
        copies = 7 + gathered + (0 if residual is None else 2)  # The residual is read whole, into a new sum.
        self._steps.append((self._size(out.shape) * copies, self._volumes({})))
        self._live[out] = False
        return out

    def _empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=self.plan.dtype, device="meta")

    def _size(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.plan.dtype.itemsize

    def _mapped(self, volume: Tensor, planes: int) -> int:
        """The memory that a slab of a parked activation takes. A GPU sees parked data only box by box."""
        if planes == 0 or self.plan.device.type != "cpu":
            return 0
        size = self._size(volume.shape)
        return min(size, size * planes // volume.shape[self.plan.dim + 2] + _MAPPING_SLACK)

    def _volumes(self, planes: dict[int, int]) -> list[_Volume]:
        """The live activations, given how many planes of each, by `id`, are in use at a time."""
        volumes = []
        for volume, parkable in self._live.items():
            size = self._size(volume.shape)
            volumes.append(_Volume(size if parkable else 0, size, self._mapped(volume, planes.get(id(volume), 0))))
        return volumes
