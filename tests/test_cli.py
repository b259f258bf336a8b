import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

import monai_ext
from monai_ext.cli import main
from monai_ext.data import LatentCache, Preprocessing
from monai_ext.workflows import reconstruct
from tests.encoding import assert_equal_images, cached, encode, weights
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
        (ENCODE.replace("CT", "PET"), "'PET' is unknown"),
        (ENCODE.replace("scans", "scnas"), "scnas doesn't exist"),
        (ENCODE.replace("weights_0", "nothing"), "nothing is not a file"),
        (f"{ENCODE} --spacing 1 2", "spacing must be"),
        (f"{ENCODE} --max-voxels inf", "finite number"),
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
