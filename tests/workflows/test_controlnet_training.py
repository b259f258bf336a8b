import json
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.networks.controlnet import ControlNetModel
from monai_ext.networks.diffusion_model import DiffusionModel
from monai_ext.training.controlnet import ControlNetRecipe
from monai_ext.workflows import encode, generate, train_controlnet, train_diffusion
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES
from tests.workflows.tiny import AfterStep, loop, saved_weights

WEIGHTS, DENOISER = FIXTURES / "autoencoder_v1", FIXTURES / "diffusion_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.add_labels(tiny.write_scans(tmp_path_factory.mktemp("scans")))


@pytest.fixture(scope="module")
def run(datalist):
    encode(datalist, WEIGHTS, datalist.with_name("cache"))
    return partial(train_controlnet, cache_dir=datalist.with_name("cache"), diffusion_weights=DENOISER)


def test_the_loss_weights_the_latent_voxels_of_the_chosen_labels():
    model = DiffusionModel.load(DENOISER, None, None, torch.device("cpu"))
    controlnet, errors = ControlNetModel.from_denoiser(model, 4), torch.rand(1, 4, 2, 4, 2)
    mask = torch.randint(7, (1, 8, 16, 8))
    item = {
        "image": torch.randn(4, 2, 4, 2),
        "label": mask.float(),
        "modality": "ct",
        "spacing": [1, 1, 1],
        "source": "a",
    }
    loss, _ = ControlNetRecipe(controlnet, model, lambda *_: errors, [2, 5], 100)([item], 1)
    corner = mask[0, ::4, ::4, ::4]
    torch.testing.assert_close(loss, (errors * (1 + 99 * ((corner == 2) | (corner == 5)))).mean())


def test_only_the_controlnet_learns_and_a_killed_run_ends_with_the_same_weights(run, datalist, tmp_path):
    trainers, run = [], partial(run, weighted_loss_label=[5], quick_start=True)
    whole = run(tmp_path / "whole", loop(3, AfterStep(trainers.append)))
    frozen = trainers[0].recipe.model.denoiser
    torch.testing.assert_close(dict(frozen.state_dict()), saved_weights(DENOISER), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in frozen.parameters())
    assert trainers[0].network.controlnet_cond_embedding.conv_in.conv.weight.grad.abs().max() > 0

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, loop(3, tiny.kill_after(1), checkpoint_every=1))
    resumed = AfterStep()
    folder = run(tmp_path, loop(3, resumed), gradient_checkpointing=True)
    assert (folder, len(resumed.outputs)) == (tmp_path / "controlnet", 2)
    torch.testing.assert_close(saved_weights(folder), saved_weights(whole), rtol=0, atol=0)

    tuned = run(tmp_path / "tuned", loop(1, learning_rate=0), controlnet_weights=whole)
    torch.testing.assert_close(saved_weights(tuned), saved_weights(whole), rtol=0, atol=0)
    mask = datalist.with_name("label_a.nii.gz")
    [scan] = generate(WEIGHTS, DENOISER, mask=mask, controlnet_weights=folder, inference_steps=1)
    assert scan.shape == (1, 32, 32, 32)

    other = train_diffusion(tmp_path, loop(1), cache_dir=run.keywords["cache_dir"], diffusion_weights=DENOISER)
    with pytest.raises(ValueError, match="can't be resumed with diffusion_weights="):
        run(tmp_path, loop(4), diffusion_weights=other)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (None, "'label' is needed"),
        ("gone.nii", "gone.nii, the label map of"),
        (3, "path of a"),
        ("300.nii", "value 300"),
    ],
)
def test_a_bad_label_map_is_named_before_a_weight_changes(label, message, datalist, tmp_path):
    scan = nib.load(datalist.with_name("a.nii.gz"))
    nib.save(nib.Nifti1Image(np.full(scan.shape, 300, np.int16), scan.affine), tmp_path / "300.nii")
    entry = {"image": scan.get_filename(), "modality": "ct", "label": label}
    (tmp_path / "list.json").write_text(json.dumps({"training": [entry]}))
    encode(tmp_path / "list.json", WEIGHTS, tmp_path / "cache")
    with pytest.raises((ValueError, OSError), match=message):
        train_controlnet(
            tmp_path, loop(1, AfterStep(pytest.fail)), cache_dir=tmp_path / "cache", diffusion_weights=DENOISER
        )
