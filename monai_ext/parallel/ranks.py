"""Everything that the ranks of a group send each other while they run one volume.

Each call is made by every rank of the group, in the same order, on contiguous tensors on the group's device. That is
what both gloo and NCCL ask for.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from monai_ext.ops.geometry import cut, size_of
from monai_ext.parallel.errors import communicating

Halos = tuple[Tensor | None, Tensor | None]
"""The planes just before and just after a share, where there are any."""


def deal(length: int, ranks: int, grain: int) -> list[int]:
    """The number of planes in each rank's share.

    Shares start at multiples of `grain`, the network's downsampling, so that they tile every level. The planes that
    downsampling drops go with the last share. If the axis is too short, the last ranks get nothing.
    """
    shares = [size_of(planes) for planes in cut(length - length % grain, ranks, grain)]
    shares[-1] += length % grain
    return shares + [0] * (ranks - len(shares))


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


@dataclass(frozen=True)
class Ranks:
    """A group whose ranks hold consecutive shares of a volume.

    A rank with an empty share runs the network like the others, on tensors without planes.

    Attributes:
        group: the process group.
        axis: the tensor dimension along which the volume is shared.
        shares: the number of planes that each rank has of the input.
        device: where this rank computes.
    """

    group: dist.ProcessGroup
    axis: int
    shares: Sequence[int]
    device: torch.device

    def fetch_halos(self, x: Tensor, halo: tuple[int, int]) -> Halos:
        """The neighbours' planes that a convolution with this halo reads."""
        first, last = self._edges(x)
        # This rank's first plane is the halo *after* the share before it.
        return self._exchange(x, (first if halo[1] else None, last if halo[0] else None), halo)

    def return_halos_(self, grad: Tensor, halo_grads: Halos, halo: tuple[int, int]) -> None:
        """The adjoint of `fetch_halos`: send the halos' gradients home, and add the ones that arrive to `grad`."""
        for edge, plane in zip(self._edges(grad), self._exchange(grad, halo_grads, halo[::-1]), strict=True):
            if edge is not None and plane is not None:
                edge.add_(plane)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's `tensor`, which may be overwritten."""
        tensor = tensor.contiguous()
        with communicating():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's share of the input, which all ranks hold whole."""
        return _Scatter.apply(whole, self)

    def gather(self, share: Tensor, *, partial_grads: bool = False) -> Tensor:
        """The whole of a volume, on every rank.

        Args:
            share: this rank's part, at any level of the network.
            partial_grads: whether the ranks go on to do different work with it, so that their gradients must be
                summed. Otherwise all do the same, and each has the whole gradient already.
        """
        shares = all_gather(torch.tensor([share.shape[self.axis]], device=self.device), self.group)[:, 0].tolist()
        return _Gather.apply(share, self, shares, partial_grads)

    def _edges(self, x: Tensor) -> Halos:
        if x.shape[self.axis] == 0:
            return None, None
        return x.narrow(self.axis, 0, 1), x.narrow(self.axis, -1, 1)

    def _exchange(self, x: Tensor, sends: Halos, receives: tuple[int, int]) -> Halos:
        """Send planes to the ranks before and after this one, and receive planes like those of `x` from them."""
        rank = self.group.rank()
        shape = [1 if dim == self.axis else length for dim, length in enumerate(x.shape)]
        halos: list[Tensor | None] = [None, None]
        messages = []
        for side, peer in enumerate((rank - 1, rank + 1)):
            if not (0 <= peer < len(self.shares) and self.shares[peer] and self.shares[rank]):
                continue
            if (plane := sends[side]) is not None:
                outgoing = plane.to(self.device).movedim(1, -1).contiguous()
                messages.append(dist.P2POp(dist.isend, outgoing, group=self.group, group_peer=peer))
            if receives[side]:
                incoming = torch.empty(shape[0], *shape[2:], shape[1], dtype=x.dtype, device=self.device)
                messages.append(dist.P2POp(dist.irecv, incoming, group=self.group, group_peer=peer))
                halos[side] = incoming.movedim(-1, 1)
        # As one batch, so that NCCL doesn't deadlock on two neighbours that both send first. It may leave ranks out
        # because the group's first call is always a collective, and it must be made on the current device.
        with communicating(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            for request in dist.batch_isend_irecv(messages) if messages else ():
                request.wait()
        return halos[0], halos[1]

    def _own(self, whole: Tensor, shares: Sequence[int]) -> Tensor:
        rank = self.group.rank()
        return whole.narrow(self.axis, sum(shares[:rank]), shares[rank])

    def _join(self, share: Tensor, shares: Sequence[int]) -> Tensor:
        # One broadcast for each share: they differ in size, and only one is in flight beside the whole.
        shape = [sum(shares) if dim == self.axis else length for dim, length in enumerate(share.shape)]
        whole = torch.empty(shape, dtype=share.dtype, device=self.device)
        for rank, (length, end) in enumerate(zip(shares, accumulate(shares), strict=True)):
            if length:
                place = whole.narrow(self.axis, end - length, length)
                part = (share.to(self.device) if rank == self.group.rank() else place).contiguous()
                place.copy_(broadcast_(part, rank, self.group))
        return whole


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks._own(whole, ranks.shares)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks._join(grad, ctx.ranks.shares), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, ranks: Ranks, shares: Sequence[int], partial_grads: bool) -> Tensor:
        ctx.ranks, ctx.shares, ctx.partial_grads = ranks, shares, partial_grads
        return ranks._join(share, shares)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.partial_grads:
            grad = ctx.ranks.sum(grad.clone(memory_format=torch.contiguous_format))
        return ctx.ranks._own(grad, ctx.shares), None, None, None
