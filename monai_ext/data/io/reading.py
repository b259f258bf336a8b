"""Reading one 3D volume from any format, or saying why not."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.data.errors import ScanError, naming
from monai_ext.data.io.files import ITK_SUFFIXES, NIFTI_SUFFIXES, split_suffix
from monai_ext.data.io.itk import open_dicom, open_itk
from monai_ext.data.io.nifti import open_nifti
from monai_ext.data.io.volume import Volume, is_usable

__all__ = ["MAX_VOXELS", "check_size", "open_volume"]

logger = logging.getLogger(__name__)

#: 2048 × 2048 × 2048.
MAX_VOXELS = 2**33


def open_volume(path: Path, max_voxels: int = MAX_VOXELS) -> Volume:
    """Read and check a scan's header. Like the volume's `read`, it raises `ScanError` if the scan is at fault."""
    with naming(path):
        volume = _open(path)
    if len(volume.shape) == 4:
        raise ScanError(
            f"{path} has {volume.shape[3]} time points, but one 3D volume is needed. Split the series first."
        )
    if len(volume.shape) > 4:
        raise ScanError(
            f"{path} is a vector image with {math.prod(volume.shape[3:])} values per voxel, but one is needed. "
            "Save the one you mean."
        )
    check_size(path, volume.shape, max_voxels)
    if not is_usable(volume.affine):
        raise ScanError(f"{path} has an affine that doesn't span three dimensions: {volume.affine[:3].tolist()}.")

    def read() -> np.ndarray:
        for doubt in volume.doubts:
            logger.warning("%s %s", path, doubt)
        with naming(path):
            return volume.read()

    return replace(volume, read=read)


def check_size(path: Path, shape: tuple[int, ...], max_voxels: int, verb: str = "claims") -> None:
    """Refuse a shape that must not be allocated."""
    size = "×".join(map(str, shape))
    if min(shape) < 1:
        raise ScanError(f"{path} is empty: it {verb} {size} voxels.")
    if math.prod(shape) > max_voxels:
        raise ScanError(
            f"{path} {verb} {size} voxels, more than the limit of {max_voxels:,}. If that is right, raise --max-voxels."
        )


def _open(path: Path) -> Volume:
    if path.is_dir():
        return open_dicom(path)
    if not path.stat().st_size:
        raise ScanError(f"{path} is empty (0 bytes). Copy or download it again.")
    suffix = split_suffix(path.name)[1]
    if suffix in NIFTI_SUFFIXES:
        return open_nifti(path)
    if suffix in ITK_SUFFIXES:
        return open_itk(path)
    raise ScanError(
        f"{path} is of no known format. Scans are DICOM or end in {', '.join(NIFTI_SUFFIXES + ITK_SUFFIXES)}; "
        "datalists end in .json or .txt."
    )
