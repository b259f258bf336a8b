"""Which intensities become 0 and 1, and which scans are refused for theirs."""

import nibabel as nib
import numpy as np
import pytest

from monai_ext.data import LoadScan, Preprocessing, ScanError
from monai_ext.data.io.discovery import find_scans
from tests.scans import voxels, write_scan

INSIDE = np.hypot(*(np.indices((40, 36, 12))[:2] - 18)) < 12
NOISE = np.random.default_rng(0).normal(size=INSIDE.shape)
MR = np.where(INSIDE, 400 + 40 * NOISE, 0).round()
CT = np.where(INSIDE, 40, -1000) + (10 * NOISE).round()


def read(folder, array, modality, strict=True, **options):
    (scan,) = find_scans(write_scan(folder / "a.nii", array.astype(np.float32)), modality)
    image, geometry = Preprocessing(pad_to=1, **options)(scan, strict)
    return image[0].numpy(), geometry.window


def with_corner(array, value, size=1):
    array = array.copy()
    array[:size, :size, :size] = value
    return array


@pytest.mark.parametrize("modality", ["mr", "pet"])
@pytest.mark.parametrize(
    "array",
    [
        MR,
        with_corner(MR, -32768),
        with_corner(with_corner(MR, -9000, 3), -32768),
        np.where(INSIDE, MR, -1),
        np.where(INSIDE, MR, -1000),
        np.where(INSIDE, MR, -3.4e38),
        np.where(INSIDE, MR, -np.abs(15 * NOISE)),
    ],
    ids=["clean", "a voxel", "several", "filled with -1", "filled with -1000", "filled with the least", "ringing"],
)
def test_negative_voxels_in_mr_are_background(array, modality, tmp_path):
    np.testing.assert_allclose(read(tmp_path, array, modality)[0], MR / np.percentile(MR, 99.5), atol=1e-6)


def test_a_stray_voxel_leaves_a_scan_without_zeros_its_scale(tmp_path):
    assert read(tmp_path, with_corner(MR + 100, -5), "mr")[1] == [100, np.percentile(MR + 100, 99.5)]


SIGNED = {
    "z-scored": (MR - MR.mean()) / MR.std(),
    "z-scored in a mask": NOISE * INSIDE,
    "from -1 to 1": 2 * MR / MR.max() - 1,
    "whole numbers": voxels(),
    "all negative": MR - 2000,
}


@pytest.mark.parametrize("kind", SIGNED)
def test_a_signed_scan_keeps_its_range(kind, tmp_path):
    np.testing.assert_allclose(read(tmp_path, SIGNED[kind], "mr")[1], np.percentile(SIGNED[kind], [0, 99.5]), rtol=1e-6)


def test_a_stray_voxel_does_not_flatten_a_signed_scan(tmp_path):
    low, _ = read(tmp_path, with_corner(SIGNED["z-scored"], -32768), "mr")[1]
    assert low == pytest.approx(SIGNED["z-scored"].min())


NOT_HU = {
    "offset": CT + 1024,
    "offset, with a negative voxel": with_corner(CT + 1024, -2000),
    "offset, with its padding": with_corner(CT + 1024, -976, 6),
    "normalised": CT / 500,
    "mr": MR,
    "mr with a negative voxel": with_corner(MR, -32768),
    "mr with a fill value": np.where(INSIDE, MR, -1),
    "mr with ringing": MR + 3 * NOISE,
    "mr without background": np.abs(200 * NOISE),
}


@pytest.mark.parametrize("kind", NOT_HU)
def test_a_ct_in_other_units_is_refused_unless_a_range_is_given(kind, tmp_path):
    array = NOT_HU[kind]
    with pytest.raises(ScanError, match=r"a\.nii is listed as CT.*aren't Hounsfield units.*--intensity-range"):
        read(tmp_path, array, "ct")
    scaled = read(tmp_path, array, "ct", intensity_range=(0, 2000))[0]
    np.testing.assert_allclose(scaled, array.clip(0, 2000) / 2000, atol=1e-6)
    for scaled, _ in (read(tmp_path, array, "cbct"), read(tmp_path, array, "ct", strict=False)):
        np.testing.assert_allclose(scaled, array.clip(-1000, 1000) / 2000 + 0.5, atol=1e-6)


@pytest.mark.parametrize(
    "array",
    [CT, with_corner(CT, -3024, 6), 55 + 10 * NOISE, 700 + 250 * NOISE],
    ids=["body", "padded", "liver", "bone"],
)
def test_hounsfield_units_pass_with_or_without_air(array, tmp_path):
    assert read(tmp_path, array, "ct")[1] == [-1000, 1000]


@pytest.mark.slow
def test_real_cts_and_their_crops_pass_but_neither_offset_ones_nor_mr(real_data, tmp_path):
    for path in sorted(real_data.glob("volumes/*/*.nii.gz")):
        array = nib.load(path).get_fdata()
        if path.parent.name == "ct":
            bone = np.argwhere(array > 300)
            for corner in (bone[:: len(bone) // 10] - 8).clip(0):
                assert read(tmp_path, array[tuple(slice(c, c + 16) for c in corner)], "ct")[1] == [-1000, 1000]
            assert read(tmp_path, array, "ct")[1] == [-1000, 1000]
            array += 1024
        with pytest.raises(ScanError, match="aren't Hounsfield units"):
            read(tmp_path, array, "ct")


@pytest.mark.parametrize("value", [7, np.nan])
def test_without_strictness_a_blank_scan_is_background(value, tmp_path):
    assert not read(tmp_path, np.full((4, 4, 4), value), "mr", strict=False)[0].any()


@pytest.mark.parametrize("ranges", [[-200, 300, 0, 500], [(-200, 300), (0, 500)]])
def test_each_contrast_can_have_its_range(ranges, tmp_path):
    paths = [write_scan(tmp_path / "ct.nii", CT), write_scan(tmp_path / "pet.nii", MR)]
    load = LoadScan("CT, PET", Preprocessing(intensity_range=ranges, pad_to=1))
    np.testing.assert_allclose(load(paths), [(CT.clip(-200, 300) + 200) / 500, MR.clip(0, 500) / 500], atol=1e-6)
    np.testing.assert_allclose(load.inverse(load(paths)), [CT.clip(-200, 300), MR.clip(0, 500)], atol=1e-3)
    with pytest.raises(ScanError, match=r"ct\.nii is listed as ct, but --intensity-range has 2 pairs"):
        load(paths[0], "ct")
