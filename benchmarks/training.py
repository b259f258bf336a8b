"""A training step of the autoencoder, beside MONAI's."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.work import BASELINE, OURS, compare, side_by_side


def run(device: str) -> Iterator[Row]:
    for name, on, speed, peak in (("training", False, 1.6, None), ("checkpointed", True, 1.0, 1 / 3)):
        settings = (who | {"use_checkpointing": on} for who in (OURS, BASELINE))
        ours, peer = side_by_side(device, "train", (64, 64, 64), *settings)
        yield from compare(f"{name} step 64³", ours, peer, speed, peak)
