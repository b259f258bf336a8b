"""The GPU back end beside MONAI's best case under `torch.compile`, whose first call takes minutes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from benchmarks.denoiser import DEFAULT, Case, measure_on_a_gpu
from benchmarks.gpu import LARGE, PEER, measure
from benchmarks.harness import Row
from benchmarks.work import OURS, compare


def compiled_peer(**settings: Any) -> torch.nn.Module:
    vae = PEER["network"](**settings)
    for part in (vae.encoder, vae.decoder):
        part.compile(dynamic=False)
    return vae


def run(device: str) -> Iterator[Row]:
    if torch.device(device).type != "cuda":
        return
    for step in ("encode", "decode"):
        ours, peer = (measure(device, step, LARGE, who) for who in (OURS, PEER | {"network": compiled_peer}))
        yield from compare(f"{step} 256×256×128, beside MONAI compiled", ours, peer)
    for size, step in product((DEFAULT, (128, 128, 32)), ("sample", "train")):
        torch.compiler.reset()
        case = Case(step, size, None, None)
        ours, peer = (measure_on_a_gpu(device, case, is_ours, compiles=not is_ours) for is_ours in (True, False))
        yield from compare(f"denoiser, {case}, beside MONAI compiled", ours, peer)
