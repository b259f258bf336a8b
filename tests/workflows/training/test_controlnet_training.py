import json
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from torch.nn.functional import l1_loss

from monai_ext.data import Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.settings.training import ControlNetTrainerSettings
from monai_ext.training.batches import ResumableLoader, load_batches
from monai_ext.training.controlnet import ControlNetTask
from monai_ext.workflows import encode, generate, train_controlnet, train_diffusion
from tests.denoisers import diffusion_model, randomised
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, run_here
from tests.workflows.tiny import AfterStep, loop, saved_weights

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

WEIGHTS, DENOISER = FIXTURES / "autoencoder_v1", FIXTURES / "diffusion_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.add_labels(tiny.write_scans(tmp_path_factory.mktemp("scans")))


@pytest.fixture(scope="module")
def run(datalist):
    encode(datalist, WEIGHTS, datalist.with_name("cache"))
    return partial(train_controlnet, cache_dir=datalist.with_name("cache"), diffusion_weights=DENOISER)


def test_the_loss_weights_the_latent_voxels_of_the_chosen_labels():
    model = DiffusionModel.from_pretrained(DENOISER)
    controlnet, errors = ControlNetModel.from_denoiser(model, 4), torch.rand(1, 4, 2, 4, 2)
    mask = torch.ones(1, 8, 16, 8, dtype=torch.long)
    mask[0, 2, :4], mask[0, 7, 9, 1], mask[0, 4:, 12:] = 2, 5, 3
    item = {
        "image": torch.randn(4, 2, 4, 2),
        "label": mask.float(),
        "modality": "ct",
        "spacing": [1, 1, 1],
        "source": "a",
    }
    task = ControlNetTask(controlnet, model, lambda *_: errors, None)
    task.settings = ControlNetTrainerSettings(weighted_loss_label=[2, 5], weighted_loss=100)
    loss, _ = task([item], 1)
    weights = torch.ones(2, 4, 2)
    weights[0, 0] = weights[1, 2, 0] = 100
    torch.testing.assert_close(loss, (errors * weights).mean())


def test_label_maps_leave_the_loader_as_bytes_unless_that_would_change_them():
    labels = [torch.tensor([0.0, last]) for last in (255, 256, 0.5, -1)]
    loader = ResumableLoader([{"image": torch.ones(1), "label": label} for label in labels], 4, shuffle=False)
    [(items, _)] = load_batches(loader, range(1), 0, None)
    assert [item["label"].dtype for item in items] == [torch.uint8, *[torch.float32] * 3]
    assert [item["label"].tolist() for item in items] == [label.tolist() for label in labels]


@pytest.mark.slow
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
        (None, "has no 'label'"),
        ("gone.nii", "gone.nii, the label map of"),
        (3, "path of a"),
        ("300.nii", "300"),
    ],
)
def test_a_bad_label_map_is_named_before_a_weight_changes(label, message, datalist, tmp_path):
    scan = nib.load(datalist.with_name("a.nii.gz"))
    nib.save(nib.Nifti1Image(np.full(scan.shape, 300, np.int16), scan.affine), tmp_path / "300.nii")
    good = {"image": str(datalist.with_name("c.nii.gz")), "label": str(datalist.with_name("label_c.nii.gz"))}
    bad = {"image": scan.get_filename(), "label": label}
    (tmp_path / "list.json").write_text(json.dumps({"training": [good], "validation": [bad]}))
    encode(tmp_path / "list.json", WEIGHTS, tmp_path / "cache", modality="ct")
    with pytest.raises(ValueError, match=f"(?s)1 of 1 label maps can't be used.*{message}"):
        train_controlnet(
            tmp_path, loop(1, AfterStep(pytest.fail)), cache_dir=tmp_path / "cache", diffusion_weights=DENOISER
        )


def test_it_records_its_labels_and_lesions_and_warns_of_what_no_map_has(datalist, tmp_path, caplog):
    scan = nib.load(datalist.with_name("a.nii.gz"))
    nib.save(nib.Nifti1Image(np.zeros(scan.shape, np.uint8), scan.affine), tmp_path / "empty.nii")
    labelled = {"image": str(datalist.with_name("d.nii.gz")), "label": str(datalist.with_name("label_d.nii.gz"))}
    entries = [labelled, {"image": scan.get_filename(), "label": "empty.nii"}]
    (tmp_path / "list.json").write_text(json.dumps({"training": entries}))
    encode(tmp_path / "list.json", WEIGHTS, tmp_path / "cache", modality="ct")
    keys = {"cache_dir": tmp_path / "cache", "diffusion_weights": DENOISER, "contrastive_weight": 0.01}
    with pytest.raises(ValueError, match="contrastive_weight needs lesion_labels"):
        train_controlnet(tmp_path, loop(1), **keys)

    keys |= {"output_dir": tmp_path, "num_workers": 0, "fill_body": True}
    run_here("train_controlnet", **keys, max_steps=1, lesion_labels=5, weighted_loss_label=[5, 9])
    assert "a.nii.gz is empty" in caplog.text
    assert "weighted_loss_label has [9], but the label maps for training have only [0, 1, 5, 200]" in caplog.text
    resumed = ControlNetModel.from_pretrained(run_here("train_controlnet", **keys, max_steps=2))
    assert (resumed.labels, resumed.lesion_labels) == ([0, 1, 5, 200], [5])


@pytest.mark.slow
def test_a_weighted_loss_of_1_or_less_is_off(run, tmp_path):
    losses = []
    for index, (labels, weight) in enumerate([((), 100), ([5], 0), ([5], 2)]):
        steps = AfterStep()
        run(tmp_path / str(index), loop(1, steps), weighted_loss_label=labels, weighted_loss=weight)
        losses.append(steps.outputs[0]["loss"])
    assert losses[0] == losses[1] < losses[2]


def test_the_contrastive_loss_predicts_again_with_the_same_noise_and_the_lesion_removed():
    model = diffusion_model().requires_grad_(False)
    controlnet = randomised(ControlNetModel.from_denoiser(model, 2))
    controlnet.lesion_labels = [9]
    healthy = torch.full((1, 1, 8, 4, 4), 2)
    mask = healthy.clone()
    mask[:, :, :2] = 9
    item = {"image": torch.randn(4, 4, 2, 2), "label": mask[0], "modality": "ct", "spacing": [1, 1, 1], "source": "a"}

    def predict(labels):
        torch.manual_seed(0)
        return model(item["image"][None], model.conditions([item]), controlnet=controlnet, mask=labels)

    with_lesion, target = predict(mask)
    without = predict(healthy)[0]
    contrastive = (without - target)[:, :, 2:].abs().mean() - (with_lesion - without)[:, :, :1].abs().mean()
    expected = (with_lesion - target).abs().mean() + 0.5 * contrastive
    weight = controlnet.network.conv_in.conv.weight
    task = ControlNetTask(controlnet, model, l1_loss, None)
    task.settings = ControlNetTrainerSettings(contrastive_weight=0.5)
    torch.manual_seed(0)
    loss, _ = task([item], 1)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight))


def threshold(hounsfield):
    """0 for air and lung, 1 for soft tissue, and 2 for bone."""
    return np.digitize(hounsfield, [-400, 200]).astype(np.uint8)


def write_cubes(ct_folder, folder):
    """Cubes of 24³ voxels of 4 mm that hold both air and tissue, with masks. The shoulder's are held out."""
    random, sections = np.random.default_rng(0), {"training": [], "validation": []}
    for name, count in {"abdomen_pelvis_3mm": 12, "chest_1p5mm": 12, "shoulder": 4}.items():
        [scan] = find_scans(ct_folder / f"{name}.nii.gz", "ct")
        image, geometry = Preprocessing(spacing=4)(scan)
        entries = sections["validation" if name == "shoulder" else "training"]
        while count:
            x, y, z = random.integers(np.subtract(geometry.extent, 23))
            cube = image[0, x : x + 24, y : y + 24, z : z + 24].numpy() * 2000 - 1000
            if 0.2 < threshold(cube).astype(bool).mean() < 0.7:
                count -= 1
                entries.append({"image": f"{name}_{count}.nii", "label": f"{name}_{count}_mask.nii", "modality": "ct"})
                for key, voxels in (("image", cube), ("label", threshold(cube))):
                    nib.save(nib.Nifti1Image(voxels, np.diag([4, 4, 4, 1])), folder / entries[-1][key])
    (folder / "list.json").write_text(json.dumps(sections))
    return folder / "list.json"


@pytest.mark.net
@pytest.mark.slow
def test_a_short_training_follows_the_masks_of_a_held_out_ct(real_data, tmp_path):
    datalist, common = (
        write_cubes(real_data / "volumes" / "ct", tmp_path),
        {"output_dir": tmp_path, "checkpoint_every": 100},
    )
    keys = {"max_steps": 60, "patch_size": 24, "pad_to": 24, "augmentation": []}
    weights = run_here("train+small", datalist=datalist, **keys, **common)
    encode(datalist, weights, tmp_path / "cache", preprocessing=Preprocessing(pad_to=24))
    common |= {"cache_dir": tmp_path / "cache", "max_steps": 100}
    levels = {"num_channels": [16, 32], "attention_levels": [False, False], "num_head_channels": 8}
    keys = {f"denoiser::{name}": value for name, value in levels.items()}
    model = run_here("train_diffusion+small", **keys, **common)
    controlnet = run_here("train_controlnet+small", diffusion_weights=model, **common)

    steered, free, filled = [], [], []
    for mask in sorted(tmp_path.glob("shoulder_*_mask.nii")):
        body = nib.load(mask).get_fdata() > 0
        # Without keep_background, the mask would be imposed on the sample afterwards.
        steering = {"mask": mask, "controlnet_weights": controlnet, "keep_background": True}
        for scores, options in ((steered, steering), (free, {})):
            [scan] = generate(weights, model, inference_steps=10, seed=len(scores), **options)
            drawn = threshold(scan[0].numpy()) > 0
            scores.append(2 * (drawn & body).sum() / (drawn.sum() + body.sum()))
        filled.append(2 * body.sum() / (body.size + body.sum()))  # a sample that is tissue everywhere
    steered, free, filled = map(np.mean, (steered, free, filled))
    print(f"Dice of the body: {steered:.2f} with the ControlNet, {free:.2f} without, {filled:.2f} if all is tissue")
    assert steered > max(free, filled) + 0.1
