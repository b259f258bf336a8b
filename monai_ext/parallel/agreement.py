"""The check that all ranks of a group are about to do the same thing, without which they would hang or mix volumes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from monai_ext.ops.norm import wide
from monai_ext.parallel.errors import RankError
from monai_ext.parallel.ranks import all_gather

_MESSAGE_BYTES = 1024
# Ranks may compute their copies of an input on different devices, so they need agree only up to rounding.
_TOLERANCE = 1e-5
_PIECES = 16


def check_settings(settings: Mapping[str, object], group: dist.ProcessGroup, device: torch.device) -> None:
    """Raise on every rank unless all pass the same `settings`."""
    messages = _gather_text(json.dumps([str(value)[:40] for value in settings.values()]), group, device)
    for name, *values in zip(settings, *map(json.loads, messages), strict=True):
        if len(set(values)) > 1:
            listing = ", ".join(f"{value} on rank {rank}" for rank, value in enumerate(values))
            raise ValueError(
                f"The ranks of spatial_group differ in {name}: {listing}. All must make the same call on the same "
                "whole volume."
            )


def check_values(x: Tensor, weights: Iterable[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
    """Raise on every rank unless all hold the same input and weights. Their shapes must be known to agree."""
    rank = _odd_rank(_plane_digests(x), group, device)
    if rank:
        raise ValueError(
            f"Ranks 0 and {rank} of spatial_group were given different volumes. Give all ranks of a group the same "
            "data and the same random augmentation: sample and seed by Layout.replica, not by rank."
        )
    # The head of each tensor is enough to notice weights that were initialised or loaded differently.
    rank = _odd_rank([_digest(weight.flatten()[:1024], [0]) for weight in weights], group, device)
    if rank:
        raise ValueError(
            f"Ranks 0 and {rank} of spatial_group hold different weights. Load the same ones, build the network "
            "from the same seed, or wrap it in DistributedDataParallel."
        )


@contextmanager
def failing_together(group: dist.ProcessGroup | None, device: torch.device) -> Iterator[None]:
    """Raise on every rank if the body raises on any. The body must not communicate."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        _gather_text(str(error).strip() or type(error).__name__, group, device)
        raise
    for rank, reason in enumerate(_gather_text("", group, device)):
        if reason:
            raise RankError(f"On rank {dist.get_global_rank(group, rank)}: {reason}")


def _gather_text(text: str, group: dist.ProcessGroup, device: torch.device) -> list[str]:
    """Every rank's text, cut to a fixed length so that one exchange will do."""
    own = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    messages = all_gather(torch.tensor(list(own), dtype=torch.uint8, device=device), group).tolist()
    return [bytes(message).decode(errors="ignore").rstrip() for message in messages]


def _plane_digests(x: Tensor) -> list[Tensor]:
    """The sums of every plane along every axis, which also tell a flipped or shifted volume from the original."""
    others = [[dim for dim in range(x.ndim) if dim != axis] for axis in range(x.ndim)]
    # In pieces, because a digest copies its input, and a memory budget has no room for that.
    return [_digest(piece, dims) for piece in x.chunk(_PIECES, 2) for dims in others]


def _digest(x: Tensor, dims: list[int]) -> Tensor:
    x, dtype = x.detach(), wide(x.dtype)
    return torch.stack([x.sum(dims, dtype=dtype), x.abs().sum(dims, dtype=dtype)]).view(2, -1)


def _odd_rank(digests: list[Tensor], group: dist.ProcessGroup, device: torch.device) -> int:
    """The first rank that differs from rank 0, or 0 if none does."""
    everyone = all_gather(torch.cat(digests, 1).to(device), group).nan_to_num()
    differs = ((everyone - everyone[0]).abs() > _TOLERANCE * everyone[0, 1]).flatten(1).any(1).tolist()
    return differs.index(True) if any(differs) else 0
