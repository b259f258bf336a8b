"""Training with users' own conditions and with given contrasts."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from monai_ext.diffusion import DiffusionModel
from monai_ext.workflows import (
    TrainingLatents,
    build_diffusion_model,
    encode,
    from_preset,
    train_controlnet,
    train_diffusion,
)
from tests.denoisers import diffusion_model
from tests.encoding import weights
from tests.scans import write_json, write_scan
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, run_here
from tests.workflows.tiny import AfterStep, loop, saved_weights

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

WEIGHTS = FIXTURES / "autoencoder_v1"
KINDS = {"age": "number", "sex": "category", "report": "embedding"}
INPUTS = {"conditions": KINDS, "given_contrasts": 1}


def entry(folder, name, **fields):
    voxels = np.random.default_rng(ord(name)).random((2, 8, 8, 8), np.float32)
    files = [write_scan(folder / f"{name}{index}.nii", each).name for index, each in enumerate(voxels)]
    label = write_scan(folder / f"{name}_label.nii", np.uint8(3 * voxels[0])).name
    return {"image": files, "label": label, "modality": ["t1", "flair"], **fields}


def fill_cache(folder, *more, autoencoder=WEIGHTS):
    np.save(folder / "b.npy", [3.0, 4.0])
    training = [entry(folder, "a", age=40, sex="F", report=[1, 2]), entry(folder, "b", age=60, report="b.npy"), *more]
    datalist = {"training": training, "validation": [entry(folder, "v", age=99, sex="f")]}
    encode(write_json(folder / "list.json", datalist), autoencoder, folder / "cache")
    return folder / "cache"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return fill_cache(tmp_path_factory.mktemp("pairs"))


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["rflow", "ddpm"])
def test_a_killed_run_ends_with_the_same_average_and_takes_a_controlnet(scheduler, cache, tmp_path):
    options = {"cache_dir": cache, "scheduler": scheduler, "ema_decay": 0.5}
    run = partial(train_diffusion, denoiser=tiny.DENOISER, label_dropout=0.3, **INPUTS, **options)
    whole = run(tmp_path / "whole", loop(3, batch_size=2))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, loop(3, tiny.kill_after(1), checkpoint_every=1, batch_size=2))
    resumed = run(tmp_path, loop(3, batch_size=2))
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), rtol=0, atol=0)
    model = DiffusionModel.from_pretrained(resumed)
    assert model.config == DiffusionModel.from_pretrained(whole).config
    assert model.declared_conditions["age"].knows_unknown

    lesions = {"lesion_labels": [2], "contrastive_weight": 0.1}
    controlnet = train_controlnet(tmp_path, loop(1), diffusion_weights=resumed, **lesions, **options)
    assert json.loads((controlnet / "config.json").read_text())["denoiser_id"] == model.denoiser_id()


@pytest.mark.slow
def test_a_run_keeps_the_statistics_of_the_training_scans_that_it_began_with(tmp_path):
    run = partial(train_diffusion, tmp_path, cache_dir=fill_cache(tmp_path), denoiser=tiny.DENOISER, **INPUTS)
    first = DiffusionModel.from_pretrained(run(loop(1), label_dropout=0))
    age, sex, report = (first.declared_conditions[name] for name in KINDS)
    assert (age.mean, age.greatest, age.knows_unknown) == (50, 60, False)
    assert (sex.categories, sex.knows_unknown, report.mean) == (["F"], True, [2, 3])
    assert (first.denoiser.in_channels, first.denoiser.out_channels) == (8, 4)

    fill_cache(tmp_path, entry(tmp_path, "c", age=90, report=[0, 0]))
    assert DiffusionModel.from_pretrained(run(loop(2))).declared_conditions == first.declared_conditions
    with pytest.raises(ValueError, match=r"can't be resumed with conditions=\{'age': 'number'\}"):
        run(loop(3), conditions={"age": "number"})


def test_a_file_of_nvidias_starts_out_computing_what_it_did(cache, tmp_path):
    old = diffusion_model(tiny.DENOISER)
    torch.save({"unet_state_dict": old.denoiser.state_dict(), "scale_factor": 0.8}, tmp_path / "unet.pt")
    options = {"cache_dir": cache, "diffusion_weights": tmp_path / "unet.pt", "denoiser": tiny.DENOISER, **INPUTS}
    new = DiffusionModel.from_pretrained(train_diffusion(tmp_path, loop(1, learning_rate=0), **options))
    noise, given = torch.randn(2, 1, 4, 2, 2, 2)
    item = {"modality": "mri_t1, mri_flair", "spacing": [1, 1, 1], "age": 70, "sex": "F", "report": [0, 9]}
    expected = old.sample([2, 2, 2], old.conditions([{**item, "modality": "mri_flair"}]), 2, noise=noise)
    torch.testing.assert_close(new.sample([2, 2, 2], new.conditions([item]), 2, noise=noise, given=given), expected)


def test_the_spacing_doesnt_drown_a_condition_in_the_published_kind_of_denoiser(cache):
    narrow = from_preset("maisi_denoiser", num_channels=[8] * 4, norm_num_groups=4, num_head_channels=8)
    model = build_diffusion_model(TrainingLatents(cache), denoiser=narrow, **INPUTS)
    shifts = []
    model.denoiser.down_blocks[0].resnets[0].time_emb_proj.register_forward_hook(lambda *call: shifts.append(call[2]))
    items = [{"modality": "mri_t1, mri_flair", "spacing": [1.5, 1.5, 2], "age": age} for age in (40, 60)]
    x = torch.randn(2, 4, 8, 8, 8)
    model.predict(x, torch.tensor([900, 900]), model.conditions(items), given=x)
    younger, older = shifts[0]
    assert (older - younger).norm() > 0.5 * younger.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditions": {"weight": "number"}}, "no training scan has a value for it"),
        ({"conditions": {"sex": "number"}}, r"sex is 'F' for .*a0.nii, but it must be a number"),
        ({"conditions": {"source": "category"}}, "declare it as datalist_source"),
        ({"given_contrasts": 2}, "none is left to learn"),
        ({"given_contrasts": -1}, "at least 0"),
        ({"given_contrasts": 0, "diffusion_weights": FIXTURES / "diffusion_v1"}, "can't change how many it draws"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(options, message, cache, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_diffusion(
            tmp_path, loop(1, AfterStep(pytest.fail)), cache_dir=cache, denoiser=tiny.DENOISER, **INPUTS | options
        )


def test_contrasts_that_were_encoded_together_cant_be_given(tmp_path):
    joint = weights(tmp_path, in_channels=2, out_channels=2)
    latents = TrainingLatents(fill_cache(tmp_path, autoencoder=joint), weights=joint)
    with pytest.raises(ValueError, match="encodes them together"):
        build_diffusion_model(latents, given_contrasts=1)


@pytest.mark.slow
def test_a_run_of_the_last_releases_small_in_any_form_goes_on_with_the_packaged_one(tmp_path):
    encode(write_scan(tmp_path / "a.nii"), WEIGHTS, tmp_path / "cache", modality="ct")
    keys = {"cache_dir": tmp_path / "cache", "output_dir": tmp_path}
    before = DiffusionModel.from_pretrained(
        run_here("0.3/train_diffusion+0.3/small", max_steps=1, **keys | {"denoiser::norm_num_groups": 16})
    )
    after = DiffusionModel.from_pretrained(run_here("train_diffusion+small", max_steps=2, **keys))
    assert after.definitions == before.definitions
    assert after.denoiser_id() != before.denoiser_id()
