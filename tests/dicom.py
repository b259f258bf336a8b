"""Synthetic DICOM, written with pydicom from the standard's attributes."""

import locale

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")

AXIAL = [1, 0, 0, 0, 1, 0]


def heights(*values):
    return [(10, 20, 30 + value) for value in values]


def dataset(**attributes):
    result = pydicom.Dataset()
    result.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return result


def decimals(values):
    return values and [f"{value:.9g}" for value in values]


def jpeg(plane, path):
    """A plane as lossless JPEG, which pydicom can't write. The file at `path` is overwritten."""
    sitk = pytest.importorskip("SimpleITK")
    before = locale.setlocale(locale.LC_ALL)
    sitk.WriteImage(sitk.GetImageFromArray(plane), str(path), True, imageIO="GDCMImageIO", compressor="JPEG")
    locale.setlocale(locale.LC_ALL, before)  # The DICOM writer leaves the whole process in the C locale.
    return next(pydicom.encaps.generate_frames(pydicom.dcmread(path).PixelData, number_of_frames=1))


def save(path, bare=False, syntax=pydicom.uid.ExplicitVRLittleEndian, **attributes):
    """A `bare` file has neither a preamble nor meta information."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = dataset(SOPInstanceUID=pydicom.uid.generate_uid(), **attributes)
    if bare:
        data.save_as(path, implicit_vr=syntax.is_implicit_VR, little_endian=True)
        return path
    data.ensure_file_meta()
    data.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
    if syntax == pydicom.uid.RLELossless:
        data.compress(syntax)
    elif syntax.is_compressed:
        planes = data.pixel_array.reshape(-1, data.Rows, data.Columns)
        data.PixelData = pydicom.encaps.encapsulate([jpeg(plane, path) for plane in planes])
        data.file_meta.TransferSyntaxUID = syntax
    data.save_as(path, enforce_file_format=True)
    return path


def save_image(path, planes, **attributes):
    """`planes` is [frames, rows, columns]."""
    defaults = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "Modality": "CT",
        "SeriesInstanceUID": "1.2.3",
        "Rows": planes.shape[1],
        "Columns": planes.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "PixelData": planes.astype("<i2").tobytes(),
    }
    return save(path, **defaults | attributes)


def write_slices(folder, array, positions, orientation=AXIAL, spacing=(1, 1.5), suffix=".dcm", **attributes):
    """One file for each slice of an array [columns, rows, slices], with the names out of order."""
    for index, position in enumerate(positions):
        save_image(
            folder / f"IM{index * 7 % 101}{suffix}",
            array[:, :, index].T[None] + 1024 + index,
            ImagePositionPatient=decimals(position and list(position)),
            ImageOrientationPatient=decimals(orientation),
            PixelSpacing=decimals(spacing),
            RescaleSlope=1,
            RescaleIntercept=-1024 - index,
            **attributes,
        )
    return folder


def write_frames(path, array, positions, order=None, orientation=AXIAL, spacing=(1, 1.5), rescale=True, **attributes):
    """The slices in `order` as one enhanced file. With `rescale`, each has a slope and an intercept of its own."""
    order = range(len(positions)) if order is None else order
    scales = [(1 / (1 + index % 3), 10 * index) if rescale else (1, -1024) for index in order]
    groups = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=decimals(list(positions[index])))],
            PlaneOrientationSequence=[dataset(ImageOrientationPatient=decimals(orientation))],
            PixelValueTransformationSequence=[dataset(RescaleSlope=f"{slope:.12g}", RescaleIntercept=intercept)],
        )
        for index, (slope, intercept) in zip(order, scales, strict=True)
    ]
    planes = [(array[:, :, index].T - b) / a for index, (a, b) in zip(order, scales, strict=True)]
    save_image(
        path,
        np.round(planes),
        SOPClassUID=pydicom.uid.EnhancedCTImageStorage,
        NumberOfFrames=len(groups),
        SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[dataset(PixelSpacing=decimals(spacing))])],
        PerFrameFunctionalGroupsSequence=groups,
        **attributes,
    )
    return path.parent
