"""How the processes that `torchrun` starts are grouped: replicas that each split a volume over their ranks."""

from __future__ import annotations

import atexit
import logging
import math
import os
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_ext.parallel.agreement import failing_together
from monai_ext.parallel.errors import communicating, failure
from monai_ext.utils.torch_compat import default_store

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A replica that has finished its scans waits for the others, however long they take. A rank that dies is still noticed
# at once, because gloo sees its connections close.
_PATIENCE = timedelta(days=14)
# gloo's threads free a collective's tensors after it has returned. One that is still waiting for the interpreter's
# lock when Python shuts down aborts the process. They can't be joined while a model holds their group, so we pause.
_PARTING_SECONDS = 0.5
LEAVING_SECONDS = 3
_LEAVING_KEY = "monai_ext/leaving"


@dataclass(frozen=True)
class Layout:
    """This process's place among all of them. `init_layout` makes it; the default is a process on its own.

    Attributes:
        group: the ranks that share this rank's volumes, to be passed as `spatial_group`. None if it has them alone.
        replica: the index of that group. It is the `rank` for a `DistributedSampler`.
        num_replicas: the number of groups. It is the `num_replicas` for a `DistributedSampler`.
        shard: this rank's index within its group.
        ranks_per_volume: the size of each group.

    Example:
        >>> layout = init_layout(num_splits=2)  # Without torchrun, this process is the only replica.
        >>> layout.replica, layout.num_replicas
        (0, 1)
    """

    group: dist.ProcessGroup | None = None
    replica: int = 0
    num_replicas: int = 1
    shard: int = 0
    ranks_per_volume: int = 1
    # Python objects always travel over gloo, so that they need no device and don't meet NCCL's watchdog.
    _group_messages: dist.ProcessGroup | None = field(default=None, repr=False)
    _world_messages: dist.ProcessGroup | None = field(default=None, repr=False)

    def __deepcopy__(self, memo: dict) -> Layout:
        return self

    @property
    def is_leader(self) -> bool:
        """Whether this is the first rank of its group, the one that should write the group's results."""
        return self.shard == 0

    @property
    def is_main(self) -> bool:
        """Whether this is the first rank of all."""
        return self.is_leader and self.replica == 0

    def share(self, items: Iterable[T]) -> list[T]:
        """The items that fall to this replica."""
        return list(items)[self.replica :: self.num_replicas]

    def from_leader(self, value: T) -> T:
        """The leader's `value`, on every rank of the group. All of them must call this."""
        if self._group_messages is None:
            return value
        box = [value]
        with communicating():
            dist.broadcast_object_list(box, group=self._group_messages, group_src=0)
        return box[0]

    def collect(self, value: T) -> list[T]:
        """The `value` of every rank of every group, in rank order. All of them must call this."""
        return _gather(value, self._world_messages)

    def together(self) -> AbstractContextManager[None]:
        """Make the ranks of the group succeed or fail as one. The body must not communicate.

        Raises:
            RankError: if the body succeeded here but raised on another rank.
        """
        return failing_together(self._group_messages, torch.device("cpu"))


def _gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    with communicating():
        dist.all_gather_object(values, value, group=group)
    return values


def _group_size(num_splits: int, ranks_per_volume: int | None, world: int) -> int:
    if ranks_per_volume is None:
        return math.gcd(max(num_splits, 1), world)
    if not isinstance(ranks_per_volume, int) or ranks_per_volume < 1 or world % ranks_per_volume:
        raise ValueError(
            f"ranks_per_volume is {ranks_per_volume!r}, but it must divide the number of processes, {world}. "
            "Change it, or start that many with torchrun --nproc-per-node."
        )
    if ranks_per_volume > max(num_splits, 1):
        raise ValueError(
            f"ranks_per_volume is {ranks_per_volume}, but num_splits is {num_splits}, which leaves ranks without a "
            f"slab. Raise num_splits to at least {ranks_per_volume}."
        )
    return ranks_per_volume


def _let_gloo_finish() -> None:
    time.sleep(_PARTING_SECONDS)


def _leave() -> None:
    """Destroy the groups at exit, but only if every rank has come here in good order.

    Over NCCL, destroying a group is a collective. After a failure it can hang, and the other ranks would then wait for
    this one. If it just exits, they see its connections close.
    """
    # Python sets `last_value` for an exception that nothing has caught.
    if not dist.is_initialized() or failure.is_set() or hasattr(sys, "last_value"):
        return
    # An exit status can't be seen from here, so a rank that has failed is known by the others not leaving with it.
    store = default_store()
    deadline = time.monotonic() + LEAVING_SECONDS
    with suppress(RuntimeError):  # The store has gone with the rank that held it.
        store.add(_LEAVING_KEY, 1)
        while store.add(_LEAVING_KEY, 0) < dist.get_world_size():
            if time.monotonic() > deadline:
                store.add(_LEAVING_KEY, -1)  # Those who come later must not count on this rank.
                return
            time.sleep(0.02)
        dist.destroy_process_group()


def init_layout(num_splits: int = 1, ranks_per_volume: int | None = None, device: torch.device | str = "cpu") -> Layout:
    """Join the processes that `torchrun` started, and group neighbouring ranks to share volumes.

    Every rank must call this, with the same numbers. Without `torchrun` it returns the layout of a single process.

    Args:
        num_splits: the network's `num_splits`.
        ranks_per_volume: the size of a group. By default, `gcd(num_splits, number of processes)`.
        device: this rank's device. Unless `torch.distributed` is already set up, it selects NCCL or gloo.
    """
    device = torch.device(device)
    joined = dist.is_available() and dist.is_initialized()
    world = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    size = _group_size(num_splits, ranks_per_volume, world)
    if world == 1:
        return Layout()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if not joined:
        dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
        atexit.register(_leave)
    atexit.unregister(_let_gloo_finish)  # Once is enough.
    atexit.register(_let_gloo_finish)

    world_messages = dist.new_group(backend="gloo", timeout=_PATIENCE)
    sizes = _gather(size, world_messages)
    if len(set(sizes)) > 1:
        raise ValueError(f"The ranks ask for groups of {sizes}. Give all the same num_splits and ranks_per_volume.")
    group = group_messages = None
    if size > 1:
        group, _ = dist.new_subgroups(size)
        group_messages, _ = dist.new_subgroups(size, backend="gloo", timeout=_PATIENCE)
    replica, shard = divmod(dist.get_rank(), size)
    layout = Layout(group, replica, world // size, shard, size, group_messages, world_messages)
    if layout.is_main:
        logger.info(
            f"Layout: {world} ranks over {dist.get_backend()}, as {layout.num_replicas} × {size} "
            f"(volumes at a time × ranks per volume), num_splits={num_splits}"
        )
    return layout
