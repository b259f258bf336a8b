import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from monai.networks.schedulers import DDPMScheduler

from monai_ext.data import LatentDataset
from monai_ext.diffusion.definitions import define, define_scheduler
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi, disable_gradient_checkpointing
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.workflows import encode, train_diffusion
from tests.workflows import tiny
from tests.workflows.tiny import AfterStep, loop, saved_weights

FIXTURES = Path(__file__).parents[2] / "fixtures"
WEIGHTS = FIXTURES / "autoencoder_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def cache(datalist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    encode(datalist, WEIGHTS, folder)
    return folder


@pytest.fixture
def run(cache):
    return partial(train_diffusion, cache_dir=cache, denoiser=tiny.DENOISER)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def record_calls(model):
    calls = []
    model.denoiser.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append({**dict(zip(["x"], args, strict=False)), **kwargs}), with_kwargs=True
    )
    return calls


@pytest.mark.parametrize("kind", ["rflow", "epsilon", "sample", "v_prediction"])
def test_what_the_denoiser_is_given_and_what_it_is_to_predict(kind):
    scheduler = "rflow" if kind == "rflow" else partial(DDPMScheduler, prediction_type=kind)
    denoiser = define("denoiser", partial(tiny.DENOISER, **tiny.REGIONS))
    model = DiffusionModel(denoiser, define_scheduler(scheduler), torch.device("cpu"))
    model.set_scale_factor(3.0)
    calls, latent = record_calls(model), torch.randn(2, 4, 4, 4, 4)
    regions = {"top_region_index": [0, 1, 0, 0], "bottom_region_index": [0, 0, 0, 1]}
    items = [{"modality": name, "spacing": [1, 1.5, 2], **regions} for name in ("ct", "mri_t2")]
    torch.manual_seed(0)
    _, target = model(latent, model.conditions(items))

    torch.manual_seed(0)
    [call], clean, noise = calls, 3 * latent, torch.randn_like(latent)
    time = call["timesteps"].reshape(2, 1, 1, 1, 1)
    if kind == "rflow":
        a, b = 1 - time / 1000, time / 1000
    else:
        kept = (1 - torch.linspace(1e-4, 2e-2, 1000)).cumprod(0)[time]
        a, b = kept.sqrt(), (1 - kept).sqrt()
    targets = {"rflow": clean - noise, "epsilon": noise, "sample": clean, "v_prediction": a * noise - b * clean}
    torch.testing.assert_close((call["x"], target), (a * clean + b * noise, targets[kind]))
    assert call["class_labels"].tolist() == [1, 10]
    assert call["spacing_tensor"].tolist() == [[100, 150, 200]] * 2
    assert call["top_region_index_tensor"].tolist() == [[0, 100, 0, 0]] * 2
    assert call["bottom_region_index_tensor"].tolist() == [[0, 0, 0, 100]] * 2


@pytest.mark.parametrize("scheduler", ["rflow", "ddpm"])
@pytest.mark.slow
def test_the_cache_and_encoding_on_the_fly_give_the_same_losses(scheduler, datalist, cache, tmp_path, monkeypatch):
    cached, live = AfterStep(), AfterStep()
    run = partial(train_diffusion, denoiser=partial(tiny.DENOISER, **tiny.REGIONS), scheduler=scheduler)
    with monkeypatch.context() as patch:
        patch.setattr(AutoencoderKlMaisi, "__init__", pytest.fail)
        first = run(tmp_path / "cached", loop(3, cached, batch_size=2), cache_dir=cache)
    second = run(tmp_path / "live", loop(3, live, batch_size=2, num_workers=2), inputs=datalist, weights=WEIGHTS)
    assert live.outputs == cached.outputs
    assert len({output["loss"] for output in live.outputs}) == 3
    assert config_of(first) == config_of(second)


def test_the_model_is_saved_with_its_scale_factor_and_autoencoder(run, cache, tmp_path):
    config = config_of(run(tmp_path, loop()))
    latents = torch.cat([item["image"].flatten() for item in LatentDataset(cache, scale=False)])
    assert config["scale_factor"] == pytest.approx(1 / latents.std().item(), rel=0.03)
    assert config["autoencoder_id"] == weights_id(AutoencoderKlMaisi.from_pretrained(WEIGHTS))
    assert config["modalities"] == ["ct", "mri_t1"]
    assert config_of(tmp_path / "diffusion_best") == config
    assert len(tiny.logged(tmp_path, "diffusion").Images("picture")) == 1
    assert config_of(run(tmp_path / "fixed", loop(1), scale_factor=0.5))["scale_factor"] == 0.5


def test_validation_draws_the_same_noise_every_time(run, tmp_path):
    run(tmp_path, loop(2, checkpoint_every=1, learning_rate=0))
    first, second = tiny.curve(tmp_path, "diffusion", "validation_loss")
    assert first == second


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_weights_checkpointed_or_not(run, tmp_path):
    whole = run(tmp_path / "whole", loop(5, checkpoint_every=2))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, loop(5, tiny.kill_after(3), checkpoint_every=2))
    trainers = []
    resumed = AfterStep(trainers.append)
    folder = run(tmp_path, loop(5, resumed, checkpoint_every=2), gradient_checkpointing=True)
    assert len(resumed.outputs) == 3
    block = trainers[0].network.middle_block.resnet_1
    checkpointed = type(block)
    assert type(disable_gradient_checkpointing(block)) is not checkpointed
    torch.testing.assert_close(saved_weights(folder), saved_weights(whole), rtol=0, atol=0)
    assert config_of(folder) == config_of(whole)


def test_fine_tuning_a_file_in_nvidias_layout_keeps_its_scale_factor(run, tmp_path):
    denoiser = partial(tiny.DENOISER, num_class_embeds=None)
    network = denoiser(resblock_updown=True, include_fc=True, **tiny.REGIONS)
    state = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"epoch": 9, "unet_state_dict": state, "scale_factor": torch.tensor(0.25)}, tmp_path / "unet.pt")
    folder = run(tmp_path, loop(1, learning_rate=0), diffusion_weights=tmp_path / "unet.pt", denoiser=denoiser)
    torch.testing.assert_close(saved_weights(folder), dict(network.state_dict()), rtol=0, atol=0)
    assert config_of(folder)["scale_factor"] == 0.25
    assert config_of(folder)["scheduler"]["_target_"].endswith("DDPMScheduler")


def test_a_checkpoint_of_format_version_1_still_resumes(run, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copyfile(FIXTURES / "diffusion_checkpoint_v1.pt", tmp_path / "checkpoints" / "diffusion.pt")
    folder = run(tmp_path, loop(3, learning_rate=0))
    torch.testing.assert_close(saved_weights(folder), saved_weights(FIXTURES / "diffusion_v1"), rtol=0, atol=0)
    assert config_of(folder)["scale_factor"] == config_of(FIXTURES / "diffusion_v1")["scale_factor"]


def test_latents_of_another_autoencoder_are_refused(run, datalist, tmp_path):
    tiny.AUTOENCODER().save_pretrained(tmp_path / "other")
    other = {"cache_dir": None, "inputs": datalist, "weights": tmp_path / "other"}
    folder = run(tmp_path / "run", loop(1))
    with pytest.raises(ValueError, match="belongs to the autoencoder"):
        run(tmp_path / "tuned", loop(1), diffusion_weights=folder, **other)
    with pytest.raises(ValueError, match="can't be resumed with autoencoder="):
        run(tmp_path / "run", loop(2), **other)


DEEP = {"num_channels": [4] * 5, "attention_levels": [False] * 5}


def test_latents_that_the_denoiser_cannot_halve_are_padded_for_it(run, tmp_path):
    model = DiffusionModel.from_pretrained(run(tmp_path, loop(1), denoiser=partial(tiny.DENOISER, **DEEP)))
    calls, latent = record_calls(model), torch.randn(1, 4, 8, 8, 8)
    conditions = model.conditions([{"modality": "ct", "spacing": [1, 1, 1]}])
    noise = torch.randn(model.noise_shape([8, 8, 8]))
    _, target = model(latent, conditions, torch.tensor([0]), noise=noise)
    assert calls[0]["x"].shape == (1, 4, 16, 16, 16)
    torch.testing.assert_close(calls[0]["x"][..., :8, :8, :8], latent * model.scale_factor)
    torch.testing.assert_close(target, latent * model.scale_factor - noise[..., :8, :8, :8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"denoiser": partial(tiny.DENOISER, in_channels=3)}, "4 channels.*in_channels=3"),
        ({"denoiser": partial(tiny.DENOISER, num_class_embeds=4)}, "class 9.*num_class_embeds"),
        ({"denoiser": torch.nn.Identity()}, "_mode_: callable"),
        ({"scheduler": "euler"}, "rflow or ddpm"),
        ({"scale_factor": 0}, "scale_factor must be"),
        ({"cache_dir": None, "weights": WEIGHTS}, "`cache_dir` or"),
        ({"diffusion_weights": WEIGHTS}, "not a diffusion model"),
        (
            {"diffusion_weights": FIXTURES / "diffusion_v1", "denoiser": partial(tiny.DENOISER, **tiny.REGIONS)},
            "no body regions",
        ),
    ],
)
def test_mistakes_are_reported_before_the_first_step(options, message, run, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, loop(2, AfterStep(pytest.fail)), **options)


@pytest.mark.parametrize(("value", "message"), [(None, "lack it"), ("chest", "list of 4 numbers")])
def test_a_bad_body_region_is_reported_before_the_first_step(value, message, datalist, tmp_path):
    sections = json.loads(datalist.read_text())
    sections["validation"][0]["top_region_index"] = value
    (tmp_path / "list.json").write_text(json.dumps(sections))
    options = {"inputs": tmp_path / "list.json", "dataset_dir": datalist.parent, "weights": WEIGHTS}
    with pytest.raises(ValueError, match=rf"top_region_index.*{message}.*d\.nii\.gz"):
        train_diffusion(
            tmp_path, loop(2, AfterStep(pytest.fail)), denoiser=partial(tiny.DENOISER, **tiny.REGIONS), **options
        )
