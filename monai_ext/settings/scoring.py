"""The settings of `score`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from monai_ext.settings import kinds
from monai_ext.settings.declaration import REQUIRED, redeclared, setting
from monai_ext.settings.kinds import Kind
from monai_ext.settings.shared import Inputs, ListingSettings, Location, OutputSettings, RuntimeSettings


@dataclass(eq=False, kw_only=True)
class ScoreSettings(OutputSettings):
    samples: Inputs = setting(
        REQUIRED, kinds.INPUTS, "a folder that `sample` wrote, or scans, folders or datalists", flags="SAMPLES"
    )
    real: Inputs = setting(
        REQUIRED,
        kinds.INPUTS,
        "the scans that the model was trained on, and held-out ones: scans, folders or datalists",
    )
    modality: str | None = setting(None, kinds.MODALITY, "that of scans whose datalist entry or record names none")
    dataset_dir: Location | None = redeclared(
        ListingSettings, "dataset_dir", group="", help="where the relative paths of the real scans' datalist start"
    )
    features: Any = setting(
        "facebook/dinov2-small", Kind("MODEL"), "an image model of the Hugging Face Hub, by its name or its folder"
    )
    slices: int = setting(8, kinds.whole(2, 256), "how many slices to take from each scan in each plane")
    segmenter_steps: int = setting(400, kinds.NATURAL, "how long to train each segmenter; 0 skips them")
    device: Any = redeclared(RuntimeSettings, "device", group="")
