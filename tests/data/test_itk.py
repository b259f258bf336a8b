import locale

import nibabel as nib
import numpy as np
import pytest

from monai_ext.data import ScanError
from monai_ext.data.io import itk
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.files import Content
from monai_ext.data.io.reading import open_volume
from tests.scans import AFFINE, flip_bit, voxels, write_scan

sitk = pytest.importorskip("SimpleITK")

ARRAY = voxels()
TURNED = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.3)) @ AFFINE


def read(path):
    (scan,) = find_scans(path)
    volume = open_volume(scan.path)
    return volume.read(), volume.affine


def convert(path, compressed=False):
    source = write_scan(path.parent / ".source.nii", affine=TURNED)
    sitk.WriteImage(sitk.ReadImage(str(source)), str(path), compressed)
    return path


def write_series(folder, positions, suffix=".dcm", series="1.2.3"):
    """Axial slices with their names in the wrong order, 1.5 mm between columns and 1 mm between rows."""
    folder.mkdir(exist_ok=True)
    for index, position in enumerate(positions):
        image = sitk.GetImageFromArray(ARRAY[:, :, index].T)
        image.SetSpacing((1.5, 1.0))
        image.SetMetaData("0008|0060", "CT")
        image.SetMetaData("0020|000e", series)
        image.SetMetaData("0020|0032", "\\".join(map(str, position)))
        image.SetMetaData("0020|0037", "1\\0\\0\\0\\1\\0")
        writer = sitk.ImageFileWriter()
        writer.KeepOriginalImageUIDOn()
        writer.SetFileName(str(folder / "new.dcm"))
        before = locale.setlocale(locale.LC_ALL)
        writer.Execute(image)
        locale.setlocale(locale.LC_ALL, before)  # The DICOM writer leaves the whole process in the C locale.
        (folder / "new.dcm").rename(folder / f"IM{series[-1]}{index * 7 % 9}{suffix}")
    return folder


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nhdr"])
def test_formats_give_the_voxels_and_affine_of_the_nifti(suffix, compressed, tmp_path, caplog):
    convert(tmp_path / f"a{suffix}", compressed)
    array, affine = read(tmp_path)
    np.testing.assert_array_equal(array, ARRAY)
    np.testing.assert_allclose(affine, TURNED, atol=1e-5)
    assert not caplog.records


@pytest.mark.parametrize("name", ["José 1.MHA", "José 1.NRRD"])
def test_upper_case_suffixes(name, tmp_path):
    convert(tmp_path / name.lower()).rename(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path)[0], ARRAY)


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_detached_voxels_are_part_of_the_content(suffix, tmp_path):
    before = Content.of(convert(tmp_path / f"a{suffix}"))
    flip_bit(tmp_path / "a.raw", 10)
    assert Content.of(tmp_path / f"a{suffix}").sha256 != before.sha256


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("lost", [100, 3000])
@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_a_truncated_file_is_named(suffix, lost, compressed, tmp_path):
    path = convert(tmp_path / f"a{suffix}", compressed)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ScanError, match=f"a{suffix}.* truncated"):
        read(path)


@pytest.mark.parametrize(("vector", "cause"), [(True, "vector or RGB image with 3"), (False, "5 time points")])
def test_vectors_and_time_series_are_named(vector, cause, tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(voxels((5, 4, 4, 3)), isVector=vector), str(tmp_path / "a.mha"))
    with pytest.raises(ScanError, match=f"a.mha .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_a_dicom_series_is_sorted_by_position_and_keeps_its_tilt(suffix, tmp_path):
    folder = write_series(tmp_path / "series.1", [(10, 20 + 0.5 * k, 30 + 2 * k) for k in range(9)], suffix)
    (folder / "notes.txt").write_text("no scan")
    for path in (tmp_path, folder, folder / f"IM30{suffix}"):
        array, affine = read(path)
        np.testing.assert_array_equal(array, ARRAY)
        np.testing.assert_allclose(affine[:3], [[-1.5, 0, 0, -10], [0, -1, -0.5, -20], [0, 0, 2, 30]])
        assert find_scans(path)[0].name() == "series.1"


@pytest.mark.parametrize(("heights", "cause"), [([0, 2, 6, 8], "some are missing"), ([0, 2, 0, 2], "time series")])
def test_an_irregular_series_is_refused(heights, cause, tmp_path):
    with pytest.raises(ScanError, match=cause):
        read(write_series(tmp_path, [(0, 0, height) for height in heights]))


def test_two_series_in_a_folder_are_refused(tmp_path):
    write_series(tmp_path, [(0, 0, 0), (0, 0, 1)])
    write_series(tmp_path, [(0, 0, 2), (0, 0, 3)], series="1.2.4")
    with pytest.raises(ScanError, match="holds 2 DICOM series"):
        read(tmp_path)


def test_a_truncated_slice_is_refused(tmp_path):
    file = write_series(tmp_path, [(0, 0, k) for k in range(3)]) / "IM37.dcm"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ScanError, match=r"IM37\.dcm.*truncated"):
        read(tmp_path)


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    convert(tmp_path / "a.mha")
    monkeypatch.setattr(itk, "optional_import", lambda name: (None, False))
    with pytest.raises(ScanError, match=r"a\.mha.*pip install SimpleITK"):
        read(tmp_path)


def test_a_real_series_equals_its_nifti(real_data):
    array, affine = read(real_data / "formats/dicom_ct_shoulder")
    twin = nib.load(real_data / "volumes/ct/shoulder.nii.gz")
    np.testing.assert_array_equal(array, twin.get_fdata())
    np.testing.assert_allclose(affine, twin.affine, atol=1e-3)
