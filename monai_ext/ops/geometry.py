"""Which voxels a convolution reads for the ones it writes, and how an axis is cut into ranges."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

Borders = tuple[tuple[int, int], ...]
"""For each axis, how many planes of a window fall before and after the volume."""


class Span(NamedTuple):
    """One axis of a box."""

    out: slice
    """The planes to write."""
    window: slice
    """The planes to read. They start at -1 or end past the share when they take in a neighbour's halo."""
    border: tuple[int, int]
    """How many more the convolution would read before and after them, if the volume didn't end there."""


class ConvKind(Enum):
    """The five convolutions of the network. All but the first have a kernel of 3."""

    POINT = "point"
    SAME = "same"
    DOWN = "down"
    """Stride 2, padded at the high end only."""
    UP = "up"
    """Linear upsampling by 2, then `SAME`."""
    TRANSPOSED = "transposed"

    @property
    def halo(self) -> tuple[int, int]:
        """The input planes needed before and after a range, for the output planes that lie in it."""
        if self is ConvKind.POINT:
            return 0, 0
        # Output o of DOWN reads inputs 2o, 2o + 1 and 2o + 2, and outputs 2i and 2i + 1 of TRANSPOSED read inputs i
        # and i + 1: neither looks back.
        return (0, 1) if self in (ConvKind.DOWN, ConvKind.TRANSPOSED) else (1, 1)

    def output_length(self, length: int) -> int:
        if self is ConvKind.DOWN:
            return length // 2
        return length * 2 if self in (ConvKind.UP, ConvKind.TRANSPOSED) else length

    def span(self, out: slice, first: int, end: int) -> Span:
        """What to read for the planes `out`, from an input that has the planes `first` to `end`."""
        start, stop = out.start, out.stop
        if self is ConvKind.DOWN:
            start, stop = start * 2, stop * 2
        elif self in (ConvKind.UP, ConvKind.TRANSPOSED):
            start, stop = start // 2, stop // 2
        start, stop = start - self.halo[0], stop + self.halo[1]
        return Span(out, slice(max(start, first), min(stop, end)), (max(first - start, 0), max(stop - end, 0)))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def size_of(planes: slice) -> int:
    return planes.stop - planes.start


def region(volume: Tensor, planes: Sequence[slice]) -> Tensor:
    """A view of `[N, C, ...]`, with a range of planes for each spatial axis."""
    return volume[(slice(None), slice(None), *planes)]


def crop_like(volume: Tensor, other: Tensor) -> Tensor:
    """A view of the low corner of `volume`, with the size of `other`."""
    return region(volume, [slice(length) for length in other.shape[2:]])


def cut(length: int, count: int, grain: int) -> list[slice]:
    """Cut an axis into `count` even ranges that start at multiples of `grain`, or fewer if it is too short."""
    grains = ceil_div(length, grain)
    count = min(count, grains)
    edges = [ceil_div(grains * i, count) * grain for i in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*edges, length])]
