"""Which voxels a convolution reads for the ones that it writes, and how a volume is cut into boxes.

A *box* is a part of a convolution's output. Its *footprint* is the part of the input that the convolution reads for it:
the same place, with a *halo* of one plane around it. Where the halo would lie outside the volume, it is a *border*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from torch import Tensor

Region = tuple[range, ...]
"""A range of planes for each spatial axis."""

Borders = tuple[tuple[int, int], ...]
"""For each spatial axis, how many planes of a footprint (0 or 1) would lie before and after the volume."""

TILE = 4
"""Boxes are cut at multiples of this many planes, because Winograd's convolution works on tiles of this size."""


class Conv(NamedTuple):
    """The geometry of a convolution, which is the same along every axis. It keeps, halves or doubles their lengths.

    Attributes:
        kernel: its taps, up to 3. With 0 there is no convolution, and the input is only resampled.
        stride: 1 or 2.
        padding: the planes of zeros before and after the input. A transposed convolution crops them from its result.
        transposed: whether it is a transposed convolution.
        resampling: what is done to the input first. `"linear"` and `"nearest"` double it. `"average"` halves it, and
            can't be followed by a convolution in the same stage.
    """

    kernel: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    transposed: bool = False
    resampling: Literal["", "linear", "nearest", "average"] = ""

    @property
    def upsamples(self) -> bool:
        """Whether the input is interpolated first."""
        return self.resampling in ("linear", "nearest")

    @property
    def doubles(self) -> bool:
        """Whether each input plane gives two output planes. Boxes then start and end at even planes."""
        return self.transposed or self.upsamples

    @property
    def halves(self) -> bool:
        return self.resampling == "average" or (self.stride == 2 and not self.transposed)

    @property
    def far_weight(self) -> float:
        """An upsampled plane lies between two planes of the input, and has this much of the farther one."""
        return 0.25 if self.resampling == "linear" else 0.0

    @property
    def halo(self) -> tuple[int, int]:
        """The input planes needed before and after a range, for the output planes that lie in it."""
        before = 0 if self.transposed else self.padding[0]
        return before, max(self.kernel - self.stride - before, 0)

    def output_length(self, length: int) -> int:
        if self.halves:
            return (length + self.padding[0]) // 2
        return length * 2 if self.doubles else length

    def input_length(self, length: int) -> int:
        """How many input planes, without a halo, give `length` output planes."""
        if self.halves:
            return length * 2
        return length // 2 if self.doubles else length

    def reads(self, planes: range) -> range:
        """The input planes for these output planes. They may reach outside the volume."""
        before, after = self.halo
        return range(self.input_length(planes.start) - before, self.input_length(planes.stop) + after)


POINT = Conv(1)
SAME = Conv(3, padding=(1, 1))
DOWN = Conv(3, stride=2, padding=(0, 1))
UP = Conv(3, padding=(1, 1), resampling="linear")
TRANSPOSED = Conv(3, stride=2, padding=(1, 0), transposed=True)


@lru_cache(maxsize=4096)
def footprint_of(conv: Conv, box: Region, lengths: tuple[int, ...]) -> tuple[Region, Borders]:
    """What to read for `box` from an input whose spatial shape is `lengths`."""
    wanted = [(conv.reads(planes), length) for planes, length in zip(box, lengths, strict=True)]
    footprint = tuple(overlap(planes, range(length)) for planes, length in wanted)
    return footprint, tuple((max(-planes.start, 0), max(planes.stop - length, 0)) for planes, length in wanted)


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
    if volume.shape[2:] == other.shape[2:]:
        return volume
    return volume[(slice(None), slice(None), *map(slice, other.shape[2:]))]


def interior(padded: Tensor, pads: Borders) -> Tensor:
    """A view of a volume without its padding."""
    for dim, (before, after) in enumerate(pads, 2):
        if before or after:
            padded = padded.narrow(dim, before, padded.shape[dim] - before - after)
    return padded


def padded_shape(shape: Sequence[int], pads: Borders) -> tuple[int, ...]:
    if not any(map(any, pads)):
        return tuple(shape)
    return *shape[:2], *(length + sum(amounts) for length, amounts in zip(shape[2:], pads, strict=True))


def no_borders(dims: int) -> Borders:
    return ((0, 0),) * dims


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
