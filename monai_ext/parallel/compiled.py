"""A stage as one opaque operator, so that `torch.compile` keeps its speed and needn't know the volume's size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from monai_ext.ops.geometry import ConvKind
from monai_ext.ops.memory import channels_last, strides_of
from monai_ext.parallel.plan import Plan
from monai_ext.parallel.runner import Runner
from monai_ext.parallel.stage import Operands, Stage


class CompiledRunner(Runner):
    """For inference on one device, without a memory budget."""

    def stage(self, stage: Stage, operands: Operands) -> Tensor:
        plan = self.plan
        settings = (stage.kind.value, stage.final, plan.dtype, stage.groups, stage.eps, stage.silu)
        return _stage(*operands, *settings, plan.dim, plan.slabs, plan.shrink)


@torch.library.custom_op("monai_ext::stage", mutates_args=())
def _stage(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    kind: str,
    final: bool,
    dtype: torch.dtype,
    groups: int,
    eps: float,
    silu: bool,
    dim: int,
    slabs: int,
    shrink: int,
) -> Tensor:
    stage = Stage(ConvKind(kind), groups, eps, silu, final=final)
    runner = Runner(Plan(dtype, x.device, dim, slabs, shrink=shrink))
    with torch.no_grad():
        return runner.stage(stage, Operands(x, weight, bias, norm_weight, norm_bias, residual))


@_stage.register_fake
def _empty_result(*arguments: Any) -> Tensor:
    operands, (kind, final, dtype) = Operands(*arguments[:6]), arguments[6:9]
    shape = operands.output_shape(ConvKind(kind))
    order = range(len(shape)) if final else channels_last(len(shape))
    return operands.x.new_empty_strided(shape, strides_of(shape, order), dtype=dtype)
