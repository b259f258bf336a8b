"""A run of blocks as a list of steps, with the shape of every activation and each rank's share of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from monai_ext.ops.geometry import ConvKind, Region, with_planes
from monai_ext.ops.stage import Stage


class Attention(NamedTuple):
    """Single-head attention over all voxels. Its input has the query, key and value side by side in its channels."""

    out_channels: int
    scale: float

    @property
    def in_channels(self) -> int:
        return 3 * self.out_channels

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], self.out_channels, *shape[2:]


class Step(NamedTuple):
    """An operation, with the numbers of the activations that it reads.

    Activation 0 is the input, and activation i is the result of the i-th step.
    """

    operation: Stage | Attention
    input: int
    residual: int | None = None

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.input,) if self.residual is None else (self.input, self.residual)

    @property
    def kind(self) -> ConvKind:
        return self.operation.kind if isinstance(self.operation, Stage) else ConvKind.POINT


def join(blocks: Iterable[Sequence[Step]]) -> tuple[Step, ...]:
    """The steps of blocks that follow one another, numbered through."""
    steps: list[Step] = []
    for block in blocks:
        first = len(steps)
        for operation, source, residual in block:
            steps.append(Step(operation, first + source, None if residual is None else first + residual))
    return tuple(steps)


@dataclass(frozen=True)
class Graph:
    """Steps on an input of a known shape.

    Attributes:
        steps: what is computed.
        shape: of the whole input, over all ranks.
        dim: the spatial axis along which the ranks share the volume.
        edges: where along that axis each rank's share of the input starts, and where the last one ends.
    """

    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    dim: int
    edges: tuple[int, ...]

    @staticmethod
    def whole(steps: tuple[Step, ...], shape: Sequence[int]) -> Graph:
        """The graph for a volume that isn't shared."""
        return Graph(steps, tuple(shape), 0, (0, shape[2]))

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each whole activation."""
        shapes = [self.shape]
        for operation, source, _ in self.steps:
            if shapes[source][1] != operation.in_channels:
                raise ValueError(
                    f"A layer for {operation.in_channels} channels is given the shape {shapes[source]}. Check the "
                    "blocks that were replaced, and what hooks return."
                )
            shapes.append(operation.output_shape(shapes[source]))
        return shapes

    @cached_property
    def all_edges(self) -> list[tuple[int, ...]]:
        """`edges` for each activation."""
        edges = [self.edges]
        for step in self.steps:
            edges.append(tuple(step.kind.output_length(edge) for edge in edges[step.input]))
        return edges

    @cached_property
    def groups(self) -> dict[int, int]:
        """For each activation that a norm reads, the number of that norm's groups."""
        return {i: op.groups for op, i, _ in self.steps if isinstance(op, Stage) and op.groups}

    @cached_property
    def last_reader(self) -> dict[int, int]:
        """For each activation but the output, the last one that is computed from it."""
        return {source: index for index, step in enumerate(self.steps, 1) for source in step.reads}

    @property
    def output(self) -> int:
        return len(self.steps)

    @property
    def num_ranks(self) -> int:
        return len(self.edges) - 1

    def step(self, activation: int) -> Step:
        """The step that computes an activation."""
        return self.steps[activation - 1]

    def stage(self, activation: int) -> Stage:
        operation = self.step(activation).operation
        assert isinstance(operation, Stage)
        return operation

    def share(self, activation: int, rank: int) -> Region:
        """The part of an activation that belongs to a rank."""
        whole = tuple(range(length) for length in self.shapes[activation][2:])
        return with_planes(whole, self.dim, range(*self.all_edges[activation][rank : rank + 2]))

    def flops(self, activation: int) -> int:
        """The floating-point operations for one voxel of a stage's result, over the whole batch."""
        stage, dims = self.stage(activation), len(self.shape) - 2
        return 2 * self.shape[0] * stage.weight_elements(dims) // (2**dims if stage.kind is ConvKind.TRANSPOSED else 1)

    def trace(self, wanted: Iterable[int], kept: Collection[int]) -> tuple[list[int], list[int]]:
        """What must be computed, in order, to have the `wanted` activations, and the `kept` ones that this reads."""
        seen, pending = set(), list(wanted)
        while pending:
            if (activation := pending.pop()) not in seen:
                seen.add(activation)
                pending += () if activation in kept else self.step(activation).reads
        return sorted(seen.difference(kept)), sorted(seen.intersection(kept))

    def following(self, steps: tuple[Step, ...]) -> Graph:
        """The graph of steps that take this one's output."""
        return Graph(steps, self.shapes[-1], self.dim, self.all_edges[-1])

    @cached_property
    def largest_shares(self) -> list[tuple[int, ...]]:
        """The shape of the largest share of each activation."""
        shapes = [list(shape) for shape in self.shapes]
        for shape, edges in zip(shapes, self.all_edges, strict=True):
            shape[self.dim + 2] = max(edges[rank + 1] - edges[rank] for rank in range(self.num_ranks))
        return [tuple(shape) for shape in shapes]

    def elements(self, activation: int) -> int:
        """The elements of the largest share of an activation."""
        return math.prod(self.largest_shares[activation])
