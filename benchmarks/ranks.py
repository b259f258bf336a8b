"""One volume across ranks of one thread each, beside our own unsplit run on one thread."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import Figures, Row, measure_together
from benchmarks.work import OURS, prepare

SIZE = (128, 64, 64)


def join(device: str, rank: int, ranks: int, store: str) -> str:
    """Enter a group of processes on this machine, and return this rank's device."""
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device != "cpu":
        torch.cuda.set_device(device := f"cuda:{rank}")
    dist.init_process_group("gloo" if device == "cpu" else "nccl", store, world_size=ranks, rank=rank)
    return device


def prepare_rank(device: str, step: str, rank: int, ranks: int, store: str) -> Callable[[], object]:
    device = join(device, rank, ranks, store)
    work = prepare(device, step, SIZE, OURS | {"num_splits": ranks, "spatial_group": dist.group.WORLD})
    dist.barrier()
    return work


def slowest_and_largest(device: str, step: str, ranks: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        calls = [(device, step, rank, ranks, Path(folder, "store").as_uri()) for rank in range(ranks)]
        figures = measure_together(prepare_rank, calls)
    return Figures(max(f.seconds for f in figures), max(f.peak for f in figures))


def run(device: str) -> Iterator[Row]:
    for step in ("reconstruct", "train"):
        whole = slowest_and_largest(device, step, 1)
        for ranks, share in ((2, 0.6), (4, 0.35)):
            if device != "cpu" and torch.cuda.device_count() < ranks:
                continue
            ours, work = slowest_and_largest(device, step, ranks), f"{step} 128×64×64 on {ranks} ranks"
            yield Row(work, "peak per rank", ours.peak / 1e6, whole.peak / 1e6, "MB", at_most=share)
            if ranks == 2:
                yield Row(work, "time", ours.seconds, whole.seconds, "s", at_most=0.6)
