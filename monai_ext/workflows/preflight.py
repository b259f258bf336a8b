"""Checks that refuse a job before any of its work."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from monai_ext.data.discovery import Inputs, find_scans
from monai_ext.data.preprocessing import MULTIPLE
from monai_ext.data.scan import Scan
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows.runtime import Runtime

__all__ = ["list_scans", "load_autoencoder", "output_paths"]


def list_scans(inputs: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None) -> list[Scan]:
    """The scans of a job. If none has a modality, that is one mistake in the call rather than one in each scan."""
    scans = find_scans(inputs, modality, dataset_dir)
    if not any(scan.modality for scan in scans):
        scans[0].checked_modality()
    return scans


def load_autoencoder(runtime: Runtime, weights: str | os.PathLike) -> AutoencoderKlMaisi:
    """An autoencoder that takes and gives scans."""
    vae = runtime.load(weights)
    form = [vae.config[name] for name in ("spatial_dims", "in_channels", "out_channels")]
    if form != [3, 1, 1]:
        raise ValueError(
            f"{weights} is a {form[0]}D autoencoder from {form[1]} to {form[2]} channels, but scans need a 3D one "
            "from 1 to 1."
        )
    if MULTIPLE % vae.downsampling:
        raise ValueError(f"{weights} downsamples by {vae.downsampling}, but scans are padded only to {MULTIPLE}.")
    return vae


def output_paths(
    scans: Sequence[Scan], names: Sequence[str], output_dir: str | os.PathLike, suffix: str = ".nii.gz"
) -> list[Path]:
    """Where each scan's output goes, unless two would clash or one would overwrite a scan. Makes the folder."""
    folder = Path(output_dir).expanduser().absolute()
    paths = [folder / f"{name}{suffix}" for name in names]
    sources = {identity: scan.path for scan in scans if (identity := _identity(scan.path))}
    taken: dict[str, Path] = {}
    for scan, path in zip(scans, paths, strict=True):
        if source := sources.get(_identity(path)):
            raise ValueError(f"The output {path} would overwrite the input {source}. Choose another output folder.")
        # Names that differ only in case are one file on macOS and Windows, where the outputs may well be copied.
        key = unicodedata.normalize("NFC", str(path)).casefold()
        if key in taken:
            raise ValueError(f"{taken[key]} and {scan.path} would both be written to {path}. Rename one of them.")
        taken[key] = scan.path
    folder.mkdir(parents=True, exist_ok=True)
    return paths


def _identity(path: Path) -> tuple[int, ...]:
    """Equal for two names of one file, whatever links lead to it, and empty if there is no file."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_dev, stat.st_ino
