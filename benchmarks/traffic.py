"""What two ranks send, counted from a real run. The peer is one plane of the image, so the ratio scales to any size."""

from __future__ import annotations

import math
import multiprocessing
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from benchmarks.harness import Row
from benchmarks.ranks import SIZE, join
from benchmarks.work import MAISI, OURS, prepare

STEPS = ("encode", "decode", "train")
# The tensors that each call hands over for sending.
PAYLOADS: dict[str, Callable[..., list]] = {
    "batch_isend_irecv": lambda messages: [message.tensor for message in messages if message.op is dist.isend],
    "all_gather": lambda parts, tensor, group: [tensor],
    "all_reduce": lambda tensor, group: [tensor],
    "broadcast": lambda tensor, group, group_src: [tensor] if group_src == group.rank() else [],
}


def count(device: str, rank: int, store: str) -> Counter:
    device, counts = join(device, rank, 2, store), Counter[tuple[str, str, str]]()
    for step in STEPS:
        work = prepare(device, step, SIZE, OURS | {"num_splits": 2, "spatial_group": dist.group.WORLD})
        with ExitStack() as stack:
            for name in PAYLOADS:
                stack.enter_context(mock.patch.object(dist, name, counting(name, step, counts)))
            work()
    return counts


def counting(name: str, step: str, counts: Counter) -> Callable:
    original, kind = getattr(dist, name), "halos" if name == "batch_isend_irecv" else "collectives"

    def call(*args: Any, **kwargs: Any) -> Any:
        for tensor in PAYLOADS[name](*args, **kwargs):
            counts.update({(step, kind, "messages"): 1, (step, kind, "bytes"): tensor.nbytes})
        return original(*args, **kwargs)

    return call


def run(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        counts = sum(pool.map(count, [device] * 2, range(2), [Path(folder, "store").as_uri()] * 2), Counter())
    seam = math.prod(SIZE) // SIZE[MAISI["dim_split"]]
    for step in STEPS:
        for kind in ("halos", "collectives"):
            work = f"{step} 128×64×64: {counts[step, kind, 'messages']} messages for {kind}"
            yield Row(work, "sent by both ranks", counts[step, kind, "bytes"] / 1e6, 4 * seam / 1e6, "MB")
