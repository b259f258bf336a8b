"""DICOM series, MetaImage and NRRD files, through SimpleITK."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from monai.utils import optional_import

from monai_ext.data.errors import ScanError, naming
from monai_ext.data.io.files import parts_of, split_suffix
from monai_ext.data.io.nifti import DEFLATE_RATIO
from monai_ext.data.io.volume import Volume

__all__ = ["open_dicom", "open_itk"]

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SERIES_UID = "0020|000e"
_POSITION = "0020|0032"
_ORIENTATION_KEYS = rb"^(TransformMatrix|Orientation|Rotation)\s*=|^space directions:"
_COMPRESSION_KEYS = rb"^CompressedData\s*=\s*[Tt1]|^encoding: *(gz|txt|text|ascii)"


def open_itk(path: Path) -> Volume:
    """Read the header of a MetaImage or NRRD file."""
    sitk = _simpleitk(path)
    reader = _open(path, path, "NrrdImageIO" if split_suffix(path.name)[1] in (".nrrd", ".nhdr") else "MetaImageIO")
    shape = (*reader.GetSize(), 1)[: max(reader.GetDimension(), 3)]
    if shape[3:] == (1,):
        shape = shape[:3]
    with path.open("rb") as file:
        text = file.read(1 << 16)

    def read() -> np.ndarray:
        itemsize = sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).itemsize
        ratio = DEFLATE_RATIO if re.search(_COMPRESSION_KEYS, text, re.MULTILINE) else 1
        if math.prod(shape) * itemsize > parts_of(path)[-1].stat().st_size * ratio:
            raise ScanError(
                f"{path} is truncated, or its header is wrong: it claims {'×'.join(map(str, shape))} voxels, which "
                "is more than the file holds. Copy or convert it again."
            )
        return _voxels(reader).T.reshape(shape).astype(np.float32)

    oriented = re.search(_ORIENTATION_KEYS, text, re.MULTILINE)
    doubts = () if oriented else ("has no orientation. It is taken to be LPS, so left and right may be swapped.",)
    return Volume(shape, _affine(reader), read, doubts=doubts)


def open_dicom(folder: Path) -> Volume:
    """Read the headers of the one DICOM series in a folder."""
    readers = [_open(folder, file, "GDCMImageIO") for file in parts_of(folder)]
    if not readers:
        raise ScanError(f"{folder} is a folder without DICOM files. Name a scan's file or the folder of its series.")
    series = {reader.GetMetaData(_SERIES_UID) for reader in readers if reader.HasMetaDataKey(_SERIES_UID)}
    if len(series) > 1:
        raise ScanError(f"{folder} holds {len(series)} DICOM series. Put each in a folder of its own.")
    first = readers[0]
    if any(
        r.GetSize() != first.GetSize() or not np.allclose(_affine(r)[:3, :2], _affine(first)[:3, :2], atol=1e-3)
        for r in readers
    ):
        raise ScanError(f"{folder} has slices of different sizes or directions. Take the localiser out of the folder.")
    if len(readers) == 1:  # One slice, or all of them as the frames of one file.
        shape, affine = first.GetSize(), _affine(first)
    else:
        if first.GetSize()[2] > 1:
            raise ScanError(f"{folder} holds {len(readers)} multi-frame volumes. Put each in a folder of its own.")
        if not all(reader.HasMetaDataKey(_POSITION) for reader in readers):
            raise ScanError(f"{folder} has slices without a position, so their order is unknown. Export it again.")
        normal = np.cross(*_affine(first)[:3, :2].T)
        readers.sort(key=lambda reader: _affine(reader)[:3, 3] @ normal)
        shape, affine = (*first.GetSize()[:2], len(readers)), _stack_affine(folder, [_affine(r) for r in readers])

    def read() -> np.ndarray:
        # Slice by slice, since each has a slope and an intercept of its own.
        return np.concatenate([_voxels(reader) for reader in readers], dtype=np.float32).T

    return Volume(shape, affine, read)


def _simpleitk(path: Path) -> Any:
    sitk, installed = optional_import("SimpleITK")
    if not installed:
        raise ScanError(f'{path}: DICOM, MHA and NRRD need SimpleITK. Run `pip install "monai-ext[formats]"`.')
    return sitk


def _open(scan: Path, file: Path, image_io: str) -> Any:
    reader = _simpleitk(scan).ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(file))
    with naming(file):
        reader.ReadImageInformation()
    if (count := reader.GetNumberOfComponents()) > 1:
        raise ScanError(
            f"{scan} is a vector or RGB image with {count} values per voxel, but one is needed. Save the one you mean."
        )
    return reader


def _voxels(reader: Any) -> np.ndarray:
    file = Path(reader.GetFileName())
    with naming(file):
        return _simpleitk(file).GetArrayFromImage(reader.Execute())


def _affine(reader: Any) -> np.ndarray:
    dims = reader.GetDimension()
    kept = min(dims, 3)
    affine = np.eye(4)
    affine[:kept, :kept] = (np.reshape(reader.GetDirection(), (dims, dims)) * reader.GetSpacing())[:kept, :kept]
    affine[:kept, 3] = reader.GetOrigin()[:kept]
    return _LPS_TO_RAS @ affine


def _stack_affine(folder: Path, slices: list[np.ndarray]) -> np.ndarray:
    """From the slices' own positions: ITK's series reader would hide a gantry tilt, and even out a gap."""
    steps = np.diff([affine[:3, 3] for affine in slices], axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    if lengths.min() < 1e-4:
        raise ScanError(f"{folder} has several slices at one position: a time series, or copies. Keep one volume.")
    step = steps.mean(axis=0)
    if np.linalg.norm(steps - step, axis=1).max() > 0.1 * lengths.min():
        raise ScanError(
            f"{folder} has slices from {lengths.min():.3g} to {lengths.max():.3g} mm apart, so some are missing or "
            "the spacing changes. Complete the series, or resample it first."
        )
    affine = slices[0].copy()
    affine[:3, 2] = step
    return affine
