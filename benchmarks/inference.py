"""Encoding and decoding on one device, beside MONAI's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import beside_openvino
from benchmarks.harness import Row, measure_in_turns
from benchmarks.work import BASELINE, OURS, beside_peers, compare, prepare, side_by_side
from monai_ext.utils.hardware import cpu_flags

_TARGETS = [
    ("encode", (96, 96, 96), 4.0, 0.55),
    ("decode", (96, 96, 96), 4.5, 0.55),
    ("encode", (76, 116, 84), 3.5, 0.6),
    ("decode", (76, 116, 84), 4.0, 0.6),
]


def run(device: str) -> Iterator[Row]:
    for step, size, speed, peak in _TARGETS:
        yield from beside_peers(device, step, size, speed, peak)

    yield from beside_openvino.run(device)

    if device == "cpu":  # Each of them has a thread for every core.
        setup = partial(prepare, device, "encode", (64,) * 3, OURS)
        two, one = measure_in_turns([setup, setup], setup, rounds=5)
        yield Row("encode 64³ twice at once, beside once", "time", two.seconds, one.seconds, "s", at_most=2.5)

    # Where bfloat16 is only emulated, the baseline is so slow that the ratio would mean nothing.
    if device != "cpu" or "avx512_bf16" in (cpu_flags() or ()):
        for step, speed in (("encode", 1.7), ("decode", 2.3)):
            ours, peer = side_by_side(device, step, (96,) * 3, OURS, BASELINE, rounds=5, autocast=torch.bfloat16)
            yield from compare(f"{step} 96³, bfloat16", ours, peer, speed)

    for length, rounds in ((8, 21), (16, 11), (32, 5)):
        ours, peer = side_by_side(device, "reconstruct", (length,) * 3, OURS, BASELINE, rounds=rounds)
        yield Row(f"reconstruct {length}³", "time", ours.seconds * 1e3, peer.seconds * 1e3, "ms", at_least=1)
