"""Training steps of the MAISI denoiser: with checkpointing or without, and from the cache or encoding on the fly."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import l1_loss

from benchmarks.harness import Row, measure_in_turns
from benchmarks.work import MAISI, compare
from monai_ext.data import LatentDataset, OnTheFlyDataset
from monai_ext.data.io.nifti import write_nifti
from monai_ext.diffusion.definitions import MAISI_DENOISER, define, define_scheduler
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi, enable_gradient_checkpointing
from monai_ext.workflows import Runtime, encode


def run(device: str) -> Iterator[Row]:
    setups = [partial(_step_on_noise, device, on) for on in (True, False)]
    ours, without, modules = measure_in_turns(*setups, partial(_step_of_modules, device), rounds=2)
    work = "denoiser step 4×64×64×32, checkpointed"
    yield Row(f"{work} beside not", "time", ours.seconds, without.seconds, "s", at_most=1.35)
    yield Row(f"{work} beside not", "peak", ours.peak / 1e6, without.peak / 1e6, "MB")
    yield Row(f"{work} beside MONAI's modules", "peak", ours.peak / 1e6, modules.peak / 1e6, "MB", at_most=0.5)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        voxels = np.random.default_rng(0).integers(-1000, 1000, (128, 128, 128), np.int16)
        write_nifti(folder / "scan.nii.gz", voxels, np.eye(4))
        AutoencoderKlMaisi(**MAISI).save_pretrained(folder / "autoencoder")
        runtime = Runtime(device=device)
        encode(folder / "scan.nii.gz", folder / "autoencoder", folder / "cache", modality="ct", runtime=runtime)
        ours, peer = measure_in_turns(*(partial(_step_on_scan, device, folder, cached) for cached in (True, False)))
    yield from compare("step on a 128³ scan, from the cache beside encoding on the fly", ours, peer)


def _step_on_noise(device: str, checkpointed: bool) -> Callable[[], None]:
    return partial(_prepare(Runtime(device=device), checkpointed), _noise(64, 64, 32))


def _step_of_modules(device: str) -> Callable[[], None]:
    with mock.patch("monai_ext.diffusion.definitions._ACCELERATED", ()):
        return _step_on_noise(device, checkpointed=False)


def _step_on_scan(device: str, folder: Path, cached: bool) -> Callable[[], None]:
    runtime = Runtime(device=device)
    step = _prepare(runtime, checkpointed=False)
    if cached:
        latents: Any = LatentDataset(folder / "cache", scale=False)
    else:
        encoder = partial(runtime.encode, runtime.load(folder / "autoencoder"))
        encoder(torch.rand(1, 1, 16, 16, 16))
        latents = OnTheFlyDataset(folder / "scan.nii.gz", encoder, modality="ct", scale=False)
    return lambda: step(latents[0])


def _prepare(runtime: Runtime, checkpointed: bool) -> Callable[[dict[str, Any]], None]:
    """A whole step with Adam. Its peak counts the gradients, but not Adam's state, which the warm-up made."""
    torch.manual_seed(0)
    model = DiffusionModel(define("denoiser", MAISI_DENOISER), define_scheduler("rflow"), runtime.device)
    if checkpointed:
        enable_gradient_checkpointing(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def step(item: dict[str, Any]) -> None:
        l1_loss(*model(item["image"][None], model.conditions([item]))).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(_noise(16, 8, 8))
    return step


def _noise(*size: int) -> dict[str, Any]:
    return {"image": torch.randn(4, *size), "spacing": [1.0, 1.0, 1.0], "modality": "ct"}
