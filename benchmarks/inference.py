"""Encoding and decoding on one device, beside MONAI's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.harness import Row
from benchmarks.work import BASELINE, OURS, compare, side_by_side
from monai_ext.utils.hardware import cpu_flags


def run(device: str) -> Iterator[Row]:
    for step, speed in (("encode", 2.2), ("decode", 3.0)):
        ours, peer = side_by_side(device, step, (96,) * 3, OURS, BASELINE, rounds=5)
        yield from compare(f"{step} 96³", ours, peer, speed, 0.7)

    # Where bfloat16 is only emulated, the baseline is so slow that the ratio would mean nothing.
    if device != "cpu" or "avx512_bf16" in (cpu_flags() or ()):
        for step, speed in (("encode", 1.7), ("decode", 2.3)):
            ours, peer = side_by_side(device, step, (96,) * 3, OURS, BASELINE, rounds=5, autocast=torch.bfloat16)
            yield from compare(f"{step} 96³, bfloat16", ours, peer, speed)

    for length, rounds in ((8, 21), (16, 11), (32, 5)):
        ours, peer = side_by_side(device, "reconstruct", (length,) * 3, OURS, BASELINE, rounds=rounds)
        yield Row(f"reconstruct {length}³", "time", ours.seconds * 1e3, peer.seconds * 1e3, "ms", at_least=1)
