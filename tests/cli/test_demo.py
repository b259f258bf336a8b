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


def test_the_demo_takes_your_own_scan(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_AUTOENCODER_STEPS", 1)
    monkeypatch.setattr(demo, "_DIFFUSION_STEPS", 1)
    scans, folder = tiny.write_scans(tmp_path / "scans").parent, tmp_path / "demo"
    assert main(["demo", str(scans / "d.nii.gz"), "--output", str(folder)]) == 0

    output = capsys.readouterr().out
    printed, true = printed_and_true_psnr(output, scans / "d.nii.gz", folder / "decoded" / "d.nii.gz", 2000)
    assert printed == pytest.approx(true, abs=0.06)
    assert "for CT" in output
    assert "demonstration model" in output
    assert sorted(path.name for path in folder.rglob("*.png")) == ["ct_seed0_000.png", "d.png"]

    monkeypatch.setattr(demo, "_run", lambda *_: None)
    (folder / "pictures/.DS_Store").touch()
    assert main(["demo", "--output", str(folder)]) == 0
    assert [path.name for path in folder.rglob("[!.]*") if path.is_file()] == ["DEMO.txt"]


def test_the_demo_never_replaces_a_real_run(tmp_path, capsys):
    tiny.AUTOENCODER().save_pretrained(tmp_path / "autoencoder")
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert "not from a demo" in capsys.readouterr().err
    assert (tmp_path / "autoencoder" / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["samples/mine.nii.gz", "autoencoder/model.safetensors", "run/notes.txt", "DEMO.txt"])
def test_a_second_demo_refuses_once_you_have_added_or_changed_a_file(name, tmp_path, monkeypatch, capsys):
    def interrupted(*_):
        tiny.AUTOENCODER().save_pretrained(tmp_path / "autoencoder")
        raise KeyboardInterrupt

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.setattr(demo, "_run", interrupted)
    assert [main(["demo", "--output", str(tmp_path)]) for _ in range(2)] == [130, 130]
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = files()
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert f"{name} is not from a demo" in capsys.readouterr().err
    assert files() == before
