from functools import partial
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor
from monai.networks.blocks import SABlock
from monai.networks.schedulers import DDPMScheduler

from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.workflows import Runtime, generate
from tests.denoisers import diffusion_model, randomised

WEIGHTS = Path(__file__).parents[2] / "fixtures" / "autoencoder_v1"


@pytest.mark.parametrize("scheduler", ["rflow", partial(DDPMScheduler, num_train_timesteps=2)])
def test_a_seed_gives_the_cpus_scan_with_flash_attention_and_guidance_in_one_batch(
    scheduler, cuda, tmp_path, monkeypatch
):
    model = diffusion_model(scheduler=scheduler)
    model.save_pretrained(tmp_path / "diffusion")
    randomised(ControlNetModel.from_denoiser(model, 4)).save_pretrained(tmp_path / "controlnet")
    control = {"mask": MetaTensor(torch.randint(1, 9, (1, 8, 8, 8))), "controlnet_weights": tmp_path / "controlnet"}
    calls = []
    predict = DiffusionModel.predict

    def watch(self, x, *arguments, **options):
        flash = all(block.use_flash_attention for block in self.modules() if isinstance(block, SABlock))
        calls.append((x.device.type, len(x), flash, torch.is_autocast_enabled("cuda")))
        return predict(self, x, *arguments, **options)

    def draw(**runtime):
        calls.clear()
        options = {"guidance_scale": 2, "inference_steps": 2, "runtime": Runtime(**runtime), **control}
        return generate(WEIGHTS, tmp_path / "diffusion", **options)[0].as_tensor()

    monkeypatch.setattr(DiffusionModel, "predict", watch)
    expected = draw(device="cpu")
    assert calls == [("cpu", 1, True, False)] * 4
    torch.testing.assert_close(draw(device=cuda, precision="float32"), expected, atol=0.2, rtol=0)
    assert set(calls) == {("cuda", 2, True, False)}
    torch.testing.assert_close(draw(device=cuda, precision="auto"), expected, atol=20, rtol=0)  # 1% of the range
    assert set(calls) == {("cuda", 2, True, True)}
