"""The collectives with which the ranks of a group share one volume.

Each call is made by every rank of the group, in the same order, on contiguous tensors on the group's device. That is
what both gloo and NCCL ask for. *Edges* say where along an axis each rank's shard starts, and where the last one ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from monai_ext.ops.geometry import cut
from monai_ext.parallel.errors import communicating


def shard_edges(length: int, ranks: int, stride: int) -> tuple[int, ...]:
    """The edges of even shards.

    Shards start at multiples of `stride`, the network's downsampling, so that they tile every level. The planes that
    downsampling drops go with the last shard. If the axis is too short, the last ranks get nothing.
    """
    starts = [planes.start for planes in cut(range(length - length % stride), ranks, stride)]
    return *starts, *[length] * (ranks + 1 - len(starts))


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `tensor`, stacked."""
    parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(group.size())]
    with communicating():
        dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.stack(parts)


def broadcast_(tensor: Tensor, source: int, group: dist.ProcessGroup) -> Tensor:
    """Overwrite a contiguous `tensor` with that of the group's rank `source`."""
    with communicating():
        dist.broadcast(tensor, group=group, group_src=source)
    return tensor


def with_one_gradient(weight: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`weight`, for work that every rank repeats. All ranks get the first rank's gradient.

    cuDNN's weight gradients need not be deterministic, so each rank's own would let the weights drift apart.
    """
    return _WithAdjoint.apply(weight, lambda x: x.view_as(x), lambda grad: broadcast_(_copy(grad), 0, group))


@dataclass(frozen=True)
class Ranks:
    """A group whose ranks hold consecutive shards of a volume.

    A rank with an empty shard runs the network like the others, on tensors without planes.

    Attributes:
        group: the process group.
        axis: the tensor dimension along which the volume is shared.
        device: where this rank computes.
    """

    group: dist.ProcessGroup
    axis: int
    device: torch.device

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's `tensor`, which may be overwritten."""
        tensor = tensor.contiguous()
        with communicating():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def scatter(self, whole: Tensor, edges: Sequence[int]) -> Tensor:
        """This rank's shard of the input, which all ranks hold whole."""
        return _WithAdjoint.apply(whole, partial(self._own, edges), partial(self._join, edges))

    def gather(self, shard: Tensor, edges: Sequence[int], *, partial_grads: bool = False) -> Tensor:
        """The whole of a volume, on every rank.

        Args:
            shard: this rank's part, at any level of the network.
            edges: of the shards at that level.
            partial_grads: whether the ranks go on to do different work with it, so that their gradients must be
                summed. Otherwise all do the same, and each has the whole gradient already.
        """

        def adjoint(grad: Tensor) -> Tensor:
            return self._own(edges, self.sum(_copy(grad)) if partial_grads else grad)

        return _WithAdjoint.apply(shard, partial(self._join, edges), adjoint)

    def _own(self, edges: Sequence[int], whole: Tensor) -> Tensor:
        start, stop = edges[self.group.rank() :][:2]
        return whole.narrow(self.axis, start, stop - start)

    def _join(self, edges: Sequence[int], shard: Tensor) -> Tensor:
        # One broadcast for each shard: they differ in size, and only one is in flight beside the whole.
        shape = [edges[-1] if dim == self.axis else length for dim, length in enumerate(shard.shape)]
        whole = torch.empty(shape, dtype=shard.dtype, device=self.device)
        for rank, (start, stop) in enumerate(pairwise(edges)):
            if stop > start:
                place = whole.narrow(self.axis, start, stop - start)
                part = (shard.to(self.device) if rank == self.group.rank() else place).contiguous()
                place.copy_(broadcast_(part, rank, self.group))
        return whole


def _copy(grad: Tensor) -> Tensor:
    """Collectives overwrite their tensor, and autograd may still need the one that it gave."""
    return grad.clone(memory_format=torch.contiguous_format)


class _WithAdjoint(torch.autograd.Function):
    """`function(x)`, whose gradient goes back through `adjoint`. Autograd can't follow an exchange by itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable, adjoint: Callable) -> Tensor:
        ctx.adjoint = adjoint
        return function(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None
