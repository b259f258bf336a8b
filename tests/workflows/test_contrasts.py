"""Several contrasts of one patient, from their files through the cache and back."""

import csv
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiAutoencoder

from monai_ext.data import LatentDataset, OnTheFlyDataset, ShapeBatchSampler
from monai_ext.workflows import (
    FailedInputsError,
    Runtime,
    decode,
    evaluate,
    export_cache,
    import_cache,
    prune_cache,
    reconstruct,
)
from tests.encoding import CONFIG, assert_equal_images, cached, encode, weights
from tests.scans import ct_image, voxels, write_json, write_scan

CT, MR = voxels(seed=0), voxels(seed=1) + 1100
RANGES = [(-1000, 1000), (MR.min(), np.percentile(MR, 99.5))]
PAIR = {"image": ["ct.nii", "mr.nii"], "modality": ["ct", "mri_t2"]}


def datalist(folder, form):
    if form == "files":
        write_scan(folder / "ct.nii", CT), write_scan(folder / "mr.nii", MR)
        return write_json(folder / "list.json", [PAIR])
    write_scan(folder / "both.nii", np.stack([CT, MR], axis=-1))
    return write_json(folder / "list.json", {"modality": {"0": "CT", "1": "T2"}, "training": ["both.nii"]})


@torch.no_grad()
def by_monai(vae, channels):
    """The latent, and each contrast's reconstruction in its own units."""
    twin = MonaiAutoencoder(**CONFIG | channels, num_splits=1, save_mem=False, norm_float16=False)
    twin.load_state_dict(vae.state_dict())
    low, high = RANGES[1]
    mr = np.pad((MR - low) / (high - low), [(0, -length % 32) for length in MR.shape])[None]
    image = torch.tensor(np.concatenate([ct_image(CT), mr])).float()
    mu = twin.encode(image.reshape(-1, channels["in_channels"], 32, 32, 32))[0]
    results = twin.decode(mu).flatten(0, 1)[:, :20, :17, :9].numpy()
    return mu.flatten(0, 1), [result * (b - a) + a for result, (a, b) in zip(results, RANGES, strict=True)]


@pytest.mark.parametrize(("form", "together"), [("files", 1), ("4D", 1), ("files", 2)])
def test_contrasts_go_through_every_command_and_come_back_as_they_came(form, together, tmp_path):
    channels = {"in_channels": together, "out_channels": together}
    inputs, runtime = datalist(tmp_path, form), Runtime(device="cpu")
    vae = runtime.load(weights(tmp_path, **channels))
    mu, expected = by_monai(vae, channels)

    encode(inputs, tmp_path, modality=None)
    export_cache(tmp_path / "cache", tmp_path / "emb")
    import_cache(tmp_path / "emb/datalist_emb.json", weights(tmp_path), tmp_path / "back/cache")
    on_the_fly = [
        OnTheFlyDataset(inputs, encoder, sample=False, scale=False)[0]
        for encoder in (vae.encode, partial(runtime.encode, vae))
    ]
    items = [*cached(tmp_path), *cached(tmp_path / "back"), *on_the_fly]
    assert_equal_images(items, [{"image": mu}] * 4)
    assert {item["modality"] for item in items} == {"ct, mri_t2"}

    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "decoded")
    reconstruct(inputs, weights(tmp_path), tmp_path / "direct")
    for folder in (tmp_path / "decoded", tmp_path / "direct"):
        arrays = [nib.load(path).get_fdata() for path in sorted(folder.iterdir())]
        np.testing.assert_allclose(arrays if form == "files" else np.moveaxis(arrays[0], 3, 0), expected, atol=0.3)

    evaluate(inputs, weights(tmp_path), tmp_path)
    rows = list(csv.DictReader((tmp_path / "evaluation/metrics.csv").read_text().splitlines()))
    assert [row["scan"] for row in rows] == (["ct", "mr"] if form == "files" else ["both_0", "both_1"])
    errors = [np.abs(a - b).mean() for a, b in zip(expected, (CT.clip(-1000, 1000), MR), strict=True)]
    assert [float(row["mae"]) for row in rows] == pytest.approx(errors, rel=1e-3)


def test_a_change_to_any_contrast_is_noticed(tmp_path):
    inputs = datalist(tmp_path, "files")
    assert encode(inputs, tmp_path) + encode(inputs, tmp_path) == ["encoded", "unchanged"]
    write_scan(tmp_path / "mr.nii", MR[::-1])
    assert len(prune_cache(tmp_path / "cache", dry_run=True)) == 1
    assert encode(inputs, tmp_path) == ["encoded"]
    assert encode(write_json(inputs, [PAIR | {"modality": ["ct", "cbct"]}]), tmp_path) == ["encoded"]
    write_scan(tmp_path / "mr.nii", MR[1:])
    with pytest.raises(FailedInputsError):
        encode(inputs, tmp_path)
    assert not list(tmp_path.glob("cache/entries/*"))


def test_scans_with_other_numbers_of_contrasts_are_batched_apart_or_refused(tmp_path):
    datalist(tmp_path, "files")
    inputs = write_json(tmp_path / "list.json", [PAIR, {"image": "mr.nii", "modality": "mr"}])
    encode(inputs, tmp_path)
    assert sorted(ShapeBatchSampler(LatentDataset(tmp_path / "cache"), batch_size=2)) == [[0], [1]]

    weights(tmp_path / "two", in_channels=2, out_channels=2)
    with pytest.raises(ValueError, match="1 contrast, but the autoencoder takes 2"):
        encode(tmp_path / "mr.nii", tmp_path / "two")
    with pytest.raises(FailedInputsError, match="1 of 2"):
        encode(inputs, tmp_path / "two")


@pytest.mark.parametrize("modality", ["mr", "ct,t2,t1"])
def test_a_wrong_number_of_modalities_costs_no_latent(modality, tmp_path):
    inputs = datalist(tmp_path, "4D")
    encode(inputs, tmp_path, modality=None, flips=["x"])
    before = cached(tmp_path)
    with pytest.raises(FailedInputsError):
        encode(inputs, tmp_path, modality=modality)
    assert_equal_images(cached(tmp_path), before)
    assert encode(inputs, tmp_path, modality=None) == ["unchanged"]
