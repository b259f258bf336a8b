"""One large volume beside as many voxels in small ones. Both take about as long, so noise weighs on them alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from benchmarks.harness import Row, measure
from benchmarks.work import OURS, prepare


def prepare_several(device: str, size: Sequence[int], count: int) -> Callable[[], object]:
    work = prepare(device, "reconstruct", size, OURS)
    return lambda: [work() for _ in range(count)]


def run(device: str) -> Iterator[Row]:
    large = measure(prepare_several, device, (160, 128, 128), 1)
    small = measure(prepare_several, device, (64, 64, 64), 10)
    yield Row("reconstruct 160×128×128, beside ten of 64³", "time", large.seconds, small.seconds, "s", at_most=1.15)
