import itertools
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import safetensors.torch
import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.data import MetaTensor
from monai.networks.schedulers import DDPMScheduler
from PIL import Image

from monai_ext.diffusion.definitions import MAISI_DENOISER
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.folder import write_model
from monai_ext.training.batches import derive_seed
from monai_ext.workflows import Runtime, generate, sample
from tests.denoisers import DENOISER, diffusion_model, monai_latent, monai_scan
from tests.workflows import tiny

FIXTURES = Path(__file__).parents[2] / "fixtures"
WEIGHTS, MODEL = FIXTURES / "autoencoder_v1", FIXTURES / "diffusion_v1"
run = partial(sample, WEIGHTS, size=[16, 8, 24], spacing=[0.5, 1, 2.5], inference_steps=4)


def voxels(path):
    return nib.load(path).get_fdata()


@pytest.mark.parametrize(("modality", "label", "low", "width"), [("CT", 1, -1000, 2000), ("MR-T1", 9, 0, 1000)])
def test_a_model_of_format_version_1_gives_the_scan_that_eulers_method_does(modality, label, low, width, tmp_path):
    [path] = run(MODEL, tmp_path, modality=modality, seed=5)

    denoiser = tiny.DENOISER()
    denoiser.load_state_dict(tiny.saved_weights(MODEL))
    ratio, even = (4 * 2 * 6 / 32**3) ** (1 / 3), np.array([1, 0.75, 0.5, 0.25, 0])
    times = (1000 * ratio * even / (1 + (ratio - 1) * even)).astype(np.float16).tolist()
    torch.manual_seed(derive_seed(5, 0))
    latent = torch.randn(1, 4, 4, 2, 6)
    conditions = {"class_labels": torch.tensor([label]), "spacing_tensor": torch.tensor([[50.0, 100, 250]])}
    with torch.no_grad():
        for now, then in itertools.pairwise(times):
            latent += denoiser(latent, torch.tensor([now]), **conditions) * (now - then) / 1000
        scale_factor = json.loads((MODEL / "config.json").read_text())["scale_factor"]
        image = AutoencoderKlMaisi.from_pretrained(WEIGHTS).decode(latent / scale_factor)[0, 0]
    expected = image.clamp(0, 1 if modality == "CT" else None).numpy() * width + low
    assert expected.std() > 10
    np.testing.assert_allclose(voxels(path), expected, atol=1e-3 * width)

    written = nib.load(path)
    np.testing.assert_array_equal(written.affine, np.diag([0.5, 1, 2.5, 1]))
    assert written.header.get_xyzt_units()[0] == "mm"
    assert Image.open(str(path).replace(".nii.gz", ".png")).format == "PNG"


def test_each_scan_depends_only_on_the_seed_and_its_number(tmp_path):
    first, second = map(voxels, run(MODEL, tmp_path / "two", count=2))
    [again], [other] = run(MODEL, tmp_path, runtime=Runtime(num_splits=2)), run(MODEL, tmp_path, seed=1)
    np.testing.assert_allclose(voxels(again), first, atol=0.1)
    assert min(np.abs(a - b).mean() for a, b in [(first, second), (first, voxels(other)), (second, voxels(other))]) > 1


def test_any_size_is_cut_from_the_next_that_the_networks_take(tmp_path):
    [cut], [whole] = run(MODEL, tmp_path / "cut", size=[16, 20, 3]), run(MODEL, tmp_path, size=[16, 24, 8])
    np.testing.assert_array_equal(voxels(cut), voxels(whole)[:, :20, :3])


def test_the_defaults_are_those_of_a_training_scan(tmp_path):
    [path] = sample(WEIGHTS, MODEL, tmp_path, inference_steps=1)
    assert (path.name, nib.load(path).shape) == ("ct_seed0_000.nii.gz", (32, 32, 32))
    assert nib.load(path).header.get_zooms() == (1, 1, 2)


@pytest.mark.parametrize("wrap", [float, torch.tensor, lambda value: MetaTensor(torch.tensor(value))])
def test_nvidias_layout_gives_the_same_scan(wrap, tmp_path):
    scale_factor = wrap(json.loads((MODEL / "config.json").read_text())["scale_factor"])
    content = {"num_train_timesteps": 1000, "unet_state_dict": tiny.saved_weights(MODEL), "scale_factor": scale_factor}
    torch.save(content, tmp_path / "unet.pt")
    [path] = run(tmp_path / "unet.pt", tmp_path / "nvidia", denoiser=tiny.DENOISER, modality="ct")
    np.testing.assert_array_equal(voxels(path), voxels(run(MODEL, tmp_path)[0]))


@pytest.mark.slow
def test_the_published_ddpm_architecture_needs_no_arguments(tmp_path):
    levels = {"num_channels": [64, 128, 256, 512], "attention_levels": [False, False, True, True]}
    network = DiffusionModelUNetMaisi(
        3, 4, 4, 2, **levels, num_head_channels=32, include_spacing_input=True, **tiny.REGIONS
    )
    for parameter in network.parameters():
        if not parameter.any():  # or the output would be 0
            torch.nn.init.normal_(parameter, std=0.02)
    state = network.state_dict()
    # MONAI 1.4 stored an output projection that it didn't apply.
    state |= {key.replace("to_q", "out_proj"): value for key, value in state.items() if ".attn.to_q." in key}
    torch.save({"unet_state_dict": state, "scale_factor": 1.0}, tmp_path / "unet.pt")
    with pytest.warns(UserWarning, match="out_proj.* go unused"):
        model = DiffusionModel.from_pretrained(tmp_path / "unet.pt", denoiser=MAISI_DENOISER)
    (tmp_path / "unet.pt").unlink()
    item = {"spacing": [1, 1, 1], "top_region_index": [1, 0, 0, 0], "bottom_region_index": [0, 1, 0, 0]}
    inputs = {"x": torch.randn(1, 4, 16, 8, 8), "timesteps": torch.tensor([5]), **model.conditions([item])}
    with torch.no_grad():
        torch.testing.assert_close(model.denoiser(**inputs), network(**inputs))
    assert type(model.scheduler).__name__ == "DDPMScheduler"


@pytest.mark.parametrize("scale", [None, 4.5])
def test_a_guided_scan_equals_a_loop_written_with_monai_alone(scale, tmp_path):
    model, noise = diffusion_model(), torch.randn(1, 4, 4, 2, 6)
    model.save_pretrained(tmp_path)
    options = {"modality": "t2", "spacing": [1, 2, 3], "inference_steps": 3}
    [scan] = generate(WEIGHTS, tmp_path, noise=noise, guidance_scale=scale, **options)

    def expected(scale):
        return monai_scan(WEIGHTS, monai_latent(model.denoiser, noise, 3, 10, [1, 2, 3], scale) / 0.8, ct=False)

    torch.testing.assert_close(scan.as_tensor(), expected(scale), atol=0.1, rtol=0)
    assert (scan - expected(2)).abs().max() > 10
    assert torch.equal(scan.affine, torch.diag(torch.tensor([1, 2, 3, 1.0])).double())


def test_guidance_needs_a_model_that_has_learnt_the_unknown_label(tmp_path, caplog):
    run(MODEL, tmp_path, guidance_scale=2)
    assert "without label dropout" in caplog.text
    diffusion_model(partial(DENOISER, num_class_embeds=None)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="works on the modality"):
        run(tmp_path, tmp_path, guidance_scale=2)


def test_generate_gives_what_sample_writes_and_changes_nothing(tmp_path, monkeypatch):
    diffusion_model(scheduler=partial(DDPMScheduler, num_train_timesteps=3)).save_pretrained(
        tmp_path / "model"
    )  # draws noise
    monkeypatch.chdir(tmp_path)
    options = {"size": [8], "spacing": [2.0], "count": 2, "seed": 3}

    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    scans = generate(WEIGHTS, "model", **options)
    assert os.listdir() == ["model"]
    paths = sample(WEIGHTS, "model", "out", **options)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    np.testing.assert_array_equal(np.random.get_state()[1], before[2])
    for scan, path in zip(scans, paths, strict=True):
        assert isinstance(scan, MetaTensor)
        np.testing.assert_array_equal(scan[0], voxels(path))
        np.testing.assert_array_equal(scan.affine, nib.load(path).affine)


@pytest.mark.slow
def test_a_different_earlier_sample_is_renamed_with_its_files(tmp_path):
    def draw(spacing):
        [path] = run(MODEL, tmp_path, spacing=spacing, inference_steps=1)
        assert path.name == "ct_seed0_000.nii.gz"
        return voxels(path)

    first, second, third, _ = map(draw, [1, 2, 3, 3])
    names = {"ct_seed0_000_earlier1": (1, first), "ct_seed0_000_earlier2": (2, second), "ct_seed0_000": (3, third)}
    assert set(os.listdir(tmp_path)) == {name + ending for name in names for ending in (".nii.gz", ".png", ".json")}
    for name, (spacing, expected) in names.items():
        np.testing.assert_array_equal(voxels(tmp_path / f"{name}.nii.gz"), expected)
        assert json.loads((tmp_path / f"{name}.json").read_text())["spacing"] == [spacing] * 3


@pytest.mark.slow
def test_the_record_and_the_models_are_enough_to_draw_the_scan_again(tmp_path):
    path = run(MODEL, tmp_path, seed=7, count=2, modality="t1", guidance_scale=1.5)[1]
    record = json.loads((tmp_path / "mri_t1_seed7_001.json").read_text())
    keys = ["size", "spacing", "modality", "seed", "inference_steps", "guidance_scale"]
    again = generate(WEIGHTS, MODEL, **{key: record[key] for key in keys}, count=record["number"] + 1)[-1]
    np.testing.assert_array_equal(again[0], voxels(path))


@pytest.mark.slow
def test_a_failed_write_leaves_the_earlier_sample_in_place(tmp_path, monkeypatch):
    run(MODEL, tmp_path, inference_steps=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(Image.Image, "save", fill_disk)
    with pytest.raises(OSError, match="No space"):
        run(MODEL, tmp_path, inference_steps=1, spacing=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_of_two_contrasts_and_its_own_intensity_range(tmp_path):
    model, noise = diffusion_model(partial(DENOISER, in_channels=8, out_channels=8)), torch.randn(1, 8, 2, 2, 2)
    model.example, model.intensity_range = {"modality": "mri_t1, mri_t2", "spacing": [1, 1, 1]}, [-100, 300]
    model.save_pretrained(tmp_path)
    [path] = sample(WEIGHTS, tmp_path, tmp_path, noise=noise, inference_steps=1)
    assert path.name == "mri_t1+mri_t2_seed0_000.nii.gz"
    latents = monai_latent(model.denoiser, noise, 1, 9, [1, 1, 1]).chunk(2, dim=1)
    expected = torch.cat([monai_scan(WEIGHTS, latent / 0.8, ct=False) for latent in latents]).clamp(max=1000)
    np.testing.assert_allclose(voxels(path), expected.movedim(0, -1) * 0.4 - 100, atol=0.05)


@pytest.mark.slow
def test_other_numbers_of_latent_channels_and_of_levels(tmp_path):
    vae = tiny.AUTOENCODER(num_res_blocks=[1, 1], num_channels=[4, 4], attention_levels=[False] * 2, latent_channels=3)
    vae.save_pretrained(tmp_path / "vae")
    model = diffusion_model(partial(DENOISER, in_channels=3, out_channels=3))
    model.save_pretrained(tmp_path / "model")
    noise = torch.randn(1, 3, 2, 4, 6)
    [scan] = generate(tmp_path / "vae", tmp_path / "model", noise=noise, spacing=1, inference_steps=1)
    expected = monai_scan(tmp_path / "vae", monai_latent(model.denoiser, noise, 1, 1, [1, 1, 1]) / 0.8)
    torch.testing.assert_close(scan.as_tensor(), expected, atol=0.2, rtol=0)


def test_a_modality_that_the_model_never_saw_gets_a_warning(tmp_path, caplog):
    run(MODEL, tmp_path, modality="flair")
    assert "never seen mri_flair" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": [1, 0, 1]}, "spacing must be"),
        ({"modality": "spect"}, "'spect' is unknown"),
        ({"count": 0}, "count is 0"),
        ({"count": 10**9}, "at most 1,000,000 scans"),
        ({"size": 4096}, "at most as many as 1024×1024×2048"),
        ({"spacing": 1e-50}, "from 0.00001 to 1000 mm"),
        ({"spacing": [1, 1, 1e50]}, "from 0.00001 to 1000 mm"),
        ({"fill_body": True}, "no mask"),
        ({"lesion_labels": 2}, "no mask"),
        ({"dataset_dir": "."}, "no datalist"),
        ({"inference_steps": 1001}, "only 1000 timesteps"),
        ({"guidance_scale": -1}, "guidance_scale is -1"),
        ({"guidance_scale": float("nan")}, "guidance_scale is nan"),
        ({"modality": "t1, t2"}, "draws 1 at a time"),
        ({"noise": torch.zeros(1, 4, 4, 2, 4)}, r"need \[1, 4, 4, 2, 6\]"),
        ({"noise": torch.zeros(4, 4, 2, 6)}, "noise must be"),
        ({"noise": torch.zeros(1, 4, 4, 2, 6), "count": 2}, "one `noise` gives one scan"),
        ({"mask": "mask.nii.gz"}, "needs a ControlNet"),
        ({"controlnet_weights": "rflow-ct"}, "no mask"),
        ({"scheduler": "ddpm"}, "was trained with the scheduler"),
        ({"top_region_index": [1, 0, 0, 0]}, "without body regions"),
    ],
)
def test_mistakes_are_reported_before_any_work(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(MODEL, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_an_output_that_cant_be_written_is_refused_before_the_denoiser_runs(tmp_path, monkeypatch):
    monkeypatch.delattr(DiffusionModel, "sample")
    (tmp_path / "file").touch()
    (tmp_path / "out" / "ct_seed0_001.nii.gz").mkdir(parents=True)
    for output in ("file", "file/out", "out"):
        with pytest.raises(OSError, match="another output folder"):
            run(MODEL, tmp_path / output, count=2)


def test_a_denoiser_that_runs_out_of_memory_says_what_to_change(tmp_path, monkeypatch):
    monkeypatch.setattr(DiffusionModel, "predict", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ValueError, match="ran out of memory for 16×8×24 voxels"):
        run(MODEL, tmp_path)


@pytest.mark.slow
def test_a_job_that_starts_in_the_same_folder_costs_no_scan(tmp_path, monkeypatch):
    save = Image.Image.save

    def start_another_job(picture, path, **options):
        monkeypatch.setattr(Image.Image, "save", save)
        run(MODEL, tmp_path, seed=1, inference_steps=1)
        assert not list(tmp_path.glob(".partial-*"))
        save(picture, path, **options)

    monkeypatch.setattr(Image.Image, "save", start_another_job)
    run(MODEL, tmp_path, inference_steps=1)
    assert len(os.listdir(tmp_path)) == 6


def test_wrong_models_are_refused(tmp_path):
    with pytest.raises(ValueError, match="its autoencoder is needed"):
        sample(None, MODEL, tmp_path)
    with pytest.raises(ValueError, match="not a diffusion model"):
        sample(WEIGHTS, WEIGHTS, tmp_path)

    tiny.AUTOENCODER().save_pretrained(tmp_path / "autoencoder")
    with pytest.raises(ValueError, match="belongs to the autoencoder"):
        sample(tmp_path / "autoencoder", MODEL, tmp_path)
    with pytest.raises(ValueError, match="holds no diffusion model"):
        sample(None, tmp_path, tmp_path)
    shutil.copytree(MODEL, tmp_path / "diffusion")
    with pytest.raises(ValueError, match="doesn't hold the autoencoder"):
        sample(None, tmp_path, tmp_path)

    torch.save({"unet_state_dict": tiny.saved_weights(MODEL)}, tmp_path / "unscaled.pt")
    with pytest.raises(ValueError, match="no scale_factor"):
        run(tmp_path / "unscaled.pt", tmp_path)

    torch.save({"unet_state_dict": tiny.saved_weights(MODEL), "scale_factor": 1.0}, tmp_path / "unet.pt")
    with pytest.raises(ValueError, match=r"(?s)conv_in.*Set `denoiser`"):
        run(tmp_path / "unet.pt", tmp_path, denoiser=partial(tiny.DENOISER, num_channels=[8, 8]))


@pytest.mark.parametrize("part", ["denoiser", "scheduler"])
@pytest.mark.parametrize("target", ["builtins.print", "planted.Network", "monai.losses.PerceptualLoss"])
def test_a_saved_model_causes_no_import(part, target, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('It was imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, part: {"_target_": target}}))
    safetensors.torch.save_file(tiny.saved_weights(MODEL), folder / "model.safetensors")  # without a config of its own
    with pytest.raises(ValueError, match=f"{target} is not one of MONAI's"):
        run(folder, tmp_path)


class OwnDenoiser(tiny.DENOISER.func):
    pass


def test_a_class_of_the_users_comes_in_by_an_argument(tmp_path, monkeypatch):
    config = DiffusionModel.from_pretrained(MODEL).config
    network = DiffusionModel.from_pretrained(MODEL).denoiser
    config["denoiser"]["_target_"] = f"{OwnDenoiser.__module__}.OwnDenoiser"
    write_model(tmp_path, network, config)
    monkeypatch.setattr("monai_ext.diffusion.definitions._DEFINED", {})
    with pytest.raises(ValueError, match="give that class as `denoiser`"):
        DiffusionModel.from_pretrained(tmp_path)
    assert type(DiffusionModel.from_pretrained(tmp_path, denoiser=OwnDenoiser).denoiser) is OwnDenoiser
