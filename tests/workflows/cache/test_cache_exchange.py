import json
from dataclasses import replace
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose, LoadImaged, Orientationd

from monai_ext.data import (
    MODALITIES,
    CacheError,
    LatentCache,
    LatentDataset,
    LoadAlignedLabeld,
    Preprocessing,
    ScanError,
)
from monai_ext.data.cache.store import WritableCache
from monai_ext.workflows import FailedInputsError, Runtime, decode, export_cache, import_cache, prune_cache
from tests.encoding import cached, encode, saved_autoencoder, weights
from tests.scans import AFFINE, voxels, write_json, write_scan

LATENT = np.random.default_rng(0).normal(size=(8, 4, 6, 4)).astype(np.float32)


def test_export_gives_nvidias_layout_and_comes_back(tmp_path):
    write_scan(tmp_path / "scans/a/scan.nii", voxels((40, 17, 9)), np.diag([-1, 1, 1, 1]) @ AFFINE)
    write_scan(tmp_path / "scans/b/scan.nii")
    document = {"training": [{"image": "a/scan.nii", "top_region_index": [0, 1, 0, 0]}], "validation": ["b/scan.nii"]}
    encode(write_json(tmp_path / "scans/list.json", document), tmp_path)
    export_cache(tmp_path / "cache", tmp_path / "emb")

    item, image = cached(tmp_path)[0], nib.load(tmp_path / "emb/a/scan_emb.nii.gz")
    assert image.get_data_dtype() == np.float32
    np.testing.assert_array_equal(image.get_fdata(), item["image"].permute(1, 2, 3, 0))
    np.testing.assert_array_equal(image.affine, item["affine"])
    sidecar = json.loads((tmp_path / "emb/a/scan_emb.nii.gz.json").read_text())
    expected = {"dim": [16, 8, 8], "spacing": [1.5, 1, 2.5], "modality": "ct", "top_region_index": [0, 1, 0, 0]}
    assert {key: sidecar[key] for key in expected} == expected
    datalist = json.loads((tmp_path / "emb/datalist_emb.json").read_text())
    assert datalist["validation"] == [{"image": "b/scan.nii.gz", "modality": "ct"}]

    with pytest.raises(CacheError, match="weights"):
        import_cache(tmp_path / "emb", weights(tmp_path, seed=1), tmp_path / "back")
    import_cache(tmp_path / "emb", weights(tmp_path), tmp_path / "back")
    (back,) = LatentDataset(tmp_path / "back", scale=False, section="training")
    for key in ("image", "affine", "original_affine", "extent", "top_region_index"):
        np.testing.assert_array_equal(back[key], item[key])


def test_an_imported_latent_is_a_frozen_sample_of_the_given_weights(tmp_path, caplog):
    path = write_scan(tmp_path / "emb/a_emb.nii.gz", LATENT)
    sidecar = {"dim": [8, 4, 6], "spacing": [1.5, 1, 2.5], "modality": "ct", "bottom_region_index": [0, 0, 1, 0]}
    write_scan(tmp_path / "emb/a.nii.gz")
    for spacing in ([3, 3, 3], sidecar["spacing"]):
        write_json(tmp_path / "emb/a_emb.nii.gz.json", sidecar | {"spacing": spacing})
        assert import_cache(tmp_path / "emb", weights(tmp_path), tmp_path / "cache").done == {str(path): "imported"}
        assert [item["spacing"].tolist() for item in cached(tmp_path)] == [spacing]
    assert caplog.text.count("The sidecar holds") == 1

    (item,) = LatentDataset(tmp_path / "cache", scale=False)
    assert "noise is frozen" in caplog.text
    np.testing.assert_array_equal(item["image"], LATENT.transpose(3, 0, 1, 2))
    assert (item["spacing"].tolist(), item["bottom_region_index"]) == ([1.5, 1, 2.5], [0, 0, 1, 0])
    cache = LatentCache(tmp_path / "cache")
    entry, _, sigma = cache.read(*cache.files())
    assert entry.frozen
    assert not sigma.any()

    with pytest.raises(CacheError, match="weights"):
        decode(weights(tmp_path, seed=1), tmp_path / "cache", tmp_path / "out")
    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "out")
    with torch.no_grad():
        expected = saved_autoencoder(tmp_path).decode(item["image"][None])[0, 0] * 2000 - 1000
    np.testing.assert_allclose(nib.load(tmp_path / "out/a_emb.nii.gz").get_fdata(), expected, atol=0.2)


def test_bad_latents_fail_alone(tmp_path):
    for name, latent in {"good": LATENT, "nan": LATENT * np.nan, "three": LATENT[..., :3], "json": LATENT}.items():
        write_scan(tmp_path / f"{name}_emb.nii.gz", latent)
    (tmp_path / "json_emb.nii.gz.json").write_text("{")
    with pytest.raises(FailedInputsError) as failure:
        import_cache(tmp_path, weights(tmp_path), tmp_path / "cache", modality="mr")
    for reason, cause in zip(failure.value.report.failed.values(), ["JSON", "NaN", "[X, Y, Z, 4]"], strict=True):
        assert cause in reason
    assert [item["id"] for item in cached(tmp_path)] == ["good_emb.nii.gz"]


@pytest.mark.parametrize("image", ["a_emb.nii.gz", "a.nii.gz"])
def test_import_keeps_the_fields_of_either_kind_of_datalist(image, tmp_path):
    write_scan(tmp_path / "emb/a_emb.nii.gz", LATENT)
    write_json(tmp_path / "emb/a_emb.nii.gz.json", {"fold": 9, "top_region_index": [1, 0, 0, 0]})
    labels = voxels((32, 16, 24)) % 5
    write_scan(tmp_path / "emb/a_seg.nii.gz", labels)
    entry = {"image": image, "label": "a_seg.nii.gz", "fold": 2, "spacing": [3, 3, 4], "modality": "ct"}
    datalist = write_json(tmp_path / "list.json", {"validation": [entry]})
    with pytest.raises(ValueError, match="--dataset-dir"):
        import_cache(datalist, weights(tmp_path), tmp_path / "cache")
    import_cache([datalist, tmp_path / "emb"], weights(tmp_path), tmp_path / "cache", dataset_dir=tmp_path / "emb")
    assert not prune_cache(tmp_path / "cache")

    (item,) = LatentDataset(tmp_path / "cache", scale=False, section="validation", transform=LoadAlignedLabeld())
    assert (item["fold"], item["spacing"].tolist(), item["top_region_index"]) == (2, [3, 3, 4], [1, 0, 0, 0])
    np.testing.assert_array_equal(item["image"], LATENT.transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(item["label"][0], labels)


@pytest.mark.parametrize("shape", [(20, 17, 9), (32, 32, 32)])
def test_the_controlnet_datalist_lines_up_as_nvidia_reads_it_and_comes_back(shape, tmp_path, caplog):
    labels, las = voxels(shape, seed=1) % 7, np.diag([-1, 1, 1, 1]) @ AFFINE
    for name in "abc":
        write_scan(tmp_path / f"scans/{name}.nii", voxels(shape), las)
    write_scan(tmp_path / "scans/seg.nii", labels, las)
    entries = [{"image": "a.nii", "label": "seg.nii", "age": 3}, {"image": "b.nii", "label": "gone.nii"}, "c.nii"]
    encode(write_json(tmp_path / "scans/list.json", entries), tmp_path, flips=["x"])
    export_cache(tmp_path / "cache", tmp_path / "emb")
    assert "2 entries aren't listed for ControlNet training" in caplog.text

    listed = json.loads((tmp_path / "emb/datalist_controlnet.json").read_text())["training"]
    shared = {"dim": [32] * 3, "spacing": [1.5, 1, 2.5], "modality": "ct", "fold": 1, "age": 3}
    assert listed == [{"image": f"{n}_emb.nii.gz", "label": f"{n}_label.nii.gz", **shared} for n in ("a", "a_flip-x")]
    expected = [np.pad(view, [(0, 32 - length) for length in shape]) for view in (labels[::-1], labels)]
    keys = ["image", "label"]
    nvidias_loader = Compose([LoadImaged(keys, ensure_channel_first=True), Orientationd(keys, "RAS")])
    for entry, item, view in zip(listed, cached(tmp_path)[:2], expected, strict=True):
        assert nib.load(tmp_path / "emb" / entry["label"]).get_data_dtype() == np.uint8
        loaded = nvidias_loader({key: tmp_path / "emb" / entry[key] for key in keys})
        np.testing.assert_array_equal(loaded["label"][0], view)
        np.testing.assert_array_equal(loaded["image"], item["image"])
    for_ddpm = json.loads((tmp_path / "emb/datalist_controlnet_ddpm.json").read_text())["training"]
    assert [entry | {"modality": "ct"} for entry in for_ddpm] == listed
    assert not any("modality" in entry for entry in for_ddpm)

    import_cache(tmp_path / "emb/datalist_controlnet.json", weights(tmp_path), tmp_path / "back")
    back = LatentDataset(tmp_path / "back", scale=False, transform=LoadAlignedLabeld())
    for item, before, view in zip(back, cached(tmp_path)[:2], expected, strict=True):
        np.testing.assert_array_equal(item["image"], before["image"])
        np.testing.assert_array_equal(item["label"][0], view)
    assert len(import_cache(tmp_path / "emb/datalist_emb.json", weights(tmp_path), tmp_path / "all").done) == 6


def sections(cache_dir):
    return {entry.scan.path.name: entry.scan.sections for entry in LatentCache(cache_dir).entries().values()}


@pytest.mark.parametrize(
    ("own_sections", "folds"), [(["train", "train", "val", "test"], [3, 2, 0]), (["train"] * 3 + ["test"], [0, 2, 1])]
)
def test_held_out_scans_are_their_fold_0_both_ways(own_sections, folds, tmp_path):
    write_scan(tmp_path / "seg.nii", voxels() % 7)
    entries = [
        {"image": write_scan(tmp_path / f"{name}.nii").name, "label": "seg.nii", "split": section, "fold": fold}
        for name, section, fold in zip("abcd", own_sections, [0, 2, 1, 1], strict=True)
    ]
    encode(write_json(tmp_path / "list.json", entries), tmp_path)
    export_cache(tmp_path / "cache", tmp_path / "emb")
    listed = json.loads((tmp_path / "emb/datalist_controlnet.json").read_text())["training"]
    names = [f"{name}_emb.nii.gz" for name in "abc"]
    assert {entry["image"]: entry["fold"] for entry in listed} == dict(zip(names, folds, strict=True))

    import_cache(tmp_path / "emb/datalist_controlnet.json", weights(tmp_path), tmp_path / "back")
    expected = {name: ("training" if fold else "validation",) for name, fold in zip(names, folds, strict=True)}
    assert sections(tmp_path / "back") == expected | {"d_emb.nii.gz": ("test",)}


def test_import_takes_what_nvidias_training_takes(tmp_path):
    labels = voxels((32, 16, 24)) % 5
    write_scan(tmp_path / "seg.nii.gz", labels[::-1].transpose(0, 2, 1), np.diag([-3, 2, 1, 1])[:, [0, 2, 1, 3]])
    write_scan(tmp_path / "embolism_emb_seg.nii.gz", labels)
    names = ["embolism_emb.nii.gz", "embolism_emb_zoomed_1.nii.gz"]
    training = [
        {"image": write_scan(tmp_path / name, LATENT).name, "label": "seg.nii.gz", "fold": fold, "modality": "unknown"}
        for fold, name in enumerate(names)
    ]
    datalist = write_json(tmp_path / "list.json", {"training": training, "testing": [{"image": "z_emb.nii.gz"}]})
    import_cache(datalist, weights(tmp_path), tmp_path / "cache")
    assert sections(tmp_path / "cache") == {names[0]: ("validation",), names[1]: ("training",)}
    for item in LatentDataset(tmp_path / "cache", transform=LoadAlignedLabeld(fill_body=True)):
        assert MODALITIES[item["modality"]] == 0
        np.testing.assert_array_equal(item["label"][0], labels)

    import_cache(tmp_path, weights(tmp_path), tmp_path / "from_folder", modality="ct")
    assert list(sections(tmp_path / "from_folder")) == names


def test_a_scan_of_unknown_modality_needs_an_intensity_range(tmp_path):
    scan = write_scan(tmp_path / "a.nii")
    with pytest.raises(ScanError, match="--intensity-range"):
        encode(scan, tmp_path, modality="unknown")
    assert encode(scan, tmp_path, modality="unknown", preprocessing=Preprocessing(intensity_range=(0, 9))) == [
        "encoded"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("recorded", "window"), [(None, "maisi"), ([320, 320, 160], None)])
def test_an_imported_cache_takes_scans_on_nvidias_grid(window, recorded, tmp_path):
    latent = write_scan(tmp_path / "a_emb.nii.gz", LATENT)
    import_cache(latent, weights(tmp_path), tmp_path / "first", modality="ct")
    settings = LatentCache(tmp_path / "first").settings
    assert settings.window == [320, 320, 160]
    WritableCache.claim(tmp_path / "cache", replace(settings, window=recorded))
    import_cache(latent, weights(tmp_path), tmp_path / "cache", modality="ct")
    assert LatentCache(tmp_path / "cache").settings.window == recorded

    scan = write_scan(tmp_path / "b.nii")
    with pytest.raises(CacheError, match="--grid maisi --window maisi") as refusal:
        encode(scan, tmp_path, preprocessing=Preprocessing(grid="pad"))
    assert "--replace" not in str(refusal.value)
    on_their_grid = partial(encode, scan, tmp_path, preprocessing=Preprocessing(grid="maisi"))
    assert on_their_grid(runtime=Runtime(window=window)) == ["encoded"]
    np.testing.assert_array_equal(cached(tmp_path)[0]["image"], LATENT.transpose(3, 0, 1, 2))
    assert [item["imported"] for item in cached(tmp_path)] == [True, False]
    with pytest.raises(CacheError, match="was made with window"):
        on_their_grid(runtime=Runtime(window=None if window else "maisi"))
    (tmp_path / "cache/cache.json").unlink()
    assert on_their_grid(runtime=Runtime(window=window)) == ["unchanged"]
    assert import_cache(latent, weights(tmp_path), tmp_path / "cache", modality="ct").done


@pytest.mark.parametrize("sidecar", ["{}", "{"])
def test_a_changed_file_that_fails_to_import_is_not_served(sidecar, tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"emb/{name}_emb.nii.gz", LATENT)
    import_cache(tmp_path / "emb", weights(tmp_path), tmp_path / "cache", modality="ct")
    write_scan(tmp_path / "emb/b_emb.nii.gz", LATENT * np.nan)
    (tmp_path / "emb/b_emb.nii.gz.json").write_text(sidecar)
    with pytest.raises(FailedInputsError):
        import_cache(tmp_path / "emb", weights(tmp_path), tmp_path / "cache", modality="ct")
    assert [item["id"] for item in cached(tmp_path)] == ["a_emb.nii.gz"]
