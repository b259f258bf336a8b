"""The store of preprocessed scans, and several contrasts in both trainings."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.data import Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.training import CentralPatches, RandomPatches
from monai_ext.workflows import train
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, run_here, start


def write(path, seed):
    """Writes a CT, and returns what it is preprocessed to."""
    voxels = np.random.default_rng(seed).integers(-999, 1000, (32, 32, 32), np.int16)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), path)
    return torch.tensor((voxels[None] + 1000) / 2000, dtype=torch.float32)


def patches(folder, modality="ct", **options):
    return RandomPatches(find_scans(folder / "a.nii", modality), 32, preprocessed_dir=folder / "store", **options)


def test_a_scan_is_preprocessed_once_and_a_patch_cannot_change_it(tmp_path, monkeypatch):
    expected = write(tmp_path / "a.nii", 0)
    torch.testing.assert_close(patches(tmp_path)[0]["image"], expected)
    monkeypatch.setattr(Preprocessing, "__call__", pytest.fail)
    dataset = patches(tmp_path, augmentation=[lambda x: x.add_(1)])
    torch.testing.assert_close([dataset[0]["image"], dataset[0]["image"]], [expected + 1] * 2)
    held_out = [replace(dataset.scans[0], sections=("validation",))]
    middle = CentralPatches(held_out, 8, preprocessed_dir=tmp_path / "store")[0]["image"]
    torch.testing.assert_close(middle, expected[:, 12:20, 12:20, 12:20])


def test_the_store_can_be_deleted_while_it_is_used(tmp_path):
    expected, dataset = write(tmp_path / "a.nii", 0), patches(tmp_path)
    for _ in range(2):
        torch.testing.assert_close([dataset[0]["image"], dataset[0]["image"]], [expected] * 2)
        assert len(os.listdir(tmp_path / "store")) == 1
        shutil.rmtree(tmp_path / "store")


def test_the_store_follows_the_scan_its_modality_and_the_preprocessing(tmp_path):
    write(tmp_path / "a.nii", 0)
    dataset, before = patches(tmp_path), (tmp_path / "a.nii").stat()
    dataset[0]
    expected = write(tmp_path / "a.nii", 1)
    os.utime(tmp_path / "a.nii", ns=(before.st_atime_ns, before.st_mtime_ns))  # as a copying tool does
    torch.testing.assert_close(dataset[0]["image"], expected)
    [file] = (tmp_path / "store").iterdir()
    file.write_bytes(file.read_bytes()[:5000])
    torch.testing.assert_close(dataset[0]["image"], expected)

    narrow = patches(tmp_path, preprocessing=Preprocessing(intensity_range=(0, 1000)))
    torch.testing.assert_close(narrow[0]["image"], (2 * expected - 1).clamp(min=0))
    assert patches(tmp_path, "mri")[0]["image"].min() == 0


def test_a_nearly_full_disk_is_left_alone(tmp_path, monkeypatch, caplog):
    expected = write(tmp_path / "a.nii", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9, total=10**12))
    dataset = patches(tmp_path)
    torch.testing.assert_close([dataset[0]["image"], dataset[0]["image"]], [expected] * 2)
    assert not list((tmp_path / "store").iterdir())
    assert caplog.text.count("nearly full") == 1


@pytest.fixture
def contrasts(tmp_path):
    images = [write(tmp_path / name, seed) for seed, name in enumerate(["a.nii", "b.nii"])]
    (tmp_path / "list.json").write_text(json.dumps([{"image": ["a.nii", "b.nii"], "modality": ["ct", "ct_contrast"]}]))
    return tmp_path / "list.json", images


@pytest.mark.parametrize("channels", [1, 2])
def test_contrasts_are_trained_on_alone_or_together(channels, contrasts, tmp_path):
    (datalist, images), seen = contrasts, []
    network = partial(tiny.AUTOENCODER, in_channels=channels, out_channels=channels)
    keep = tiny.AfterStep(lambda engine: seen.extend(item["image"] for item in engine.state.batch[0][0]))
    train(
        datalist,
        tmp_path,
        tiny.loop(1, keep, batch_size=2 // channels),
        autoencoder=network,
        patch_size=32,
        **tiny.PLAIN,
    )
    seen.sort(key=lambda image: not torch.allclose(image[:1], images[0]))
    torch.testing.assert_close(seen, images if channels == 1 else [torch.cat(images)])
    assert len(list((tmp_path / "preprocessed").iterdir())) == 1


@pytest.mark.slow
def test_the_preprocessing_keys_and_contrasts_reach_the_diffusion_model(contrasts, tmp_path):
    keys = {"datalist": contrasts[0], "output_dir": tmp_path, "intensity_range": [0, 1000], "pad_to": 40}
    patch = start("train+tiny", **keys, patch_size=40, augmentation=[]).parser.get_parsed_content("dataset")[1]["image"]
    torch.testing.assert_close(patch, torch.nn.functional.pad((2 * contrasts[1][1] - 1).clamp(0, 1), (0, 8) * 3))

    keys |= {"denoiser::in_channels": 8, "denoiser::out_channels": 8, "weights": FIXTURES / "autoencoder_v1"}
    config = json.loads((run_here("train_diffusion+tiny", max_steps=1, **keys) / "config.json").read_text())
    assert (config["intensity_range"], config["example"]["size"]) == ([0, 1000], [32, 32, 32])
    assert config["data"]["pad_to"] == 40
    assert config["example"]["modality"] == "ct, ct_contrast"
