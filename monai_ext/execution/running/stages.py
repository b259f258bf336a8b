"""Computing stages one after another for this rank's whole shard, from tensors that are held whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from monai_ext.execution.running.boxes import Chunk, GraphRunner, Statistics
from monai_ext.ops.backend import Kernel
from monai_ext.ops.norm import Norm
from monai_ext.ops.stage import Weights

Value = tuple[Tensor, Tensor | None]
"""An activation, with its moments if they are known."""

Record = tuple[Tensor, Norm | None, Sequence[Chunk]]
"""What the backward pass needs of a stage's forward pass: its input, its norm, and the halos of its input."""

FIELDS = len(Weights._fields)


def grouped(parameters: Sequence[Any]) -> list[Weights]:
    """The `Weights` whose fields these are."""
    return [Weights(*parameters[first : first + FIELDS]) for first in range(0, len(parameters), FIELDS)]


def run_stages(
    runner: GraphRunner,
    activations: range,
    inputs: Sequence[Any],
    parameters: Sequence[Tensor | None],
    kernels: Sequence[Kernel | None] | None = None,
    records: list[Record] | None = None,
) -> Value:
    """Compute neighbouring activations, and return the last. Volumes are as the back end takes them.

    Args:
        runner: this process.
        activations: the results of a block's stages, or of any one stage.
        inputs: the first stage's input, its moments or None, and the stage's residual if that is another activation.
        parameters: the fields of each stage's `Weights`.
        kernels: of each of the graph's nodes, if they have been prepared already.
        records: a list to fill for the backward pass.
    """
    backend = runner.backend
    first = runner.graph.nodes[activations.start - 1]
    values: dict[int | None, tuple] = {
        None: (None, None),
        first.residual: (inputs[2], None),
        first.input: (*inputs[:2],),
    }
    for activation, own in zip(activations, grouped(parameters), strict=True):
        stage, source, added, borders, shape, is_measured, freed = runner.steps[activation]
        x, moments = values[source]
        if moments is None and stage.groups:
            moments = _measure(runner, source, x) if borders is None else backend.moments(x)
        norm = runner.norm(activation, own, moments)
        kernel = (kernels and kernels[activation - 1]) or runner.kernel(activation, own)
        halos: Sequence[Chunk] = ()
        if borders is None:
            values[activation], halos = _run_in_boxes(runner, activation, kernel, x, norm, values[added][0])
        else:  # Nothing is cut or joined, so the back end gets the tensors as they are.
            values[activation] = kernel.forward_whole(x, borders, norm, values[added][0], shape, is_measured)
        if records is not None:
            records.append((x, norm, halos))
        del kernel
        for index in freed:
            del values[index]
    return values[activations[-1]]


def _measure(runner: GraphRunner, activation: int, x: Tensor) -> Tensor:
    statistics = Statistics(runner, activation)
    statistics.measure(Chunk(x, runner.shards[activation]))
    return statistics.result()


def _run_in_boxes(
    runner: GraphRunner, activation: int, kernel: Kernel, x: Tensor, norm: Norm | None, residual: Tensor | None
) -> tuple[Value, list[Chunk]]:
    """A stage's result, and the halos that it has fetched from other ranks."""
    graph = runner.graph
    source = graph.node(activation).input
    own = Chunk(x, runner.shards[source])
    halos = [] if runner.ranks is None else runner.halos(source, own, graph.read_planes(activation))
    out = runner.room(activation)
    added = None if residual is None else [Chunk(residual, out.region)]
    statistics = Statistics(runner, activation) if activation in graph.measured else None
    for box in runner.shard_boxes(activation, bool(halos)):
        runner.forward(activation, kernel, box, [own, *halos], norm, added, out, statistics)
    return (out.tensor, None if statistics is None else statistics.result()), halos
