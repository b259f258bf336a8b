"""NVIDIA's layout for latents: ``NAME_emb.nii.gz`` holds ``[X, Y, Z, C]``, and ``NAME_emb.nii.gz.json`` its fields."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation

from monai_ext.data.cache.entry import CacheSettings, Entry, parse_listed_spacing
from monai_ext.data.errors import ScanError, naming
from monai_ext.data.io.files import split_suffix
from monai_ext.data.io.nifti import open_nifti, write_nifti
from monai_ext.data.io.volume import in_millimetres
from monai_ext.data.modality import join_modalities
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.intensity import default_intensity_range
from monai_ext.utils.files import write_atomically

logger = logging.getLogger(__name__)

SUFFIX = "_emb.nii.gz"
PATTERN = "*_emb*.nii.gz"
LABEL_SUFFIX = "_label.nii.gz"

# What NVIDIA's layout has no place for. Its scripts pass over keys they don't know.
_OURS = "monai_ext"


def embedding_path(path: Path) -> Path:
    """Return the latent's file that a datalist means by a path, which may be that file's or its scan's."""
    beside = path.parent / (split_suffix(path.name)[0] + SUFFIX)
    if path.name.lower().endswith(SUFFIX) or (fnmatch(path.name.lower(), PATTERN) and not beside.exists()):
        return path
    return beside


def is_embedding(path: Path) -> bool:
    """Return whether a file holds a latent. A name such as ``lung_embolism.nii.gz`` leaves that to its shape."""
    if embedding_path(path) != path:
        return False
    with suppress(ScanError), naming(path):  # A damaged file is reported when its turn comes.
        return path.name.lower().endswith(SUFFIX) or len(open_nifti(path).shape) == 4
    return True


def write_embedding(path: Path, entry: Entry, settings: CacheSettings, latent: torch.Tensor) -> None:
    """Write a latent ``[C, X, Y, Z]``, unscaled, and its sidecar."""
    sidecar = {
        **entry.scan.fields,
        "dim": entry.shape[1:],
        "spacing": entry.spacing,
        "modality": entry.scan.modality,
        _OURS: {"settings": asdict(settings), "geometry": asdict(entry.geometry), "sections": entry.scan.sections},
    }
    # NVIDIA's scripts take a latent's presence to mean that all is there, so it comes last.
    write_atomically(_sidecar_of(path), json.dumps(sidecar, indent=2).encode())
    write_nifti(path, latent.permute(1, 2, 3, 0).numpy(), _as_if_ras(entry.geometry))


def write_label(embedding: Path, labels: np.ndarray, geometry: Geometry) -> None:
    """Write a label map ``[X, Y, Z]`` that is on the encoded image's grid, beside its latent's file."""
    dtype = labels.dtype if labels.dtype in (np.uint8, np.int16) else np.int32
    write_nifti(embedding.with_name(_label_name(embedding)), labels.astype(dtype), _as_if_ras(geometry))


def describe_embedding(scan: Scan) -> Scan:
    """Return an ``_emb.nii.gz`` file with what its sidecar adds to its datalist's entry."""
    sidecar = _read_sidecar(scan.path)
    fields = {key: value for key, value in sidecar.items() if key not in ("dim", "spacing", "modality", _OURS)}
    sections = scan.sections if scan.datalist else tuple(sidecar.get(_OURS, {}).get("sections", scan.sections))
    # A datalist's modality may be one for all of its entries, so the sidecar's is the more exact.
    modality = join_modalities(sidecar.get("modality") or scan.modality)
    return replace(scan, modality=modality, sections=sections, fields=fields | scan.fields)


def origin_of(path: Path) -> CacheSettings | None:
    """Return the settings of the cache that a file was exported from, if it was."""
    ours = _read_sidecar(path).get(_OURS)
    return CacheSettings(**ours["settings"]) if ours else None


def read_embedding(scan: Scan, channels: int, downsampling: int) -> tuple[torch.Tensor, Geometry]:
    """Return the latent ``[C, X, Y, Z]`` and its geometry. Of NVIDIA's files, only the resized image's is known."""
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
    ours = sidecar.get(_OURS)
    if ours:
        return latent, _exported_geometry(scan, Geometry(**ours["geometry"]))
    size = [length * downsampling for length in latent.shape[1:]]
    affine = in_millimetres(volume.affine, volume.unit)
    spacing = voxel_sizes(affine)
    listed = parse_listed_spacing(scan.fields.get("spacing"))
    claimed = listed or sidecar.get("spacing", spacing)
    if not np.allclose(claimed, spacing, rtol=1e-3):
        where = "datalist" if listed else "sidecar"
        logger.warning(
            f"{scan.path} has the spacing {spacing.round(4).tolist()}, but its {where} says {claimed}. "
            f"The {where} holds, as in NVIDIA's training."
        )
        if not listed:  # `Entry.spacing` gives a datalist's, and its label map still matches the file's own affine.
            affine[:3, :3] *= claimed / spacing
    first, *others = (list(default_intensity_range(modality)) for modality in scan.checked_modalities())
    return latent, Geometry(size, affine.tolist(), "mm", affine.tolist(), size, size, first, others)


def _as_if_ras(geometry: Geometry) -> np.ndarray:
    """
    Return the affine for a latent and its label map. It is the image's, except in a mirrored view.

    NVIDIA's training reorients both to RAS, which would undo the mirroring. So a view must claim to be RAS already.
    """
    affine = np.array(geometry.affine)
    return affine @ inv_ornt_aff(io_orientation(affine), geometry.extent)


def _exported_geometry(scan: Scan, geometry: Geometry) -> Geometry:
    """A mirrored view that comes back with the map from `write_label` takes that map's grid, so that both line up."""
    affine = _as_if_ras(geometry).tolist()
    size = geometry.padded_size
    if affine == geometry.affine or Path(str(scan.fields.get("label"))).name != _label_name(scan.path):
        return geometry
    return replace(geometry, affine=affine, extent=size, original_affine=affine, original_size=size, unit="mm")


def _label_name(embedding: Path) -> str:
    return embedding.name[: -len(SUFFIX)] + LABEL_SUFFIX


def _sidecar_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _read_sidecar(path: Path) -> dict[str, Any]:
    sidecar = _sidecar_of(path)
    try:
        return dict(json.loads(sidecar.read_bytes())) if sidecar.exists() else {}
    except (ValueError, TypeError) as error:
        raise ScanError(f"{sidecar} isn't a JSON object: {error}") from error
