"""DICOM series: putting the frames of a folder's files in order, and finding their grid."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeGuard

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.io.dicom_files import DicomImage, Frame, read_frames, read_header
from monai_ext.data.io.files import parts_of
from monai_ext.data.io.volume import LPS_TO_RAS, Volume, slab_ranges

# A slice is in its place if it is within either of these of it. Scanners may round positions to 0.1 mm.
_TOLERANCE_IN_STEPS = 0.25
_TOLERANCE_IN_MM = 0.1 + 1e-6


def open_dicom(folder: Path) -> Volume:
    """Read the headers of the one DICOM series in a folder."""
    images = series_in(folder)
    slices = [(image, index) for image in images for index in range(len(image.frames))]
    frames = [image.frames[index] for image, index in slices]
    warnings: list[str] = []

    planes = np.array([_plane(frame) for frame in frames])
    if len({image.size for image in images}) > 1 or not np.allclose(planes, planes[0], atol=1e-3):
        raise ScanError(f"{folder} has slices of different sizes or directions. Take the localiser out of the folder.")
    if not all(_is_given(frame.spacing) for frame in frames):
        warnings.append("has no pixel spacing. It is taken to be 1 mm, so the scan's size may be wrong.")
    if not all(_is_given(frame.orientation) for frame in frames):
        warnings.append("has no orientation. It is taken to be axial, so the scan may be turned or mirrored.")
    normal = _unit(np.cross(*planes[0]))

    positions = _positions(folder, images, normal, warnings)
    order = np.argsort(positions @ normal, kind="stable")
    if len(frames) == 1:
        step = normal * abs(images[0].slice_spacing or 1.0)
        slice_positions = None
    else:
        step, slice_positions = _stack(folder, positions[order], normal, warnings)
    affine = np.eye(4)
    affine[:3] = np.transpose([*planes[order[0]], step, positions[order[0]]])
    shape = (*images[0].size, len(frames))
    slabs = partial(_read_slabs, [slices[index] for index in order], shape)
    return Volume(shape, LPS_TO_RAS @ affine, slabs, warnings=tuple(warnings), slice_positions=slice_positions)


def series_in(folder: Path) -> list[DicomImage]:
    """
    Return the headers of a folder's images.

    Objects without pixels, and dose maps and segmentations, are passed over.
    """
    images = [image for image in map(read_header, parts_of(folder)) if image]
    images = [image for image in images if image.is_scan] or images
    if not images:
        raise ScanError(f"{folder} is a folder without DICOM images. Name a scan's file or the folder of its series.")
    count = len({image.series for image in images if image.series})
    if count > 1:
        raise ScanError(f"{folder} holds {count} DICOM series. Put each in a folder of its own.")
    return images


def _is_given(numbers: np.ndarray | None) -> TypeGuard[np.ndarray]:
    """Anonymisers and converters leave zeros where they have no value."""
    return numbers is not None and bool(numbers.reshape(2, -1).any(axis=1).all())


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _plane(frame: Frame) -> np.ndarray:
    """Return the step in mm from one column to the next, and that from one row to the next."""
    along_row, along_column = np.reshape(frame.orientation, (2, 3)) if _is_given(frame.orientation) else np.eye(2, 3)
    between_rows, between_columns = np.abs(frame.spacing) if _is_given(frame.spacing) else (1.0, 1.0)
    normal = np.cross(along_row, along_column)
    if np.linalg.norm(normal) < 0.5:
        raise ValueError(f"its ImageOrientationPatient, {frame.orientation}, isn't two directions at right angles")
    # The directions are written with few digits, so they are made exactly perpendicular, in the way that ITK does it.
    return np.array([_unit(np.cross(along_column, normal)) * between_columns, _unit(along_column) * between_rows])


def _positions(folder: Path, images: list[DicomImage], normal: np.ndarray, warnings: list[str]) -> np.ndarray:
    """Return the position of each frame, in the order of the files and of their frames."""
    first = images[0]
    given = [frame.position for image in images for frame in image.frames if frame.position is not None]
    count = sum(len(image.frames) for image in images)
    if len(given) == count:
        return np.array(given)
    if count == 1:
        return np.zeros((1, 3))
    if len(images) > 1 or given or not first.slice_spacing:
        raise ScanError(f"{folder} has slices without a position, so their order is unknown. Export it again.")
    warnings.append(f"has frames without positions. They are taken to be in order, {first.slice_spacing:g} mm apart.")
    origin = np.zeros(3) if first.origin is None else first.origin
    return origin + np.outer(np.arange(count) * first.slice_spacing, normal)


def _stack(
    folder: Path, positions: np.ndarray, normal: np.ndarray, warnings: list[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """
    Return the step from one slice to the next, which a tilted gantry turns away from the normal.

    For uneven slices it is the smallest step, and each slice's position in such steps is returned too.
    """
    offsets = positions - positions[0]
    heights = offsets @ normal
    gaps = np.diff(heights)
    if gaps.min() < max(1e-4, 0.01 * gaps.mean()):
        raise ScanError(
            f"{folder} has several slices at one position: a time series, several echoes, or copies. Keep one volume, "
            "or split them with dcm2niix."
        )
    step = offsets[-1] / len(gaps)
    error = np.linalg.norm(offsets - np.outer(np.arange(len(offsets)), step), axis=1).max()
    tolerance = _TOLERANCE_IN_STEPS * float(np.linalg.norm(step))
    if error <= max(tolerance, _TOLERANCE_IN_MM):
        if error > tolerance:
            warnings.append(f"has thin slices up to {error:.2g} mm off an even grid. Check that none are missing.")
        return step, None

    step = step * gaps.min() / gaps.mean()
    slice_positions = heights / gaps.min()
    sideways = np.linalg.norm(offsets - np.outer(slice_positions, step), axis=1).max()
    if sideways > max(_TOLERANCE_IN_STEPS * gaps.min(), _TOLERANCE_IN_MM):
        raise ScanError(
            f"{folder} has slices that are shifted sideways against each other, by up to {sideways:.3g} mm. It may "
            "hold several stacks. Put each in a folder of its own."
        )
    return step, slice_positions


def _read_slabs(slices: list[tuple[DicomImage, int]], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    # A multi-frame file is opened once for all of its frames that follow each other.
    runs = (list(run) for _, run in groupby(slices, key=lambda item: item[0].path))
    planes = (plane for run in runs for plane in read_frames(run[0][0], [index for _, index in run]))
    for part in slab_ranges(shape):
        yield np.stack([next(planes) for _ in range(part.start, part.stop)]).T
