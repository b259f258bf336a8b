"""The training configs, run by MONAI."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_ext.data import Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.diffusion.definitions import MAISI_DENOISER, define
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.infer_config import IMAGE_CONFIG
from monai_ext.training import RandomPatches, ResumableLoader
from monai_ext.workflows import build_autoencoder, evaluate, from_preset, generate
from tests.workflows import tiny
from tests.workflows.configs import files, run_here

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


def parse(names, **keys):
    parser = ConfigParser(ConfigParser.load_config_files(files(names)))
    parser.update(keys)
    return parser.get_parsed_content


def command(names, processes=1, **keys):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    flags = [f"--{key}={value}" for key, value in {"config_file": files(names), **keys}.items()]
    return [sys.executable, *(torchrun if processes > 1 else []), "-m", "monai.bundle", "run", *flags]


def test_the_defaults_are_nvidias_recipe():
    get = parse("train")
    assert get("autoencoder").keywords.items() <= IMAGE_CONFIG.items()
    losses = get("losses")
    assert (losses.kl_weight, losses.perceptual_weight, losses.adversarial_weight) == (1e-7, 0.3, 0.1)
    assert (get("learning_rate"), get("patch_size")) == (1e-4, 64)
    get = parse("train_diffusion")
    assert define("denoiser", get("denoiser")) == define("denoiser", MAISI_DENOISER)
    assert get("learning_rate") == 1e-5
    get = parse("train_controlnet")
    assert (get("optimizer"), get("learning_rate"), get("weighted_loss")) == (torch.optim.AdamW, 1e-5, 100)
    assert {parse(name)("precision") for name in ("train", "train_diffusion", "train_controlnet")} == {"auto"}


@pytest.mark.parametrize("size", [[32, 32, 32], [32, 32, 24]])
def test_the_augmentation_varies_a_ct_without_doubling_it(size, datalist):
    get, scans = parse("train", patch_size=size), find_scans(datalist)[:1]
    patches = RandomPatches(scans, size, augmentation=get("augmentation"), scans_in_memory=1)
    [batch] = ResumableLoader(patches, batch_size=24)
    ratios = batch["image"].flatten(1).amax(dim=1) / Preprocessing()(scans[0])[0].max()
    assert 0.8 < ratios.min() < 0.97
    assert 1.03 < ratios.max() < 1.2


def test_padding_hardly_changes_the_contrast_in_the_small_autoencoders_latents():
    network = build_autoencoder(from_preset("small_autoencoder"), quick_start=True)
    image = torch.rand(1, 1, 24, 24, 24)
    with torch.no_grad():
        alone, padded = (
            network.encode(x)[0][0, :, 1:4, 1:4, 1:4] for x in (image, torch.nn.functional.pad(image, [0, 24] * 3))
        )
    torch.testing.assert_close(padded.flatten(1).std(dim=1), alone.flatten(1).std(dim=1), rtol=0.02, atol=0)


@pytest.mark.slow
def test_the_whole_path(datalist, tmp_path):
    weights, common = tmp_path / "autoencoder", {"output_dir": tmp_path, "max_steps": 1}
    replaced = {
        "discriminator#channels": 2,
        "reconstruction_loss#_target_": "torch.nn.MSELoss",
        "adversarial_weight": 1,
    }
    run_here("train+small", datalist=datalist, patch_size=24, validation_size=8, **replaced, **common)
    assert AutoencoderKlMaisi.from_pretrained(weights).config["num_channels"] == [16, 16]
    assert len(tiny.curve(tmp_path, "autoencoder", "discriminator")) == 1
    assert [row["scan"] for row in run_here("evaluate", datalist=datalist, weights=weights, output_dir=tmp_path)] == [
        "d"
    ]

    schedule = "$lambda step: 0.5 / @max_steps"
    options = {"datalist": datalist, "weights": weights, "body_region": True, "warmup_steps": 0, "learning_rate": 0.2}
    model = run_here("train_diffusion+small", **options, lr_schedule=schedule, **common)
    assert tiny.curve(tmp_path, "diffusion", "learning_rate") == [pytest.approx(0.1)]
    assert json.loads((model / "config.json").read_text())["example"]["top_region_index"] == [0, 1, 0, 0]

    request = {"size": 32, "spacing": 2, "inference_steps": 2, "top_region_index": [0, 1, 0, 0]}
    request |= {"bottom_region_index": [0, 0, 0, 1], "weights": weights}
    [saved] = run_here("sample", diffusion_weights=model, output_dir=tmp_path / "saved", **request)
    np.testing.assert_array_equal(nib.load(saved).get_fdata(), generate(diffusion_weights=model, **request)[0][0])


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ("train+small", {"max_step": 3}, "Did you mean `max_steps`"),
        ("train", {}, "`dataset_dir` or `datalist` is missing"),
        ("evaluate", {"dataset_dir": "scans"}, "`weights` is missing"),
        ("train_diffusion", {}, "`cache_dir` or"),
        ("train_controlnet", {"cache_dir": "cache"}, "`diffusion_weights` is missing"),
        ("sample", {"weights": "maisi-v1"}, "`diffusion_weights` is missing"),
    ],
)
def test_mistyped_and_missing_keys(names, keys, message, tmp_path):
    with pytest.raises(RuntimeError) as error:
        run_here(names, output_dir=tmp_path, **keys)
    assert message in str(error.value.__cause__)


@pytest.mark.slow
def test_a_process_that_was_killed_resumes_to_the_same_weights(datalist, tmp_path):
    keys = {"datalist": datalist, "max_steps": 24, "checkpoint_every": 3, "patch_size": 16, "validation_size": 8}
    checkpoint = tmp_path / "checkpoints" / "autoencoder.pt"
    with subprocess.Popen(command("train+small", output_dir=tmp_path, **keys)) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert torch.load(checkpoint)["step"] < 24
    resumed, whole = (run_here("train+small", output_dir=folder, **keys) for folder in (tmp_path, tmp_path / "whole"))
    torch.testing.assert_close(tiny.saved_weights(resumed), tiny.saved_weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_job_saves_the_step_and_ends_it(datalist, tmp_path):
    keys = {"datalist": datalist, "output_dir": tmp_path, "max_steps": 10**6, "num_workers": 2}
    keys["lr_schedule"] = f"$lambda step: step == 3 and open({str(tmp_path / 'ready')!r}, 'w').close() or 1.0"
    with subprocess.Popen(command("train+tiny", **keys), start_new_session=True, stderr=subprocess.PIPE) as process:
        try:
            while not (tmp_path / "ready").exists() and process.poll() is None:
                time.sleep(0.02)
            os.killpg(process.pid, signal.SIGTERM)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, b"Traceback" in errors) == (143, False)
    step = torch.load(tmp_path / "checkpoints" / "autoencoder.pt")["step"]
    assert step == len(tiny.curve(tmp_path, "autoencoder", "loss")) >= 3


@pytest.mark.slow
def test_a_nan_loss_ends_the_command_with_status_1(datalist, tmp_path):
    keys = {"datalist": datalist, "output_dir": tmp_path, "num_workers": 1}
    keys["reconstruction_loss"] = "$lambda result, image: result.sum() * torch.nan"
    result = subprocess.run(command("train+tiny", **keys), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "error: The loss is NaN or infinite at step 1" in result.stderr


@pytest.mark.net
@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_both_models_learn_from_the_command_line(processes, datalist, tmp_path):
    def run(names, **keys):
        subprocess.run(command(names, processes, **keys), check=True, timeout=600)

    weights, cache = tmp_path / "autoencoder", tmp_path / "cache"
    run("train+small", datalist=datalist, output_dir=tmp_path, max_steps=60, checkpoint_every=20, patch_size=24)
    run("evaluate", datalist=datalist, weights=weights, output_dir=tmp_path)
    run("encode", datalist=datalist, weights=weights, cache_dir=cache)
    run("train_diffusion+small", cache_dir=cache, output_dir=tmp_path, max_steps=150)
    run("sample", weights=weights, diffusion_weights=tmp_path / "diffusion", output_dir=tmp_path / "samples", count=2)

    truth = nib.load(datalist.with_name("d.nii.gz")).get_fdata()
    with (tmp_path / "evaluation" / "metrics.csv").open() as file:
        [row] = csv.DictReader(file)
    best_constant = 20 * np.log10(2000 / truth.std())
    assert float(row["psnr"]) > best_constant + 5

    # The denoiser starts out predicting 0, so its first loss is that of knowing nothing.
    ignorant = tiny.curve(tmp_path, "diffusion", "loss")[0]
    assert tiny.curve(tmp_path, "diffusion", "validation_loss")[-1] < 0.7 * ignorant
    # A denoiser that ignores its input is left with at least the mean size of the noise, 0.8.
    assert tiny.curve(tmp_path, "diffusion", "validation_loss")[-1] < 0.75
    first, second = (nib.load(path).get_fdata() for path in sorted((tmp_path / "samples").glob("*.nii.gz")))
    assert first.shape == (21, 21, 32)  # the CT of 32×32×64 mm, at the median spacing of 1.5×1.5×2 mm
    assert not np.allclose(first, second)


@pytest.mark.net
@pytest.mark.slow
def test_a_quarter_of_the_small_recipe_reaches_24_db_on_a_held_out_ct(real_data, tmp_path):
    scans = sorted(map(str, (real_data / "volumes" / "ct").glob("*.nii.gz")))
    shoulder = str(real_data / "volumes" / "ct" / "shoulder.nii.gz")
    (tmp_path / "ct.json").write_text(json.dumps([scan for scan in scans if scan != shoulder]))
    weights = run_here("train+small", datalist=tmp_path / "ct.json", modality="ct", output_dir=tmp_path, max_steps=300)
    [row] = evaluate(shoulder, weights, tmp_path, modality="ct")
    assert row["psnr"] >= 24
