"""Stages under autograd. Each keeps only its input, and computes the norm and SiLU again on the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from monai_ext.execution.running.boxes import Chunk, GraphRunner
from monai_ext.execution.running.stages import FIELDS, Record, grouped, run_stages
from monai_ext.execution.running.tape import run_taped
from monai_ext.ops.geometry import Region, voxels
from monai_ext.ops.memory import is_channels_last, reuses_pages
from monai_ext.ops.norm import Norm, finish_norm_backward, wide, widest
from monai_ext.ops.stage import Weights, reference
from monai_ext.parallel.halos import return_halos_
from monai_ext.utils.torch_compat import is_batched, take_saved_tensors, without_autocast


class DifferentiableStages(torch.autograd.Function):
    """`run_stages`, with the fields of each stage's `Weights` as its last arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        runner: GraphRunner,
        activations: range,
        moments: Tensor | None,
        residual: Tensor | None,
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        work = partial(_forward, runner, activations)
        out, moments, regions, *kept = run_taped(
            runner, ("forward", activations), work, [x, moments, residual], parameters
        )
        kept[len(activations)] = x  # Not an alias, which gradients of gradients couldn't follow.
        ctx.runner = runner
        ctx.activations = activations
        ctx.regions = regions
        ctx.reuses_pages = reuses_pages.get()
        ctx.save_for_backward(*parameters, *kept)
        ctx.set_materialize_grads(False)
        if moments is not None:
            ctx.mark_non_differentiable(moments)
        return out, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        runner, activations = ctx.runner, ctx.activations
        needs = ctx.needs_input_grad[4:]
        volumes = take_saved_tensors(ctx)
        small = volumes[: (FIELDS + 1) * len(activations)]
        del volumes[: len(small)]
        with without_autocast():
            if torch.is_grad_enabled() or is_batched(grad):
                tensors = volumes[0], *small[: -len(activations)]
                grads = _backward_by_autograd(runner, activations, tensors, grad, needs)
            else:
                volumes.append(grad)
                work = partial(_backward, runner, activations, ctx.regions, needs)
                context = copy_context()
                context.run(reuses_pages.set, ctx.reuses_pages)
                grads = context.run(run_taped, runner, (activations, needs), work, volumes, small)
        return None, None, None, grad if ctx.needs_input_grad[3] else None, *grads


def _forward(runner: GraphRunner, activations: range, inputs: list[Any], parameters: Sequence[Any]) -> list[Any]:
    """The result and its moments, the regions of each stage's halos, each norm's factors, and the volumes to keep."""
    records: list[Record] = []
    value = run_stages(runner, activations, inputs, parameters, None, records)
    regions = [[halo.region for halo in halos] for _, _, halos in records]
    factors = [None if norm is None else norm.factors for _, norm, _ in records]
    volumes = [volume for x, _, halos in records for volume in (x, *[halo.tensor for halo in halos])]
    return [*value, regions, *factors, *volumes]


def _backward_by_autograd(
    runner: GraphRunner, activations: range, tensors: Sequence[Tensor | None], grad: Tensor, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Differentiate the reference, for gradients that will be differentiated again or that come in a batch."""
    if runner.ranks is not None:
        raise RuntimeError("create_graph=True and is_grads_batched=True don't work with a spatial_group.")
    create_graph = torch.is_grad_enabled()
    dtype = runner.backend.dtype
    with torch.enable_grad():
        # Views, or a weight that an earlier block used too would get that block's gradient here as well.
        inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        values: dict[int | None, Tensor] = {runner.steps[activations.start].source: inputs[0]}
        for activation, weights in zip(activations, grouped(inputs[1:]), strict=True):
            stage, source, residual, *_ = runner.steps[activation]
            out = reference(stage, values[source].to(wide(dtype)), weights, values.get(residual)).to(dtype)
            values[activation] = out
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph) if wanted else ())
    return [next(grads) if need else None for need in needs]


def _backward(
    runner: GraphRunner,
    activations: range,
    regions: Sequence[list[Region]],
    needs: Sequence[bool],
    volumes: list[Tensor],
    small: Sequence[Any],
) -> list[Tensor | None]:
    """The gradients of the first stage's input and of all weights.

    `volumes` has what `_forward` kept and then the result's gradient. `small` has the weights and then the factors.
    """
    weights = grouped(small[: -len(activations)])
    factors = small[-len(activations) :]
    start = runner.steps[activations.start].source
    needs_of = grouped(needs[1:])
    wanted: set[int | None] = {start} if needs[0] else set()
    for activation, own in zip(activations, needs_of, strict=True):
        step = runner.steps[activation]
        if any(own) or step.source in wanted or step.residual in wanted:
            wanted.add(activation)

    grads: dict[Any, Tensor] = {activations[-1]: volumes.pop()}
    found: list[Sequence[Tensor | None]] = [Weights()] * len(activations)
    for index in reversed(range(len(activations))):
        activation = activations[index]
        stage, source, residual, borders, *_ = runner.steps[activation]
        norm = None if factors[index] is None else Norm(factors[index], stage.silu)
        halos = [Chunk(volumes.pop(), region) for region in regions[index][::-1]][::-1]
        x = volumes.pop()
        if activation not in grads:
            continue
        grad = grads.pop(activation)
        if residual in wanted:
            grads[residual] = grads[residual] + grad if residual in grads else grad
        for_x = source in wanted
        if not (for_x or any(needs_of[index])):
            continue
        backward = _backward_in_boxes if borders is None else _backward_whole
        grad, *found[index] = backward(runner, activation, x, halos, weights[index], norm, grad, for_x, needs_of[index])
        if for_x:
            grads[source] = grad.add_(grads[source]) if source in grads else grad
    return [grads.get(start), *chain(*found)]


def _backward_whole(
    runner: GraphRunner,
    activation: int,
    x: Tensor,
    halos: list[Chunk],
    weights: Weights,
    norm: Norm | None,
    grad: Tensor,
    for_x: bool,
    needs: Weights,
) -> list[Any]:
    """`_backward_in_boxes` for a stage that is one box, so that nothing is cut or joined."""
    backend = runner.backend
    stage, _, _, borders, *_ = runner.steps[activation]
    assert borders is not None
    if grad.dtype != backend.dtype or not is_channels_last(grad):
        grad = backend.empty(grad.shape).copy_(grad)
    grads: list[Any] = [None] * (1 + FIELDS)
    kernel = runner.kernel(activation, weights)
    if not (for_x or any(needs[2:])):
        kernel.backward_weights(x, borders, norm, grad)
        grads[1:3] = kernel.weight_gradients()
        return grads
    if needs.weight or needs.bias:
        grads[:3] = kernel.backward_whole(x, borders, norm, grad)
    else:
        grads[0] = kernel.backward_input(grad, borders, x.shape, None)
    del kernel
    if norm is not None:
        grads[3:5] = backend.norm_backward_whole_(x, grads[0], norm, stage.groups)
    if needs.embedding:
        grads[5] = grads[0].sum(list(range(2, x.ndim)), dtype=wide(backend.dtype))
    return grads


def _backward_in_boxes(
    runner: GraphRunner,
    activation: int,
    x: Tensor,
    halos: list[Chunk],
    weights: Weights,
    norm: Norm | None,
    grad: Tensor,
    for_x: bool,
    needs: Weights,
) -> list[Any]:
    """The gradients of a stage's input and of its weights. The latter are summed over the ranks."""
    graph = runner.graph
    backend = runner.backend
    ranks = runner.ranks
    source = graph.node(activation).input
    for_conv = needs.weight or needs.bias
    for_input = bool(for_x or needs.embedding)  # The embedding's gradient is the sum of the input's.
    for_norm = needs.norm_weight or needs.norm_bias
    own = Chunk(x, runner.shards[source])
    grad_out = Chunk(grad, runner.shards[activation])
    boxes = runner.shard_boxes(activation, bool(halos))
    footprints = [runner.footprint(activation, box) for box in boxes]

    grad_parts: list[Chunk] = []
    if for_input or for_norm:
        grad_parts = [runner.zeros(source, part.region) for part in (own, *halos)]
    kernel = runner.kernel(activation, weights)
    for box, (footprint, borders) in zip(boxes, footprints, strict=True):
        piece = runner.read([grad_out], box)
        shape = runner.shape(source, footprint)
        if for_conv:
            kernel.backward_weights(runner.read([own, *halos], footprint), borders, norm, piece)
        if grad_parts and own.common(footprint) == footprint:
            kernel.backward_input(piece, borders, shape, grad_parts[0].view(footprint))
        elif grad_parts:
            result = Chunk(kernel.backward_input(piece, borders, shape, None), footprint)
            for part in grad_parts:
                common = part.common(footprint)
                if voxels(common):
                    part.view(common).add_(result.view(common))

    grads: dict[str, Tensor | None] = {}
    if for_conv:
        sums = (
            kernel.weight_gradients() if boxes else [torch.zeros_like(part) for part in weights[:2] if part is not None]
        )
        grads["weight"], grads["bias"] = (
            sums if ranks is None else [ranks.sum(part.to(wide(backend.dtype))) for part in sums]
        )
    del kernel
    if ranks is not None and grad_parts:
        returned = [part.tensor for part in grad_parts[1:]]
        return_halos_(ranks, grad_parts[0].tensor, returned, graph.all_edges[source], graph.read_planes(activation))
    if norm is not None and grad_parts:
        grads["norm_weight"], grads["norm_bias"] = _norm_backward_(
            runner, activation, norm, own, grad_parts[0], for_input
        )
    if needs.embedding:
        total = grad_parts[0].tensor.sum(list(range(2, x.ndim)), dtype=wide(backend.dtype))
        grads["embedding"] = total if ranks is None else ranks.sum(total)
    return [grad_parts[0].tensor if grad_parts else None, *Weights(**grads)]


def _norm_backward_(
    runner: GraphRunner, activation: int, norm: Norm, x: Chunk, grad: Chunk, for_input: bool
) -> list[Tensor | None]:
    """Take `grad` back through SiLU and the norm in place, and return the gradients of the norm's weight and bias."""
    graph = runner.graph
    backend = runner.backend
    boxes = runner.shard_boxes(activation, of_input=True)
    parts = [backend.norm_sums_(runner.read([x], box), grad.view(box), norm) for box in boxes]
    groups = graph.stage(activation).groups
    if groups:
        count = math.prod(graph.shapes[graph.node(activation).input][2:])
        sums = sum(parts, norm.scale.new_zeros((2, *norm.scale.shape), dtype=widest(backend.device)))
        sums = sums if runner.ranks is None else runner.ranks.sum(sums)
        grad_weight, grad_bias, offset, slope = finish_norm_backward(norm, groups, count, sums)
    else:
        offset = slope = torch.zeros_like(norm.scale)
    for box in boxes if for_input else ():
        backend.norm_backward_(runner.read([x], box), grad.view(box), norm, offset, slope)
    return [grad_weight, grad_bias] if groups else [None, None]
