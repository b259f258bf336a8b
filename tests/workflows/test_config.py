"""The packaged bundle, through MONAI's own tools."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from fire.parser import DefaultParseValue
from monai import bundle

from monai_ext.workflows import copy_bundle, reconstruct
from monai_ext.workflows.config.bundle import BUNDLE
from monai_ext.workflows.config.checks import check_paths
from tests.encoding import assert_equal_images, cached, encode, saved_autoencoder, weights
from tests.reference import SMALL, assert_equal, build, monai_twin, volume
from tests.scans import write_json, write_scan, write_scans

CONFIGS = BUNDLE / "configs"

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def run(name, **keys):
    keys = {key: value if isinstance(value, int | list) else str(value) for key, value in keys.items()}
    bundle.run(config_file=str(CONFIGS / f"{name}.yaml"), logging_file=False, **keys)


def test_the_configs_do_what_the_functions_do(tmp_path):
    scans, model = write_scan(tmp_path / "scans/a.nii").parent, weights(tmp_path)
    datalist = write_json(tmp_path / "list.json", {"training": [{"image": "a.nii", "modality": "ct"}]})
    run("encode", datalist=datalist, dataset_dir=scans, weights=model, cache_dir=tmp_path / "cache", flips=["x"])
    encode(scans, tmp_path / "python", flips=["x"])
    assert_equal_images(cached(tmp_path), cached(tmp_path / "python"))

    run("decode", weights=model, cache_dir=tmp_path / "cache", output_dir=tmp_path / "decode", num_splits=2)
    run("inference", dataset_dir=scans, modality="ct", weights=model, output_dir=tmp_path / "inference")
    reconstruct(scans, model, tmp_path / "python", modality="ct")
    expected = nib.load(tmp_path / "python/a.nii.gz").get_fdata()
    for name in ("decode", "inference"):
        np.testing.assert_allclose(nib.load(tmp_path / name / "a.nii.gz").get_fdata(), expected, atol=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_split": 2}, "no key `num_split`. Did you mean `num_splits`"),
        ({"colour": "red"}, "no key `colour`. Its keys are: cache_dir, compile"),
        ({"preprocesing": "$None"}, "no key `preprocesing`. Did you mean `preprocessing`"),
        ({"my_job": "$None"}, "`dataset_dir` or `datalist` is missing"),
        ({}, "`dataset_dir` or `datalist` is missing"),
        ({"datalist": "list.json", "cache_dir": "cache"}, "`weights` is missing.*--weights VALUE"),
        ({"mine": "own key", "datalist": "@mine"}, "`weights` is missing"),
    ],
)
def test_a_mistyped_or_missing_key_is_named(keys, message):
    with pytest.raises(RuntimeError) as failure:
        run("encode", **keys)
    with pytest.raises(ValueError, match=message):
        raise failure.value.__cause__


@pytest.mark.parametrize("key", ["spacing", "max_steps", "ema_decay", "lesion_labels", "denoiser"])
def test_a_key_of_another_config_is_accepted_in_an_overlay_and_refused_as_a_flag(key, tmp_path):
    overlay = write_json(tmp_path / "mine.json", {key: 2})
    for arguments, message in (({}, "`weights` is missing"), ({key: 2}, f"no key `{key}`")):
        with pytest.raises(RuntimeError) as failure:
            bundle.run(config_file=[str(CONFIGS / "decode.yaml"), str(overlay)], logging_file=False, **arguments)
        assert message in str(failure.value.__cause__)


@pytest.mark.parametrize(
    "keys",
    [
        {"cache_dir": "study#2"},
        {"cache_dir": "@mine", "mine": "study#2"},
        {"cache_dir": "$'study#2'"},
        {"cache_dir": "cache", "job#cache_dir": "study#2"},
        {"cache_dir": "cache", "datalist": ["study#2"]},
    ],
)
def test_a_path_that_monai_would_change_is_refused_with_a_spelling_that_works(keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = {
        "dataset_dir": write_scan(tmp_path / "scans/a.nii").parent,
        "modality": "ct",
        "weights": weights(tmp_path),
    }
    with pytest.raises(RuntimeError) as failure:
        run("encode", **others, **keys)
    message, spelling, _ = str(failure.value.__cause__).split('"')
    assert "would be study::2 and not study#2" in message
    if keys == {"cache_dir": "study#2"}:
        run("encode", **others, cache_dir=spelling)
        assert len(list(tmp_path.glob("study#2/entries/*"))) == 1
    assert not (tmp_path / "study::2").exists()


def test_an_existing_folder_with_two_colons_is_used(tmp_path):
    scans = write_scan(tmp_path / "a::b/a.nii").parent
    run("encode", dataset_dir=scans, modality="ct", weights=weights(tmp_path), cache_dir=scans / "cache")
    assert len(cached(scans)) == 1


@pytest.mark.parametrize("typed", [["--cache_dir", "study#2"], ["--cache-dir=study#2"]])
def test_a_path_that_the_command_line_cuts_short_is_refused(typed):
    parser = bundle.ConfigParser({"cache_dir": DefaultParseValue("study#2")})
    parser.parse()
    with pytest.raises(ValueError, match="would be study and not study#2"):
        check_paths(parser, ["run", *typed])


def test_a_copy_never_overwrites_an_edit(tmp_path):
    copy_bundle(copy_bundle(tmp_path))
    assert (tmp_path / "configs/encode.yaml").read_text() == (CONFIGS / "encode.yaml").read_text()
    (tmp_path / "configs/encode.yaml").write_text("mine")
    with pytest.raises(FileExistsError, match=r"encode\.yaml"):
        copy_bundle(tmp_path)
    assert (tmp_path / "configs/encode.yaml").read_text() == "mine"


@pytest.mark.slow
def test_monai_verifies_and_exports_the_network(tmp_path):
    files = {"config_file": str(CONFIGS / "inference.yaml"), "meta_file": str(CONFIGS / "metadata.json")}
    reference = saved_autoencoder(tmp_path)
    torch.save(reference.state_dict(), tmp_path / "model.pt")
    options = {"net_id": "network_def", "weights": str(weights(tmp_path, seed=1)), **files}
    bundle.verify_net_in_out(device="cpu", **options)
    bundle.ckpt_export(
        filepath=str(tmp_path / "model.ts"), ckpt_file=str(tmp_path / "model.pt"), use_trace=True, **options
    )
    image = torch.rand(1, 1, 32, 32, 32)
    with torch.no_grad():
        expected = reference.reconstruct(image)
        result = torch.jit.load(tmp_path / "model.ts")(image)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("step", ["encode", "decode"])
def test_an_onnx_export_gives_monais_result(step, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Step(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, x):
            return getattr(self.network, step)(x)

    network = build(SMALL, num_splits=2).eval()
    x = volume(1, 1, 16, 24, 8) if step == "encode" else volume(1, network.latent_channels, 4, 6, 2)
    torch.onnx.export(Step(network).eval(), (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=True)
    other = 2 * x.flip(2)  # not the input that was traced
    results = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": other.numpy()})
    with torch.no_grad():
        expected = Step(monai_twin(network))(other)
    assert_equal(list(map(torch.from_numpy, results)), list(expected) if step == "encode" else [expected])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "status", "last"),
    [("--modality", 1, "scan_0.nii.gz"), ("--modalty", 2, "`modality`?"), ("--grid", 2, "it is 'ct'.")],
)
def test_the_command_line_ends_with_the_message_and_the_status(key, status, last, tmp_path):
    write_scans(tmp_path / "scans", 2)[0].write_bytes(b"")
    config = copy_bundle(tmp_path / "bundle") / "configs/encode.yaml"
    keys = [key, "ct", "--dataset_dir", "scans", "--weights", weights(tmp_path), "--cache_dir", "cache"]
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config, *keys]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert result.stderr.strip().endswith(last)
    assert len(list(tmp_path.glob("cache/entries/*"))) == (status == 1)
