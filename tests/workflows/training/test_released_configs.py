"""A copy of the last release's bundle, and the runs that earlier releases began."""

import json
import shutil
from functools import partial

import pytest
import torch

from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.runtime import runtime as runtime_module
from monai_ext.workflows import Runtime, build_autoencoder, encode
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, run_here, start

WEIGHTS = FIXTURES / "autoencoder_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def cache(datalist):
    encode(tiny.add_labels(datalist), WEIGHTS, datalist.with_name("cache"))
    return datalist.with_name("cache")


def released_checkpoint(folder, name):
    (folder / "checkpoints").mkdir(parents=True)
    shutil.copyfile(FIXTURES / f"{name}_checkpoint_v1.pt", folder / "checkpoints" / f"{name}.pt")


@pytest.mark.parametrize("version", ["0.3/", ""])
@pytest.mark.parametrize(("config", "name"), [("train", "autoencoder"), ("train_diffusion", "diffusion")])
def test_a_released_run_goes_on_as_it_did_in_that_release(version, config, name, datalist, cache, tmp_path):
    released_checkpoint(tmp_path, name)
    data = {"datalist": datalist} if config == "train" else {"cache_dir": cache}
    assert run_here(f"{version}{config}+tiny", output_dir=tmp_path, **data) == tmp_path / name
    for tag, expected in json.loads((FIXTURES / "resumed_curves_v1.json").read_text())[name].items():
        assert tiny.curve(tmp_path, name, tag) == pytest.approx(expected, rel=1e-3), tag
    settings = torch.load(tmp_path / "checkpoints" / f"{name}.pt")["settings"]
    assert (settings["lr_decay"], settings.get("label_dropout", 0)) == (0, 0)


@pytest.mark.slow
def test_the_new_config_starts_a_run_as_the_released_one_does(datalist, tmp_path):
    keys = {"datalist": datalist, "max_steps": 1, "adversarial_weight": 0.1, "adversarial_start": 0}
    keys |= {"discriminator::channels": 2, "discriminator::num_layers_d": 1, "losses::kl_weight": 1e-3}
    new, old = (run_here(f"{v}train+tiny", output_dir=tmp_path / f"of{v}", **keys) for v in ("", "0.3/"))
    torch.testing.assert_close(tiny.saved_weights(new), tiny.saved_weights(old), rtol=0, atol=0)


@pytest.mark.parametrize("version", ["0.3/", ""])
@pytest.mark.parametrize("name", ["diffusion", "controlnet"])
def test_a_run_of_the_last_release_goes_on_with_its_settings(version, name, cache, tmp_path):
    shutil.copytree(FIXTURES / "run_0.3", tmp_path, dirs_exist_ok=True)
    keys = {"diffusion_weights": FIXTURES / "diffusion_v1"} if name == "controlnet" else {}
    run_here(f"{version}train_{name}+tiny", cache_dir=cache, output_dir=tmp_path, max_steps=4, **keys)
    for tag, expected in json.loads((tmp_path / "resumed_curves.json").read_text())[name].items():
        assert tiny.curve(tmp_path, name, tag) == pytest.approx(expected, rel=1e-3), tag


@pytest.mark.parametrize("groups", [4, 8, 32])
def test_a_value_of_the_users_is_refused_although_a_released_config_has_it(groups, datalist, tmp_path):
    with pytest.raises(ValueError, match=f"has norm_num_groups=1, not {groups}"):
        build_autoencoder(partial(AutoencoderKlMaisi, norm_num_groups=groups), weights=WEIGHTS)
    keys = {"datalist": datalist, "output_dir": tmp_path, "autoencoder::norm_num_groups": groups}
    with pytest.raises(RuntimeError) as failure:
        start("train+small", weights=WEIGHTS, **keys).parser.get_parsed_content("network")
    assert f"has norm_num_groups=1, not {groups}" in str(failure.value.__cause__)


@pytest.mark.parametrize("edit", [{"loop::max_steps": 3}, {"job::patch_size": 8}, {"job::_target_": "builtins.dict"}])
def test_an_edit_of_a_block_that_nothing_reads_is_refused(edit, tmp_path):
    with pytest.raises(RuntimeError) as failure:
        start("0.3/train", datalist="unread.json", output_dir=tmp_path, **edit)
    assert "This config has no key" in str(failure.value.__cause__)


@pytest.mark.parametrize(
    "names",
    ["train", "0.3/train", "train+small", "train_diffusion", "0.3/train_diffusion+0.3/small", "train_controlnet"],
)
def test_the_optimizers_rate_is_obeyed_unless_its_key_was_changed_too(names, datalist, tmp_path):
    def rate(**more):
        keys = {"optimizer::lr": 0.5, "network_optimizer::params": [torch.zeros(1)], "output_dir": tmp_path, **more}
        workflow = start(names, datalist=datalist, cache_dir="b", diffusion_weights="c", **keys)
        return workflow.parser.get_parsed_content("network_optimizer").defaults["lr"]

    assert rate() == 0.5
    with pytest.raises(RuntimeError) as failure:
        rate(learning_rate=1e-4 if "diffusion" in names else 0.1)
    assert "conflicts with learning_rate" in str(failure.value.__cause__)


@pytest.mark.slow
def test_every_released_config_runs_and_the_packaged_ones_resume_its_small_runs(datalist, tmp_path):
    scans, weights = {"datalist": tiny.add_labels(datalist)}, {"weights": tmp_path / "autoencoder"}

    def train(config, name, **keys):
        for steps, names in enumerate([f"0.3/{config}+0.3/small", f"{config}+0.3/small", f"{config}+small"], start=1):
            run_here(names, output_dir=tmp_path, max_steps=steps, **keys)
        run_here(f"0.3/{config}+0.3/small", output_dir=tmp_path / "alone", max_steps=3, **keys)
        resumed, alone = (tiny.curve(folder, name, "learning_rate") for folder in (tmp_path, tmp_path / "alone"))
        assert (len(resumed), resumed[-1]) == (3, alone[-1])

    train("train", "autoencoder", **scans, patch_size=16, validation_size=8)
    assert len(run_here("0.3/evaluate", **scans, **weights, output_dir=tmp_path)) == 1
    assert len(run_here("0.3/inference", **scans, **weights, output_dir=tmp_path / "inference").done) == 4
    run_here("0.3/encode", **scans, **weights, cache_dir=tmp_path / "cache")
    assert (
        len(run_here("0.3/decode", **weights, cache_dir=tmp_path / "cache", output_dir=tmp_path / "decode").done) == 4
    )
    train("train_diffusion", "diffusion", cache_dir=tmp_path / "cache")
    train("train_controlnet", "controlnet", cache_dir=tmp_path / "cache", diffusion_weights=tmp_path / "diffusion")
    [scan] = run_here("0.3/sample", diffusion_weights=tmp_path, output_dir=tmp_path / "new", inference_steps=1)
    assert scan.is_file()


@pytest.mark.slow
def test_auto_keeps_the_precision_of_a_run(datalist, tmp_path, monkeypatch):
    def precision_of(folder, steps, **keys):
        workflow = start("train_diffusion+tiny", output_dir=tmp_path / folder, max_steps=steps, **live, **keys)
        workflow.run()
        [used] = {workflow.parser.get_parsed_content(name).runtime.precision for name in ("latents", "trainer")}
        return used

    # As on CUDA, `auto` means 16 bits here.
    choose = runtime_module._choose_precision
    monkeypatch.setattr(
        runtime_module, "_choose_precision", lambda name, device: choose(name.replace("auto", "bfloat16"), device)
    )
    assert Runtime(precision="auto").precision == "bfloat16"
    (tmp_path / "list.json").write_text(json.dumps([str(datalist.with_name("a.nii.gz"))]))
    live = {"datalist": tmp_path / "list.json", "modality": "ct", "weights": WEIGHTS}
    released_checkpoint(tmp_path / "released", "diffusion")
    assert precision_of("released", 3) == "float32"
    assert precision_of("new", 1) == "bfloat16"
    monkeypatch.undo()
    assert precision_of("new", 2) == "bfloat16"
    assert precision_of("new", 2, precision="float32") == "float32"
