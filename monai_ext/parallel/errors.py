"""What a rank raises when the fault lies with another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


class RankError(RuntimeError):
    """Another rank of the group failed, and this one gives up the same piece of work. The group can go on."""


@contextmanager
def communicating() -> Iterator[None]:
    """Explain a failed exchange, which backends report in terms of sockets. The group can't go on after it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise dist.DistError(
            f"Rank {dist.get_rank()} lost contact with another rank, which has probably died or run out of memory. "
            f"Look for that rank's own error. ({error})"
        ) from error
