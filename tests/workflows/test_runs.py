"""A run's folder works wherever a model is named, and brings the models that belong together."""

import json
import shutil

import pytest
import torch

from monai_ext.diffusion import ControlNetModel, DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights import weights_id
from monai_ext.workflows import decode, encode, generate, train, train_controlnet, train_diffusion
from tests.workflows import tiny
from tests.workflows.tiny import loop, saved_weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The autoencoder and the denoiser were each trained further after the next step had used them."""
    run = tmp_path_factory.mktemp("run")
    datalist = tiny.add_labels(tiny.write_scans(run / "scans"))
    settings = {"autoencoder": tiny.AUTOENCODER, "patch_size": 8, "validation_size": 8, **tiny.PLAIN}
    train(datalist, run, loop(1), **settings)
    encode(datalist, run, run / "cache")
    train_diffusion(run, loop(1), cache_dir=run / "cache", denoiser=tiny.DENOISER)
    train_controlnet(run, loop(1), cache_dir=run / "cache", diffusion_weights=run)
    train(datalist, run, loop(2), **settings)
    train_diffusion(run, loop(2), cache_dir=run / "cache", denoiser=tiny.DENOISER)
    return run


def test_alone_it_stands_for_its_latest_models(run):
    for name, network in (
        ("autoencoder", AutoencoderKlMaisi.from_pretrained(run)),
        ("diffusion", DiffusionModel.from_pretrained(run).denoiser),
        ("controlnet", ControlNetModel.from_pretrained(run).network),
    ):
        torch.testing.assert_close(dict(network.state_dict()), saved_weights(run / name), rtol=0, atol=0)


def test_a_cache_gets_the_autoencoder_that_encoded_it(run, tmp_path):
    assert set(encode(run / "scans/labelled.json", run, run / "cache").done.values()) == {"unchanged"}
    assert len(decode(run, run / "cache", tmp_path).done) == 4


def test_a_sample_gets_the_controlnets_denoiser_and_the_denoisers_autoencoder(run):
    options = {"mask": run / "scans/label_a.nii.gz", "inference_steps": 1}
    [expected] = generate(
        run / "autoencoder_step1", run / "diffusion_step1", controlnet_weights=run / "controlnet", **options
    )
    for weights in (None, run):
        [scan] = generate(weights, run, controlnet_weights=weights, **options)
        assert torch.equal(scan, expected)


def test_fine_tuning_without_a_cache_encodes_with_the_denoisers_autoencoder(run, tmp_path):
    folder = train_diffusion(tmp_path, loop(1), inputs=run / "scans/labelled.json", diffusion_weights=run)
    own = weights_id(AutoencoderKlMaisi.from_pretrained(run / "autoencoder_step1"))
    assert json.loads((folder / "config.json").read_text())["autoencoder_id"] == own


def test_a_run_that_lacks_the_model_says_so(run, tmp_path):
    shutil.copytree(run / "autoencoder", tmp_path / "autoencoder")
    with pytest.raises(ValueError, match="holds no diffusion model"):
        DiffusionModel.from_pretrained(tmp_path)
