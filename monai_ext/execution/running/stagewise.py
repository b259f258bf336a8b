"""Running a graph one whole stage after another, without a plan. Gradients and single blocks go this way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from monai_ext.execution.running.attention import attend
from monai_ext.execution.running.autograd import DifferentiableStages
from monai_ext.execution.running.boxes import GraphRunner
from monai_ext.execution.running.stages import Value, run_stages
from monai_ext.execution.running.tape import run_taped
from monai_ext.ops.backend import Kernel
from monai_ext.ops.memory import is_channels_last
from monai_ext.ops.stage import Weights
from monai_ext.utils.torch_compat import without_autocast

# One autograd function for a whole block saves the host's time, but holds the result's gradient until it ends.
_JOINED_BYTES = 1 << 26


def run_stagewise(
    runner: GraphRunner,
    weights: Sequence[Weights],
    x: Tensor,
    *,
    with_gradients: bool,
    kernels: Sequence[Kernel | None] | None = None,
    segments: Sequence[tuple[int, bool]] = (),
) -> Tensor:
    """The output of the runner's graph, for this rank's shard `x` of its input.

    Args:
        runner: this process.
        weights: of each node.
        x: the graph's input.
        with_gradients: whether autograd records the stages.
        kernels: of each node, if they have been prepared already. Only for use without gradients.
        segments: for each of the graph's blocks, its number of nodes and whether it is checkpointed.
    """
    graph = runner.graph
    if x.dtype != runner.backend.dtype or not is_channels_last(x):  # Once, instead of for each box that reads it.
        x = runner.backend.empty(x.shape).copy_(x)

    def compute(activations: range, x: Tensor, moments: Tensor | None, residual: Tensor | None) -> Any:
        parameters = [*chain(*weights[activations.start - 1 : activations.stop - 1])]
        if with_gradients:
            return DifferentiableStages.apply(runner, activations, moments, residual, x, *parameters)
        if kernels is not None:
            return run_stages(runner, activations, [x, moments, residual], parameters, kernels)
        work = partial(run_stages, runner, activations)
        return run_taped(runner, activations, work, [x, moments, residual], parameters)

    def run_segment(activations: range, x: Tensor, moments: Tensor | None) -> Value:
        with without_autocast():  # The back end has autocast's type already.
            is_small = graph.elements(activations[-1]) * runner.backend.dtype.itemsize < _JOINED_BYTES
            if all(map(runner.steps.__contains__, activations)) and (is_small or not with_gradients):
                return compute(activations, x, moments, None)
            values = {activations.start - 1: (x, moments)}
            for activation in activations:
                node = graph.node(activation)
                residual = None if node.residual is None or node.residual == node.input else values[node.residual][0]
                if activation in runner.steps:
                    values[activation] = compute(range(activation, activation + 1), *values[node.input], residual)
                else:
                    values[activation] = attend(runner, activation, values[node.input][0], residual), None
                for source in graph.freed_after[activation]:
                    del values[source]
        return values[activations[-1]]

    value: Value = x, None
    first = 1
    for length, is_checkpointed in segments or [(graph.output, False)]:
        activations = range(first, first + length)
        if is_checkpointed:
            value = checkpoint(run_segment, activations, *value, use_reentrant=False, preserve_rng_state=False)
        else:
            value = run_segment(activations, *value)
        first += length
    return value[0]
