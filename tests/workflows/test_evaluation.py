import csv
import json
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.metrics import SSIMMetric
from PIL import Image
from torch.nn.functional import interpolate

from monai_ext.workflows import FailedInputsError, evaluate, reconstruct
from monai_ext.workflows.metrics import compare
from tests.workflows import tiny

WEIGHTS = Path(__file__).parents[1] / "fixtures" / "autoencoder_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


def table(folder):
    with (folder / "evaluation" / "metrics.csv").open() as file:
        return {row["scan"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(("name", "modality"), [("d", "ct"), ("b", "mr")])
def test_the_figures_are_those_of_the_files_that_reconstruct_writes(name, modality, datalist, tmp_path):
    scan = datalist.with_name(f"{name}.nii.gz")
    evaluate(scan, WEIGHTS, tmp_path, modality=modality)
    reconstruct(scan, WEIGHTS, tmp_path, modality=modality)
    source, result = (torch.tensor(nib.load(path).get_fdata())[None, None] for path in (scan, tmp_path / scan.name))
    low, width = (-1000, 2000) if modality == "ct" else (0, np.percentile(source, 99.5))
    small = interpolate(source, [-(-length // 4) for length in source.shape[2:]], mode="trilinear")

    row = table(tmp_path)[name]
    for prefix, volume in (("", result), ("trilinear_", interpolate(small, source.shape[2:], mode="trilinear"))):
        error = volume - source
        expected = {
            "psnr": 20 * torch.log10(width / error.square().mean().sqrt()),
            "ssim": SSIMMetric(3)((volume - low) / width, (source - low) / width),
            "mae": error.abs().mean(),
            "bias": error.mean(),
        }
        for key, value in expected.items():
            assert float(row[prefix + key]) == pytest.approx(value.item(), rel=1e-3, abs=1e-3), key
    colours = np.asarray(Image.open(tmp_path / "evaluation" / f"{name}.png"))
    assert (colours[..., 0] != colours[..., 2]).any()  # only an error map has colour


@pytest.mark.parametrize("shape", [(150, 12, 12), (20, 20, 3)])
def test_ssim_of_long_and_of_thin_volumes(shape):
    image = torch.rand(1, *shape)
    result = image + torch.randn_like(image) * torch.linspace(0, 1, shape[0]).reshape(-1, 1, 1)
    expected = SSIMMetric(3, win_size=[min(11, length) for length in shape])(result[None], image[None])
    assert compare(result, image, 1.0)["ssim"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("section", "names"), [(None, "d"), ("Train", "abc"), ("all", "abcd")])
def test_sections(section, names, datalist, tmp_path):
    rows = evaluate(datalist, WEIGHTS, tmp_path, section=section)
    assert [row["scan"] for row in rows] == list(table(tmp_path)) == list(names)


@pytest.mark.parametrize("held_out", ["test", "external"])
def test_without_a_validation_section_the_held_out_scans_are_taken(held_out, datalist, tmp_path, caplog):
    caplog.set_level("INFO", "monai_ext")
    (tmp_path / "list.json").write_text(json.dumps({"train": ["a.nii.gz"], held_out: [{"image": "c.nii.gz"}]}))
    rows = evaluate(tmp_path / "list.json", WEIGHTS, tmp_path, modality="ct", dataset_dir=datalist.parent)
    assert [row["scan"] for row in rows] == ["c"]
    assert f"1 of 2 scans: those in {held_out}" in caplog.text


def test_an_empty_section_is_refused(datalist, tmp_path):
    with pytest.raises(ValueError, match=r"'test'\. Choose from: training, validation, all"):
        evaluate(datalist, WEIGHTS, tmp_path, section="test")


def test_a_bad_scan_is_named_and_the_others_are_in_the_table(datalist, tmp_path):
    (tmp_path / "list.json").write_text(json.dumps(["a.nii.gz", "gone.nii.gz"]))
    with pytest.raises(FailedInputsError, match=r"gone\.nii\.gz"):
        evaluate(tmp_path / "list.json", WEIGHTS, tmp_path, modality="ct", dataset_dir=datalist.parent)
    assert list(table(tmp_path)) == ["a"]


def test_odd_names_stay_text_in_the_table(datalist, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in ("=1+1", os.fsdecode(b"caf\xe9")):
        shutil.copy(datalist.with_name("a.nii.gz"), scans / f"{name}.nii.gz")
    evaluate(scans, WEIGHTS, tmp_path, modality="ct")
    assert list(table(tmp_path)) == ["'=1+1", "caf\\udce9"]
