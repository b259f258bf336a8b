import json
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiAutoencoder
from monai.networks.nets import AutoencoderKL

from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.infer_config import infer_config
from monai_ext.networks.weights.state_dicts import digest, load_strictly, unwrap, weights_id
from tests.hub import hub_fixture  # noqa: F401

FIXTURES = Path(__file__).parents[1] / "fixtures"

UNTOLD = {"norm_num_groups": 2, "use_convtranspose": False}
TINY = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 1,
    "num_res_blocks": [1, 1],
    "num_channels": [4, 8],
    "attention_levels": [False, True],
    "latent_channels": 2,
    "include_fc": True,
    **UNTOLD,
}
PUBLISHED = {"spatial_dims": 3, "latent_channels": 4, "attention_levels": [False] * 3}
IMAGE = {**PUBLISHED, "in_channels": 1, "out_channels": 1, "num_channels": [64, 128, 256], "num_res_blocks": [2, 2, 2]}
MASK = {**PUBLISHED, "in_channels": 8, "out_channels": 125, "num_channels": [32, 64, 128], "num_res_blocks": [1, 2, 2]}


def monai_network(**config):
    return MonaiAutoencoder(**config, num_splits=1, save_mem=False).eval()


def assert_same_results(ours, theirs):
    image = torch.rand(1, ours.config["in_channels"], 8, 8, 8)
    with torch.no_grad():
        actual, expected = ours.reconstruct(image), theirs.reconstruct(image)
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def renamed(state, pattern, replacement):
    result = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    assert result.keys() != state.keys()
    return result


def old_attention(state):
    return renamed(renamed(state, r"attn\.out_proj", "proj_attn"), r"attn\.to_", "to_")


def averaged(state):
    network = monai_network(**TINY)
    network.load_state_dict(state)
    return torch.optim.swa_utils.AveragedModel(network).state_dict()


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    return monai_network(**TINY)


LAYOUTS = {
    "bare": lambda state: state,
    "unet_state_dict": lambda state: {"epoch": 3, "unet_state_dict": state},
    "state_dict": lambda state: {"state_dict": state, "optimizer": {"lr": 0.1}},
    "model": lambda state: {"model": state},
    "model_state_dict": lambda state: {"epoch": 3, "model_state_dict": state},
    "model.": lambda state: {"state_dict": renamed(state, "^", "model.")},
    "Lightning": lambda state: {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": {**renamed(state, "^", "model._orig_mod."), "discriminator.weight": torch.ones(2)},
    },
    "AveragedModel": averaged,
    "module.": lambda state: renamed(state, "^", "module."),
    "_orig_mod.": lambda state: renamed(state, "^", "_orig_mod."),
    "one .conv less": lambda state: renamed(state, r"\.conv\.conv\.(weight|bias)", r".conv.\1"),
    "old attention": old_attention,
    "all at once": lambda state: {
        "model": renamed(renamed(old_attention(state), r"conv\.conv", "conv"), "^", "module._orig_mod.")
    },
}


@pytest.mark.filterwarnings("ignore:The keys of .* fit both")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_in_every_way(layout, peer, tmp_path):
    checkpoint = LAYOUTS[layout](peer.state_dict())
    torch.save(checkpoint, tmp_path / "weights.pt")
    reference, from_file, from_memory = (AutoencoderKlMaisi(**TINY) for _ in range(3))
    reference.load_state_dict(peer.state_dict())
    from_file.load_weights(tmp_path / "weights.pt")
    from_memory.load_old_state_dict(checkpoint)
    for network in (AutoencoderKlMaisi.from_pretrained(tmp_path / "weights.pt", **UNTOLD), from_file, from_memory):
        torch.testing.assert_close(network.state_dict(), peer.state_dict(), rtol=0, atol=0)
        assert weights_id(network) == weights_id(reference)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_channels": [4], "num_res_blocks": [2], "attention_levels": [False], "include_fc": False},
        {"num_channels": [4, 4, 6], "num_res_blocks": [2, 1, 3], "attention_levels": [True, False, False]},
        {"in_channels": 2, "out_channels": 3, "latent_channels": 5, "use_combined_linear": True},
        {"with_encoder_nonlocal_attn": True, "include_fc": False},
        {"with_decoder_nonlocal_attn": True, "attention_levels": [False, False], "use_convtranspose": True},
        {"with_encoder_nonlocal_attn": True, "with_decoder_nonlocal_attn": True, "num_res_blocks": [1, 2]},
    ],
)
def test_shapes_tell_the_architecture(changes):
    config = {**TINY, **changes}
    inferred = infer_config(monai_network(**config).state_dict(), UNTOLD, "test")
    assert inferred.items() <= AutoencoderKlMaisi(**config).config.items()
    assert inferred.keys() >= config.keys() - UNTOLD.keys()


@pytest.mark.parametrize(
    ("given", "asked"),
    [({}, "norm_num_groups or use_convtranspose"), ({"norm_num_groups": 2}, "use_convtranspose")],
)
def test_what_shapes_cannot_tell_is_asked_for(given, asked, peer, tmp_path):
    safetensors.torch.save_file(peer.state_dict(), tmp_path / "bare.safetensors")
    with pytest.raises(ValueError, match=f"can't tell {asked}"):
        AutoencoderKlMaisi.from_pretrained(tmp_path / "bare.safetensors", **given)


@pytest.mark.parametrize(
    ("name", "repository", "file", "config"),
    [
        ("maisi-v1", "NV-Generate-CT", "autoencoder_v1.pt", IMAGE),
        ("maisi-mask", "NV-Generate-CT", "mask_generation_autoencoder.pt", {**MASK, "use_convtranspose": True}),
        ("maisi-v2", "NV-Generate-MR", "autoencoder_v2.pt", IMAGE),
    ],
)
@pytest.mark.slow
def test_published_names_need_no_arguments(name, repository, file, config, hub):
    peer = monai_network(**config)
    hub(repository, file, peer.state_dict())
    assert_same_results(AutoencoderKlMaisi.from_pretrained(name), peer)


def test_a_failed_download_says_where_the_file_is(hub):
    with pytest.raises(OSError, match=r"autoencoder_v1\.pt from https://huggingface\.co/nvidia/NV-Generate-CT"):
        AutoencoderKlMaisi.from_pretrained("maisi-v1")


def test_saving_and_loading(tmp_path):
    config = {**TINY, "use_convtranspose": True, "norm_eps": 0.1}
    network = AutoencoderKlMaisi(**config, num_splits=2)
    network.save_pretrained(tmp_path / "new" / "model")
    folder = tmp_path / "new" / "model"
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]

    peer = monai_network(**config)
    peer.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    alone = tmp_path / "alone.safetensors"
    alone.write_bytes((folder / "model.safetensors").read_bytes())
    for source in (folder, str(folder), alone):
        loaded = AutoencoderKlMaisi.from_pretrained(source)
        assert loaded.config == network.config
        assert not loaded.training
        assert_same_results(loaded, peer)


def test_loading_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    AutoencoderKlMaisi.from_pretrained(FIXTURES / "autoencoder_v1")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_failed_save_keeps_the_old_model(tmp_path, monkeypatch):
    old = AutoencoderKlMaisi(**TINY)
    old.save_pretrained(tmp_path)

    def fill_disk(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(OSError, match="No space"):
        AutoencoderKlMaisi(**{**TINY, "norm_num_groups": 4}).save_pretrained(tmp_path)
    assert weights_id(AutoencoderKlMaisi.from_pretrained(tmp_path)) == weights_id(old)
    assert len(os.listdir(tmp_path)) == 2


KEY = "quant_conv_mu.conv.bias"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop(KEY), f"1 missing: {KEY}"),
        (lambda state: state.update(extra=torch.ones(1)), "1 unexpected: extra"),
        (lambda state: state.update({f"module.{KEY}": state[KEY]}), f"1 unexpected: module.{KEY}"),
        (lambda state: state.update({KEY: torch.ones(7)}), f"{KEY} ((7,), not (2,))"),
        (lambda state: state.update({KEY: torch.full((2,), torch.nan)}), f"NaN or infinity: {KEY}"),
        (lambda state: state.clear(), "holds no weights"),
        (lambda state: state.update(epoch=1), "holds no weights"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(spoil, message, peer):
    state, network = peer.state_dict(), AutoencoderKlMaisi(**TINY)
    before = weights_id(network)
    spoil(state)
    with pytest.raises(ValueError, match=re.escape(message)):
        network.load_old_state_dict(state)
    assert weights_id(network) == before


def test_a_network_keeps_a_submodule_of_its_own_that_is_called_model():
    saved, loaded = (torch.nn.ModuleDict({"model": torch.nn.Linear(2, 2)}) for _ in range(2))
    load_strictly(loaded, unwrap(saved.state_dict(), "test"), "test")
    assert torch.equal(loaded.model.weight, saved.model.weight)
    assert digest(saved.state_dict()) != digest(saved.model.state_dict())


def test_an_old_projection_that_the_network_lacks_is_reported(peer):
    network = AutoencoderKlMaisi(**{**TINY, "include_fc": False})
    with pytest.warns(UserWarning, match="proj_attn"):
        network.load_old_state_dict(old_attention(peer.state_dict()))
    assert torch.equal(network.state_dict()[KEY], peer.state_dict()[KEY])


def test_weights_saved_with_other_groups_are_refused(tmp_path):
    AutoencoderKlMaisi(**{**TINY, "norm_num_groups": 4}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="norm_num_groups=4, but this network has 2"):
        AutoencoderKlMaisi(**TINY).load_weights(tmp_path)


class Payload:
    pass


def other_autoencoder():
    return AutoencoderKL(3, channels=(4, 4), num_res_blocks=1, attention_levels=(False, False), norm_num_groups=2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "not a weights file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a weights file"),
        (lambda path: path.write_bytes(safetensors.torch.save({"a": torch.ones(9)})[:-4]), "damaged"),
        (lambda path: torch.save({"model": Payload()}, path), "pickled .*Payload"),
        (lambda path: torch.save(torch.ones(2), path), "holds a Tensor"),
        (lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path), "MAISI autoencoder.*'weight'"),
        # Its upsampling is another, so these weights would give wrong numbers.
        (lambda path: torch.save(other_autoencoder().state_dict(), path), "MAISI autoencoder.*decoder"),
    ],
)
def test_files_that_hold_something_else(write, message, tmp_path):
    write(tmp_path / "file.pt")
    with pytest.raises(ValueError, match=rf"file\.pt.*{message}"):
        AutoencoderKlMaisi.from_pretrained(tmp_path / "file.pt", **UNTOLD)


def test_wrong_places(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"maisi-v3 is not .* maisi-v1"):
        AutoencoderKlMaisi.from_pretrained("maisi-v3")
    AutoencoderKlMaisi(**TINY).save_pretrained(tmp_path / "mine")
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*mine"):
        AutoencoderKlMaisi.from_pretrained(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    AutoencoderKlMaisi(**TINY).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({**TINY, "format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        AutoencoderKlMaisi.from_pretrained(tmp_path)


def test_the_identity_follows_what_is_computed(peer):
    def identity(state=None, **changes):
        network = AutoencoderKlMaisi(**{**TINY, **changes})
        network.load_state_dict({**peer.state_dict(), **(state or {})})
        return weights_id(network)

    assert identity(num_splits=4, dim_split=2, use_checkpointing=True, use_flash_attention=True) == identity()
    nudged = {KEY: peer.state_dict()[KEY] + 1e-6}
    others = [identity(nudged), identity(norm_num_groups=4), identity(norm_eps=1e-5), identity(use_convtranspose=True)]
    assert len({identity(), *others}) == 5


def test_format_version_1_still_opens_with_the_same_identity():
    network = AutoencoderKlMaisi.from_pretrained(FIXTURES / "autoencoder_v1")
    assert weights_id(network) == "f92846f5f91aac740f8dd3e0bb1dc65084c6a6b978df95ddc07187365a2af608"
    peer = monai_network(**network.config)
    peer.load_state_dict(safetensors.torch.load_file(FIXTURES / "autoencoder_v1" / "model.safetensors"))
    assert_same_results(network, peer)
