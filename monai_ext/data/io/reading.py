"""Opening a scan's files, whatever their format, or saying why they can't be used."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.data.errors import ChannelError, ScanError, naming
from monai_ext.data.io.dicom import open_dicom
from monai_ext.data.io.files import ITK_SUFFIXES, NIFTI_SUFFIXES, split_suffix
from monai_ext.data.io.itk import open_itk
from monai_ext.data.io.nifti import open_nifti
from monai_ext.data.io.volume import Volume, in_millimetres, is_usable

logger = logging.getLogger(__name__)

#: 2048 × 2048 × 2048.
MAX_VOXELS = 2**33

_GAP = 1.5
_ROUNDING_MM = 0.02


def open_volume(
    path: Path, max_voxels: int = MAX_VOXELS, channels: int = 1, uneven: bool = False, warn: bool = True
) -> Volume:
    """
    Read and check the header of one file or DICOM series.

    This function and the volume's methods raise `ScanError` if the scan is at fault.

    Args:
        path: the file, or the folder of the series.
        max_voxels: a volume with more voxels is refused.
        channels: how many contrasts the file must hold. Several lie along its fourth axis.
        uneven: accept a slice distance that changes. The caller must then resample from the `slice_positions`.
        warn: log what is odd about the header when the voxels are read.
    """
    with naming(path):
        volume = _open(path)
    _check_channels(path, volume.shape, channels)
    if volume.slice_positions is not None:
        steps = np.diff(volume.slice_positions) * np.linalg.norm(volume.affine[:3, 2])
        _check_no_gap(path, steps)
        found = f"has unevenly spaced slices, from {steps.min():.3g} to {steps.max():.3g} mm apart"
        if not uneven:
            raise ScanError(f"{path} {found}. Give --spacing to resample it from the slices' true positions.")
        warning = f"{found}. It is resampled from their true positions. Check that no slices are missing."
        volume = replace(volume, warnings=(*volume.warnings, warning))
    check_size(path, (*volume.grid_size, *volume.shape[3:]), max_voxels)
    if not is_usable(volume.affine):
        raise ScanError(f"{path} has an affine that doesn't span three dimensions: {volume.affine[:3].tolist()}.")

    def slabs() -> Iterator[np.ndarray]:
        for warning in volume.warnings if warn else ():
            logger.warning("%s %s", path, warning)
        with naming(path):
            yield from volume.slabs()

    return replace(volume, slabs=slabs, check=naming(path)(volume.check))


def open_contrasts(paths: Sequence[Path], count: int, max_voxels: int, uneven: bool) -> list[Volume]:
    """Open the files that hold the `count` contrasts of one scan: one file for all, or one for each on one grid."""
    volumes = [open_volume(path, max_voxels, count // len(paths), uneven) for path in paths]
    for path, volume in zip(paths[1:], volumes[1:], strict=True):
        if not _same_grid(volumes[0], volume):
            raise ScanError(
                f"{path} isn't on the grid of {paths[0]}: it has {_describe_grid(volume)}, not "
                f"{_describe_grid(volumes[0])}. Register and resample the contrasts onto one grid first."
            )
    return volumes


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
        "datalists end in .json, .csv, .tsv or .txt."
    )


def _check_no_gap(path: Path, steps: np.ndarray) -> None:
    """Refuse a step, or two around a lone slice, that is over 1.5 times the steps on both sides."""
    beside = np.pad(steps, 1)  # A step at either end has only one neighbour.
    least = steps - _ROUNDING_MM
    is_gap = least > _GAP * np.maximum(beside[:-2], beside[2:])
    is_gap[1:-2] |= np.minimum(least[1:-2], least[2:-1]) > _GAP * np.maximum(steps[:-3], steps[3:])
    if is_gap.any():
        first = int(is_gap.argmax())
        raise ScanError(
            f"{path} has a gap of {steps[first]:.3g} mm after slice {first + 1}: its slices are from {steps.min():.3g} "
            f"to {steps.max():.3g} mm apart, so some are missing. Complete the series, or keep one side of the gap."
        )


def _check_channels(path: Path, shape: tuple[int, ...], channels: int) -> None:
    count = math.prod(shape[3:])
    if len(shape) > 4:
        raise ChannelError(
            f"{path} is a vector image with {count} values per voxel, but one is needed. Save the one you mean.", count
        )
    if count != channels == 1:
        raise ChannelError(
            f"{path} has {count} time points or channels, but one 3D volume is needed. Split a time series first. "
            "If they are contrasts, list the file by itself with one modality for each, such as t1,t2.",
            count,
        )
    if count != channels:
        raise ScanError(
            f"{path} is listed with {channels} modalities, but it holds {count} "
            f"{'volume' if count == 1 else 'channels'}. Give one modality for each."
        )


def _same_grid(first: Volume, second: Volume) -> bool:
    """Return whether each voxel of one volume is within a tenth of a voxel of the other's voxel with the same index."""
    if first.shape != second.shape:
        return False
    width, height, depth = first.shape[:3]
    corners = []
    for volume in (first, second):
        heights = range(depth) if volume.slice_positions is None else volume.slice_positions
        indices = [(x, y, z, 1) for x in (0, width) for y in (0, height) for z in heights]
        corners.append(in_millimetres(volume.affine, volume.unit) @ np.transpose(indices))
    offsets = np.linalg.solve(in_millimetres(first.affine, first.unit), corners[1] - corners[0])
    return bool(np.abs(offsets).max() < 0.1)


def _describe_grid(volume: Volume) -> str:
    return f"the shape {list(volume.shape)} and the affine {volume.affine[:3].round(3).tolist()}"
