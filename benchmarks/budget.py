"""`max_memory` beside the baseline, which has no budget, and the estimator beside what it predicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.harness import Figures, Row, measure
from benchmarks.work import BASELINE, MAISI, OURS, input_shape, prepare
from monai_ext.networks import AutoencoderKlMaisi


def within(device: str, step: str, size: Sequence[int], budget: int | None) -> tuple[Figures, list[Row]]:
    ours = measure(prepare, device, step, size, OURS | {"max_memory": budget})
    vae = AutoencoderKlMaisi(**MAISI, max_memory=budget).to(device)
    estimate = vae.estimate_memory(input_shape(step, size), step)  # type: ignore[arg-type]
    work = f"{step} {'×'.join(map(str, size))}" + (f" in {budget // 10**6} MB" if budget else "")
    rows = [Row(work, "estimate, beside the peak", estimate.peak / 1e6, ours.peak / 1e6, "MB", at_most=1.15)]
    if budget:
        rows.append(Row(work, "peak, beside the budget", ours.peak / 1e6, budget / 1e6, "MB", at_most=1))
    return ours, rows


def run(device: str) -> Iterator[Row]:
    for step in ("encode", "decode"):
        ours, rows = within(device, step, (128, 128, 128), 512 * 10**6)
        peer = measure(prepare, device, step, (128, 128, 128), BASELINE)
        yield from rows
        yield Row(rows[0].work, "time, beside the baseline", ours.seconds, peer.seconds, "s", at_most=1.25)

        large, rows = within(device, step, (256, 256, 128), 3 * 10**9)
        yield from rows
        yield Row(rows[0].work, "time, beside 128³ in 512 MB", large.seconds, ours.seconds, "s")
        yield from within(device, step, (96, 96, 96), None)[1]
