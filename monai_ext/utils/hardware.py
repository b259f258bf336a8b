"""The processor's instruction sets, and how much memory this process could still take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

# For versions 2 and 1 of control groups: the folder, the limit, the usage, and the prefix of the statistics.
_CGROUPS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@cache
def cpu_flags() -> frozenset[str] | None:
    """The instruction sets of this processor, or None where the system doesn't list them."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return None
    return frozenset(flag for line in lines if line.startswith(("flags", "Features")) for flag in line.split())


def free_memory(device: torch.device, root: Path = Path("/")) -> int | None:
    """Bytes, or None for other devices than CPU and CUDA. The processes that `torchrun` started share the host's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    free = min([psutil.virtual_memory().available, *_left_in_cgroups(root)])
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """What is left of the limit of each container or job that this process is in. psutil doesn't know of these."""
    groups = {Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        for mount, limit, usage, prefix in _CGROUPS:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, KeyError, ValueError):  # Not this version, or the limit is "max".
                stat = _table(folder / "memory.stat")
                page_cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + page_cache


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether a device ran out of memory. When cuDNN gets no work space, PyTorch reports it in other words."""
    signs = ("unable to find an engine", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
