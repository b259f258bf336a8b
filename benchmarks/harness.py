"""Measures pieces of work side by side, each in a fresh process."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch

from monai_ext.ops.memory import release_spare_pages
from monai_ext.runtime.measurement import Measurement, measure_call

Work = Callable[[], object]
Setup = Callable[[], Work]

_WORK: list[Work] = []  # What this process has been set up to do.


@dataclass(frozen=True)
class InCheckout:
    """A contender whose process imports the package and the benchmarks from another checkout."""

    folder: str
    setup: Setup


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
        ours, peer = (
            f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"
            for value in (self.ours, self.peer)
        )
        return (
            f"| {self.work} | {self.quantity} | {ours} | {peer} | {ratio} | {target}{'' if self.met else ' MISSED'} |"
        )


def measure_here(work: Work, repeats: int = 1) -> Measurement:
    """The shortest time and the first peak: of the GPU if one is in use, otherwise of the resident set."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    figures = [measure_call(work, device) for _ in range(repeats)]
    return Measurement(min(each.seconds for each in figures), figures[0].peak)


def _set_up(setup: Setup) -> None:
    _WORK.append(setup())
    release_spare_pages()  # Those of the warm-up would be missing from the peak.


def _take_turn() -> Measurement:
    return measure_here(_WORK[0])


def measure_in_turns(*contenders: Setup | list[Setup] | InCheckout, rounds: int = 1) -> list[Measurement]:
    """Set each contender up in a fresh process, and let them take turns, so that a busy spell slows them all alike.

    A list stands for processes that work at the same time. The slowest and the largest of them count.

    Returns:
        For each contender, the median time of the rounds and the peak of the first.
    """
    with ExitStack() as stack:
        teams = []
        for contender in contenders:
            path = sys.path
            if isinstance(contender, InCheckout):
                path, contender = [contender.folder, *path], contender.setup
            setups = contender if isinstance(contender, list) else [contender]
            team = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in setups]
            with mock.patch("sys.path", path):  # A process starts with its first job, and takes this path over.
                futures = [process.submit(_set_up, setup) for process, setup in zip(team, setups, strict=True)]
            for future in futures:
                future.result()
            teams.append(team)
        turns = [[_take_turns_together(team) for team in teams] for _ in range(rounds)]
    return [Measurement(median(turn.seconds for turn in own), own[0].peak) for own in zip(*turns, strict=True)]


def _take_turns_together(team: list[ProcessPoolExecutor]) -> Measurement:
    figures = [future.result() for future in [process.submit(_take_turn) for process in team]]
    return Measurement(max(f.seconds for f in figures), max(f.peak for f in figures))


def measure(setup: Callable[..., Work], *args: Any) -> Measurement:
    """In a fresh process, let `setup(*args)` build and warm up, then measure the function that it returns."""
    return measure_in_turns(partial(setup, *args))[0]
