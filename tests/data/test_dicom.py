import locale
import os
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.data import Preprocessing, ScanError
from monai_ext.data.io import dicom_files
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.reading import open_volume
from tests.dicom import AXIAL, heights, pydicom, save, save_image, write_frames, write_slices
from tests.scans import voxels

sitk = pytest.importorskip("SimpleITK")
uid = pydicom.uid

ARRAY = voxels((10, 7, 6))
EVEN = heights(0, 2, 4, 6, 8, 10)
AFFINE = [[-1.5, 0, 0, -10], [0, -1, 0, -20], [0, 0, 2, 30], [0, 0, 0, 1]]
SHUFFLED = [0, 2, 4, 5, 3, 1]


def read(path):
    (scan,) = find_scans(path)
    volume = open_volume(scan.path)
    return volume.read(), volume.affine


def in_several_files(folder, *orders):
    for number, order in enumerate(orders):
        write_frames(folder / f"{number}.dcm", ARRAY, EVEN, order)


def beside_other_objects(folder):
    write_slices(folder, ARRAY, EVEN)
    for place in (folder, folder.parent, folder.parent / "contours"):
        save(place / "DIRFILE", SOPClassUID=uid.MediaStorageDirectoryStorage)
        save(place / "RS.dcm", SOPClassUID=uid.RTStructureSetStorage, SeriesInstanceUID="1.2.4")
        save(place / "report", SOPClassUID=uid.BasicTextSRStorage, SeriesInstanceUID="1.2.5")
        save_image(place / "RD.dcm", np.ones((1, 3, 3)), Modality="RTDOSE", SeriesInstanceUID="1.2.6")
        (place / "notes.txt").write_text("no scan")


def slices(**options):
    return lambda folder: write_slices(folder, ARRAY, EVEN, **options)


def frames(**options):
    return lambda folder: write_frames(folder / "a.dcm", ARRAY, EVEN, SHUFFLED, **options)


FORMS = {
    "plain": slices(),
    "no suffix": slices(suffix=""),
    "named .img": slices(suffix=".IMG"),
    "no preamble": slices(suffix="", bare=True, syntax=uid.ImplicitVRLittleEndian),
    "no preamble, explicit, .img": slices(suffix=".img", bare=True),
    "MONOCHROME1": slices(PhotometricInterpretation="MONOCHROME1"),
    "compressed MONOCHROME1": slices(PhotometricInterpretation="MONOCHROME1", syntax=uid.JPEGLosslessSV1),
    "deflated": slices(syntax=uid.DeflatedExplicitVRLittleEndian),
    "frames": frames(),
    "RLE frames": frames(syntax=uid.RLELossless),
    "JPEG frames": frames(syntax=uid.JPEGLosslessSV1),
    "a frame in each file": lambda folder: in_several_files(folder, *([index] for index in SHUFFLED)),
    "frames in two files": lambda folder: in_several_files(folder, [4, 0, 3], [1, 5, 2]),
    "beside other objects": beside_other_objects,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_plain_volume(form, tmp_path, caplog):
    FORMS[form](tmp_path / "series")
    array, affine = read(tmp_path)
    np.testing.assert_allclose(array, ARRAY, atol=1e-6)
    np.testing.assert_allclose(affine, AFFINE)
    assert not caplog.records


@pytest.mark.parametrize("suffix", [".dcm", "", ".img"])
def test_a_series_keeps_its_tilt_and_is_named_by_its_folder_or_a_slice(suffix, tmp_path):
    folder = write_slices(tmp_path / "series.1", ARRAY, [(10, 20 + k / 2, 30 + 2 * k) for k in range(6)], suffix=suffix)
    for path in (tmp_path, folder, folder / f"IM7{suffix}"):
        array, affine = read(path)
        np.testing.assert_array_equal(array, ARRAY)
        np.testing.assert_allclose(affine[:3], [[-1.5, 0, 0, -10], [0, -1, -0.5, -20], [0, 0, 2, 30]])
        assert find_scans(path)[0].name() == "series.1"


def test_jpeg_2000_slices_from_another_writer(tmp_path):
    array = voxels((40, 36, 3))
    before = locale.setlocale(locale.LC_ALL)
    for index in range(3):
        image = sitk.GetImageFromArray(array[:, :, index].T)
        for tag, value in {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0032": f"0\\0\\{index}"}.items():
            image.SetMetaData(tag, value)
        writer = sitk.ImageFileWriter()
        writer.KeepOriginalImageUIDOn()
        writer.SetFileName(str(tmp_path / f"{index}.dcm"))
        writer.SetUseCompression(True)
        writer.SetCompressor("JPEG2000")
        writer.Execute(image)
    locale.setlocale(locale.LC_ALL, before)  # The DICOM writer leaves the whole process in the C locale.
    assert pydicom.dcmread(tmp_path / "0.dcm").file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(read(tmp_path)[0], array)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLosslessSV1], ids=["RLE", "JPEG"])
def test_compressed_pixels_that_are_fewer_than_the_header_says_are_refused(syntax, tmp_path):
    data = pydicom.dcmread(path := save_image(tmp_path / "a.dcm", ARRAY.T[:1], syntax=syntax))
    data.Rows *= 2
    data.save_as(path)
    with pytest.raises(ScanError, match=r"a\.dcm.*damaged"):
        read(tmp_path)


def test_bits_beyond_those_stored_are_ignored(tmp_path):
    save_image(tmp_path / "a.dcm", np.array([[[0x7FFF, 0x1005]]]), BitsStored=12, HighBit=11)
    assert read(tmp_path)[0].ravel().tolist() == [-1, 5]


@pytest.mark.parametrize("step", [0.625, 0.25])
def test_positions_rounded_to_a_tenth_of_a_millimetre(step, tmp_path):
    array = voxels((4, 4, 9))
    result, affine = read(write_slices(tmp_path, array, heights(*np.round(np.arange(9) * step + 0.001, 1))))
    np.testing.assert_array_equal(result, array)
    assert affine[2, 2] == pytest.approx(step)


@pytest.mark.parametrize(
    ("step", "shift", "is_even"), [(2, 0.49, True), (2, 0.51, False), (0.2, 0.09, True), (0.2, 0.11, False)]
)
def test_a_slice_is_out_of_place_beyond_a_quarter_step_and_a_tenth_of_a_millimetre(step, shift, is_even, tmp_path):
    write_slices(tmp_path, ARRAY, heights(0, step, 2 * step + shift, 3 * step))
    assert (open_volume(tmp_path, uneven=True).slice_positions is None) == is_even


DRIFT = np.cumsum([0, *[5] * 12, *[4.5] * 12])
TWO_DISTANCES = np.cumsum([0, *[2.5] * 4, *[7.5] * 3])


@pytest.mark.parametrize("levels", [DRIFT, TWO_DISTANCES], ids=["drift", "two distances"])
@pytest.mark.parametrize("orientation", [AXIAL, [0, 1, 0, 1, 0, 0]], ids=["upwards", "downwards"])
def test_uneven_slices_need_a_spacing_and_come_back_on_an_even_grid(levels, orientation, tmp_path, caplog):
    array = np.broadcast_to(np.round(8 * levels) - 500, (6, 5, len(levels)))  # linear in the height
    (scan,) = find_scans(write_slices(tmp_path / "series", array, heights(*levels), orientation), "ct")
    steps = np.diff(levels)
    with pytest.raises(ScanError, match=r"series has unevenly spaced slices.*--spacing"):
        Preprocessing()(scan)
    image, geometry = Preprocessing(spacing=1.5)(scan)
    assert f"to {steps.max():g} mm apart" in caplog.text and "missing" in caplog.text

    def truth(affine, count):
        return 8 * (affine[2][2] * np.arange(count) + affine[2][3] - 30).clip(0, levels[-1]) - 500

    depth = geometry.extent[2]
    np.testing.assert_allclose(image[0, 1, 1, :depth] * 2000 - 1000, truth(geometry.affine, depth), atol=1e-2)
    geometry.save(image, tmp_path / "back.nii.gz")
    back = nib.load(tmp_path / "back.nii.gz")
    assert back.shape == (6, 5, round(levels[-1] / steps.min()) + 1)
    assert back.header.get_zooms()[2] == steps.min()
    np.testing.assert_allclose(back.get_fdata()[1, 1, 1:-1], truth(back.affine, back.shape[2])[1:-1], atol=1e-2)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([2, 2, 52, 2], "52 mm after slice 3"),
        ([2, 3.2, 2, 5, 5], "3.2 mm after slice 2"),
        ([2, 2, 2, 9], "9 mm after slice 4"),
        ([2, 20, 30, 2], "20 mm after slice 2"),
    ],
    ids=["in the middle", "beside a change", "at the end", "around a lone slice"],
)
def test_a_gap_is_refused_whatever_the_spacing(steps, message, tmp_path):
    (scan,) = find_scans(write_slices(tmp_path, voxels((4, 4, len(steps) + 1)), heights(0, *np.cumsum(steps))), "ct")
    for spacing in (None, 2):
        with pytest.raises(ScanError, match=f"has a gap of {message}.*Complete the series"):
            Preprocessing(spacing)(scan)


def two_series(folder):
    write_slices(folder, ARRAY, EVEN)
    write_slices(folder, ARRAY, heights(12, 14), suffix=".ima", SeriesInstanceUID="1.2.4")


def with_a_localiser(folder):
    write_slices(folder, ARRAY, EVEN)
    write_slices(folder, ARRAY, heights(12), [0, 1, 0, 0, 0, -1], suffix=".ima")


FAULTS = {
    "from 2 to 4 mm apart": lambda folder: write_slices(folder, ARRAY, heights(0, 2, 6, 8)),
    "from 2 to 6 mm apart": lambda folder: write_frames(folder / "a.dcm", ARRAY, EVEN, [0, 1, 4, 5]),
    "one position: a time series": lambda folder: write_slices(folder, ARRAY, heights(0, 2, 0.001, 2.001)),
    "several slices at one": lambda folder: write_frames(folder / "a.dcm", ARRAY, EVEN, SHUFFLED * 2),
    "shifted sideways": lambda folder: write_slices(folder, ARRAY, [(0, 0, 0), (5, 0, 2), (0, 0, 4)]),
    "without a position": lambda folder: write_slices(folder, ARRAY, [None, None]),
    "order is unknown": lambda folder: save_image(folder / "a.dcm", ARRAY.T, NumberOfFrames=6),
    "holds 2 DICOM series": two_series,
    "different sizes or directions": with_a_localiser,
    "claims 10×14×1 voxels": slices(Rows=14),
    "mosaic.*dcm2niix": slices(ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"]),
    "RGB": slices(SamplesPerPixel=3, PhotometricInterpretation="RGB"),
    "ImageOrientationPatient": slices(orientation=[1, 0, 0, 1, 0, 0]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_series(cause, tmp_path):
    FAULTS[cause](tmp_path / "series")
    with pytest.raises(ScanError, match=f"/series.*{cause}"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless], ids=["plain", "compressed"])
def test_a_last_slice_that_is_cut_off_anywhere_is_refused(syntax, tmp_path):
    file = write_slices(tmp_path, ARRAY, EVEN[:2], syntax=syntax) / "IM7.dcm"
    data = file.read_bytes()
    for length in range(0, len(data) - 8, 13):
        file.write_bytes(data[:length])
        with pytest.raises(ScanError, match=r"IM7\.dcm.*truncated"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("options", "warning", "width"),
    [
        ({"spacing": None}, "no pixel spacing", 1),
        ({"spacing": (0, 0)}, "no pixel spacing", 1),
        ({"orientation": None}, "no orientation", 1.5),
    ],
)
def test_missing_geometry_is_a_warning(options, warning, width, tmp_path, caplog):
    array, affine = read(write_slices(tmp_path / "series", ARRAY, EVEN, **options))
    np.testing.assert_array_equal(array, ARRAY)
    np.testing.assert_allclose(affine.diagonal(), [-width, -1, 2, 1])
    assert f"series has {warning}" in caplog.text


def test_frames_with_only_a_distance_between_them_are_read_with_a_warning(tmp_path, caplog):
    geometry = {"ImagePositionPatient": [10, 20, 30], "ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1.5]}
    save_image(tmp_path / "a.dcm", ARRAY.T, NumberOfFrames=6, SpacingBetweenSlices=2, **geometry)
    array, affine = read(tmp_path)
    np.testing.assert_array_equal(array, ARRAY)
    np.testing.assert_allclose(affine, AFFINE)
    assert "frames without positions" in caplog.text


def test_raw_voxels_that_start_like_dicom_stay_half_of_their_pair(tmp_path):
    array = np.zeros((4, 4, 4), np.int16)
    array[:4, 0, 0] = [8, 5, 10, 0]
    nib.Nifti1Pair(array, np.eye(4)).to_filename(tmp_path / "a.hdr")
    np.testing.assert_array_equal(read(tmp_path)[0], array)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    write_slices(tmp_path / "a", ARRAY, EVEN, syntax=uid.JPEGLosslessSV1).rename(tmp_path / os.fsdecode(b"Jos\xe9"))
    np.testing.assert_array_equal(read(tmp_path)[0], ARRAY)


def test_without_pydicom_the_error_says_what_to_install(tmp_path, monkeypatch):
    write_slices(tmp_path, ARRAY, EVEN)
    monkeypatch.setattr(dicom_files, "has_pydicom", False)
    with pytest.raises(ScanError, match="pip install pydicom"):
        read(tmp_path)


def test_a_real_series_equals_its_nifti(real_data):
    array, affine = read(real_data / "formats/dicom_ct_shoulder")
    twin = nib.load(real_data / "volumes/ct/shoulder.nii.gz")
    np.testing.assert_array_equal(array, twin.get_fdata())
    np.testing.assert_allclose(affine, twin.affine, atol=1e-3)
