"""NVIDIA's models by name, from a local hub cache that holds random weights saved from MONAI's classes."""

import json
import logging
import shutil
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiAutoencoder
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.data import MetaTensor

from monai_ext.networks.weights.folder import with_config
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.workflows import generate, sample
from monai_ext.workflows.sampling.sampler import Sampler
from tests.denoisers import DENOISER, LEVELS, monai_latent, monai_scan, randomised
from tests.hub import hub_fixture  # noqa: F401
from tests.workflows import tiny

EMBEDDING = {"conditioning_embedding_in_channels": 8, "conditioning_embedding_num_channels": [8, 32, 64]}
# name: repository, file, autoencoder, guidance, modality, size, spacing
FACTS = {
    "rflow-ct": ("CT", "rflow-ct", "v1", 0, "ct", [256, 256, 128], [1.7, 1.7, 2]),
    "ddpm-ct": ("CT", "ddpm-ct", "v1", 0, "ct", [256, 256, 128], [1, 1, 0.75]),
    "rflow-mr": ("MR", "rflow-mr", "v2", 15, "mri_t1", [128, 256, 256], [1.25, 1, 1]),
    "rflow-mr-brain": ("MR-Brain", "rflow-mr-brain_v1", "v1", 2, "mri_t1", [256, 256, 128], [0.94, 0.94, 1.36]),
}


def checkpoint(denoiser):
    return {
        "epoch": 3,
        "loss": np.float64(0.1),
        "num_train_timesteps": 1000,
        "scale_factor": MetaTensor(torch.tensor(0.8)),
        "unet_state_dict": denoiser.state_dict(),
    }


@pytest.fixture
def publish(hub):
    """Puts tiny networks where a name's files belong. Returns its denoiser and its autoencoder."""

    def put(name):
        torch.manual_seed(0)
        autoencoders = {"v1": tiny.AUTOENCODER(), "v2": tiny.AUTOENCODER()}
        for (version, vae), place in zip(autoencoders.items(), ("CT", "MR"), strict=True):
            hub(f"NV-Generate-{place}", f"autoencoder_{version}.pt", with_config(vae.state_dict(), vae.config))
        repository, file, version, *_ = FACTS[name]
        denoiser = randomised(DENOISER(**({"num_class_embeds": None, **tiny.REGIONS} if name == "ddpm-ct" else {})))
        hub(f"NV-Generate-{repository}", f"diff_unet_3d_{file}.pt", checkpoint(denoiser))
        return denoiser, autoencoders[version]

    return put


@pytest.mark.parametrize("name", FACTS)
def test_a_name_brings_its_autoencoder_scheduler_defaults_and_guidance(name, publish, tmp_path, monkeypatch, caplog):
    _, vae = publish(name)
    records = []
    monkeypatch.setattr(Sampler, "scans", lambda self, *inputs: records.append(self.describe(*inputs, 0)) or [])
    with caplog.at_level(logging.WARNING):
        sample(None, name, tmp_path, denoiser=DENOISER)
    [record] = json.loads(json.dumps(records))
    assert [record[key] for key in ("guidance_scale", "modality", "size", "spacing")] == list(FACTS[name][3:])
    assert record["autoencoder_id"] == weights_id(vae)
    if name == "ddpm-ct":
        assert (record["top_region_index"], record["bottom_region_index"]) == ([0, 1, 0, 0], [0, 0, 1, 0])
    scheduler = record["scheduler"]["_target_"].rpartition(".")[2], record["inference_steps"]
    assert scheduler == (("DDPMScheduler", 1000) if name == "ddpm-ct" else ("RFlowScheduler", 30))
    assert all("non-commercial" in message for message in caplog.messages)
    assert bool(caplog.messages) == (name == "rflow-mr")


@pytest.mark.slow
def test_an_mr_model_is_guided_unless_told_not_to_be(publish, caplog):
    (denoiser, vae), noise = publish("rflow-mr"), torch.randn(1, 4, 2, 2, 2)
    for given, scale in ((None, 15), (0, 0)):
        [scan] = generate(None, "rflow-mr", denoiser=DENOISER, noise=noise, inference_steps=2, guidance_scale=given)
        expected = monai_scan(vae, monai_latent(denoiser, noise, 2, 9, [1.25, 1, 1], scale) / 0.8, ct=False)
        torch.testing.assert_close(scan.as_tensor(), expected, atol=0.1, rtol=0)
    assert "rflow-mr knows" in caplog.text


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"size": [512, 512, 768], "spacing": [0.5, 0.5, 5]}, None),
        ({"size": [512, 256, 128]}, "may give a poor scan"),
        ({"size": [256, 256, 896]}, "may give a poor scan"),
        ({"spacing": [4, 4, 4]}, "may give a poor scan"),
        ({"spacing": [1, 1, 0.4]}, "may give a poor scan"),
        ({"spacing": [1.5, 1.6, 2]}, "equal spacings within a slice"),
        ({"spacing": [0.9, 0.9, 2]}, "at least 256 mm"),
        ({"modality": "t1"}, "never seen mri_t1"),
    ],
)
@pytest.mark.slow
def test_what_a_model_doesnt_know_gets_a_warning(options, warning, publish, tmp_path, monkeypatch, caplog):
    publish("rflow-ct")
    monkeypatch.setattr(Sampler, "scans", lambda *_: [])
    with caplog.at_level(logging.WARNING):
        sample(None, "rflow-ct", tmp_path, denoiser=DENOISER, **options)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_name_brings_its_controlnet(publish, hub, caplog):
    (denoiser, vae), controlnet = publish("rflow-ct"), randomised(ControlNetMaisi(**LEVELS, **EMBEDDING))
    hub("NV-Generate-CT", "controlnet_3d_rflow-ct.pt", {"controlnet_state_dict": controlnet.state_dict()})
    mask, noise = torch.randint(132, 134, (1, 1, 8, 8, 8)), torch.randn(1, 4, 2, 2, 2)
    draw = partial(generate, None, "rflow-ct", denoiser=DENOISER, mask=MetaTensor(mask[0]), inference_steps=2)
    with pytest.raises(ValueError, match="neither the label 200 nor a CT"):
        draw()
    [scan] = draw(noise=noise, keep_background=True)
    expected = monai_scan(vae, monai_latent(denoiser, noise, 2, 1, [1, 1, 1], 0, controlnet, mask) / 0.8)
    torch.testing.assert_close(scan.as_tensor(), expected, atol=0.2, rtol=0)
    assert "never seen the labels [133]" in caplog.text
    assert "need the label 200" in caplog.text


@pytest.mark.slow
def test_ddpm_ct_reads_the_body_regions_that_arent_given_from_the_mask(publish, hub, tmp_path, caplog):
    publish("ddpm-ct")
    controlnet = randomised(ControlNetMaisi(**{**LEVELS, "num_class_embeds": None}, **EMBEDDING))
    hub("NV-Generate-CT", "controlnet_3d_ddpm-ct.pt", {"controlnet_state_dict": controlnet.state_dict()})

    def regions(labels, **options):
        mask = MetaTensor(torch.tensor(labels).repeat(1, 8, 8, 4))
        sample(
            None, "ddpm-ct", tmp_path, denoiser=DENOISER, mask=mask, inference_steps=1, keep_background=True, **options
        )
        record = json.loads((tmp_path / "ct_seed0_000.json").read_text())
        return [record[f"{end}_region_index"].index(1) for end in ("top", "bottom")]

    assert regions([22, 93], guidance_scale=2) == [0, 3]
    assert regions([1, 93], top_region_index=[0, 1, 0, 0]) == [1, 3]
    assert "body regions" not in caplog.text
    assert regions([200, 200]) == [1, 2]
    assert "body regions can't be told" in caplog.text


def test_wrong_pairs_are_refused_before_a_download(hub, tmp_path):
    with pytest.raises(ValueError, match="latents of maisi-v2, not of maisi-v1"):
        sample("maisi-v1", "rflow-mr", tmp_path)
    with pytest.raises(ValueError, match="only rflow-ct and ddpm-ct bring their own"):
        sample(None, "rflow-mr", tmp_path, mask="mask.nii")


@pytest.mark.slow
def test_an_output_folder_with_the_models_name_doesnt_hide_it(publish, tmp_path, monkeypatch):
    publish("rflow-ct")
    monkeypatch.chdir(tmp_path)
    first, second = (sample(None, "rflow-ct", "rflow-ct", denoiser=DENOISER, size=8, inference_steps=1) for _ in "12")
    assert first == second


@pytest.mark.slow
def test_the_published_architectures_need_only_a_name_and_a_mask(hub, tmp_path):
    levels = {
        "spatial_dims": 3,
        "in_channels": 4,
        "num_channels": [64, 128, 256, 512],
        "attention_levels": [False, False, True, True],
        "num_head_channels": [0, 0, 32, 32],
        "num_res_blocks": 2,
        "num_class_embeds": 128,
        "resblock_updown": True,
        "include_fc": True,
    }
    denoiser = randomised(DiffusionModelUNetMaisi(**levels, out_channels=4, include_spacing_input=True))
    controlnet = randomised(ControlNetMaisi(**levels, **EMBEDDING))
    vae = MonaiAutoencoder(3, 1, 1, [2, 2, 2], [64, 128, 256], [False] * 3, 4, num_splits=1, save_mem=False)
    put = partial(hub, "NV-Generate-CT")
    put("autoencoder_v1.pt", vae.state_dict())
    put("diff_unet_3d_rflow-ct.pt", checkpoint(denoiser))
    put("controlnet_3d_rflow-ct.pt", {"controlnet_state_dict": controlnet.state_dict()})
    mask, noise = torch.randint(1, 201, (1, 1, 32, 32, 32), dtype=torch.uint8), torch.randn(1, 4, 8, 8, 8)
    nib.save(nib.Nifti1Image(mask[0, 0].numpy(), np.eye(4)), tmp_path / "mask.nii")
    try:
        [path] = sample(None, "rflow-ct", tmp_path, mask=tmp_path / "mask.nii", noise=noise, inference_steps=2)
    finally:
        shutil.rmtree(tmp_path / "hub")  # It takes a gigabyte.
    expected = monai_scan(vae, monai_latent(denoiser, noise, 2, 1, [1, 1, 1], 0, controlnet, mask) / 0.8)
    np.testing.assert_allclose(nib.load(path).get_fdata(), expected[0], atol=0.2)
