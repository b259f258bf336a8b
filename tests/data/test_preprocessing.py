import tracemalloc

import numpy as np
import pytest
import torch
from monai import transforms as mt

from monai_ext.data import Preprocessing, ScanError
from monai_ext.data.io import volume
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.transforms.preprocessing import flip_view, parse_flips
from tests.scans import AFFINE, ct_image, voxels, write_scan

PIR = np.array([[0, 0, 1.5, -20], [-1.0, 0, 0, 35], [0, -2.5, 0, 8], [0, 0, 0, 1]])
RULES = {
    "ct": mt.ScaleIntensityRange(-1000, 1000, 0, 1, clip=True),
    "mr": mt.ScaleIntensityRangePercentiles(0, 99.5, 0, 1, clip=False),
}


def preprocess(path, modality="ct", **options):
    return Preprocessing(**options)(find_scans(path, modality)[0])


def monai_image(path, modality, last):
    load = [mt.LoadImage(ensure_channel_first=True), mt.Orientation("RAS", labels=None)]
    return mt.Compose([*load, RULES[modality], last])(path)


def ramp(affine, shape):
    """A CT whose value is a linear function of the position, which interpolation must leave so."""
    positions = np.tensordot(affine[:3, :3], np.indices(shape), 1) + affine[:3, 3, None, None, None]
    return np.tensordot([3, -5, 4], positions, 1).astype(np.float32)


@pytest.mark.parametrize("modality", RULES)
@pytest.mark.parametrize(
    ("grid", "last"),
    [("pad", mt.DivisiblePad(32, method="end")), ("maisi", mt.Resize((128, 128, 256), mode="trilinear"))],
)
def test_equals_monai(modality, grid, last, tmp_path):
    path = write_scan(tmp_path / "a.nii", voxels((20, 200, 33)), PIR)
    image, geometry = preprocess(path, modality, grid=grid)
    expected = monai_image(path, modality, last)
    np.testing.assert_allclose(image, expected, atol=2e-5)
    np.testing.assert_allclose(geometry.affine, expected.affine, atol=1e-5)
    assert Preprocessing(grid=grid).padded_size(find_scans(path)[0]) == list(expected.shape[1:])


@pytest.mark.parametrize("name", ["ct/lumbar_spine_pir", "mr/cervical_spine_t2_psr", "mr/shoulder_t1"])
def test_real_scans_equal_monai(name, real_data):
    path = real_data / "volumes" / f"{name}.nii.gz"
    expected = monai_image(path, name[:2], mt.DivisiblePad(32, method="end"))
    np.testing.assert_allclose(preprocess(path, name[:2])[0], expected, atol=1e-5)


def test_mr_comes_back_unclipped(tmp_path):
    image, geometry = preprocess(write_scan(tmp_path / "a.nii", affine=PIR), "mr")
    assert image.max() > 1
    np.testing.assert_allclose(geometry.restore(image), voxels(), atol=1e-3)


@pytest.mark.parametrize("flip", ["", "x", "yz"])
@pytest.mark.parametrize("options", [{}, {"spacing": 0.8}, {"spacing": (2, 1.7, 3)}, {"grid": "maisi"}], ids=str)
def test_every_voxel_is_where_the_affine_says_and_goes_back(options, flip, tmp_path):
    array = ramp(PIR, (20, 17, 23))
    image, geometry = flip_view(*preprocess(write_scan(tmp_path / "a.nii", array, PIR), **options), flip)
    if "spacing" in options:
        np.testing.assert_allclose(geometry.spacing, np.broadcast_to(options["spacing"], 3))
    x, y, z = geometry.extent
    inner = (slice(5, -5),) * 3  # Near the border, its voxels are repeated.
    expected = ramp(np.array(geometry.affine), geometry.extent)
    np.testing.assert_allclose(image[0, :x, :y, :z][inner] * 2000 - 1000, expected[inner], atol=1e-2)
    assert image.count_nonzero() == x * y * z
    np.testing.assert_allclose(geometry.restore(image)[inner], array[inner], atol=1e-2)


def test_a_flip_mirrors_the_voxels_but_not_the_padding(tmp_path):
    image, _ = flip_view(*preprocess(write_scan(tmp_path / "a.nii")), "xz")
    np.testing.assert_array_equal(image, ct_image(voxels()[::-1, :, ::-1]))
    assert parse_flips(["ZX", "xz", "y"]) == ["", "xz", "y"]
    with pytest.raises(ValueError, match="not 0"):
        parse_flips([0])


@pytest.mark.parametrize(("modality", "background"), [("ct", -1000), ("mr", voxels().min())])
def test_nan_and_infinite_voxels_become_background(modality, background, tmp_path, caplog):
    holed, filled = voxels().astype(np.float32), voxels()
    holed[-1, 2, :3], filled[-1, 2, :3] = [np.nan, np.inf, -np.inf], background
    image, _ = preprocess(write_scan(tmp_path / "holed.nii", holed), modality)
    assert "holed.nii has 3 NaN or infinite voxels" in caplog.text
    assert not image[0, 19, 2, :3].any()
    assert torch.equal(image, preprocess(write_scan(tmp_path / "filled.nii", filled), modality)[0])


def test_an_mr_that_is_nearly_all_background_is_scaled_by_its_maximum(tmp_path):
    array = np.zeros((20, 20, 20), np.int16)
    array[3, 4, 5:7] = [40, 80]
    assert preprocess(write_scan(tmp_path / "a.nii", array), "mr")[0][0, 3, 4, 5:7].tolist() == [0.5, 1]


def test_a_missing_modality_names_the_file(tmp_path):
    with pytest.raises(ScanError, match=r"a\.nii: the modality is missing"):
        preprocess(write_scan(tmp_path / "a.nii"), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": (1, 2)}, r"spacing .* \[1, 2\]"),
        ({"spacing": 0}, "spacing"),
        ({"intensity_range": (5, 5)}, r"intensity_range .* \(5, 5\)"),
        ({"intensity_range": (0, float("inf"))}, "intensity_range"),
        ({"intensity_range": (0, 1, 2)}, "a pair for each contrast"),
        ({"intensity_range": [(0, 1), (3, 2)]}, "the lower first"),
        ({"intensity_range": 400}, "intensity_range"),
        ({"pad_to": 0}, "pad_to .* 0"),
        ({"pad_to": 2.5}, "pad_to"),
        ({"grid": "nvidia"}, "'nvidia'"),
        ({"grid": "maisi", "spacing": 1}, "can't be combined"),
        ({"transform": mt.RandFlip()}, "RandFlip is random.*frozen"),
        ({"transform": mt.Compose([mt.GaussianSmooth(), mt.Compose([mt.RandGaussianNoise()])])}, "Noise is random"),
        ({"transform": mt.OneOf([mt.GaussianSmooth(1), mt.GaussianSmooth(2)])}, "OneOf is random"),
        ({"transform": lambda image: image + torch.rand(1)}, "couldn't tell whether it is random"),
        ({"transform": mt.MaskIntensity(torch.ones(1), lambda mask: mask)}, "can't see its edits"),
        ({"transform": mt.Flip(0)}, "moves voxels"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Preprocessing(**options)


def test_a_fixed_transform_is_applied_and_is_part_of_the_settings(tmp_path):
    image, _ = preprocess(write_scan(tmp_path / "a.nii", affine=AFFINE), transform=mt.ScaleIntensity(None, None, 1.0))
    np.testing.assert_allclose(image, 2 * ct_image(voxels()))
    one, same, other = (Preprocessing(transform=mt.GaussianSmooth(sigma)).describe() for sigma in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize("modality", RULES)
def test_an_intensity_range_and_a_multiple_equal_monai(modality, tmp_path):
    path = write_scan(tmp_path / "a.nii", affine=PIR)
    image, geometry = preprocess(path, modality, intensity_range=(-175, 250), pad_to=8)
    load = [mt.LoadImage(ensure_channel_first=True), mt.Orientation("RAS", labels=None)]
    steps = [mt.ScaleIntensityRange(-175, 250, 0, 1, clip=True), mt.DivisiblePad(8, method="end")]
    np.testing.assert_allclose(image, mt.Compose([*load, *steps])(path), atol=1e-6)
    np.testing.assert_allclose(geometry.restore(image), voxels().clip(-175, 250), atol=1e-3)
    assert Preprocessing(pad_to=8).padded_size(find_scans(path)[0]) == [16, 24, 24]


def test_an_intensity_range_that_misses_the_scan_is_a_warning(tmp_path, caplog):
    preprocess(write_scan(tmp_path / "a.nii"), intensity_range=(5000, 6000))
    assert "a.nii has no value inside the intensity range" in caplog.text


def test_the_description_has_the_later_options_only_when_they_are_set():
    assert Preprocessing().describe() == {"spacing": None, "grid": "pad", "transform": []}
    described = Preprocessing(intensity_range=(0, 80), pad_to=4).describe()
    assert described == Preprocessing().describe() | {"intensity_range": [0, 80], "pad_to": 4}


@pytest.mark.parametrize("order", ["random", "rising", "falling", "few values"])
def test_the_percentile_does_not_depend_on_the_slabs(order, tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "SLAB_VOXELS", 1)
    values = np.random.default_rng(0).gamma(2, 100, 24_000).astype(np.float32)
    values = {"rising": np.sort(values), "falling": -np.sort(-values), "few values": values // 200}.get(order, values)
    _, geometry = preprocess(write_scan(tmp_path / "a.nii", values.reshape(400, 6, 10)), "mr")
    np.testing.assert_allclose(geometry.window, np.percentile(values.astype(float), [0, 99.5]), rtol=1e-6)


@pytest.mark.parametrize(("modality", "spacing"), [("ct", None), ("mr", None), ("mr", 1.8)])
def test_reading_and_writing_hold_at_most_two_copies(modality, spacing, tmp_path, monkeypatch):
    array = np.resize(voxels(), (128, 128, 90)).astype(np.float32)
    monkeypatch.setattr(volume, "SLAB_VOXELS", array.size // 40)  # as thin as a slab is in a clinical CT
    (scan,) = find_scans(write_scan(tmp_path / "a.nii.gz", array, PIR), modality)
    preprocessing = Preprocessing(spacing, pad_to=4)
    tracemalloc.start()
    try:
        image, geometry = preprocessing(scan)
        geometry.save(image, tmp_path / "back.nii.gz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert array.nbytes < peak < preprocessing.peak_memory(scan) == 2 * max(array.nbytes, image.nbytes)
