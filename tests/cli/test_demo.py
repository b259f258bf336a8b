import re

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli import demo, main
from tests.workflows import tiny


def printed_and_true_psnr(output, source, decoded, width, background=-np.inf):
    error = nib.load(decoded).get_fdata() - nib.load(source).get_fdata().clip(background)
    return float(re.search(r"PSNR ([\d.]+) dB", output)[1]), 20 * np.log10(width / np.sqrt(np.mean(error**2)))


@pytest.mark.net
@pytest.mark.slow
def test_the_demo_learns_the_scan_that_nibabel_ships(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    source = nib.load(demo.NIBABEL_SCAN).get_fdata()
    background = source[source >= 0].min()  # A few voxels are negative.
    width = np.percentile(source, 99.5) - background
    decoded = tmp_path / "decoded" / "anatomical.nii.gz"
    printed, true = printed_and_true_psnr(capsys.readouterr().out, demo.NIBABEL_SCAN, decoded, width, background)
    assert printed == pytest.approx(true, abs=0.06)
    assert true > 20 * np.log10(width / source.std()) + 3  # the best constant, and then half its squared error


def test_the_demo_takes_your_own_scan_and_replaces_an_earlier_demo(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_AUTOENCODER_STEPS", 1)
    monkeypatch.setattr(demo, "_DIFFUSION_STEPS", 1)
    scans, folder = tiny.write_scans(tmp_path / "scans").parent, tmp_path / "demo"
    folder.mkdir()
    (folder / "DEMO.txt").touch()
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints" / "autoencoder.pt").write_text("from an earlier demo")
    assert main(["demo", str(scans / "d.nii.gz"), "--output", str(folder)]) == 0

    output = capsys.readouterr().out
    printed, true = printed_and_true_psnr(output, scans / "d.nii.gz", folder / "decoded" / "d.nii.gz", 2000)
    assert printed == pytest.approx(true, abs=0.06)
    assert "for CT" in output
    assert "demonstration model" in output
    assert sorted(path.name for path in folder.rglob("*.png")) == ["ct_seed0_000.png", "d.png"]


def test_the_demo_never_replaces_a_real_run(tmp_path, capsys):
    tiny.AUTOENCODER().save_pretrained(tmp_path / "autoencoder")
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert "not from a demo" in capsys.readouterr().err
    assert (tmp_path / "autoencoder" / "model.safetensors").exists()


def test_the_demo_leaves_its_folder_alone_once_you_have_trained_there(tmp_path, capsys):
    (tmp_path / "DEMO.txt").touch()
    for name in ("autoencoder", "autoencoder_step300"):
        tiny.AUTOENCODER().save_pretrained(tmp_path / name)
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert "you have trained in" in capsys.readouterr().err
    assert (tmp_path / "autoencoder" / "model.safetensors").exists()
