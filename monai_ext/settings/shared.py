"""The settings that several jobs have: which scans to read, how to preprocess them, and how to run the networks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai_ext.settings import kinds
from monai_ext.settings.declaration import REQUIRED, Settings, setting
from monai_ext.settings.kinds import Kind

Location = str | os.PathLike
Inputs = Location | Sequence[Location]

_reading = partial(setting, group="reading")
_preparing = partial(setting, group="preprocessing (default: that of the cache, the resumed run or the autoencoder)")
_numbers = partial(Kind, read=kinds.numbers, nargs="+")
_running = partial(setting, group="running the networks")


@dataclass(eq=False, kw_only=True)
class OutputSettings(Settings):
    output_dir: Location = setting(REQUIRED, kinds.FOLDER, "where the files go", flags="--output")


@dataclass(eq=False, kw_only=True)
class ListingSettings(Settings):
    modality: str | None = _reading(
        None, kinds.MODALITY, "that of scans whose datalist entry names none: ct, mr, or t1,t2 for two contrasts"
    )
    dataset_dir: Location | None = _reading(
        None, kinds.FOLDER, "where a datalist's relative paths start (default: its own folder)"
    )


@dataclass(eq=False)
class PreprocessingSettings(Settings):
    spacing: float | Sequence[float] | None = _preparing(
        None, _numbers("MM"), "resample to this voxel size: one number, three, or native for each scan's own"
    )
    grid: str | None = _preparing(None, kinds.choice("pad", "maisi"), "pad each axis, or resize it as NVIDIA does")
    max_voxels: int = _reading(2048**3, Kind("N", read=kinds.numbers), "refuse larger scans")
    intensity_range: Sequence[Any] | None = _preparing(
        None,
        _numbers("LOW HIGH"),
        "the intensities that become 0 and 1: one pair, one for each contrast, or native for the modality's rule",
    )
    pad_to: int | None = _preparing(None, kinds.COUNT, "pad each axis to a multiple of this; 32 if nothing says")


@dataclass(eq=False)
class RuntimeSettings(Settings):
    num_splits: int = _running(1, kinds.whole(None), "split each volume into this many slabs")
    max_memory: Any = _running(
        None, Kind("SIZE"), "what the autoencoder may add to the memory, such as 8GB (default: 70% of what is free)"
    )
    precision: str = _running(
        "auto",
        kinds.choice("auto", "float32", "tf32", "bfloat16", "float16"),
        "auto is that of an existing cache or run, or else float16 on CUDA and float32 elsewhere",
    )
    ranks_per_volume: int | None = _running(
        None,
        kinds.whole(None),
        "how many processes share a volume (default: the greatest common divisor of their number and num_splits)",
    )
    device: Any = _running(None, Kind("D"), "such as cpu or cuda:1 (default: a GPU if there is one)")
    compile: bool = _running(False, kinds.SWITCH, "run the autoencoder's inference through torch.compile")
    scratch_dir: Location | None = _running(
        None, kinds.FOLDER, "where activations go if nothing else fits (default: the temporary folder)"
    )
    dim_split: int | None = _running(
        None, kinds.whole(None), "the axis along which processes share a volume: 0, 1 or 2 (default: the longest)"
    )
    window: str | Sequence[int] | None = _running(
        None,
        _numbers("N"),
        "run the autoencoder in overlapping windows of X Y Z voxels, or in NVIDIA's with the word maisi. This changes "
        "the result",
    )
