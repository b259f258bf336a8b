"""Encoding and decoding on one device, beside MONAI's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.harness import Row, measure
from benchmarks.work import BASELINE, OURS, compare, prepare
from monai_ext.ops.kernels import cpu_flags


def run(device: str) -> Iterator[Row]:
    for step, speed in (("encode", 2.2), ("decode", 3.0)):
        ours, peer = (measure(prepare, device, step, (96,) * 3, who, repeats=3) for who in (OURS, BASELINE))
        yield from compare(f"{step} 96³", ours, peer, speed, 0.7)

    # Where bfloat16 is only emulated, the baseline is so slow that the ratio would mean nothing.
    if device != "cpu" or "avx512_bf16" in (cpu_flags() or ()):
        for step, speed in (("encode", 1.7), ("decode", 2.3)):
            ours, peer = (measure(prepare, device, step, (96,) * 3, who, torch.bfloat16) for who in (OURS, BASELINE))
            yield from compare(f"{step} 96³, bfloat16", ours, peer, speed)

    for length, repeats in ((8, 20), (16, 10), (32, 3)):
        ours, peer = (
            measure(prepare, device, "reconstruct", (length,) * 3, w, repeats=repeats) for w in (OURS, BASELINE)
        )
        yield Row(f"reconstruct {length}³", "time", ours.seconds * 1e3, peer.seconds * 1e3, "ms", at_least=1)
