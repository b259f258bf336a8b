"""The network's share of a whole step of `train diffusion`, which also loads, adds noise, checks and optimises."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from ignite.engine import Engine, Events

from benchmarks.denoiser import SMALL_DENOISER
from benchmarks.harness import Row
from monai_ext.data import Preprocessing
from monai_ext.data.io.nifti import write_nifti
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import Runtime, encode, train_diffusion

# The work, its scan's size, its steps, and the training's settings.
_CASES: list[tuple[str, tuple[int, ...], int, dict[str, Any]]] = [
    ("the small denoiser, 8×4×20×20×20", (80, 80, 80), 8, {"denoiser": SMALL_DENOISER, "batch_size": 8}),
    ("the published denoiser, 1×4×64×64×32", (256, 256, 128), 3, {}),
]


def run(device: str) -> Iterator[Row]:
    for work, size, steps, settings in _CASES if device == "cpu" else ():  # A GPU's work isn't done when a call ends.
        with tempfile.TemporaryDirectory() as name:
            _encode_noise(Path(name), size)
            whole, network = _time_steps(Path(name), steps, settings)
        yield Row(work, "a whole step, beside its network", whole, network, "s", at_most=1.25)


def _encode_noise(folder: Path, size: tuple[int, ...]) -> None:
    write_nifti(folder / "scan.nii", np.random.default_rng(0).integers(-1000, 1000, size, np.int16), np.eye(4))
    AutoencoderKlMaisi(3, 1, 1, 0, [4] * 3, [False] * 3, 4, 2).save_pretrained(folder / "autoencoder")
    options: dict[str, Any] = {"preprocessing": Preprocessing(pad_to=16), "runtime": Runtime(device="cpu")}
    encode(folder / "scan.nii", folder / "autoencoder", folder / "cache", modality="ct", **options)


def _time_steps(folder: Path, steps: int, settings: dict[str, Any]) -> tuple[float, float]:
    """The median seconds of a step after the first, and those of its forward and backward passes."""
    ends: list[float] = []
    in_network = [0.0] * steps

    def timed(function: Callable) -> Callable:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = perf_counter()
            result = function(*arguments, **keywords)
            in_network[len(ends)] += perf_counter() - start
            return result

        return call

    def end_step(_: Engine) -> None:
        ends.append(perf_counter())
        if len(ends) == steps:
            raise KeyboardInterrupt  # Saving a checkpoint is no part of a step.

    handler = SimpleNamespace(attach=lambda engine: engine.add_event_handler(Events.ITERATION_COMPLETED, end_step))
    with (
        mock.patch.object(DiffusionModel, "predict", timed(DiffusionModel.predict)),
        mock.patch.object(torch.Tensor, "backward", timed(torch.Tensor.backward)),
        suppress(KeyboardInterrupt),
    ):
        train_diffusion(folder / "run", cache_dir=folder / "cache", device="cpu", handlers=[handler], **settings)
    return float(median(np.diff(ends))), median(in_network[1:])
