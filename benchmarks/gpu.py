"""The GPU back end in float16, beside MONAI's best case. `python -m tests.cuda.model` counts the same cases."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.harness import Row, measure_here
from benchmarks.work import BASELINE, OURS, compare, prepare
from monai_ext.runtime.measurement import Measurement

LARGEST, LARGE, CUBE = (512, 512, 768), (256, 256, 128), (128, 128, 128)
SECONDS_IN_16_GB = {True: 12, False: 17}  # With Triton, and without.


class Case(NamedTuple):
    """A piece of work, with the least speed-up and the largest share of MONAI's peak that it is held to."""

    step: str
    size: tuple[int, int, int]
    speed: float
    peak: float
    num_splits: int = 1
    triton: bool = True

    def __str__(self) -> str:
        splits = f", num_splits={self.num_splits}" if self.num_splits > 1 else ""
        return f"{self.step} {'×'.join(map(str, self.size))}{splits}{'' if self.triton else ', without Triton'}"


CASES = [
    Case("encode", LARGE, 2.2, 1.0),
    Case("decode", LARGE, 2.0, 0.65),
    Case("encode", LARGE, 1.7, 0.5, num_splits=4),
    Case("decode", LARGE, 1.7, 0.5, num_splits=4),
    Case("encode", LARGE, 1.7, 1.0, triton=False),
    Case("decode", LARGE, 1.3, 0.65, triton=False),
    Case("train", CUBE, 3.0, 0.35),
    Case("frozen", CUBE, 3.0, 0.4),
]
PEER: dict[str, Any] = BASELINE | {"norm_float16": True}


def measure(device: str, step: str, size: tuple[int, int, int], settings: dict[str, Any]) -> Measurement:
    """In this process, because the allocator's count of the peak doesn't depend on what ran before."""
    work = prepare(device, step, size, settings, torch.float16)
    work()  # cuDNN chooses its algorithms.
    return measure_here(work, repeats=3)


def run(device: str) -> Iterator[Row]:
    if torch.device(device).type != "cuda":
        return
    for case in CASES:
        with mock.patch.dict(os.environ, MONAI_EXT_KERNELS=str(int(case.triton))):
            ours = measure(device, case.step, case.size, OURS | {"num_splits": case.num_splits})
        try:
            yield from compare(str(case), ours, measure(device, case.step, case.size, PEER), case.speed, case.peak)
        except torch.OutOfMemoryError:
            print(
                f"| {case} | MONAI's doesn't fit on this GPU | {ours.seconds:.3f} s, {ours.peak / 1e6:.0f} MB | | | |"
            )

    budget = min(16 * 10**9, int(0.8 * torch.cuda.mem_get_info(device)[1]))
    for step, (triton, seconds) in product(("encode", "decode"), SECONDS_IN_16_GB.items()):
        with mock.patch.dict(os.environ, MONAI_EXT_KERNELS=str(int(triton))):
            ours = measure_here(prepare(device, step, LARGEST, OURS | {"max_memory": budget}, torch.float16))
        work = f"{step} 512×512×768 in {budget / 1e9:.0f} GB{'' if triton else ', without Triton'}"
        yield Row(work, "peak, beside the budget", ours.peak / 1e6, budget / 1e6, "MB", at_most=1)
        on_h100 = any(name in torch.cuda.get_device_name(device) for name in ("H100", "H200"))
        yield Row(work, "time, beside the bound for an H100", ours.seconds, seconds, "s", 1 if on_h100 else None)
