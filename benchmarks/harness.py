"""Measures one piece of work in a fresh process."""

from __future__ import annotations

import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from monai_ext.ops.memory import trim_heap


class Figures(NamedTuple):
    """The shortest time of the repeats, and the bytes that the first of them added to the peak."""

    seconds: float
    peak: int


@dataclass(frozen=True)
class Row:
    """One figure beside its peer's. The target bounds ours/peer (`at_most`) or peer/ours (`at_least`)."""

    work: str
    quantity: str
    ours: float
    peer: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        if self.at_least is not None:
            return self.peer / self.ours >= self.at_least
        return self.at_most is None or self.ours / self.peer <= self.at_most

    def __str__(self) -> str:
        if self.at_least is not None:
            ratio, target = f"{self.peer / self.ours:.2f}× as fast", f"≥ {self.at_least:.3g}×"
        else:
            ratio, target = f"{self.ours / self.peer:.3f}", "" if self.at_most is None else f"≤ {self.at_most:.3g}"
        ours, peer = (f"{value:,.{0 if value >= 100 else 2}f} {self.unit}" for value in (self.ours, self.peer))
        return (
            f"| {self.work} | {self.quantity} | {ours} | {peer} | {ratio} | {target}{'' if self.met else ' MISSED'} |"
        )


def _resident(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def measure_here(work: Callable[[], object], repeats: int = 1) -> Figures:
    """Measure in this process: the GPU's memory if one is in use, otherwise the resident set. That needs Linux."""
    gc.collect()
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        trim_heap()  # Or the work would get what the warm-up freed for nothing.
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
    times, peaks = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        peaks.append((torch.cuda.max_memory_allocated() if on_gpu else _resident("VmHWM")) - before)
    return Figures(min(times), peaks[0])


def _set_up_and_measure(setup: Callable[..., Callable[[], object]], args: tuple, repeats: int) -> Figures:
    return measure_here(setup(*args), repeats)


def measure_together(setup: Callable[..., Callable[[], object]], calls: list[tuple], repeats: int = 1) -> list[Figures]:
    """As `measure`, in one process for each tuple of arguments, all at the same time."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_set_up_and_measure, setup, args, repeats) for args in calls]
        return [future.result() for future in futures]


def measure(setup: Callable[..., Callable[[], object]], *args: Any, repeats: int = 1) -> Figures:
    """In a fresh process, let `setup(*args)` build and warm up, then measure the function that it returns."""
    return measure_together(setup, [args], repeats)[0]
