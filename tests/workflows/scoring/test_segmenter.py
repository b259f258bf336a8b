import logging

import numpy as np
import pytest
import torch
from monai.metrics import compute_dice
from monai.networks import one_hot
from scipy.ndimage import gaussian_filter

from monai_ext.workflows.scoring import job, segmenter
from tests.scans import write_json, write_scan
from tests.workflows.scoring.sets import run

VALUES = np.array([-300, 100, 500], np.float32)
LABELS = np.array([0, 3, 200], np.uint8)


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(job, "save_pictures", lambda *arguments: None)


def blobs(seed, shape=(12, 12, 12)):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return np.digitize(field, np.quantile(field, [0.4, 0.7]))


def write_pair(folder, name, image_classes, label_classes, **fields):
    image = write_scan(folder / f"{name}.nii", VALUES[image_classes], np.eye(4))
    label = write_scan(folder / f"{name}_truth.nii", LABELS[label_classes], np.eye(4))
    return {"image": str(image), "label": str(label), **fields}


class Thresholds(torch.nn.Module):
    """A segmenter that finds the class whose value a voxel has."""

    def forward(self, images):
        return -(images * 2000 - 1000 - torch.from_numpy(VALUES).view(3, 1, 1, 1)).abs()


def test_each_dice_is_monais_on_the_right_scans_of_any_size(tmp_path, monkeypatch):
    def reference(pairs):
        found, truth = (one_hot(torch.tensor(np.stack(each))[:, None], 3) for each in zip(*pairs, strict=True))
        return compute_dice(found, truth, include_background=False).nanmean(dim=0).mean().item()

    monkeypatch.setattr(segmenter._Recipe, "train", lambda *arguments: Thresholds())
    shape = (70, 9, 13)
    held_out = [(blobs(seed, shape), np.roll(blobs(seed, shape), 1, axis=0)) for seed in (1, 2)]
    drawn = [(blobs(3, shape), blobs(4, shape)), (blobs(5, shape), blobs(5, shape) % 2)]
    real = {
        "training": [write_pair(tmp_path, "a", blobs(0, shape), blobs(0, shape))],
        "validation": [write_pair(tmp_path, f"b{number}", *pair) for number, pair in enumerate(held_out)],
    }
    write_json(tmp_path / "real.json", real)
    write_json(tmp_path / "synth.json", [write_pair(tmp_path, f"c{n}", *pair) for n, pair in enumerate(drawn)])
    result = run(tmp_path, "synth.json", "real.json", segmenter_steps=1)
    assert result["dice"]["trained_on_real"] == pytest.approx(reference(held_out))
    assert result["dice"]["samples_to_masks"] == pytest.approx(reference(drawn))
    assert result["modalities"]["ct"]["dice_held_out"] is True


def test_masks_of_other_scans_fail_and_true_ones_pass(tmp_path, caplog):
    real = [write_pair(tmp_path, f"r{seed}", blobs(seed), blobs(seed), patient=seed // 2) for seed in range(8)]
    write_json(tmp_path / "real.json", real)
    results = {}
    for name, step in {"true": 0, "swapped": 1}.items():
        entries = [write_pair(tmp_path, f"{name}{seed}", blobs(seed + step), blobs(seed)) for seed in range(10, 16)]
        write_json(tmp_path / f"{name}.json", entries)
        state = torch.get_rng_state()
        results[name] = run(tmp_path, f"{name}.json", "real.json", segmenter_steps=50)["dice"]
        assert torch.equal(state, torch.get_rng_state())
        assert f"Do they follow their masks? {'No' if step else 'Yes'}." in caplog.text
    assert min(results["true"].values()) > 0.6
    assert results["swapped"]["trained_on_real"] == results["true"]["trained_on_real"]
    assert max(results["swapped"]["trained_on_samples"], results["swapped"]["samples_to_masks"]) < 0.4
    assert "On 2 other real scans" in caplog.text  # Both scans of one patient.
    assert "The generator may have seen them" in caplog.text


@pytest.mark.parametrize(("count", "steps", "reason"), [(2, 0, "--segmenter-steps is 0"), (1, 5, "it takes the label")])
def test_what_was_not_trained_is_not_checked(tmp_path, caplog, count, steps, reason):
    write_json(tmp_path / "real.json", [write_pair(tmp_path, f"r{n}", blobs(n), blobs(n)) for n in range(count)])
    write_json(tmp_path / "synth.json", [write_pair(tmp_path, "s", blobs(9), blobs(9))])
    assert run(tmp_path, "synth.json", "real.json", segmenter_steps=steps)["dice"] is None
    assert f"Do they follow their masks? This was not checked: {reason}" in caplog.text
