"""Running one stage over a region of a volume, box by box. Inference and training are both made of this."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monai_ext.execution.graph import Graph, Node
from monai_ext.ops.backend import Backend, Kernel
from monai_ext.ops.geometry import (
    TILE,
    Borders,
    Region,
    box_shape,
    ceil_div,
    cut,
    footprint_of,
    overlap,
    voxels,
    with_planes,
)
from monai_ext.ops.memory import empty, is_channels_last
from monai_ext.ops.norm import Norm, merge_moments, wide, widest
from monai_ext.ops.resampling import make_kernel
from monai_ext.ops.stage import Stage, Weights
from monai_ext.parallel.halos import fetch_halos
from monai_ext.parallel.ranks import Ranks, all_gather

CHEAP_COPY_ELEMENTS = 3 << 20
_UNMERGED_MOMENTS = 1 << 20


class Chunk(NamedTuple):
    """A tensor that holds one region of an activation."""

    tensor: Tensor
    region: Region

    def common(self, region: Region) -> Region:
        return tuple(map(overlap, self.region, region))

    def view(self, region: Region) -> Tensor:
        tensor = self.tensor
        if region == self.region:
            return tensor
        for axis, (own, wanted) in enumerate(zip(self.region, region, strict=True)):
            if own != wanted:
                tensor = tensor.narrow(axis + 2, wanted.start - own.start, len(wanted))
        return tensor


def largest_box(backend: Backend, stage: Stage, shape: Sequence[int], slabs: int) -> int:
    """The most voxels of each sample in a box, if the stage's result of this `shape` is cut into at least `slabs`."""
    return min(backend.box_voxels(stage) // shape[0], math.prod(n + TILE for n in shape[2:]) // slabs + 1)


def has_thin_ends(graph: Graph, activation: int, box: Sequence[int]) -> bool:
    """Whether boxes of this spatial shape are cut thin beside a halo: a footprint that takes one in is copied."""
    stage = graph.stage(activation)
    footprint = graph.shape[0] * stage.in_channels * math.prod(map(stage.conv.input_length, box))
    return box[graph.dim] > 2 * TILE and footprint > CHEAP_COPY_ELEMENTS


class Step(NamedTuple):
    """All that can be decided about a stage from its input's shape.

    Attributes:
        stage: what it computes.
        source: the activation that it reads.
        residual: the activation that it adds, if any.
        borders: of its only box, if that reads all of the input and the result may have any layout. Otherwise None.
        shape: of the largest shard of its result.
        is_measured: whether a norm reads its result.
        freed: the activations that nothing reads after it.
    """

    stage: Stage
    source: int
    residual: int | None
    borders: Borders | None
    shape: tuple[int, ...]
    is_measured: bool
    freed: list[int]


class GraphRunner:
    """This process at work on its shard of a graph.

    Attributes:
        graph: what is computed.
        backend: what computes it.
        ranks: the group that shares the volume, if any.
        slabs: into how many boxes at least each rank cuts its shard.
        last: whether the graph's output leaves the network, and so must be an ordinary contiguous tensor.
        shards: this rank's region of each activation.
    """

    def __init__(self, graph: Graph, backend: Backend, ranks: Ranks | None, slabs: int, last: bool) -> None:
        self.graph = graph
        self.backend = backend
        self.ranks = ranks
        self.slabs = slabs
        self.last = last
        rank = 0 if ranks is None else ranks.group.rank()
        self.shards = [graph.shard(activation, rank) for activation in range(graph.output + 1)]
        self._shard_shapes = [self.shape(activation, shard) for activation, shard in enumerate(self.shards)]
        self._shard_boxes: dict[tuple[int, int, bool], list[Region]] = {}

    @cached_property
    def steps(self) -> dict[int, Step]:
        """For each activation that a stage computes, how it does that."""
        graph = self.graph
        steps = {}
        for activation, (stage, source, residual) in enumerate(graph.nodes, 1):
            if isinstance(stage, Stage):
                result = graph.largest_shards[activation], activation in graph.measured, graph.freed_after[activation]
                steps[activation] = Step(stage, source, residual, self._whole_borders(activation), *result)
        return steps

    @cached_property
    def tapes(self) -> dict[Any, Any] | None:
        """For `run_taped`. It is None unless the back end allows tapes, and each stage is one box."""
        is_whole = all(step.borders is not None for step in self.steps.values())
        return {} if is_whole and self.backend.allows_tapes else None

    def _whole_borders(self, activation: int) -> Borders | None:
        leaves_the_network = self.last and activation == self.graph.output
        if self.ranks is not None or leaves_the_network or len(self.shard_boxes(activation)) != 1:
            return None
        footprint, borders = self.footprint(activation, self.shards[activation])
        return borders if footprint == self.shards[self.graph.node(activation).input] else None

    def shape(self, activation: int, region: Region) -> tuple[int, ...]:
        return *self.graph.shapes[activation][:2], *map(len, region)

    def empty(self, activation: int, region: Region, outer: int | None = None) -> Chunk:
        return Chunk(empty(self.shape(activation, region), self.backend.dtype, self.backend.device, outer), region)

    def zeros(self, activation: int, region: Region) -> Chunk:
        return Chunk(self.empty(activation, region).tensor.zero_(), region)

    def room(self, activation: int) -> Chunk:
        """Room on the device for this rank's shard of an activation."""
        shape = self._shard_shapes[activation]
        backend = self.backend
        if self.last and activation == self.graph.output:
            return Chunk(torch.empty(shape, dtype=backend.dtype, device=backend.device), self.shards[activation])
        return Chunk(backend.empty(shape), self.shards[activation])

    def kernel(self, activation: int, weights: Weights) -> Kernel:
        step = self.steps[activation]
        return make_kernel(self.backend, step.stage, weights, step.shape)

    def kernel_bytes(self, activation: int) -> int:
        """What a stage's kernel holds from one call to the next."""
        stage = self.graph.stage(activation)
        if not stage.conv.kernel:
            return 0
        box = self.shard_boxes(activation)[0]
        footprint = self.shape(self.graph.node(activation).input, self.footprint(activation, box)[0])
        return self.backend.work_space(
            stage, self._shard_shapes[activation], footprint, self.shape(activation, box)
        ).held

    def norm(self, activation: int, weights: Weights, moments: Tensor | None) -> Norm | None:
        """What comes before a stage's convolution, given the moments of its input if it has a norm."""
        stage = self.steps[activation].stage
        backend = self.backend
        if stage.groups:
            assert moments is not None
            return backend.norm(stage, weights, moments)
        if not stage.silu:
            return None
        factors = torch.zeros(
            4, self.graph.shape[0], stage.in_channels, dtype=wide(backend.dtype), device=backend.device
        )
        factors[1:3] = 1  # A norm that changes nothing.
        return Norm(factors, silu=True)

    def footprint(self, activation: int, box: Region) -> tuple[Region, Borders]:
        """What a stage reads of its input for a box of its result."""
        node = self.graph.node(activation)
        return footprint_of(node.conv, box, self.graph.shapes[node.input][2:])

    def shard_boxes(self, activation: int, halos: bool = False, of_input: bool = False) -> list[Region]:
        """The `boxes` of this rank's whole shard of a stage's result, or of the stage's input."""
        key = activation, of_input, halos
        if key not in self._shard_boxes:
            region = self.shards[self.graph.node(activation).input if of_input else activation]
            self._shard_boxes[key] = self.boxes(activation, region, halos=halos)
        return self._shard_boxes[key]

    def halos(self, activation: int, own: Chunk, wanted: Sequence[range]) -> list[Chunk]:
        """The other ranks' parts of the planes that this rank wants. `wanted` has every rank's range."""
        if self.ranks is None:
            return []
        halos = fetch_halos(self.ranks, own.tensor, self.graph.all_edges[activation], wanted)
        return [Chunk(tensor, with_planes(own.region, self.graph.dim, planes)) for planes, tensor in halos]

    def boxes(self, activation: int, region: Region, *, shrink: int = 1, halos: bool = False) -> list[Region]:
        """Cut a region of a stage's result into boxes, `shrink` times smaller than the back end likes them."""
        if not voxels(region):
            return []
        graph = self.graph
        lengths = [len(planes) for planes in region]
        limit = largest_box(self.backend, graph.stage(activation), graph.largest_shards[activation], self.slabs)
        edges = box_shape(lengths, limit // shrink)
        axes = [cut(planes, ceil_div(len(planes), edge)) for planes, edge in zip(region, edges, strict=True)]
        if halos and has_thin_ends(graph, activation, edges):
            axes[graph.dim] = list(self._thin_ends(activation, axes[graph.dim]))
        return list(product(*axes))

    def _thin_ends(self, activation: int, ranges: list[range]) -> Iterator[range]:
        own = self.shards[activation][self.graph.dim]
        length = self.graph.shapes[activation][self.graph.dim + 2]
        for planes in ranges:
            first = planes.start + TILE if own.start and planes.start <= own.start else planes.start
            last = planes.stop - (len(planes) % TILE or TILE) if own.stop < length and planes.stop >= own.stop else None
            edges = sorted({planes.start, first, last or planes.stop, planes.stop})
            yield from map(range, edges, edges[1:])

    def read(self, parts: Sequence[Chunk], region: Region) -> Tensor:
        """A region of an activation as the back end takes it. That is a view where it can be, and otherwise a copy."""
        if parts[0].region == region:
            pieces = [(parts[0], region)]
        else:
            pieces = [(part, part.common(region)) for part in parts if voxels(part.common(region))]
        first = pieces[0][0].view(pieces[0][1])
        backend = self.backend
        if len(pieces) == 1 and first.dtype == backend.dtype and is_channels_last(first):
            return first
        whole = Chunk(empty((*first.shape[:2], *map(len, region)), backend.dtype, backend.device), region)
        for part, common in pieces:
            whole.view(common).copy_(part.view(common))
        return whole.tensor

    def forward(
        self,
        activation: int,
        kernel: Kernel,
        box: Region,
        source: Sequence[Chunk],
        norm: Norm | None,
        residual: Sequence[Chunk] | None,
        out: Chunk,
        statistics: Statistics | None,
    ) -> None:
        """Compute one box of a stage's result into `out`, and add its moments to `statistics`."""
        footprint, borders = self.footprint(activation, box)
        place = out.view(box)
        result = place if is_channels_last(place) else self.empty(activation, box).tensor
        added = None if residual is None else self.read(residual, box)
        moments = kernel.forward(self.read(source, footprint), borders, norm, added, result, statistics is not None)
        if result is not place:
            place.copy_(result)
        if statistics is not None and moments is not None:
            statistics.add(moments)


@lru_cache(maxsize=1024)
def runner_for(nodes: tuple[Node, ...], shape: torch.Size, backend: Backend, slabs: int, last: bool) -> GraphRunner:
    """The runner for a volume that isn't shared. It remembers its shapes and boxes from one call to the next."""
    return GraphRunner(Graph.whole(nodes, shape), backend, None, slabs, last)


class Statistics:
    """Collects the moments of an activation's boxes, channel by channel, for the norms that read it."""

    def __init__(self, runner: GraphRunner, activation: int) -> None:
        self._runner = runner
        self._activation = activation
        self._parts: list[Tensor] = []
        self._elements = 0

    def add(self, moments: Tensor) -> None:
        self._parts.append(moments)
        self._elements += moments.numel()
        if self._elements > _UNMERGED_MOMENTS:
            self._parts = [self._merged()]
            self._elements = 0

    def measure(self, chunk: Chunk) -> None:
        """Add a chunk that no stage has measured on its way out."""
        runner = self._runner
        reader = next(i for i, node in enumerate(runner.graph.nodes, 1) if node.input == self._activation)
        is_whole = chunk.region == runner.shards[self._activation]
        for box in runner.shard_boxes(reader, of_input=True) if is_whole else runner.boxes(reader, chunk.region):
            self.add(runner.backend.moments(runner.read([chunk], box)))

    def result(self) -> Tensor:
        """`[3, N, C, parts]`, of the whole volume. Every rank must call this."""
        ranks = self._runner.ranks
        if ranks is not None:
            return torch.cat(list(all_gather(self._merged(), ranks.group)), 3)
        return self._parts[0] if len(self._parts) == 1 else self._merged()

    def _merged(self) -> Tensor:
        if not self._parts:  # This rank's shard is empty.
            device = self._runner.backend.device
            return torch.zeros(
                3, *self._runner.graph.shapes[self._activation][:2], 1, dtype=widest(device), device=device
            )
        return merge_moments(self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts, 3), 3)
