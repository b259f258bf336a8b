"""A training step of the autoencoder, beside MONAI's."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.work import BASELINE, OURS, beside_peers, compare, side_by_side


def run(device: str) -> Iterator[Row]:
    yield from beside_peers(device, "train", (64, 64, 64), 5.0, 0.3)

    settings = (who | {"use_checkpointing": True} for who in (OURS, BASELINE))
    ours, peer = side_by_side(device, "train", (64, 64, 64), *settings)
    yield from compare("train 64³, checkpointed", ours, peer, 1.0, 1 / 3)
