"""Nodes as one opaque operator, so that `torch.compile` keeps their speed at any size of volume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monai_ext.execution.graph import Attention, Node
from monai_ext.execution.planning.planner import PlanRequest, plan_pass
from monai_ext.execution.progress import Progress
from monai_ext.execution.running.boxes import runner_for
from monai_ext.execution.running.inference import Inference, Schedule
from monai_ext.execution.running.offload import Store
from monai_ext.execution.running.stages import grouped
from monai_ext.execution.running.stagewise import run_stagewise
from monai_ext.ops.geometry import Conv
from monai_ext.ops.select import choose_backend
from monai_ext.ops.stage import Stage, Weights

# An operator takes only tensors, numbers and text. So each node goes in as a word, some integers and one float.
_ATTENTION = "attention"


def run_compiled(
    nodes: Sequence[Node], weights: Sequence[Weights], x: Tensor, dtype: torch.dtype, slabs: int, *, planned: bool
) -> Tensor:
    """Inference on one device, without a memory budget: by a plan if `planned` is set, otherwise stage by stage."""
    words = []
    integers = []
    floats = []
    for operation, source, residual in nodes:
        integers += [source, -1 if residual is None else residual, operation.out_channels]
        if isinstance(operation, Attention):
            words.append(_ATTENTION)
            floats.append(operation.scale)
        else:
            conv = operation.conv
            words.append(conv.resampling)
            integers += [operation.in_channels, operation.groups, int(operation.silu)]
            integers += [conv.kernel, conv.stride, *conv.padding, int(conv.transposed)]
            floats.append(operation.eps)
    tensors = [tensor for own in weights for tensor in own]
    return _run(x, tensors, ",".join(words), integers, floats, dtype, slabs, planned)


def _nodes(words: str, integers: list[int], floats: list[float]) -> tuple[Node, ...]:
    remaining = map(int, integers)

    def take(count: int) -> list[int]:
        return [next(remaining) for _ in range(count)]

    nodes = []
    word: Any
    for word, number in zip(words.split(","), floats, strict=True):
        source, residual, outputs = take(3)
        operation: Stage | Attention
        if word == _ATTENTION:
            operation = Attention(outputs, number)
        else:
            inputs, groups, silu, kernel, stride, before, after, transposed = take(8)
            conv = Conv(kernel, stride, (before, after), bool(transposed), word)
            operation = Stage(conv, inputs, outputs, groups, number, bool(silu))
        nodes.append(Node(operation, source, None if residual < 0 else residual))
    return tuple(nodes)


@torch.library.custom_op("monai_ext::run_nodes", mutates_args=())
def _run(
    x: Tensor,
    tensors: list[Tensor | None],
    words: str,
    integers: list[int],
    floats: list[float],
    dtype: torch.dtype,
    slabs: int,
    planned: bool,
) -> Tensor:
    weights = grouped(tensors)
    backend = choose_backend(dtype, x.device, x.ndim - 2).backend
    runner = runner_for(_nodes(words, integers, floats), x.shape, backend, slabs, True)
    if not planned:
        return run_stagewise(runner, weights, x, with_gradients=False).contiguous()
    request = PlanRequest((runner.graph,), backend, slabs)
    plan = plan_pass(request)
    assert plan is not None
    schedule = Schedule(plan.loops[0], request.axis, Store(0, x.device, request.axis, None))
    return Inference(runner, weights, schedule).run(x, Progress()).contiguous()


@_run.register_fake
def _empty_result(
    x: Tensor, tensors: Any, words: str, integers: list[int], floats: list[float], dtype: torch.dtype, *_: Any
) -> Tensor:
    shapes = [tuple(x.shape)]
    for node in _nodes(words, integers, floats):
        shapes.append(node.operation.output_shape(shapes[node.input]))
    return x.new_empty(shapes[-1], dtype=dtype)
