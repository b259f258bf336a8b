"""Which voxels a convolution reads for the ones that it writes, and how a volume is cut into boxes.

A *box* is a part of a convolution's output. Its *window* is the part of the input that the convolution reads for it:
the same place, with a *halo* of one plane around it. Where the halo would lie outside the volume, it is a *border*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise

from torch import Tensor

Region = tuple[range, ...]
"""A range of planes for each spatial axis."""

Borders = tuple[tuple[int, int], ...]
"""For each spatial axis, how many planes of a window (0 or 1) would lie before and after the volume."""

TILE = 4
"""Boxes are cut at multiples of this many planes, because Winograd's convolution works on tiles of this size."""


class ConvKind(Enum):
    """The five convolutions of the network. All but the first have a kernel of 3."""

    POINT = "point"
    SAME = "same"
    DOWN = "down"
    """Stride 2, padded at the high end only."""
    UP = "up"
    """Linear upsampling by 2, then `SAME`."""
    TRANSPOSED = "transposed"
    """Transposed, with stride 2."""

    @property
    def halo(self) -> tuple[int, int]:
        """The input planes needed before and after a range, for the output planes that lie in it."""
        if self is ConvKind.POINT:
            return 0, 0
        # Output o of DOWN reads inputs 2o, 2o + 1 and 2o + 2, and outputs 2i and 2i + 1 of TRANSPOSED read inputs i
        # and i + 1: neither looks back.
        return (0, 1) if self in (ConvKind.DOWN, ConvKind.TRANSPOSED) else (1, 1)

    @property
    def doubles(self) -> bool:
        """Whether each input plane gives two output planes. Boxes then start and end at even planes."""
        return self in (ConvKind.UP, ConvKind.TRANSPOSED)

    def output_length(self, length: int) -> int:
        if self is ConvKind.DOWN:
            return length // 2
        return length * 2 if self.doubles else length

    def input_length(self, length: int) -> int:
        """How many input planes, without a halo, give `length` output planes."""
        if self is ConvKind.DOWN:
            return length * 2
        return length // 2 if self.doubles else length

    def reads(self, planes: range) -> range:
        """The input planes for these output planes. They may reach outside the volume."""
        before, after = self.halo
        return range(self.input_length(planes.start) - before, self.input_length(planes.stop) + after)

    def window(self, box: Region, lengths: Sequence[int]) -> tuple[Region, Borders]:
        """What to read for `box` from an input whose spatial shape is `lengths`."""
        wanted = [(self.reads(planes), length) for planes, length in zip(box, lengths, strict=True)]
        window = tuple(overlap(planes, range(length)) for planes, length in wanted)
        return window, tuple((max(-planes.start, 0), max(planes.stop - length, 0)) for planes, length in wanted)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def with_planes(region: Region, axis: int, planes: range) -> Region:
    """`region` with other planes along one axis."""
    return (*region[:axis], planes, *region[axis + 1 :])


def voxels(region: Region) -> int:
    return math.prod(map(len, region))


def crop_like(volume: Tensor, other: Tensor) -> Tensor:
    """A view of the low corner of `volume`, with the spatial shape of `other`."""
    return volume[(slice(None), slice(None), *map(slice, other.shape[2:]))]


def cut(planes: range, count: int, multiple: int = TILE) -> list[range]:
    """Cut `planes` into `count` even ranges, or fewer if they are too few. All but the last are whole multiples."""
    units = ceil_div(len(planes), multiple)
    count = min(count, units)
    edges = [planes.start + ceil_div(units * i, count) * multiple for i in range(count)]
    return [range(start, stop) for start, stop in pairwise([*edges, planes.stop])]


def box_shape(lengths: Sequence[int], max_voxels: int) -> list[int]:
    """The largest of the even boxes that cover `lengths`, with at most `max_voxels` and as near to cubes as can be."""
    tiles = [max(ceil_div(length, TILE), 1) for length in lengths]
    edges = list(tiles)
    while math.prod(edges) * TILE ** len(edges) > max_voxels and max(edges) > 1:
        longest = edges.index(max(edges))
        edges[longest] = ceil_div(tiles[longest], ceil_div(tiles[longest], edges[longest] - 1))
    return [min(edge * TILE, length) for edge, length in zip(edges, lengths, strict=True)]
