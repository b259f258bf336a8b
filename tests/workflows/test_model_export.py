import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiAutoencoder
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.networks.nets import AutoencoderKL
from monai.networks.schedulers import DDPMScheduler

from monai_ext.diffusion.conditions import fit_conditions
from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights import weights_id
from monai_ext.workflows import export_model, generate
from tests.denoisers import DENOISER, diffusion_model, monai_latent, monai_scan, randomised
from tests.workflows import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


def open_with_monai(path, key):
    """The file's content, and the component that the JSON file beside it defines."""
    parser = ConfigParser(json.loads(path.with_suffix(".json").read_text()))
    return torch.load(path, weights_only=True), parser.get_parsed_content(key)


@pytest.mark.slow
def test_the_three_exports_give_the_same_scan_in_monais_classes(tmp_path):
    model = diffusion_model()
    model.example = {"modality": "ct"}
    vae = tiny.AUTOENCODER(num_res_blocks=[0, 1, 1], norm_eps=1e-3)
    vae.save_pretrained(tmp_path / "autoencoder")
    model.save_pretrained(tmp_path / "diffusion")
    randomised(ControlNetModel.from_denoiser(model, 4)).save_pretrained(tmp_path / "controlnet")
    names = ("autoencoder", "diffusion", "controlnet")
    files = [export_model(tmp_path / name, tmp_path / "new" / f"{name}.pt") for name in names]

    state, autoencoder = open_with_monai(files[0], "autoencoder_def")
    autoencoder.load_state_dict(state)
    checkpoint, denoiser = open_with_monai(files[1], "diffusion_unet_def")
    denoiser.load_state_dict(checkpoint["unet_state_dict"])
    state, controlnet = open_with_monai(files[2], "controlnet_def")
    controlnet.load_state_dict(state["controlnet_state_dict"])
    classes = [MonaiAutoencoder, DiffusionModelUNetMaisi, ControlNetMaisi]
    assert [type(each) for each in (autoencoder, denoiser, controlnet)] == classes
    scheduler = open_with_monai(files[1], "noise_scheduler")[1]
    assert (scheduler.use_timestep_transform, checkpoint["num_train_timesteps"]) == (True, 1000)

    mask, noise = torch.randint(1, 256, (1, 1, 8, 8, 16)), torch.randn(1, 4, 2, 2, 4)
    latent = monai_latent(denoiser, noise, 2, 1, [1, 1, 1], 0, controlnet, mask)
    expected = monai_scan(autoencoder, latent / checkpoint["scale_factor"].to("cpu"))
    # The folders, and the exported files without any further argument.
    for weights, diffusion, control in ([tmp_path / name for name in names], files):
        options = {"mask": MetaTensor(mask[0]), "controlnet_weights": control, "noise": noise, "inference_steps": 2}
        torch.testing.assert_close(generate(weights, diffusion, **options)[0].as_tensor(), expected, atol=0.2, rtol=0)
    assert weights_id(AutoencoderKlMaisi.from_pretrained(files[0])) == weights_id(vae)


def test_a_released_model_comes_back_with_all_that_it_knew(tmp_path):
    original = DiffusionModel.from_pretrained(FIXTURES / "diffusion_v1")
    file = export_model(FIXTURES / "diffusion_v1", tmp_path / "model.pt")
    assert DiffusionModel.from_pretrained(file).config == original.config
    torch.save({**torch.load(file), "scale_factor": torch.tensor(0.25)}, file)
    assert DiffusionModel.from_pretrained(file).scale_factor == 0.25


def test_an_exported_autoencoder_keeps_the_record_of_its_scans(tmp_path):
    vae = tiny.AUTOENCODER()
    vae.data = {"spacing": [2.0, 2.0, 3.0], "pad_to": 4}
    vae.save_pretrained(tmp_path / "autoencoder")
    file = export_model(tmp_path / "autoencoder", tmp_path / "vae.pt")
    assert AutoencoderKlMaisi.from_pretrained(file).data == vae.data
    state, monais = open_with_monai(file, "autoencoder_def")
    monais.load_state_dict(state)


def test_a_denoiser_without_four_levels_gets_a_warning(tmp_path, caplog):
    export_model(FIXTURES / "diffusion_v1", tmp_path / "model.pt")
    levels = len(json.loads((tmp_path / "model.json").read_text())["diffusion_unet_def"]["num_channels"])
    assert f"has {levels} levels" in caplog.text


def test_a_model_that_nvidias_scripts_would_run_wrongly_is_refused(tmp_path):
    diffusion_model(conditions=fit_conditions({"age": "number"}, [{"age": 1}, {"age": 2}])).save_pretrained(
        tmp_path / "a"
    )
    diffusion_model(partial(DENOISER, in_channels=8), given_contrasts=1).save_pretrained(tmp_path / "b")
    for name, need in (("a", "the conditions age"), ("b", "given scans")):
        with pytest.raises(ValueError, match=f"takes {need}, which NVIDIA's scripts can't supply"):
            export_model(tmp_path / name, tmp_path / "new/model.pt")
    assert not (tmp_path / "new").exists()


def test_a_plain_autoencoder_is_refused_with_what_it_is_for(tmp_path):
    plain = AutoencoderKL(3, channels=(4, 4), num_res_blocks=1, attention_levels=(False, False), norm_num_groups=2)
    torch.save(plain.state_dict(), tmp_path / "plain.pt")
    with pytest.raises(ValueError, match=r"is a plain AutoencoderKL.*load_state_dict"):
        export_model(tmp_path / "plain.pt", tmp_path / "new.pt")


def test_an_exported_scheduler_clips_no_more_than_ours(tmp_path):
    diffusion_model(scheduler=partial(DDPMScheduler, num_train_timesteps=10)).save_pretrained(tmp_path / "model")
    file = export_model(tmp_path / "model", tmp_path / "model.pt")
    assert open_with_monai(file, "noise_scheduler")[1].clip_sample is False


def test_a_checkpoint_or_weights_that_were_trained_on_are_never_replaced(tmp_path):
    source = FIXTURES / "autoencoder_v1"
    checkpoint = Path(shutil.copy(FIXTURES / "autoencoder_checkpoint_v1.pt", tmp_path))
    trained_on = export_model(source, tmp_path / "trained.pt")
    torch.save(dict(torch.load(trained_on)), trained_on)
    for file in (checkpoint, trained_on):
        before = file.read_bytes()
        with pytest.raises(ValueError, match="may be the only copy"):
            export_model(source, file)
        assert file.read_bytes() == before


def test_only_an_earlier_export_is_overwritten(tmp_path):
    source = FIXTURES / "autoencoder_v1"
    export_model(source, export_model(source, tmp_path / "a.pt"))
    with pytest.raises(ValueError, match="is the model itself"):
        export_model(tmp_path / "a.pt", tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"ends in \.pt"):
        export_model(source, tmp_path)
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=r"would overwrite .*config\.json"):
        export_model(source, tmp_path / "config.pt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "a.pt", "config.json"]
