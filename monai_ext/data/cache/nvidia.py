"""NVIDIA's layout for latents: ``NAME_emb.nii.gz`` holds ``[X, Y, Z, C]``, and ``NAME_emb.nii.gz.json`` its fields."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_ext.data.cache.entry import Entry, Settings
from monai_ext.data.errors import ScanError, naming
from monai_ext.data.io.nifti import open_nifti, write_nifti
from monai_ext.data.io.volume import in_millimetres
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.intensity import default_window
from monai_ext.utils.files import write_atomically

__all__ = ["SUFFIX", "describe_embedding", "origin_of", "read_embedding", "write_embedding"]

logger = logging.getLogger(__name__)

SUFFIX = "_emb.nii.gz"

# What NVIDIA's layout has no place for. Its scripts pass over keys they don't know.
_OURS = "monai_ext"


def write_embedding(path: Path, entry: Entry, settings: Settings, latent: torch.Tensor) -> None:
    """Write a latent ``[C, X, Y, Z]``, unscaled, and its sidecar."""
    sidecar = {
        **entry.scan.fields,
        "dim": entry.shape[1:],
        "spacing": entry.geometry.spacing,
        "modality": entry.scan.modality,
        _OURS: {"settings": asdict(settings), "geometry": asdict(entry.geometry), "sections": entry.scan.sections},
    }
    # NVIDIA's scripts take a latent's presence to mean that all is there, so it comes last.
    write_atomically(_sidecar_of(path), json.dumps(sidecar, indent=2).encode())
    write_nifti(path, latent.permute(1, 2, 3, 0).numpy(), np.array(entry.geometry.affine))


def describe_embedding(scan: Scan) -> Scan:
    """An ``_emb.nii.gz`` file with the modality and the fields that its sidecar gives."""
    sidecar = _read_sidecar(scan.path)
    fields = {key: value for key, value in sidecar.items() if key not in ("dim", "spacing", "modality", _OURS)}
    sections = tuple(sidecar.get(_OURS, {}).get("sections", scan.sections))
    return replace(scan, modality=sidecar.get("modality") or scan.modality, sections=sections, fields=fields)


def origin_of(path: Path) -> Settings | None:
    """The settings of the cache that a file was exported from, if it was."""
    ours = _read_sidecar(path).get(_OURS)
    return Settings(**ours["settings"]) if ours else None


def read_embedding(scan: Scan, channels: int, downsampling: int) -> tuple[torch.Tensor, Geometry]:
    """The latent ``[C, X, Y, Z]``, and its image's geometry. Of NVIDIA's files only the resized image's is known."""
    with naming(scan.path):
        volume = open_nifti(scan.path)
        if volume.shape[3:] != ((channels,) if channels > 1 else ()):
            raise ScanError(
                f"{scan.path} has the shape {list(volume.shape)}, but these weights need [X, Y, Z, {channels}]."
            )
        latent = torch.from_numpy(volume.read().reshape(*volume.shape[:3], channels)).permute(3, 0, 1, 2).contiguous()
    if not latent.isfinite().all():
        raise ScanError(f"{scan.path} has NaN or infinite values. Encode its scan again.")
    sidecar = _read_sidecar(scan.path)
    if ours := sidecar.get(_OURS):
        return latent, Geometry(**ours["geometry"])
    size = [length * downsampling for length in latent.shape[1:]]
    affine = in_millimetres(volume.affine, volume.unit)
    spacing = voxel_sizes(affine)
    if not np.allclose(sidecar.get("spacing", spacing), spacing, rtol=1e-3):
        logger.warning(
            "%s has the spacing %s, but its sidecar says %s. The sidecar holds, as in NVIDIA's training.",
            scan.path,
            spacing.round(4).tolist(),
            sidecar["spacing"],
        )
        affine[:3, :3] *= sidecar["spacing"] / spacing
    window = list(default_window(scan.checked_modality()))
    return latent, Geometry(size, affine.tolist(), "mm", affine.tolist(), size, size, window)


def _sidecar_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _read_sidecar(path: Path) -> dict[str, Any]:
    sidecar = _sidecar_of(path)
    try:
        return dict(json.loads(sidecar.read_bytes())) if sidecar.exists() else {}
    except (ValueError, TypeError) as error:
        raise ScanError(f"{sidecar} isn't a JSON object: {error}") from error
