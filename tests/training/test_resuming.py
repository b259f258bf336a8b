"""What a checkpoint brings back besides the weights, and that no training loses a model."""

import errno
import io
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from ignite.engine import Events
from ignite.handlers import EMAHandler
from PIL import Image

from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.training import LossEvaluator
from monai_ext.workflows import AutoencoderLosses, encode, train, train_controlnet, train_diffusion
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, start
from tests.workflows.tiny import AfterStep, kill_after, loop, saved_weights

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

WEIGHTS = FIXTURES / "autoencoder_v1"
DENOISER = FIXTURES / "diffusion_v1"
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.add_labels(tiny.write_scans(tmp_path_factory.mktemp("scans")))


@pytest.fixture(scope="module")
def cache(datalist):
    encode(datalist, WEIGHTS, datalist.with_name("cache"))
    return datalist.with_name("cache")


@pytest.fixture
def fit(datalist):
    return partial(train, datalist, weights=WEIGHTS, patch_size=8, validation_size=8, **tiny.PLAIN)


def models(folder):
    return sorted(file.parent.name for file in folder.glob("*/model.safetensors"))


def checkpoint(folder, name="autoencoder"):
    return torch.load(folder / "checkpoints" / f"{name}.pt")


def killed(function, *args, **options):
    with pytest.raises(KeyboardInterrupt):
        function(*args, **options)


def test_a_finished_model_is_kept_under_its_step_and_a_killed_one_is_not(fit, tmp_path, caplog):
    killed(fit, tmp_path, loop(2, kill_after(1), checkpoint_every=1))
    finished = saved_weights(fit(tmp_path, loop(2)))
    assert models(tmp_path) == ["autoencoder", "autoencoder_best"]
    killed(fit, tmp_path, loop(4, kill_after(3), checkpoint_every=1))
    fit(tmp_path, loop(4))
    assert [name for name in models(tmp_path) if name.startswith("autoencoder_step")] == ["autoencoder_step2"]
    assert_same(saved_weights(tmp_path / "autoencoder_step2"), finished)
    assert f"kept in {tmp_path / 'autoencoder_step2'}" in caplog.text


@pytest.mark.slow
def test_unfinished_weights_are_kept_for_the_cache_and_the_controlnet_that_need_them(fit, datalist, tmp_path):
    killed(fit, tmp_path, loop(2, kill_after(1), checkpoint_every=1))
    encode(datalist, tmp_path / "autoencoder_best", tmp_path / "cache")
    denoise = partial(train_diffusion, tmp_path, cache_dir=tmp_path / "cache", denoiser=tiny.DENOISER)
    killed(denoise, loop(2, kill_after(1), checkpoint_every=1))
    steer = partial(train_controlnet, tmp_path, cache_dir=tmp_path / "cache")
    steer(loop(1), diffusion_weights=tmp_path / "diffusion")
    before = {name: saved_weights(tmp_path / name) for name in ("autoencoder", "diffusion")}

    fit(tmp_path, loop(2))
    denoise(loop(2))
    assert_same({name: saved_weights(tmp_path / f"{name}_step1") for name in before}, before)
    with pytest.raises(ValueError, match=r"Those weights are kept in \S*diffusion\w*_step1"):
        steer(loop(2), diffusion_weights=tmp_path / "diffusion")
    with pytest.raises(ValueError, match=r"Those weights are kept in \S*autoencoder\w*_step1"):
        denoise(loop(3), cache_dir=None, inputs=datalist, weights=tmp_path / "autoencoder")
    steer(loop(2), diffusion_weights=tmp_path / "diffusion_step1")


def test_a_kill_while_the_best_model_is_saved_leaves_no_stale_step(fit, tmp_path, monkeypatch):
    save = AutoencoderKlMaisi.save_pretrained

    def save_and_die(network, folder):
        save(network, folder)
        if folder.name == "autoencoder_best":
            raise KeyboardInterrupt

    def step():
        return json.loads((tmp_path / "autoencoder_best/training.json").read_text())["step"]

    fit(tmp_path, loop(1))
    with monkeypatch.context() as patch:
        patch.setattr(AutoencoderKlMaisi, "save_pretrained", save_and_die)
        patch.setattr(LossEvaluator, "measure", lambda self: 100.0)  # The next validation is the best.
        killed(fit, tmp_path, loop(2))
    assert step() is None
    fit(tmp_path, loop(2))
    assert step() == 2


def test_a_new_run_keeps_its_input_and_leaves_no_best_model_of_another(datalist, tmp_path):
    shutil.copytree(WEIGHTS, tmp_path / "autoencoder_best")
    options = {"modality": "ct", "weights": tmp_path / "autoencoder_best", "patch_size": 8, **tiny.PLAIN}
    train(datalist.with_name("a.nii.gz"), tmp_path, loop(1), **options)
    assert models(tmp_path) == ["autoencoder", "autoencoder_best_earlier"]
    assert_same(saved_weights(tmp_path / "autoencoder_best_earlier"), saved_weights(WEIGHTS))


@pytest.mark.slow
def test_the_best_model_is_compared_on_the_scans_that_validate_now(fit, tmp_path):
    def squared(scale):
        return AutoencoderLosses(reconstruction=lambda result, image: scale * (result - image).square().mean())

    killed(fit, tmp_path, loop(9, kill_after(1), checkpoint_every=1), losses=squared(1))
    fit(tmp_path, loop(4), losses=squared(100))
    first, last = tiny.curve(tmp_path, "autoencoder", "validation_loss")
    assert first < last < 100 * first
    assert_same(saved_weights(tmp_path / "autoencoder_best"), saved_weights(tmp_path / "autoencoder"))


@pytest.mark.slow
def test_a_second_training_of_the_same_kind_is_refused(fit, cache, tmp_path):
    def intrude(engine):
        with pytest.raises(OSError, match="Another training is writing"):
            fit(tmp_path, loop(1))
        train_diffusion(tmp_path, loop(1), cache_dir=cache, denoiser=tiny.DENOISER)

    fit(tmp_path, loop(1, AfterStep(intrude)))
    assert {"autoencoder", "diffusion"} <= {*models(tmp_path)}


@pytest.mark.slow
def test_the_discriminator_outlasts_a_resume_without_it(fit, tmp_path):
    losses = AutoencoderLosses(adversarial_weight=0.1, discriminator=tiny.DISCRIMINATOR)
    fit(tmp_path, loop(1), losses=losses, patch_size=16)
    before = checkpoint(tmp_path)
    fit(tmp_path, loop(2))
    for part in ("networks", "optimizers"):
        assert_same(checkpoint(tmp_path)[part]["discriminator"], before[part]["discriminator"])


@pytest.mark.slow
@pytest.mark.parametrize("failing_step", [3, 5])
def test_a_failing_validation_loses_no_step_and_is_made_up_for(failing_step, datalist, tmp_path):
    halving = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "optimizer": "@network_optimizer", "gamma": 0.5}
    keys = {"datalist": datalist, "max_steps": 5, "checkpoint_every": 3, "patch_size": 8, "accumulation_steps": 1}
    keys["handlers"] = [{"_target_": "LrScheduleHandler", "lr_scheduler": halving}]  # once an epoch, of three steps

    def trainer(folder):
        return start("train+tiny", output_dir=folder, **keys).parser.get_parsed_content("trainer")

    def fail():
        if failing.state.iteration == failing_step:
            raise MemoryError

    failing = trainer(tmp_path)
    failing.evaluator.add_event_handler(Events.ITERATION_STARTED, fail)
    with pytest.raises(MemoryError):
        failing.run()
    assert checkpoint(tmp_path)["step"] == failing_step
    trainer(tmp_path).run()
    trainer(tmp_path / "whole").run()
    for name in ("autoencoder", "autoencoder_best"):
        assert_same(saved_weights(tmp_path / name), saved_weights(tmp_path / "whole" / name))
    expected = tiny.curve(tmp_path / "whole", "autoencoder", "validation_loss")
    assert tiny.curve(tmp_path, "autoencoder", "validation_loss") == expected


def test_a_full_disk_names_the_file(fit, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"checkpoints.autoencoder\.pt"):
        fit(tmp_path, loop(1), scans_in_memory=4)


@pytest.mark.parametrize("model", ["diffusion", pytest.param("controlnet", marks=pytest.mark.slow)])
def test_the_average_is_validated_saved_and_resumed(model, cache, tmp_path):
    function = train_diffusion if model == "diffusion" else train_controlnet
    run = partial(function, cache_dir=cache, diffusion_weights=DENOISER, lr_decay=0)
    steps = []
    record = AfterStep(lambda engine: steps.append({k: v.clone() for k, v in engine.network.state_dict().items()}))
    killed(run, tmp_path, loop(3, record, kill_after(2), checkpoint_every=1), ema_decay=0.5)
    folder = run(tmp_path, loop(3, record))
    expected = {name: (steps[0][name] + 2 * steps[1][name] + 4 * steps[2][name]) / 7 for name in steps[0]}
    torch.testing.assert_close(saved_weights(folder), expected)

    plain = run(tmp_path / "plain", loop(3))
    assert_same(saved_weights(plain), steps[-1])
    run(tmp_path / "again", loop(1, learning_rate=0), **{f"{model}_weights": folder})
    [loss] = tiny.curve(tmp_path / "again", model, "validation_loss")
    assert tiny.curve(tmp_path, model, "validation_loss")[-1] == loss


class CountSteps(AfterStep):
    def state_dict(self):
        return {"losses": [output["loss"] for output in self.outputs]}

    def load_state_dict(self, state):
        self.outputs = [{"loss": loss} for loss in state["losses"]]


@pytest.mark.slow
def test_handlers_with_a_state_resume(cache, tmp_path):
    def run(folder, *others):
        keys = {"cache_dir": cache, "output_dir": folder, "max_steps": 4, "checkpoint_every": 2}
        handlers = [{"_target_": "ignite.handlers.EMAHandler", "model": "@network", "momentum": 0.1}]
        handlers += [{"_target_": CountSteps}]
        get = start("train_diffusion+tiny", handlers=handlers, **keys).parser.get_parsed_content
        for handler in others:
            handler.attach(get("trainer"))
        get("trainer").run()
        average, counter = get("handlers")
        assert isinstance(average, EMAHandler)
        return average.ema_model.state_dict(), counter.state_dict()

    killed(run, tmp_path, kill_after(3))
    assert_same(run(tmp_path), run(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "model"), [("weights", "controlnet"), ("folder", "diffusion"), ("another", "diffusion")]
)
def test_pictures_show_scans_if_the_caches_autoencoder_is_at_hand(where, model, cache, tmp_path):
    if where == "folder":
        shutil.copytree(WEIGHTS, tmp_path / "autoencoder_step7")
    tiny.AUTOENCODER().save_pretrained(tmp_path / "autoencoder")
    function = train_diffusion if model == "diffusion" else train_controlnet
    weights = WEIGHTS if where == "weights" else None
    function(tmp_path, loop(1), cache_dir=cache, diffusion_weights=DENOISER, weights=weights)
    [picture] = tiny.logged(tmp_path, model).Images("picture")
    pixels = np.asarray(Image.open(io.BytesIO(picture.encoded_image_string)))
    is_coloured = (pixels[..., 0] != pixels[..., 1]).mean() > 0.2  # Latents are drawn in colour, and scans in grey.
    assert is_coloured == (where == "another")
