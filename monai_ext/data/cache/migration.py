"""Migration between versions of the readers: which cache entries must be encoded again."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from monai_ext.data.cache.entry import CacheSettings, Entry
from monai_ext.data.errors import MissingLibraryError, ScanError, naming
from monai_ext.data.io.dicom import series_in
from monai_ext.data.io.dicom_files import read_frames
from monai_ext.data.io.files import NIFTI_SUFFIXES, split_suffix
from monai_ext.data.io.itk import read_with_itk
from monai_ext.data.io.reading import open_volume
from monai_ext.data.transforms.geometry import READER_VERSION, Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.data.transforms.regrid import steps_along

# No memory is reserved for a scan that is only checked, so threads check one at a time.
_READING = threading.Lock()


def is_outdated(entry: Entry, settings: CacheSettings) -> bool:
    """
    Return whether an entry's scan now gives another image than the one that was encoded, or is now refused.

    This costs nothing for an entry of this release, and reads the scan of an older one. A scan that can't be checked,
    because a library is missing or the system can't read it just now, raises `ScanError`: its entry may well be right.
    """
    if entry.geometry.reader_version >= READER_VERSION or entry.frozen:
        return False
    return needs_reencoding(entry.scan.path, entry.geometry) or _is_preprocessed_differently(entry, settings)


def needs_reencoding(path: Path, geometry: Geometry) -> bool:
    """Return whether version 1, which took the grid of all formats but NIfTI from SimpleITK, misread a file."""
    if geometry.reader_version > 1 or split_suffix(path.name)[1] in NIFTI_SUFFIXES:
        return False
    with _suppressing_refusal():
        volume = open_volume(path, max_voxels=2**63)
        volume.check()
        # A thousandth of a voxel is rounding.
        shift = np.linalg.solve(volume.affine, geometry.original_affine) - np.eye(4)
        if list(volume.shape) == geometry.original_size and np.abs(shift).max() <= 1e-3:
            return path.is_dir() and _values_differ(path)
    return True


def _is_preprocessed_differently(entry: Entry, settings: CacheSettings) -> bool:
    """Versions 1 and 2 didn't average, scaled MR from its minimum, and took gaps and any values in a CT."""
    geometry = entry.geometry
    spacing = settings.preprocessing["spacing"]
    if spacing and steps_along(geometry.source_affine, np.array(geometry.affine)).max() > 1:
        return True
    fixed_range = settings.preprocessing.get("intensity_range")
    preprocessing = Preprocessing(spacing, max_voxels=2**63, intensity_range=fixed_range, pad_to=1)
    with _READING, _suppressing_refusal():
        ranges = preprocessing(entry.scan)[1].intensity_ranges
        return [low for low, _ in ranges] != [low for low, _ in geometry.intensity_ranges]
    return True


@contextmanager
def _suppressing_refusal() -> Iterator[None]:
    """Suppress a `ScanError` that is the scan's own fault."""
    try:
        yield
    except ScanError as error:
        if isinstance(error, MissingLibraryError) or getattr(error.__cause__, "errno", None):
            raise


def _values_differ(folder: Path) -> bool:
    """Version 1 took a series' values from SimpleITK, file by file, with the frames in the order of the file."""
    images = series_in(folder)
    if any(image.is_inverted for image in images):
        return True
    first = images[0]
    with naming(first.path), read_with_itk(first.path, "GDCMImageIO") as before:
        now: Iterator[np.ndarray]
        if len(images) == 1:
            now = (plane for slab in open_volume(folder, max_voxels=2**63).slabs() for plane in slab.T)
        else:
            now = read_frames(first, list(range(len(first.frames))))
        return not all(np.allclose(old, new, rtol=1e-6, atol=0) for old, new in zip(before, now, strict=True))
