"""Single DICOM files, through pydicom: where each frame lies, and its values."""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.utils import optional_import

from monai_ext.data.errors import MissingLibraryError, ScanError, naming, too_few_voxels
from monai_ext.data.io.itk import read_with_itk, require_simpleitk

pydicom, has_pydicom = optional_import("pydicom")

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PIXEL_FORMAT = ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
_NO_SCANS = ("RTDOSE", "SEG")
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class Frame:
    """
    One slice. Lengths are in mm and in DICOM's LPS coordinates, and are None if the file doesn't give them.

    Attributes:
        position: the centre of its first pixel.
        orientation: the direction of a row, and then that of a column.
        spacing: the distance between rows, and then that between columns.
        slope: what the stored values are multiplied by.
        intercept: what is then added to them.
    """

    position: np.ndarray | None
    orientation: np.ndarray | None
    spacing: np.ndarray | None
    slope: float
    intercept: float


@dataclass(frozen=True)
class DicomImage:
    """
    The header of a DICOM file with pixels.

    Attributes:
        path: the file.
        series: the UID of its series, if it names one.
        size: the number of columns and of rows.
        frames: its slices, in the order in which they are stored.
        origin: the position that the header gives for the file as a whole, if any.
        slice_spacing: the distance between slices that the header states, if any.
        is_scan: false for a dose map or a segmentation.
        is_inverted: whether it is MONOCHROME1, which viewers show with its least value in white.
    """

    path: Path
    series: str | None
    size: tuple[int, int]
    frames: list[Frame]
    origin: np.ndarray | None
    slice_spacing: float | None
    is_scan: bool
    is_inverted: bool


def may_be_slice(path: Path) -> bool:
    """Return False only for a sound DICOM object of another kind, such as a structure set or a dose map."""
    try:
        with _parsed(path) as dataset:
            return _pixel_element(path, dataset) is not None and dataset.get("Modality") not in _NO_SCANS
    except ScanError:  # It is reported when the series is read.
        return True


def read_header(path: Path) -> DicomImage | None:
    """Read and check a file's header. Returns None for an object without pixels."""
    with _parsed(path) as dataset:
        pixels = _pixel_element(path, dataset)
        if pixels is None:
            return None
        if "MOSAIC" in str(dataset.get("ImageType", "")).upper():
            raise ScanError(
                f"{path} is a Siemens mosaic, with a volume's slices as tiles of one picture. Convert the series to "
                "NIfTI with dcm2niix first."
            )
        colours = str(dataset.get("PhotometricInterpretation", "")).strip()
        if dataset.get("SamplesPerPixel", 1) != 1 or colours == "PALETTE COLOR":
            raise ScanError(f"{path} is an RGB image, but one value per voxel is needed. Take it out of the folder.")

        size = (int(dataset.Columns), int(dataset.Rows))
        count = int(dataset.get("NumberOfFrames") or 1)
        if pixels.length != _UNDEFINED_LENGTH:  # Compressed pixels are checked as they are decoded.
            # pydicom has inflated a deflated file into a buffer.
            stored = (len(dataset.buffer.getvalue()) if dataset.buffer else path.stat().st_size) - pixels.value_tell
            if min(stored, pixels.length) * 8 < size[0] * size[1] * count * dataset.BitsAllocated:
                raise too_few_voxels(path, (*size, count))
        elif count > path.stat().st_size:
            raise too_few_voxels(path, (*size, count))

        shared = _first(dataset, "SharedFunctionalGroupsSequence")
        groups = dataset.get("PerFrameFunctionalGroupsSequence") or [None] * count
        if len(groups) != count:
            raise ScanError(f"{path} has {count} frames, but describes {len(groups)}. Export it again.")
        step = _numbers([groups[0], shared], dataset, "PixelMeasuresSequence", "SpacingBetweenSlices", 1)
        return DicomImage(
            path=path,
            series=dataset.get("SeriesInstanceUID") or None,
            size=size,
            frames=[_frame(own, shared, dataset, is_alone=count == 1) for own in groups],
            origin=_numbers([shared], dataset, "PlanePositionSequence", "ImagePositionPatient", 3),
            slice_spacing=None if step is None else float(step[0]),
            is_scan=dataset.get("Modality") not in _NO_SCANS,
            is_inverted=colours == "MONOCHROME1",
        )


def read_frames(image: DicomImage, indices: list[int]) -> Iterator[np.ndarray]:
    """Yield some of a file's frames as float32 arrays ``[rows, columns]``, each with its own slope and intercept."""
    with _parsed(image.path) as dataset:
        dataset.file_meta.TransferSyntaxUID = syntax = _syntax(dataset)
        dataset.SamplesPerPixel = 1
        dataset.PhotometricInterpretation = "MONOCHROME2"
        if syntax in pydicom.uid.UncompressedTransferSyntaxes:
            stored = pydicom.pixels.iter_pixels(dataset, indices=indices)
        elif syntax == pydicom.uid.RLELossless:  # SimpleITK fails on some sound RLE frames.
            stored = pydicom.pixels.iter_pixels(dataset, indices=indices, decoding_plugin="pydicom")
        else:
            stored = _decompress(image, dataset, indices)
        for index, values in zip(indices, stored, strict=True):
            frame = image.frames[index]
            yield (values * np.float64(frame.slope) + frame.intercept).astype(np.float32)


@contextmanager
def _parsed(path: Path) -> Iterator[Any]:
    """Yield a file's dataset. pydicom parses a value when it is first used, so the block's errors name the file too."""
    if not has_pydicom:
        raise MissingLibraryError(f"{path} can't be read without pydicom. Run `pip install pydicom SimpleITK`.")
    errors = pydicom.errors.InvalidDicomError, pydicom.errors.BytesLengthException
    with naming(path, *errors, AttributeError, LookupError, TypeError, struct.error):
        yield pydicom.dcmread(str(path), defer_size=4096, force=True)


def _pixel_element(path: Path, dataset: Any) -> Any:
    """Return the pixels, not yet read, or None for a kind of object that has none."""
    for keyword in _PIXEL_KEYWORDS:
        if keyword in dataset:
            return dataset.get_item(keyword, keep_deferred=True)
    # A slice that was cut off before its pixels must not pass for a report, or the series would lose it unnoticed.
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if not kind or not len(dataset) or "Image Storage" in kind.name or "BitsAllocated" in dataset:
        raise ScanError(f"{path} has no pixels: it is truncated, or isn't DICOM. Copy it again, or take it out.")
    return None


def _syntax(dataset: Any) -> Any:
    """
    Return the transfer syntax.

    For a file without meta information, it is the one that pydicom found the file to be in.
    """
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax:
        return syntax
    implicit, little_endian = dataset.original_encoding
    if implicit:
        return pydicom.uid.ImplicitVRLittleEndian
    return pydicom.uid.ExplicitVRLittleEndian if little_endian else pydicom.uid.ExplicitVRBigEndian


def _frame(own: Any, shared: Any, dataset: Any, is_alone: bool) -> Frame:
    groups = [own, shared]
    # Several frames can share anything but a position.
    placing = groups if is_alone else [own]
    top_level = dataset if is_alone else None
    slope = _numbers(groups, dataset, "PixelValueTransformationSequence", "RescaleSlope", 1)
    intercept = _numbers(groups, dataset, "PixelValueTransformationSequence", "RescaleIntercept", 1)
    return Frame(
        position=_numbers(placing, top_level, "PlanePositionSequence", "ImagePositionPatient", 3),
        orientation=_numbers(groups, dataset, "PlaneOrientationSequence", "ImageOrientationPatient", 6),
        spacing=_numbers(groups, dataset, "PixelMeasuresSequence", "PixelSpacing", 2),
        slope=float(slope[0]) if slope is not None and slope[0] else 1.0,
        intercept=0.0 if intercept is None else float(intercept[0]),
    )


def _numbers(groups: list[Any], dataset: Any, sequence: str, keyword: str, count: int) -> np.ndarray | None:
    """Return an attribute from the first functional group that has it in `sequence`, or else from the top level."""
    for holder in (*(_first(group, sequence) for group in groups), dataset):
        value = None if holder is None else holder.get(keyword)
        if value not in (None, ""):
            numbers = np.array(value, dtype=float).ravel()
            if len(numbers) != count or not np.isfinite(numbers).all():
                raise ValueError(f"its {keyword} is {value}, but must be {count} finite numbers")
            return numbers
    return None


def _first(dataset: Any, sequence: str) -> Any:
    return next(iter(dataset.get(sequence) or ()), None) if dataset is not None else None


def _decompress(image: DicomImage, dataset: Any, indices: list[int]) -> Iterator[np.ndarray]:
    """
    Yield the stored values of compressed frames.

    SimpleITK has the JPEG codecs that pydicom lacks, but it would invert the values or apply another frame's slope.
    So it is given each frame in a file that holds nothing else.
    """
    require_simpleitk(image.path)
    frames = list(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=len(image.frames)))
    if len(frames) < len(image.frames):
        raise too_few_voxels(image.path, (*image.size, len(image.frames)))
    bare = pydicom.Dataset()
    bare.update({keyword: dataset[keyword].value for keyword in _PIXEL_FORMAT})
    bare.SamplesPerPixel = 1
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    bare.SOPInstanceUID = "1.2"
    bare.ensure_file_meta()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "frame.dcm")
        for index in indices:
            bare.add_new("PixelData", "OB", pydicom.encaps.encapsulate([frames[index]]))
            bare.save_as(file, enforce_file_format=True)
            with read_with_itk(file, "GDCMImageIO") as values:
                if values.shape != (1, *image.size[::-1]):
                    raise ValueError(f"its header says {image.size[::-1]} pixels, but it holds {values.shape[1:]}")
                yield values[0].copy()
