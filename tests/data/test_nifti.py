import gzip
import itertools
import tracemalloc

import nibabel as nib
import numpy as np
import pytest

from monai_ext.data import Preprocessing, ScanError
from monai_ext.data.io.discovery import find_scans
from tests.scans import AFFINE, ct_image, flip_bit, voxels, write_scan

ARRAY = voxels()
TURNED = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.3)) @ AFFINE
SHEARED = nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.33], [0, 0, 1]])) @ AFFINE


def preprocess(path, modality="ct", **options):
    (scan,) = find_scans(path, modality)
    return Preprocessing(**options)(scan)


def assert_round_trip(path, source, tmp_path, affine=AFFINE):
    """The file gives the clean image, and that image goes back to what nibabel makes of the file."""
    image, geometry = preprocess(path)
    np.testing.assert_array_equal(image, ct_image(ARRAY))
    np.testing.assert_allclose(geometry.affine, affine, atol=1e-4)
    geometry.save(image, tmp_path / "back.nii.gz")
    back = nib.load(tmp_path / "back.nii.gz")
    np.testing.assert_allclose(back.get_fdata(), source.get_fdata().squeeze().clip(-1000, 1000), atol=1e-3)
    np.testing.assert_allclose(back.affine, source.affine, rtol=1e-6, atol=1e-7)
    return back


def plain(array=ARRAY, affine=AFFINE, kind=nib.Nifti1Image, **header):
    return kind(array, affine, kind.header_class(**header), dtype=array.dtype)


def sloped():
    image = plain((ARRAY + 1200) * 2)
    image.header.set_slope_inter(0.5, -1200)
    return image


def qform_only():
    image = plain()
    image.set_qform(AFFINE, code=1)
    image.set_sform(None, code=0)
    return image


def extended():
    image = plain()
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"from the scanner" * 20))
    return image


FORMS = {
    "plain.nii": plain,
    "two.nii.gz": lambda: plain(kind=nib.Nifti2Image),
    "pair.hdr": lambda: plain(kind=nib.Nifti1Pair),
    "pair_two.hdr": lambda: plain(kind=nib.Nifti2Pair),
    "pair.img.gz": lambda: plain(kind=nib.Nifti1Pair),
    "UPPER.NII.GZ": plain,
    "UPPER.HDR": lambda: plain(kind=nib.Nifti1Pair),
    "big_endian.nii": lambda: plain(endianness=">"),
    "big_endian_two.nii": lambda: plain(kind=nib.Nifti2Image, endianness=">"),
    "sloped.nii": sloped,
    "qform_only.nii": qform_only,
    "extended.nii": extended,
    "4d.nii": lambda: plain(ARRAY[..., None]),
    "5d.nii": lambda: plain(ARRAY[..., None, None]),
    "São José v1.2 (copy).nii.gz": plain,
    **{f"{t}.nii": lambda t=t: plain(ARRAY.astype(t)) for t in ("int32", "int64", "float32", "float64")},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_image_and_goes_back(name, tmp_path, caplog):
    FORMS[name]().to_filename(tmp_path / name)
    assert_round_trip(tmp_path, nib.load(tmp_path / name), tmp_path)
    assert not caplog.records


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint32", "uint64"])
def test_small_and_unsigned_types(dtype, tmp_path):
    array = ARRAY % 100
    image, _ = preprocess(write_scan(tmp_path / "a.nii", array.astype(dtype)))
    np.testing.assert_array_equal(image, ct_image(array))


def test_all_48_axis_orders(tmp_path):
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        source = plain().as_reoriented(np.array([axes, signs]).T)
        source.to_filename(tmp_path / "a.nii")
        assert_round_trip(tmp_path / "a.nii", source, tmp_path)


@pytest.mark.parametrize("affine", [TURNED, SHEARED], ids=["oblique", "sheared"])
def test_oblique_and_sheared_voxels_are_kept_as_they_are(affine, tmp_path, caplog):
    source = plain(affine=affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    source.to_filename(tmp_path / "a.nii")
    assert_round_trip(tmp_path / "a.nii", source, tmp_path, affine)
    preprocess(tmp_path / "back.nii.gz")
    assert not caplog.records


@pytest.mark.parametrize(("unit", "per_mm"), [("meter", 1e-3), ("micron", 1e3)])
def test_units_become_millimetres_and_come_back(unit, per_mm, tmp_path):
    source = plain(affine=np.diag([per_mm] * 3 + [1]) @ AFFINE)
    source.header.set_xyzt_units(unit, "sec")
    source.to_filename(tmp_path / "a.nii")
    assert assert_round_trip(tmp_path / "a.nii", source, tmp_path).header.get_xyzt_units()[0] == unit


@pytest.mark.parametrize("shape", [(20, 17, 1), (1, 17, 9), (20, 2, 1), (20, 17)])
def test_thin_volumes(shape, tmp_path):
    array = voxels(shape)
    image, geometry = preprocess(write_scan(tmp_path / "a.nii", array))
    np.testing.assert_array_equal(image, ct_image(np.atleast_3d(array)))
    np.testing.assert_allclose(geometry.restore(image), np.atleast_3d(array).clip(-1000, 1000), atol=1e-3)


def test_a_file_unpacked_without_being_renamed(tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(plain().to_bytes())
    np.testing.assert_array_equal(preprocess(tmp_path)[0], ct_image(ARRAY))


def packed(image):
    return gzip.compress(image.to_bytes())


def claiming(*shape):
    data = plain().to_bytes()
    header = nib.Nifti1Header(data[:348])
    header.set_data_shape(shape)
    return header.binaryblock + data[348:]


RGB = np.zeros((4, 4, 4), [(channel, "u1") for channel in "RGB"])
FAULTS = {
    "40 time points": lambda: packed(plain(voxels((4, 4, 4, 40)))),
    "vector image with 3": lambda: packed(plain(voxels((4, 4, 4, 1, 3)))),
    "RGB": lambda: packed(plain(RGB)),
    "complex": lambda: packed(plain(ARRAY.astype(np.complex64))),
    "is empty": lambda: b"",
    "no NIfTI header": lambda: b"<html>Not found</html>",
    "is truncated. Copy": lambda: packed(plain())[:-500],
    "is truncated, or": lambda: plain().to_bytes()[:-1],
    "only NaN": lambda: packed(plain(np.full((4, 4, 4), np.nan))),
    "constant": lambda: packed(plain(np.full((4, 4, 4), 7.0))),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_file(cause, tmp_path):
    (tmp_path / "bad.nii.gz").write_bytes(FAULTS[cause]())
    with pytest.raises(ScanError, match=f"bad.nii.gz .*{cause}"):
        preprocess(tmp_path, "mr")


def test_a_flipped_bit_in_compressed_voxels_is_noticed(tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(plain().to_bytes(), compresslevel=0))
    flip_bit(tmp_path / "a.nii.gz", 2000)
    with pytest.raises(ScanError, match="CRC"):
        preprocess(tmp_path)


@pytest.mark.parametrize("lost", ["a.img", "a.hdr"])
def test_half_a_pair_names_the_other_half(lost, tmp_path):
    plain(kind=nib.Nifti1Pair).to_filename(tmp_path / "a.hdr")
    (tmp_path / lost).unlink()
    with pytest.raises(ScanError, match=f"{lost}.* doesn't exist"):
        preprocess(tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (claiming(30000, 30000, 30000), "limit of 8,589,934,592.*--max-voxels"),
        (claiming(1024, 1024, 2048), "more than the file holds"),
        (gzip.compress(claiming(1024, 1024, 2048)), "more than the file holds"),
        (gzip.compress(claiming(128, 128, 128)), "more than the file holds"),
    ],
    ids=["limit", "plain", "gzip", "within gzip's ratio"],
)
def test_a_lying_header_is_refused_before_its_voxels_are_allocated(data, cause, tmp_path):
    (tmp_path / "a.nii").write_bytes(data)
    tracemalloc.start()
    with pytest.raises(ScanError, match=cause):
        preprocess(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128**3 * 2


def test_the_limit_is_adjustable(tmp_path):
    path = write_scan(tmp_path / "a.nii", voxels((32, 32, 32)))
    preprocess(path, max_voxels=32**3)
    with pytest.raises(ScanError, match="claims 32×32×32 voxels"):
        preprocess(path, max_voxels=32**3 - 1)
    with pytest.raises(ScanError, match="would be preprocessed to"):
        preprocess(path, spacing=0.001)


def test_a_missing_orientation_is_a_warning(tmp_path, caplog):
    nib.Nifti1Image(ARRAY, None).to_filename(tmp_path / "a.nii")
    _, geometry = preprocess(tmp_path)
    assert "a.nii has no orientation" in caplog.text
    np.testing.assert_allclose(geometry.original_affine, nib.load(tmp_path / "a.nii").affine)


def test_of_contradictory_orientations_the_sform_holds(tmp_path, caplog):
    image = plain()
    image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, code=1, update_affine=False)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(preprocess(tmp_path)[0], ct_image(ARRAY))
    assert "a.nii has contradictory orientations: qform (LAS) and sform (RAS)" in caplog.text


def test_a_broken_qform_beside_a_sound_sform(tmp_path, caplog):
    data = plain().to_bytes()
    header = nib.Nifti1Header(data[:348])
    header["qform_code"], header["quatern_b"] = 1, 2
    (tmp_path / "a.nii").write_bytes(header.binaryblock + data[348:])
    np.testing.assert_allclose(preprocess(tmp_path)[1].affine, AFFINE)
    assert "Its sform is used" in caplog.text


def test_analyze(tmp_path, caplog):
    nib.AnalyzeImage(ARRAY[::-1], AFFINE).to_filename(tmp_path / "a.hdr")
    image, geometry = preprocess(tmp_path)
    np.testing.assert_array_equal(image, ct_image(ARRAY))
    np.testing.assert_allclose(geometry.original_affine, nib.load(tmp_path / "a.hdr").affine)
    assert "has no orientation" in caplog.text


@pytest.mark.parametrize("has_qform", [True, False])
def test_an_sform_of_zeros(has_qform, tmp_path, caplog):
    data = qform_only().to_bytes()
    header = nib.Nifti1Header(data[:348])
    header.set_sform(np.zeros((4, 4)), code=1)
    header["qform_code"] = has_qform
    (tmp_path / "a.nii").write_bytes(header.binaryblock + data[348:])
    if has_qform:
        np.testing.assert_allclose(preprocess(tmp_path)[1].affine, AFFINE)
        assert "Its qform is used" in caplog.text
    else:
        with pytest.raises(ScanError, match="doesn't span three dimensions"):
            preprocess(tmp_path)
