"""`max_memory` beside the baseline, which has no budget, and the estimator beside what it predicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.harness import Row, measure
from benchmarks.work import BASELINE, MAISI, OURS, input_shape, prepare
from monai_ext.networks import AutoencoderKlMaisi


def within(device: str, step: str, size: Sequence[int], budget: int | None, beside_peer: bool) -> Iterator[Row]:
    ours = measure(prepare, device, step, size, OURS | {"max_memory": budget})
    vae = AutoencoderKlMaisi(**MAISI, max_memory=budget).to(device)
    estimate = vae.estimate_memory(input_shape(step, size), step)  # type: ignore[arg-type]
    work = f"{step} {'×'.join(map(str, size))}" + (f" in {budget // 10**6} MB" if budget else "")
    yield Row(work, "estimate, beside the peak", estimate.peak / 1e6, ours.peak / 1e6, "MB", at_most=1.15)
    if budget:
        yield Row(work, "peak, beside the budget", ours.peak / 1e6, budget / 1e6, "MB", at_most=1)
        yield Row(work, "scratch, beside the budget", estimate.scratch / 1e6, budget / 1e6, "MB", at_most=0)
    if beside_peer:
        peer = measure(prepare, device, step, size, BASELINE)
        yield Row(work, "time, beside the baseline", ours.seconds, peer.seconds, "s", at_most=1.25)


def run(device: str) -> Iterator[Row]:
    for step in ("encode", "decode"):
        yield from within(device, step, (128, 128, 128), 512 * 10**6, beside_peer=True)
        yield from within(device, step, (150, 90, 70), 330 * 10**6, beside_peer=False)
        yield from within(device, step, (96, 96, 96), None, beside_peer=False)
