"""One large volume beside as many voxels in small ones. Both take about as long, so noise weighs on them alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.harness import Row, Work, measure_in_turns
from benchmarks.work import OURS, prepare


def prepare_several(device: str, size: Sequence[int], count: int) -> Work:
    work = prepare(device, "reconstruct", size, OURS)
    return lambda: [work() for _ in range(count)]


def run(device: str) -> Iterator[Row]:
    setups = (partial(prepare_several, device, *work) for work in (((160, 128, 128), 1), ((64, 64, 64), 10)))
    large, small = measure_in_turns(*setups, rounds=3)
    yield Row("reconstruct 160×128×128, beside ten of 64³", "time", large.seconds, small.seconds, "s", at_most=1.15)
