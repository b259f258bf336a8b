"""Patches of 64³ from a clinical CT, before augmentation: from the store, beside reading the scan for each."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, Work, measure_in_turns
from monai_ext.data.io.nifti import write_nifti
from monai_ext.training import RandomPatches
from monai_ext.workflows import Runtime, list_training_scans

SCANS, PATCHES = 2, 200
LEAST_PER_SECOND = 50


def run(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_scans(folder)
        ours, peer = measure_in_turns(
            partial(read_patches, folder, folder / "preprocessed", PATCHES), partial(read_patches, folder, None, SCANS)
        )
    work, milliseconds = "a patch of 64³ from 512×512×300 .nii.gz, in one worker", 1000 * ours.seconds / PATCHES
    yield Row(f"{work}, beside reading its scan", "time", milliseconds, 1000 * peer.seconds / SCANS, "ms")
    yield Row(f"{work}, beside reading its scan", "peak", ours.peak / 1e6, peer.peak / 1e6, "MB")
    yield Row(f"{work}, beside {LEAST_PER_SECOND} a second", "time", milliseconds, 1000 / LEAST_PER_SECOND, "ms", 1)


def write_scans(folder: Path) -> None:
    for index in range(SCANS):
        voxels = np.random.default_rng(index).integers(-1000, 1000, (512, 512, 300), np.int16)
        write_nifti(folder / "scans" / f"{index}.nii.gz", voxels, np.eye(4))


def read_patches(folder: Path, preprocessed_dir: Path | None, count: int) -> Work:
    """The first patch of each scan fills the store, and isn't measured."""
    torch.set_num_threads(1)  # as in a worker of a data loader
    scans = list_training_scans(folder / "scans", "ct", runtime=Runtime(device="cpu"))
    patches = RandomPatches(scans, 64, preprocessed_dir=preprocessed_dir)

    def read(count: int) -> None:
        for number in range(count):
            patches[number % SCANS]

    read(SCANS if preprocessed_dir else 0)
    return partial(read, count)
