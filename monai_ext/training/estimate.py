"""Saying what a training will do, and roughly how long that takes."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import torch

# Each level of a U-shaped network has more weights, and an eighth of the voxels to apply them to.
_WORK_PER_LEVEL = 3.5
_OPERATIONS = 6  # a multiplication and an addition, forwards and twice backwards
_SHARE_OF_PEAK = 0.45
_CPU_SHARE_OF_PEAK = 1.1  # Winograd's convolution leaves most of the operations out.
_PROBE_SECONDS = 2e-3


def describe_training(
    title: str, network: torch.nn.Module, sizes: Sequence[Any], batch_size: int, steps: int, device: torch.device
) -> str:
    """A line about so many steps of an autoencoder, a denoiser or a ControlNet on examples of these sizes."""
    weights = sum(parameter.numel() for parameter in network.parameters())
    channels = getattr(network, "block_out_channels", None)
    levels = len(channels) if channels else int(getattr(network, "downsampling", 1)).bit_length()
    voxels = fmean(map(math.prod, sizes)) * batch_size * steps
    operations = _OPERATIONS * weights / _WORK_PER_LEVEL ** (levels - 1) * voxels
    share = _CPU_SHARE_OF_PEAK if device.type == "cpu" else _SHARE_OF_PEAK
    minutes = operations / (share * _operations_per_second(device)) / 60
    size = sorted(sizes, key=math.prod)[len(sizes) // 2]
    duration = f"{minutes / 60:,.0f} hours" if minutes > 120 else f"{math.ceil(minutes)} min"
    return (
        f"Plan for the {title}: {weights / 1e6:.2g} M weights in {levels} levels, {steps:,} steps of {batch_size} × "
        f"{'×'.join(map(str, size))} voxels. That takes roughly {duration} on {device}."
    )


@cache
def _operations_per_second(device: torch.device) -> float:
    """The best of a few matrix products, which grow until they take long enough to be timed."""
    for length in (128, 256, 512, 1024, 2048, 4096):
        matrix = torch.ones(length, length, dtype=torch.float16 if device.type == "cuda" else None, device=device)
        best = math.inf
        for _ in range(4):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = min(best, time.perf_counter() - start)
        if best > _PROBE_SECONDS:
            break
    return 2 * length**3 / best
