"""One stage, forward and backward, box by box.

Only the stage's input and output exist at full size. The normalised, activated and upsampled values live for one box,
and the backward pass computes them again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle

import torch
from torch import Tensor

from monai_ext.ops.geometry import crop_like, region, size_of
from monai_ext.ops.kernels import Kernel, arithmetic, choose_kernel
from monai_ext.ops.memory import Buffer, empty
from monai_ext.ops.norm import Normaliser, box_moments_, merge_moments, wide, widest
from monai_ext.parallel.plan import Plan
from monai_ext.parallel.ranks import Halos, all_gather
from monai_ext.parallel.stage import Operands, Stage
from monai_ext.parallel.tiling import Box


class Sweep:
    """The state of one stage on this rank's share of one volume.

    Args:
        plan: how the volume is laid out.
        stage: what to compute.
        operands: the tensors to compute it from.
        halos: the neighbours' planes of `operands.x`.
        moments: the norm's statistics, if they are known already.
    """

    def __init__(
        self, plan: Plan, stage: Stage, operands: Operands, halos: Halos, moments: Tensor | None = None
    ) -> None:
        self.plan, self.stage, self.operands, self.halos, self.moments = plan, stage, operands, halos, moments
        x = operands.x
        self.out_shape = operands.output_shape(stage.kind)
        self.tiling = plan.tiling(stage.kind, x.shape, self.out_shape[1], (halos[0] is not None, halos[1] is not None))
        self.work = Buffer(wide(plan.dtype), plan.device)
        self.norm = None
        if operands.norm_weight is not None and operands.norm_bias is not None:
            self.moments = self._measure() if moments is None else moments
            self.norm = Normaliser(
                self.moments, operands.norm_weight, operands.norm_bias, stage.eps, stage.silu, wide(plan.dtype), x.ndim
            )

    def forward(self, may_overwrite: bool) -> Tensor:
        plan, x, residual = self.plan, self.operands.x, self.operands.residual
        spare = self.stage.spare if may_overwrite else None
        if spare == "x" and plan.parks(x.shape):  # The delay below would keep three slabs of it in memory.
            spare = None
        if self.stage.final:
            out = torch.empty(self.out_shape, dtype=plan.dtype, device=plan.device)
        else:
            out = getattr(self.operands, spare) if spare else plan.empty(self.out_shape)
        # A result that replaces the input waits until its last neighbour has read the halo.
        delay = self.tiling.reach if out is x else 0
        staged = delay > 0 or out is residual or out.device != plan.device
        slots = self._slots(max(delay, 1) if staged else 0)
        waiting: deque[tuple[Tensor, Tensor]] = deque()
        kernel = self._kernel()
        for box in plan.walk(self.tiling):
            window = self._load(box)
            if waiting and len(waiting) == delay:
                Tensor.copy_(*waiting.popleft())
            place = region(out, box.out)
            result = crop_like(next(slots), place) if staged else place
            kernel.forward(window, box.borders, result)
            if residual is not None:
                result.add_(region(residual, box.out).to(plan.device))
            if delay:
                waiting.append((place, result))
            elif staged:
                place.copy_(result)
        for place, result in waiting:
            place.copy_(result)
        return out

    def backward(self, grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the operands for which `needs` is true. Those of weights are summed over the ranks."""
        ranks = self.plan.ranks
        for_x, for_weight, for_bias, for_norm_weight, for_norm_bias, _ = needs
        for_input = for_x or for_norm_weight or for_norm_bias
        grad_x, grad_weight, grad_bias = self._conv_backward(grad, for_input, for_weight, for_bias)
        if ranks is not None:
            grad_weight, grad_bias = (None if part is None else ranks.sum(part) for part in (grad_weight, grad_bias))
        grad_norm_weight = grad_norm_bias = None
        if self.norm is not None and grad_x is not None:
            grad_norm_bias, grad_norm_weight = self._norm_backward_(self.norm, grad_x, for_x)
        grads = (grad_x, grad_weight, grad_bias, grad_norm_weight, grad_norm_bias, grad)
        return [part if need else None for part, need in zip(grads, needs, strict=True)]

    def _conv_backward(
        self, grad: Tensor, for_input: bool, for_weight: bool, for_bias: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradient of the convolution's input, and this rank's part of those of its weight and bias."""
        plan, x = self.plan, self.operands.x
        grad_x = empty(x.shape, x.dtype, plan.device).zero_() if for_input else None
        before, after = (None if halo is None else torch.zeros_like(halo) for halo in self.halos)
        grad_bias = torch.zeros(grad.shape[1], dtype=widest(plan.device), device=plan.device) if for_bias else None
        kernel, buffer = self._kernel(), Buffer(wide(plan.dtype), plan.device)
        for box in plan.walk(self.tiling):
            part = region(grad, box.out)
            part = buffer.volume(part.shape).copy_(part)
            if grad_bias is not None:
                grad_bias += part.flatten(2).sum((0, 2))
            if for_input or for_weight:
                window = self._load(box) if for_weight else self._window(box)
                grad_window = kernel.backward(window, box.borders, part, for_input=for_input, for_weight=for_weight)
                if grad_x is not None and grad_window is not None:
                    for piece, place in self._pieces(grad_x, (before, after), box, grad_window):
                        piece.add_(place)
        if plan.ranks is not None and grad_x is not None:
            plan.ranks.return_halos_(grad_x, (before, after), self.stage.kind.halo)
        return grad_x, kernel.weight_grad() if for_weight else None, grad_bias

    def _norm_backward_(self, norm: Normaliser, grad: Tensor, for_x: bool) -> Tensor:
        """Take `grad` back through the norm in place, and return the gradients of its bias and its weight."""
        x, plan = self.operands.x, self.plan
        parts = [(region(x, box.out), region(grad, box.out)) for box in plan.walk(self.tiling)]
        sums = torch.zeros(2, *x.shape[:2], dtype=widest(plan.device), device=plan.device)
        for part, grad_part in parts:
            sums += norm.backward_sums_(part, grad_part, self.work.volume(part.shape))
        if plan.ranks is not None:
            sums = plan.ranks.sum(sums)
        terms = norm.backward_terms(sums)
        for part, grad_part in parts if for_x else ():
            norm.backward_(part, grad_part, terms, self.work.volume(part.shape))
        return sums.sum(1)

    def _measure(self) -> Tensor:
        """The moments of each group over the whole volume. A stage with a norm keeps the size, so its boxes tile x."""
        x, plan = self.operands.x, self.plan
        moments = torch.empty(3, len(self.tiling), *x.shape[:2], dtype=widest(plan.device), device=plan.device)
        for index, box in enumerate(plan.walk(self.tiling)):
            part = region(x, box.out)
            box_moments_(self.work.volume(part.shape).copy_(part), moments[:, index])
        moments = merge_moments(merge_moments(moments, 1).unflatten(2, (self.stage.groups, -1)), 3)
        if plan.ranks is not None:
            moments = merge_moments(all_gather(moments, plan.ranks.group).movedim(0, 1), 1)
        return moments

    def _kernel(self) -> Kernel:
        kind, dtype = self.stage.kind, arithmetic(self.plan.dtype, self.plan.device)
        kernel = choose_kernel(kind, self.operands.x.shape[1], self.out_shape, dtype, self.plan.device)
        return kernel(kind, self.operands.weight, self.operands.bias, dtype)

    def _slots(self, count: int) -> Iterator[Tensor]:
        """Room for `count` results, to be used in turn."""
        batch, channels = self.out_shape[:2]
        room = empty([count * batch, channels, *self.tiling.largest[0]], self.plan.dtype, self.plan.device)
        return cycle(room.split(batch))

    def _window(self, box: Box) -> Tensor:
        return self.work.volume([*self.operands.x.shape[:2], *map(size_of, box.window)])

    def _load(self, box: Box) -> Tensor:
        """The convolution's input for one box."""
        window = self._window(box)
        for piece, place in self._pieces(self.operands.x, self.halos, box, window):
            if self.norm is None:
                place.copy_(piece)
            else:
                self.norm.forward(piece.to(self.plan.device), place)
        return window

    def _pieces(self, share: Tensor, halos: Halos, box: Box, window: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The parts of a share and its halos that a box reads, each with its place in `window`."""
        dim, axis = self.plan.dim, self.plan.dim + 2
        wanted = box.window[dim]
        for source, first in ((halos[0], -1), (share, 0), (halos[1], share.shape[axis])):
            if source is None:
                continue
            start, stop = max(wanted.start, first), min(wanted.stop, first + source.shape[axis])
            if start < stop:
                planes = (*box.window[:dim], slice(start - first, stop - first), *box.window[dim + 1 :])
                yield region(source, planes), window.narrow(axis, start - wanted.start, stop - start)
