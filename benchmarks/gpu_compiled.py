"""The GPU back end beside MONAI's best case under `torch.compile`, whose first call takes minutes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu import LARGE, PEER, measure
from benchmarks.harness import Row
from benchmarks.work import OURS, compare


def compiled_peer(**settings: Any) -> torch.nn.Module:
    vae = PEER["network"](**settings)
    for part in (vae.encoder, vae.decoder):
        part.compile(dynamic=False)
    return vae


def run(device: str) -> Iterator[Row]:
    for step in ("encode", "decode") if torch.device(device).type == "cuda" else ():
        ours, peer = (measure(device, step, LARGE, who) for who in (OURS, PEER | {"network": compiled_peer}))
        yield from compare(f"{step} 256×256×128, beside MONAI compiled", ours, peer)
