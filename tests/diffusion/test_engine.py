"""Saved models run on the engine, and go on naming MONAI's classes."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi

from monai_ext import networks
from monai_ext.diffusion import ControlNetModel, DiffusionModel
from monai_ext.diffusion.definitions import arguments_of
from monai_ext.execution import replay
from monai_ext.networks.acceleration import AcceleratedNetwork
from tests.denoisers import DENOISER, diffusion_model, monai_latent, randomised
from tests.reference import assert_equal

pytestmark = pytest.mark.usefixtures("engine_at_any_size")


class OwnDenoiser(DiffusionModelUNetMaisi):
    pass


@pytest.mark.parametrize("cls", [DiffusionModelUNetMaisi, networks.DiffusionModelUNetMaisi])
def test_a_saved_pair_runs_on_the_engine_and_gives_what_monais_modules_do(cls, tmp_path):
    model = diffusion_model(partial(cls, **DENOISER.keywords))
    model.save_pretrained(tmp_path / "diffusion")
    randomised(ControlNetModel.from_denoiser(model, 4)).save_pretrained(tmp_path / "controlnet")
    model = DiffusionModel.from_pretrained(tmp_path / "diffusion")
    controlnet = ControlNetModel.from_pretrained(tmp_path / "controlnet", model)
    plain = []
    for folder, key, network, monais in (
        ("diffusion", "denoiser", model.denoiser, DiffusionModelUNetMaisi),
        ("controlnet", "controlnet", controlnet.network, ControlNetMaisi),
    ):
        definition = json.loads((tmp_path / folder / "config.json").read_text())[key]
        assert definition["_target_"] == f"{monais.__module__}.{monais.__name__}"
        assert isinstance(network, AcceleratedNetwork)
        plain.append(monais(**arguments_of(definition)))
        plain[-1].load_state_dict(network.state_dict())

    noise = torch.randn(1, 4, 8, 4, 6)
    mask = torch.randint(256, (1, 1, 32, 16, 24))
    conditions = model.conditions([{"modality": "ct", "spacing": [1, 1, 1]}])
    latent = model.sample([8, 4, 6], conditions, 2, noise=noise, controlnet=controlnet, mask=mask)
    expected = monai_latent(plain[0], noise, 2, 1, [1, 1, 1], controlnet=plain[1], mask=mask)
    torch.testing.assert_close(0.8 * latent, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_a_denoiser_of_another_class_runs_as_it_is():
    assert type(diffusion_model(partial(OwnDenoiser, **DENOISER.keywords)).denoiser) is OwnDenoiser


@pytest.mark.filterwarnings("error:The denoising step")
@pytest.mark.parametrize("half", [False, True])
def test_on_a_gpu_the_steps_are_replayed_with_a_controlnet_and_guidance(half, cuda, monkeypatch):
    monkeypatch.setattr(replay, "_DEVICE_LAG", 1e9)
    model = diffusion_model()
    controlnet = randomised(ControlNetModel.from_denoiser(model, 2))
    noise, mask = torch.randn(1, 4, 2, 4, 2), torch.randint(256, (1, 1, 4, 8, 4))
    expected = monai_latent(model.denoiser, noise, 5, 1, [1, 1, 1], 2, controlnet.network, mask)
    conditions = model.to(cuda).conditions([{"modality": "ct", "spacing": [1, 1, 1]}])
    options = {"noise": noise, "controlnet": controlnet.to(cuda), "mask": mask, "guidance_scale": 2}
    predict = mock.patch.object(DiffusionModel, "predict", autospec=True, side_effect=DiffusionModel.predict)
    with predict as calls, torch.autocast("cuda", torch.float16, enabled=half):
        latent = model.sample([2, 4, 2], conditions, 5, **options)
    assert calls.call_count == 3  # Two steps, and the capture.
    assert_equal(0.8 * latent, expected, 2e-2 if half else 1e-4)
