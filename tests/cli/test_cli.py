import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import bundle

import monai_ext
from monai_ext.cli import main
from monai_ext.data import LatentCache, Preprocessing
from monai_ext.workflows import Runtime, copy_bundle, reconstruct, sample
from tests.encoding import assert_equal_images, cached, encode, saved_autoencoder, weights
from tests.scans import flip_bit, voxels, write_scan, write_scans

ENCODE = "encode scans --modality CT --weights weights_0 --cache cache"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_scans(tmp_path / "scans")
    weights(tmp_path)
    monkeypatch.chdir(tmp_path)


def run(line):
    return main(line.split())


def assert_reconstructions(folder, expected):
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in expected.iterdir())
    for path in expected.iterdir():
        np.testing.assert_allclose(nib.load(folder / path.name).get_fdata(), nib.load(path).get_fdata(), atol=0.2)


@pytest.mark.parametrize(("flags", "answer"), [("--version", monai_ext.__version__), ("encode --help", "--num-splits")])
def test_help_and_version_do_not_import_torch(flags, answer):
    command = [sys.executable, "-X", "importtime", "-m", "monai_ext", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert answer in result.stdout
    assert "argparse" in result.stderr
    assert "torch" not in result.stderr


def test_the_commands_do_what_the_functions_do(tmp_path):
    options = "--spacing 2 --num-splits 2 --max-memory 1GB --precision float32 --device cpu --scratch-dir ."
    assert run(f"{ENCODE} --flip x {options}") == 0
    encode("scans", tmp_path / "python", flips=["x"], preprocessing=Preprocessing(spacing=2))
    assert_equal_images(cached(tmp_path), cached(tmp_path / "python"))

    assert run("decode --weights weights_0 --cache cache --output decoded") == 0
    assert run(f"reconstruct scans --modality ct --weights weights_0 --output direct {options}") == 0
    reconstruct("scans", "weights_0", "expected", modality="ct", preprocessing=Preprocessing(spacing=2))
    assert_reconstructions(tmp_path / "decoded", tmp_path / "expected")
    assert_reconstructions(tmp_path / "direct", tmp_path / "expected")


def test_the_newer_options_reach_the_commands_and_the_configs(tmp_path):
    flags = "--pad-to 8 --intensity-range -100 300 --window 16 16 16"
    assert run(f"{ENCODE} {flags} --num-splits 2 --dim-split 1") == 0
    assert run("decode --weights weights_0 --cache cache --output decoded --window 16 --sample --seed 5") == 0
    settings = LatentCache("cache").settings
    assert (settings.window, settings.precision) == ([16, 16, 16], Runtime(precision="auto").precision)
    assert (settings.preprocessing["pad_to"], settings.preprocessing["intensity_range"]) == (8, [-100, 300])

    keys = {"dataset_dir": "scans", "modality": "ct", "weights": "weights_0", "output_dir": "direct", "pad_to": 8}
    keys |= {"intensity_range": [-100, 300], "window": [16, 16, 16], "sample": True, "seed": 5}
    bundle.run(config_file=str(copy_bundle("b") / "configs/inference.yaml"), logging_file=False, **keys)
    assert_reconstructions(tmp_path / "direct", tmp_path / "decoded")


def test_a_failure_after_some_work_is_status_1(tmp_path):
    assert run(ENCODE) == 0
    (tmp_path / "emb/datalist_emb.json").mkdir(parents=True)
    assert run("cache export cache --output emb") == 1
    assert len(list(tmp_path.glob("emb/*_emb.nii.gz"))) == 3


def test_a_name_that_is_not_utf_8_goes_through_every_command(tmp_path, capsys):
    (tmp_path / "scans/scan_0.nii.gz").rename(odd := tmp_path / "scans" / os.fsdecode(b"caf\xe9.nii.gz"))
    for line in (ENCODE, "decode --weights weights_0 --cache cache --output out", "cache export cache --output emb"):
        assert run(line) == 0
    assert (tmp_path / "out" / odd.name).is_file()
    odd.unlink()
    assert run("cache prune cache") == 0
    assert "caf\\udce9.nii.gz is gone" in capsys.readouterr().out


def test_sample_and_export_do_what_the_functions_do(tmp_path):
    model, vae = (str(Path(__file__).parents[1] / "fixtures" / name) for name in ("diffusion_v1", "autoencoder_v1"))
    flags = "--output drawn --size 32 --spacing 1 2 3 --modality ct --steps 2 --seed 4 --guidance-scale 0"
    assert main(["sample", "--model", model, "--weights", vae, *flags.split()]) == 0
    options = {"size": 32, "spacing": [1, 2, 3], "modality": "ct", "inference_steps": 2, "seed": 4}
    (expected,) = sample(vae, model, "expected", runtime=Runtime(precision="auto"), **options)
    drawn = nib.load(tmp_path / "drawn" / expected.name)
    np.testing.assert_allclose(drawn.get_fdata(), nib.load(expected).get_fdata(), atol=1)
    assert drawn.header.get_zooms() == (1, 2, 3)

    assert run("export weights_0 --output vae.pt") == 0
    torch.testing.assert_close(torch.load("vae.pt"), dict(saved_autoencoder(tmp_path).state_dict()))


@pytest.mark.parametrize(("agrees", "status"), [(True, 0), (False, 1)])
def test_doctor_gives_its_verdict_as_the_status(agrees, status, monkeypatch):
    module = SimpleNamespace(doctor=lambda device: device == "cpu" and agrees)
    monkeypatch.setitem(sys.modules, "monai_ext.cli.doctor", module)
    assert run("doctor --device cpu") == status


def test_an_unreadable_file_is_named_and_the_others_are_done(tmp_path, capsys):
    (tmp_path / "scans/scan_1.nii.gz").write_bytes(b"")
    assert run(ENCODE) == 1
    output = capsys.readouterr()
    assert "scan_1.nii.gz is empty" in output.err
    assert "2 encoded, 1 failed" in output.out
    assert [item["id"] for item in cached(tmp_path)] == ["scan_0.nii.gz", "scan_2.nii.gz"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (ENCODE.replace("--modality CT", ""), "scan_0.nii.gz: the modality is missing"),
        (ENCODE.replace("CT", "SPECT"), "'SPECT' is unknown"),
        (ENCODE.replace("scans", "scnas"), "scnas doesn't exist"),
        (ENCODE.replace("weights_0", "nothing"), "nothing is not a file"),
        (f"{ENCODE} --spacing 1 2", "spacing must be"),
        (f"{ENCODE} --max-voxels inf", "finite number"),
        (f"{ENCODE} --pad-to 6", "multiple of 4"),
        (f"{ENCODE} --intensity-range 5 -5", "the lower first"),
        (f"{ENCODE} --window 30 32 32", "multiples of 4"),
        (f"{ENCODE} --window nvidia", "'maisi'"),
        (f"{ENCODE} --dim-split 3", "0, 1 or 2"),
        ("reconstruct scans --modality ct --weights weights_0 --output out --sample --seed -1", "at least 0"),
        (f"{ENCODE} --flip left", "'left'"),
        (f"{ENCODE} --max-memory lots", "lots"),
        ("decode --weights weights_0 --cache scans --output out", "is not a latent cache"),
        ("cache info scans", "is not a latent cache"),
    ],
)
def test_wrong_usage_is_status_2_and_does_nothing(line, message, tmp_path, capsys):
    assert run(line) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scans", "weights_0"]


@pytest.mark.parametrize("command", ["encode", "decode", "reconstruct"])
def test_a_budget_that_is_too_small_is_refused_with_one_that_does_for_every_scan(command, tmp_path, capsys):
    write_scan(tmp_path / "scans/scan_1.nii.gz", voxels((40, 40, 9)))
    encode("scans", tmp_path)
    line = {
        "encode": ENCODE.replace("--cache cache", "--cache out"),
        "decode": "decode --weights weights_0 --cache cache --output out",
        "reconstruct": "reconstruct scans --modality ct --weights weights_0 --output out",
    }[command]
    assert run(f"{line} --max-memory 1KB") == 2
    assert not list(tmp_path.glob("out/**/scan*"))
    (smallest,) = re.findall(r"would do is (.*)\.", capsys.readouterr().err)
    assert main([*line.split(), "--max-memory", smallest]) == 0
    assert run(f"{ENCODE} --max-memory 1KB") == 0  # There is nothing to encode.


def test_cache_and_bundle_commands(tmp_path, capsys):
    for line in (ENCODE, "cache info cache", "cache verify cache", "cache export cache --output emb", "bundle b"):
        assert run(line) == 0
    assert "3, of 3 scans" in capsys.readouterr().out
    assert (tmp_path / "b/configs/metadata.json").is_file()
    assert run("cache import emb --weights weights_0 --cache back/cache") == 0
    assert_equal_images(cached(tmp_path / "back"), cached(tmp_path))

    cache = LatentCache("cache")
    flip_bit(cache.files()[0], -1)
    assert run("cache verify cache") == 1
    assert (run("cache prune cache --dry-run"), len(cache)) == (0, 3)
    assert (run("cache prune cache"), len(cache)) == (0, 2)


@pytest.mark.slow
@pytest.mark.dist
@pytest.mark.parametrize(("ranks", "splits"), [(2, 1), (4, 2)])
def test_under_torchrun(ranks, splits, tmp_path):
    def torchrun(line):
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", *line.split()]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    encode("scans", tmp_path / "python")
    reconstruct("scans", "weights_0", "expected", modality="ct")
    (tmp_path / "scans/scan_00.nii.gz").write_bytes(b"")
    result = torchrun(f"monai_ext {ENCODE} --num-splits {splits} --max-memory 1GB")
    assert result.returncode == 1
    assert result.stderr.count("scan_00.nii.gz is empty") == result.stderr.count("1 of 4 inputs failed") == 1
    assert result.stdout.count("3 encoded, 1 failed") == result.stdout.count("Layout") == 1
    assert_equal_images(cached(tmp_path), cached(tmp_path / "python"))

    assert run("bundle b") == 0
    keys = f"--weights weights_0 --cache_dir cache --output_dir decoded --num_splits {splits}"
    result = torchrun(f"monai.bundle run --config_file b/configs/decode.yaml {keys}")
    assert (result.returncode, result.stdout.count("3 written"), result.stdout.count("Layout")) == (0, 1, 1)
    assert_reconstructions(tmp_path / "decoded", tmp_path / "expected")


@pytest.mark.parametrize(
    ("setting", "expected"), [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_openmp_spins_briefly_unless_the_user_has_chosen(setting, expected):
    script = """
import os, sys, types, monai_ext.cli
report = lambda *_: print(os.environ.get("GOMP_SPINCOUNT"), "torch" in sys.modules)
sys.modules["monai_ext.cli.running"] = types.SimpleNamespace(run_command=report)
monai_ext.cli.main(["doctor"])
"""
    others = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=others | setting, text=True)
    assert printed.split() == [expected, "False"]
