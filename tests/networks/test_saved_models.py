"""What can go wrong between saving a model and loading it."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import safetensors.torch
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirst, LoadImage, Orientation
from torch.nn.utils import parametrizations, parametrize, prune

from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights import weights_id
from monai_ext.networks.weights.files import read_file
from monai_ext.networks.weights.folder import read_config, with_config
from tests.denoisers import DENOISER, diffusion_model
from tests.workflows.tiny import AUTOENCODER

FIXTURES = Path(__file__).parents[1] / "fixtures"
load_diffusion = DiffusionModel.from_pretrained


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def confirm_edit(folder, load):
    """Add the line that the refusal asks for."""
    with pytest.raises(ValueError, match="on purpose") as refusal:
        load(folder)
    line = re.search(r'"edited_for": "\w+"', str(refusal.value))[0]
    edit(folder, lambda config: config.update(json.loads(f"{{{line}}}")))


def test_a_kill_between_the_two_files_is_noticed_and_nothing_is_lost(tmp_path, monkeypatch):
    AUTOENCODER(norm_num_groups=2).save_pretrained(tmp_path)
    new, replace = AUTOENCODER(norm_num_groups=4), Path.replace

    def die_at_the_config(path, target):
        if target.name == "config.json":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", die_at_the_config)
    with pytest.raises(KeyboardInterrupt):
        new.save_pretrained(tmp_path)
    for load in (AutoencoderKlMaisi.from_pretrained, AUTOENCODER().load_weights):
        with pytest.raises(ValueError, match=r"norm_num_groups is 2, not 4.*delete config\.json"):
            load(tmp_path)
    (tmp_path / "config.json").unlink()
    assert weights_id(AutoencoderKlMaisi.from_pretrained(tmp_path)) == weights_id(new)


def test_a_released_folder_with_another_saves_config_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "diffusion_v1", tmp_path / "model")
    edit(folder, lambda config: None)  # Another layout of the same text is no change.
    load_diffusion(folder)
    other = load_diffusion(folder)
    other.set_scale_factor(2.0)
    other.save_pretrained(tmp_path / "other")
    shutil.copyfile(tmp_path / "other" / "config.json", folder / "config.json")
    with pytest.raises(ValueError, match=r"scale_factor is 2\.0, not"):
        load_diffusion(folder)


def test_a_released_config_that_was_edited_by_hand_loads(tmp_path, caplog):
    def replace(name, old, new):
        folder = shutil.copytree(FIXTURES / name, tmp_path / str(len(os.listdir(tmp_path))))
        text, count = re.subn(old, new, (folder / "config.json").read_text())
        assert count
        (folder / "config.json").write_text(text)
        return folder

    folder = replace("autoencoder_v1", '"spatial_dims"', '"num_splits": 3,\n  "spatial_dims"')
    assert AutoencoderKlMaisi.from_pretrained(folder).num_splits == 3
    assert not caplog.messages
    assert load_diffusion(replace("diffusion_v1", '"ct"', '"mri_t2"')).example["modality"] == "mri_t2"
    assert load_diffusion(replace("diffusion_v1", r'(?<="autoencoder_id": )"\w+"', "null")).autoencoder_id is None
    folder = replace("autoencoder_v1", "1e-06", "1e-5")  # A save would write 1e-05.
    assert AutoencoderKlMaisi.from_pretrained(folder).config["norm_eps"] == 1e-5
    assert "norm_eps is 1e-05, not 1e-06" in caplog.messages[-1]

    os.utime(folder / "config.json", (0, 0))  # as after a later save that was killed between its two files
    for refused in (folder, replace("autoencoder_v1", "1e-06", "1e-05")):
        with pytest.raises(ValueError, match="is not the config"):
            AutoencoderKlMaisi.from_pretrained(refused)


def test_an_edit_on_purpose_holds_for_those_weights_alone(tmp_path):
    folder = tmp_path / "model"
    AUTOENCODER().save_pretrained(folder)
    edit(folder, lambda config: config.update(norm_eps=0.5))
    confirm_edit(folder, AutoencoderKlMaisi.from_pretrained)
    assert AutoencoderKlMaisi.from_pretrained(folder).config["norm_eps"] == read_config(folder)["norm_eps"] == 0.5
    AUTOENCODER().save_pretrained(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", folder)
    with pytest.raises(ValueError, match="is not the config"):
        AutoencoderKlMaisi.from_pretrained(folder)


def test_an_exported_file_tells_its_config_before_it_is_loaded(tmp_path):
    state, config = AUTOENCODER().state_dict(), {"data": {"spacing": [1.0, 2.0, 3.0]}}
    extras = {"scale_factor": MetaTensor(torch.ones(())), "loss": np.float64(1)}
    torch.save({"unet_state_dict": with_config(state, config), **extras}, tmp_path / "ours.pt")
    torch.save({"unet_state_dict": state, **extras}, tmp_path / "theirs.pt")
    assert [read_config(tmp_path / name) for name in ("ours.pt", "theirs.pt", "absent.pt")] == [config, {}, {}]


KINDS = {
    "autoencoder": (lambda folder: AUTOENCODER().save_pretrained(folder), AutoencoderKlMaisi.from_pretrained),
    "denoiser": (lambda folder: diffusion_model().save_pretrained(folder), load_diffusion),
    "controlnet": (
        lambda folder: ControlNetModel.from_denoiser(diffusion_model(), 4).save_pretrained(folder),
        ControlNetModel.from_pretrained,
    ),
}


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        *((kind, "num_channels", 10**6, "of another shape") for kind in KINDS),
        ("autoencoder", "num_channels", 10**30, "No network can be built"),
        ("denoiser", "num_res_blocks", 10**6, "blocks, but .* holds only"),
    ],
)
def test_a_config_is_held_against_the_weights_before_anything_is_built(kind, name, value, message, tmp_path):
    save, load = KINDS[kind]
    save(tmp_path)

    def inflate(config):
        arguments = config.get(kind, config)
        arguments[name] = [value] * len(arguments["num_channels"])

    edit(tmp_path, inflate)
    confirm_edit(tmp_path, load)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


class LowRank(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.randn(len(weight), 1, 1, 1, 1))

    def forward(self, weight):
        return weight + torch.nn.functional.dropout(self.rows, 0.5, self.training)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrize.register_parametrization(layer, "weight", LowRank(layer.weight)),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        partial(prune.l1_unstructured, name="weight", amount=0.5),
    ],
)
def test_computed_weights_are_saved_as_what_they_amount_to(change, tmp_path):
    vae = AUTOENCODER()
    name, layer = next((name, each) for name, each in vae.named_modules() if isinstance(each, torch.nn.Conv3d))
    change(layer)
    with torch.no_grad():  # as an optimizer's step would, after the last forward pass
        for parameter in layer.parameters():
            parameter.mul_(1.5)
    before = {key: value.clone() for key, value in vae.state_dict().items()}
    vae.save_pretrained(tmp_path)
    torch.testing.assert_close(vae.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in vae.modules())

    loaded, x = AutoencoderKlMaisi.from_pretrained(tmp_path), torch.randn(1, 1, 4, 4, 4)
    torch.testing.assert_close(loaded.get_submodule(name)(x), layer.eval()(x))
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == AUTOENCODER().state_dict().keys()


@pytest.mark.parametrize("numpy_core", [b"numpy._core", b"numpy.core"])
def test_checkpoints_as_nvidias_training_writes_them(numpy_core, tmp_path):
    nib.save(nib.Nifti1Image(np.random.rand(4, 4, 4, 4).astype(np.float32), np.eye(4)), tmp_path / "a_emb.nii.gz")
    latent = Compose([LoadImage(), EnsureChannelFirst(), Orientation("LPS", labels=None)])(tmp_path / "a_emb.nii.gz")
    model, vae = diffusion_model(), AUTOENCODER()
    controlnet = ControlNetModel.from_denoiser(model, 4)

    def save(key, network, loss):
        content = {"epoch": 1, "loss": loss, "scale_factor": 1 / torch.std(latent), key: network.state_dict()}
        torch.save(content, path := tmp_path / "checkpoint.pt", _use_new_zipfile_serialization=False)
        path.write_bytes(re.sub(rb"numpy\._?core", numpy_core, path.read_bytes()))
        return path

    allowed = set(torch.serialization.get_safe_globals())
    loaded = DiffusionModel.from_pretrained(save("unet_state_dict", model.denoiser, np.float64(1)), denoiser=DENOISER)
    assert type(loaded.scale_factor) is torch.Tensor
    assert loaded.scale_factor.item() == pytest.approx(1 / latent.numpy().std(ddof=1))
    assert loaded.denoiser_id() == model.denoiser_id()

    path = save("controlnet_state_dict", controlnet.network, MetaTensor(torch.ones(())))
    loaded = ControlNetModel.from_pretrained(path, model)
    torch.testing.assert_close(loaded.state_dict(), controlnet.state_dict())

    path = save("unet_state_dict", vae, np.float32(1))
    loaded = AutoencoderKlMaisi.from_pretrained(path, norm_num_groups=2, use_convtranspose=False)
    assert weights_id(loaded) == weights_id(vae)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_an_array_of_objects_is_still_refused(tmp_path):
    torch.save({"loss": np.array([None])}, tmp_path / "file.pt")
    with pytest.raises(ValueError, match=r"pickled numpy\.dtype(s\.ObjectDType)?,"):  # NumPy 1.24 has no such class.
        read_file(tmp_path / "file.pt")
