"""What the network's layers call to have their work done under a plan."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.parallel.plan import Plan
from monai_ext.parallel.ranks import Halos
from monai_ext.parallel.stage import Operands, Stage
from monai_ext.parallel.sweep import Sweep


class Runner:
    """Runs the two kinds of step that look beyond a voxel, on this rank's share of a volume."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def stage(self, stage: Stage, operands: Operands) -> Tensor:
        with torch.autocast(self.plan.device.type, enabled=False):  # The plan has autocast's precision already.
            if operands.need_grad:
                return _Differentiable.apply(self.plan, stage, *operands)
            with torch.no_grad():
                return _start(self.plan, stage, operands).forward(may_overwrite=True)

    def attend(self, qkv: Tensor, scale: float, residual: Tensor | None = None) -> Tensor:
        """Attention of this share's queries to the whole volume. `qkv` has the three side by side in its channels."""
        qkv = qkv.to(self.plan.device)
        channels = qkv.shape[1] // 3
        query, context = qkv[:, :channels], qkv[:, channels:]
        if self.plan.ranks is not None:
            context = self.plan.ranks.gather(context, partial_grads=True)
        q, k, v = [x.movedim(1, -1).flatten(1, -2).contiguous()[:, None] for x in (query, *context.chunk(2, 1))]
        count = q.shape[2]
        if count == 0:  # Without a query PyTorch cuts the graph, and this rank would miss the backward exchanges.
            q = F.pad(q, (0, 0, 0, 1))
        out = F.scaled_dot_product_attention(q, k, v, scale=scale)[:, 0, :count].mT.unflatten(2, query.shape[2:])
        return out if residual is None else out + residual.to(out.device)


def _start(plan: Plan, stage: Stage, operands: Operands) -> Sweep:
    halos: Halos = (None, None) if plan.ranks is None else plan.ranks.fetch_halos(operands.x, stage.kind.halo)
    return Sweep(plan, stage, operands, halos)


class _Differentiable(torch.autograd.Function):
    """A stage that keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, stage: Stage, *tensors: Any) -> Tensor:
        sweep = _start(plan, stage, Operands(*tensors))
        ctx.plan, ctx.stage = plan, stage
        ctx.save_for_backward(*tensors[:-1], *sweep.halos, sweep.moments)  # The residual's value isn't needed.
        return sweep.forward(may_overwrite=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, before, after, moments = ctx.saved_tensors
        plan, operands, needs = ctx.plan, Operands(*tensors), ctx.needs_input_grad[2:]
        with torch.autocast(plan.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return None, None, *Sweep(plan, ctx.stage, operands, (before, after), moments).backward(grad, needs)
            # The caller asked for create_graph, for a gradient penalty or the like.
            if plan.ranks is not None:
                raise RuntimeError("Gradients of gradients (create_graph=True) don't work with a spatial_group.")
            wanted = [tensor for tensor, need in zip(tensors, needs, strict=False) if need]
            out = ctx.stage.plain(operands, plan.dtype)
            grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True) if wanted else ())
            return None, None, *(next(grads) if need else None for need in needs[:-1]), grad if needs[-1] else None
