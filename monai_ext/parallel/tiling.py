"""The boxes in which one convolution works through a volume."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from monai_ext.ops.geometry import Borders, ConvKind, Span, ceil_div, cut, size_of
from monai_ext.ops.transforms import TILE


class Box(NamedTuple):
    """A `Span` for every spatial axis."""

    out: tuple[slice, ...]
    window: tuple[slice, ...]
    borders: Borders


def choose_counts(lengths: Sequence[int], at_least: Sequence[int], max_voxels: int) -> list[int]:
    """Into how many ranges to cut each axis, for boxes of at most `max_voxels` that are as near to cubes as can be."""
    tiles = [max(ceil_div(length, TILE), 1) for length in lengths]
    edges = [ceil_div(total, max(count, 1)) for total, count in zip(tiles, at_least, strict=True)]
    while math.prod(edges) * TILE ** len(edges) > max_voxels and max(edges) > 1:
        longest = edges.index(max(edges))
        edges[longest] = ceil_div(tiles[longest], ceil_div(tiles[longest], edges[longest] - 1))
    return [max(ceil_div(total, edge), count) for total, edge, count in zip(tiles, edges, at_least, strict=True)]


class Tiling:
    """A grid of boxes over a convolution's output.

    Args:
        kind: which convolution.
        lengths: the spatial shape of its input.
        counts: the number of ranges along each axis.
        outer: the spatial axis along which the walk moves slowest. The boxes at one place on it make a slab.
        neighbours: for each axis, whether there is a halo plane before and after the input.
    """

    def __init__(
        self,
        kind: ConvKind,
        lengths: Sequence[int],
        counts: Sequence[int],
        outer: int,
        neighbours: Sequence[tuple[bool, bool]],
    ) -> None:
        self.outer = outer
        self.spans: list[list[Span]] = [
            [kind.span(out, -before, length + after) for out in cut(kind.output_length(length), count, TILE)]
            for length, count, (before, after) in zip(lengths, counts, neighbours, strict=True)
        ]

    def __len__(self) -> int:
        return math.prod(map(len, self.spans))

    def slabs(self) -> Iterator[list[Box]]:
        for span in self.spans[self.outer]:
            axes = [[span] if axis == self.outer else spans for axis, spans in enumerate(self.spans)]
            yield [Box(*zip(*spans, strict=True)) for spans in product(*axes)]

    @property
    def largest(self) -> tuple[list[int], list[int]]:
        """The spatial shapes that hold any box's output, and any box's window."""
        out = [max((size_of(span.out) for span in spans), default=0) for spans in self.spans]
        return out, [max((size_of(span.window) for span in spans), default=0) for spans in self.spans]

    @property
    def reach(self) -> int:
        """How many steps of the walk after a box the last of its neighbours comes."""
        inner = [len(spans) for axis, spans in enumerate(self.spans) if axis != self.outer]
        counts = [len(self.spans[self.outer]), *inner]
        return sum(math.prod(counts[axis + 1 :]) for axis, count in enumerate(counts) if count > 1)
