"""The plan that fits a pass into a memory budget."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from monai_ext.parallel.plan import Plan
from monai_ext.parallel.rehearsal import Rehearsal
from monai_ext.parallel.scratch import Scratch
from monai_ext.utils.sizes import format_size

_SHRINKS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class MemoryEstimate:
    """What one inference call needs on each rank, in bytes.

    Attributes:
        peak: what it adds to the device's peak memory under the current settings, its output included.
        scratch: the disk space that it takes meanwhile, to stay within `max_memory`.
        minimum: the smallest `max_memory` that would be accepted.
    """

    peak: int
    scratch: int
    minimum: int


class Option(NamedTuple):
    """One way to run a pass, with the bytes of memory and of disk that it needs."""

    plan: Plan
    peak: int
    disk: int


def options(
    plan: Plan, rehearse: Callable[[Rehearsal], object], reserve: int, folder: str | os.PathLike | None
) -> Iterator[Option]:
    """Ways to run a pass, the fastest first. They park more and more activations, in smaller and smaller boxes.

    Args:
        plan: the plan without a budget.
        rehearse: runs the pass under the given runner.
        reserve: bytes that the caller holds meanwhile, and that count against the budget.
        folder: where activations may be parked.
    """
    rehearse(rehearsal := Rehearsal(plan))
    yield Option(plan, rehearsal.peak() + reserve, 0)
    for shrink in _SHRINKS:
        smaller = replace(plan, shrink=plan.shrink * shrink, scratch=Scratch(folder, 0))
        rehearse(rehearsal := Rehearsal(smaller))
        for above in rehearsal.thresholds():
            parking = replace(smaller, scratch=Scratch(folder, above))
            yield Option(parking, rehearsal.peak(above) + reserve, rehearsal.disk(above))


def too_small(limit: int, shape: Sequence[int], minimum: int) -> ValueError:
    return ValueError(
        f"max_memory is {format_size(limit) if limit >= 1e6 else f'{limit} bytes'}, which is too small for an input of "
        f"shape {tuple(shape)}. The smallest budget that would do is {format_size(minimum)}."
    )
