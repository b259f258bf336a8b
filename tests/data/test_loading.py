import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, decollate_batch

from monai_ext.data import LoadAlignedLabeld, LoadScan, LoadScand, Preprocessing, ScanError
from monai_ext.data.io.discovery import find_scans
from tests.scans import ct_image, voxels, write_scan

PIR = np.array([[0, 0, 1.5, -20], [-1.0, 0, 0, 35], [0, -2.5, 0, 8], [0, 0, 0, 1]])


def test_load_scan_equals_monais_transforms_and_goes_back(tmp_path):
    path = write_scan(tmp_path / "a.nii.gz", affine=PIR)
    load = [mt.LoadImage(ensure_channel_first=True), mt.Orientation("RAS", labels=None)]
    steps = [mt.ScaleIntensityRange(-1000, 1000, 0, 1, clip=True), mt.DivisiblePad(32, method="end"), mt.Flip(1)]
    expected = mt.Compose([*load, *steps])(path)
    ours = mt.Compose([LoadScan("CT"), mt.Flip(1)])
    image = ours(str(path))
    np.testing.assert_allclose(image, expected, atol=1e-6)
    np.testing.assert_allclose(image.affine, expected.affine)

    back = ours.inverse(image)
    np.testing.assert_allclose(back, voxels().clip(-1000, 1000)[None], atol=1e-3)
    np.testing.assert_allclose(back.affine, PIR)
    assert (back.applied_operations, back.meta["filename_or_obj"]) == ([], str(path))


def test_invertd_restores_a_networks_output_from_a_cached_batch(tmp_path):
    arrays = [voxels(seed=1).clip(-1000, 1000), voxels((12, 30, 7)) + 2000]
    items = [
        {"image": str(write_scan(tmp_path / f"{index}.nii", array, PIR)), "modality": modality}
        for index, (array, modality) in enumerate(zip(arrays, ["ct", "mri_t1"], strict=True))
    ]
    transform = mt.Compose([LoadScand("image"), mt.RandFlipd("image", prob=1, spatial_axis=0)])
    dataset = CacheDataset(items, transform, progress=False)
    invert = mt.Invertd("pred", transform, orig_keys="image")
    for _ in range(2):
        (batch,) = DataLoader(dataset, batch_size=2)
        batch["pred"] = batch["image"] * torch.ones(1, requires_grad=True)
        for item, array in zip(decollate_batch(batch), arrays, strict=True):
            restored = invert(item)["pred"]
            np.testing.assert_allclose(restored, array[None], atol=2e-3)
            np.testing.assert_allclose(restored.affine, PIR)


def test_contrasts_are_channels_and_a_list_is_not_mapped_over(tmp_path):
    paths = [write_scan(tmp_path / f"{seed}.nii", seed=seed) for seed in range(2)]
    transform = mt.Compose([LoadScand("image", modality="mr")])
    item = transform({"image": paths, "modality": ["ct", "t2"]})
    np.testing.assert_array_equal(item["image"][:1], ct_image(voxels()))
    assert torch.equal(item["image"][1:], LoadScan("t2")(paths[1]))
    expected = [voxels().clip(-1000, 1000), voxels(seed=1)]
    np.testing.assert_allclose(transform.inverse(item)["image"], expected, atol=1e-3)


def test_the_modality_is_needed_unless_there_is_an_intensity_range(tmp_path):
    path = write_scan(tmp_path / "a.nii")
    with pytest.raises(ScanError, match="modality is missing"):
        LoadScan()(path)
    with pytest.raises(ValueError, match="'SPECT' is unknown"):
        LoadScan("SPECT")
    image = LoadScan(preprocessing=Preprocessing(intensity_range=(-1000, 1000)))(path)
    np.testing.assert_array_equal(image, ct_image(voxels()))


def test_misuse_is_named(tmp_path):
    image = (load := LoadScan("ct"))(write_scan(tmp_path / "a.nii"))
    with pytest.raises(TypeError, match="replaces LoadImage"):
        load(image)
    with pytest.raises(TypeError, match="Only a MetaTensor"):
        load.inverse(image.as_tensor())
    with pytest.raises(ValueError, match=r"\[1, 32, 32, 32\], can be restored, not \[1, 8, 32, 32\]"):
        load.inverse(image[:, :8])


def test_a_label_map_that_is_already_on_the_encoded_grid_is_taken_as_it_is(tmp_path):
    _, geometry = Preprocessing()(find_scans(write_scan(tmp_path / "a.nii", affine=PIR), "ct")[0])
    labels = voxels((32, 32, 32)) % 5
    write_scan(tmp_path / "label.nii", labels, np.array(geometry.affine))
    names = ("affine", "extent", "padded_size", "original_size", "original_affine")
    item = {name: torch.tensor(getattr(geometry, name)) for name in names}
    loaded = LoadAlignedLabeld()(item | {"label": "label.nii", "dataset_dir": tmp_path})
    np.testing.assert_array_equal(loaded["label"], labels[None])
