"""The settings of the jobs that encode, decode and evaluate scans, and of those that look after a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_ext.settings import kinds
from monai_ext.settings.declaration import REQUIRED, Settings, redeclared, setting
from monai_ext.settings.kinds import Kind
from monai_ext.settings.shared import (
    Inputs,
    ListingSettings,
    Location,
    OutputSettings,
    PreprocessingSettings,
    RuntimeSettings,
)


@dataclass(eq=False, kw_only=True)
class _Weights(Settings):
    weights: Location = setting(
        REQUIRED, kinds.MODEL, "the autoencoder: maisi-v1, maisi-v2, a run's or a model's folder, or a weights file"
    )


@dataclass(eq=False, kw_only=True)
class _Scans(ListingSettings, _Weights):
    shared = (*PreprocessingSettings.only(), *RuntimeSettings.only())
    inputs: Inputs = setting(
        REQUIRED, kinds.INPUTS, "scans, folders of scans, or datalists (.json, .csv, .tsv or .txt)", flags="INPUT"
    )


@dataclass(eq=False, kw_only=True)
class _Noise(Settings):
    sample: bool = setting(False, kinds.SWITCH, "use a random draw of each latent in place of its mean")
    seed: int = setting(0, kinds.NATURAL, "decides that draw, together with each scan's name")


@dataclass(eq=False, kw_only=True)
class CacheSettings(Settings):
    cache_dir: Location = setting(REQUIRED, kinds.FOLDER, "the latent cache", flags="DIR")


@dataclass(eq=False, kw_only=True)
class _Writing(_Scans):
    cache_dir: Location = redeclared(CacheSettings, "cache_dir", flags="--cache")
    replace: bool = setting(
        False, kinds.SWITCH, "discard latents made with other weights or settings, once the first new one is ready"
    )


@dataclass(eq=False, kw_only=True)
class EncodeSettings(_Writing):
    flips: Sequence[str] = setting(
        (),
        Kind("AXES", read=list, repeats=True),
        "also cache a view that is mirrored along these axes: x (left-right), y, z, xy, ...; may be repeated",
        flags="--flip",
    )


@dataclass(eq=False, kw_only=True)
class DecodeSettings(_Noise, OutputSettings, _Weights):
    shared = RuntimeSettings.only()
    cache_dir: Location = redeclared(CacheSettings, "cache_dir", flags="--cache")


@dataclass(eq=False, kw_only=True)
class ReconstructSettings(_Noise, OutputSettings, _Scans):
    pass


@dataclass(eq=False, kw_only=True)
class EvaluateSettings(OutputSettings, _Scans):
    section: str | None = setting(
        None, Kind("NAME"), "the datalist's section, or all (default: the held-out scans, or else all)"
    )


@dataclass(eq=False, kw_only=True)
class ImportSettings(_Writing):
    shared = ()
    inputs: Inputs = redeclared(_Scans, "inputs", help="_emb.nii.gz files, folders of them, or datalists")


@dataclass(eq=False, kw_only=True)
class ExportSettings(_Noise, OutputSettings, CacheSettings):
    pass


@dataclass(eq=False, kw_only=True)
class PruneSettings(CacheSettings):
    dry_run: bool = setting(False, kinds.SWITCH, "only say what would be removed")
    force: bool = setting(
        False, kinds.SWITCH, "also remove the entries of scans whose folder is empty or missing, even if that is all"
    )
