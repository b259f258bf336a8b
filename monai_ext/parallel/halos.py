"""Halos: the planes that a rank reads from the shards of other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from monai_ext.ops.geometry import overlap
from monai_ext.parallel.errors import communicating
from monai_ext.parallel.ranks import Ranks

Halo = tuple[range, Tensor]
"""A range of planes of the whole volume, and their values."""


def fetch_halos(ranks: Ranks, shard: Tensor, edges: Sequence[int], wanted: Sequence[range]) -> list[Halo]:
    """The planes that this rank wants from the others, in their order. `wanted` has every rank's range of planes."""
    lent, borrowed = _routes(ranks, edges, wanted)
    start = edges[ranks.group.rank()]
    sends = {peer: shard.narrow(ranks.axis, planes.start - start, len(planes)) for peer, planes in lent.items()}
    return list(zip(borrowed.values(), _exchange(ranks, shard, sends, borrowed), strict=True))


def return_halos_(
    ranks: Ranks, grad: Tensor, halos: Sequence[Tensor], edges: Sequence[int], wanted: Sequence[range]
) -> None:
    """The adjoint of `fetch_halos`: send the halos' gradients home, and add the ones that arrive to `grad`."""
    lent, borrowed = _routes(ranks, edges, wanted)
    arrived = _exchange(ranks, grad, dict(zip(borrowed, halos, strict=True)), lent)
    for planes, values in zip(lent.values(), arrived, strict=True):
        grad.narrow(ranks.axis, planes.start - edges[ranks.group.rank()], len(planes)).add_(values)


def _routes(ranks: Ranks, edges: Sequence[int], wanted: Sequence[range]) -> tuple[dict[int, range], dict[int, range]]:
    """The planes that each other rank wants from this one, and those that this one wants from each other."""
    rank = ranks.group.rank()
    shards = [range(*pair) for pair in pairwise(edges)]
    peers = [peer for peer in range(len(shards)) if peer != rank]
    lent = {peer: planes for peer in peers if (planes := overlap(wanted[peer], shards[rank]))}
    borrowed = {peer: planes for peer in peers if (planes := overlap(wanted[rank], shards[peer]))}
    return lent, borrowed


def _exchange(ranks: Ranks, like: Tensor, sends: dict[int, Tensor], receives: dict[int, range]) -> list[Tensor]:
    group = ranks.group
    device = ranks.device
    messages = []
    received = []
    for peer, values in sends.items():
        outgoing = values.movedim(1, -1).contiguous().to(device)
        messages.append(dist.P2POp(dist.isend, outgoing, group=group, group_peer=peer))
    for peer, planes in receives.items():
        shape = [len(planes) if dim == ranks.axis else length for dim, length in enumerate(like.shape)]
        incoming = torch.empty(shape[0], *shape[2:], shape[1], dtype=like.dtype, device=device)
        messages.append(dist.P2POp(dist.irecv, incoming, group=group, group_peer=peer))
        received.append(incoming.movedim(-1, 1))
    # As one batch, so that NCCL doesn't deadlock on two neighbours that both send first. It may leave ranks out
    # because the group's first call is always a collective, and it must be made on the current device.
    with communicating(), torch.cuda.device(device.index if device.type == "cuda" else -1):
        for request in dist.batch_isend_irecv(messages) if messages else ():
            request.wait()
    return received
