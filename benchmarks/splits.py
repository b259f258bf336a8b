"""`num_splits` on one device, beside MONAI's network with and without its own split, and beside our fast path."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row, measure
from benchmarks.work import BASELINE, OURS, compare, prepare


def run(device: str) -> Iterator[Row]:
    split, size = {"num_splits": 8}, (128, 128, 64)
    ours = measure(prepare, device, "decode", size, OURS | split)
    for name, peer, share in (("the baseline", BASELINE, 0.55), ("MONAI's 8", BASELINE | split, 1), ("our 1", OURS, 1)):
        figures = measure(prepare, device, "decode", size, peer)
        yield from compare(f"decode to 128×128×64 in 8 splits, beside {name}", ours, figures, peak=share)
