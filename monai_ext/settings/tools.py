"""The settings of the commands `demo`, `doctor`, `export` and `bundle`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from monai_ext.settings import kinds
from monai_ext.settings.declaration import REQUIRED, Settings, redeclared, setting
from monai_ext.settings.shared import Inputs, Location, OutputSettings, RuntimeSettings


@dataclass(eq=False, kw_only=True)
class DemoSettings(Settings):
    inputs: Inputs = setting(
        (), replace(kinds.INPUTS, nargs="*"), "your own scans (default: a head that nibabel ships)", flags="INPUT"
    )
    output_dir: Location = redeclared(OutputSettings, "output_dir", default="monai_ext_demo")
    modality: str | None = setting(
        None, kinds.MODALITY, "that of your own scans (default: CT if one has values as low as air's, and else MR)"
    )


@dataclass(eq=False, kw_only=True)
class DoctorSettings(Settings):
    device: Any = redeclared(RuntimeSettings, "device", group="")


@dataclass(eq=False, kw_only=True)
class ModelExportSettings(Settings):
    model: Location = setting(
        REQUIRED,
        kinds.MODEL,
        "an autoencoder, a diffusion model or a ControlNet: a folder, a file or a name",
        flags="MODEL",
    )
    output: Location = setting(REQUIRED, kinds.path("FILE.pt"), "the weights file; only an earlier export is replaced")


@dataclass(eq=False, kw_only=True)
class BundleSettings(Settings):
    folder: Location = setting(REQUIRED, kinds.FOLDER, "where the bundle goes", flags="DIR")
