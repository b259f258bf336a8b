import json
import os
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nibabel.orientations import axcodes2ornt

from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.workflows import generate, sample
from monai_ext.workflows.sampling.grids import geometry_for, to_drawing_grid
from tests.denoisers import DENOISER, diffusion_model, monai_latent, monai_scan, randomised
from tests.workflows import tiny

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

WEIGHTS = Path(__file__).parents[2] / "fixtures" / "autoencoder_v1"
SPACING = [1.0, 1.5, 2.0]
AFFINE = nib.affines.from_matvec(np.diag(SPACING), [5, -7, 11])
LABELS = np.random.default_rng(0).choice([0, 1, 6, 200], (13, 8, 6)).astype(np.uint8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), diffusion_model()
    controlnet = randomised(ControlNetModel.from_denoiser(model, 4))
    controlnet.labels = [0, 1, 6, 200]
    model.save_pretrained(folder / "diffusion")
    controlnet.save_pretrained(folder / "controlnet")
    options = {"diffusion_weights": folder / "diffusion", "controlnet_weights": folder / "controlnet"}
    return model.denoiser, controlnet.network, {"weights": WEIGHTS, "inference_steps": 2, **options}


def write(path, labels=LABELS, codes="RAS", affine=AFFINE):
    image = nib.Nifti1Image(labels, affine)
    nib.save(image.as_reoriented(nib.orientations.ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes))), path)
    return path


@pytest.mark.parametrize(("codes", "guidance"), [("LPS", 3), ("PIR", 0)])
def test_the_scan_equals_monais_loop_and_lies_on_the_grid_of_the_mask(codes, guidance, models, tmp_path):
    denoiser, controlnet, options = models
    mask, noise = write(tmp_path / "labels.nii.gz", codes=codes), torch.randn(1, 4, 4, 2, 2)
    [path] = sample(output_dir=tmp_path / "out", mask=mask, noise=noise, guidance_scale=guidance, **options)

    padded = torch.from_numpy(np.pad(LABELS, [(0, 3), (0, 0), (0, 2)]))[None, None]
    latent = monai_latent(denoiser, noise, 2, 1, SPACING, guidance, controlnet, padded)
    assert (latent - monai_latent(denoiser, noise, 2, 1, SPACING, guidance, controlnet, padded * 0)).abs().max() > 0.01
    expected = np.where(LABELS == 0, -1000, monai_scan(WEIGHTS, latent / 0.8)[0, :13, :8, :6])
    np.testing.assert_allclose(nib.as_closest_canonical(nib.load(path)).get_fdata(), expected, atol=0.2)

    given, beside = nib.load(mask), nib.load(tmp_path / "out" / "ct_seed0_000_mask.nii.gz")
    np.testing.assert_array_equal(beside.get_fdata(), given.get_fdata())
    for image in (nib.load(path), beside):
        assert image.shape == given.shape
        np.testing.assert_array_equal(image.affine, given.affine)
    assert json.loads((tmp_path / "out" / "ct_seed0_000.json").read_text())["mask"] == Path(mask).name


@pytest.mark.slow
def test_a_metatensor_does_as_well_as_a_file_and_the_background_can_stay(models, tmp_path, caplog):
    draw, lesion = partial(generate, **models[2]), np.where(LABELS == 6, 7, 0).astype(np.uint8)
    with pytest.raises(ValueError, match="neither the label 200 nor a CT"):
        draw(mask=write(tmp_path / "bare.nii", lesion))
    lesion[0, 0, 0] = 200
    [cleared] = draw(mask=write(tmp_path / "labels.nii", lesion))
    assert "never seen the labels [7]" in caplog.text
    assert "--keep-background" in caplog.text
    [kept] = draw(mask=MetaTensor(lesion[None], affine=AFFINE), keep_background=True)
    assert kept[0][lesion == 0].std() > 1
    np.testing.assert_array_equal(cleared[0], np.where(lesion == 0, -1000, kept[0]))
    np.testing.assert_array_equal(kept.affine, AFFINE)


@pytest.mark.slow
def test_guidance_pushes_towards_the_lesions_that_are_named(models):
    denoiser, controlnet, options = models
    healthy = torch.full((1, 1, 8, 8, 8), 200, dtype=torch.uint8)
    mask = healthy.clone()
    mask[..., 2:6, 2:6, 2:6] = 6
    noise = torch.randn(1, 4, 2, 2, 2)

    def steer(x, controlnet_cond, class_labels, **inputs):
        planes = torch.cat([healthy // 2**bit % 2 for bit in range(8)], 1).float()
        return controlnet(
            x, controlnet_cond=controlnet_cond if class_labels else planes, class_labels=class_labels, **inputs
        )

    for lesion_labels, network in ((6, steer), (None, controlnet)):
        [scan] = generate(
            mask=MetaTensor(mask[0]), noise=noise, guidance_scale=3, lesion_labels=lesion_labels, **options
        )
        expected = monai_scan(WEIGHTS, monai_latent(denoiser, noise, 2, 1, [1, 1, 1], 3, network, mask) / 0.8)
        torch.testing.assert_close(scan.as_tensor(), expected, atol=0.2, rtol=0)


def test_guidance_that_has_nothing_to_push_towards_says_so(tmp_path, caplog):
    model = diffusion_model(partial(DENOISER, num_class_embeds=None))
    model.save_pretrained(tmp_path / "diffusion")
    ControlNetModel.from_denoiser(model, 4).save_pretrained(tmp_path / "controlnet")
    for lesion in (6, 7):
        generate(
            WEIGHTS, tmp_path, mask=write(tmp_path / "a.nii"), inference_steps=1, guidance_scale=2, lesion_labels=lesion
        )
    assert caplog.text.count("isn't guided") == 1
    assert "has none of the lesions [7]" in caplog.text


@pytest.mark.parametrize(("trained", "given", "warns"), [(3.5, None, True), (3.5, 1, False), (2, None, False)])
def test_a_mask_far_from_the_training_spacing_gets_a_warning(trained, given, warns, tmp_path, caplog):
    model = diffusion_model()
    model.example = {"spacing": [trained] * 3}
    model.save_pretrained(tmp_path / "diffusion")
    ControlNetModel.from_denoiser(model, 4).save_pretrained(tmp_path / "controlnet")
    generate(WEIGHTS, tmp_path, mask=write(tmp_path / "a.nii"), spacing=given, inference_steps=1)
    assert ("give --spacing 3.5 3.5 3.5" in caplog.text) == warns


def test_another_spacing_is_only_for_the_drawing(tmp_path):
    coarse = LABELS[:6, :4, :3]
    fine = coarse.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    mask = nib.load(write(tmp_path / "labels.nii", fine, "SLP"))
    geometry = geometry_for(mask.affine, mask.shape, "mm", [2, 3, 4], 8)
    assert (geometry.spacing, geometry.extent) == ([2, 3, 4], [6, 4, 3])
    padded = np.pad(coarse, [(0, 2), (0, 4), (0, 5)])
    np.testing.assert_array_equal(to_drawing_grid(np.asarray(mask.dataobj), geometry)[0, 0], padded)

    def heights(affine, size):
        return nib.affines.apply_affine(affine, np.moveaxis(np.indices(size), 0, -1)) @ [1, 10, 100]

    restored = geometry.restore(torch.from_numpy(heights(np.array(geometry.affine), [8, 8, 8])).float()[None])
    inner = (slice(1, -1),) * 3
    np.testing.assert_allclose(restored[inner], heights(mask.affine, mask.shape)[inner], atol=1e-3)


@pytest.mark.slow
def test_a_mask_in_microns_is_the_same_mask(models, tmp_path):
    image = nib.Nifti1Image(LABELS, np.diag([1000, 1000, 1000, 1]) @ AFFINE)
    image.header.set_xyzt_units("micron")
    nib.save(image, tmp_path / "microns.nii")
    written = nib.load(sample(output_dir=tmp_path, mask=tmp_path / "microns.nii", **models[2])[0])
    np.testing.assert_allclose(written.affine, image.affine)
    assert written.header.get_xyzt_units()[0] == "micron"
    [expected] = generate(mask=MetaTensor(LABELS, affine=AFFINE), **models[2])
    np.testing.assert_array_equal(written.get_fdata(), expected[0])


def test_a_controlnet_of_format_version_1_still_opens():
    model = DiffusionModel.from_pretrained(WEIGHTS.with_name("diffusion_v1"))
    folder = WEIGHTS.with_name("controlnet_v1")
    controlnet = ControlNetModel.from_pretrained(folder)
    torch.testing.assert_close(controlnet.network.state_dict(), tiny.saved_weights(folder), rtol=0, atol=0)
    assert (controlnet.denoiser_id, controlnet.labels) == (model.denoiser_id(), [0, 1, 200])


@pytest.mark.slow
def test_an_earlier_sample_keeps_its_mask(models, tmp_path):
    options, out = models[2], tmp_path / "out"
    sample(output_dir=out, mask=write(tmp_path / "labels.nii"), **options)
    sample(output_dir=out, size=8, **{**options, "controlnet_weights": None})
    assert [name for name in os.listdir(out) if "mask" in name] == ["ct_seed0_000_earlier1_mask.nii.gz"]


@pytest.mark.parametrize(
    ("labels", "changes", "message"),
    [
        (LABELS * np.float32(0.5), {}, r"labels\.nii has the value 0\.5"),
        (LABELS.astype(np.int16) * 2, {}, r"labels\.nii has the value 400"),
        (LABELS * 0, {}, "0 everywhere"),
        (LABELS, {"size": 32}, "gets the grid of its mask"),
        (LABELS, {"mask": torch.ones(1, 8, 8, 8)}, "a MetaTensor .* with its affine"),
        (LABELS, {"controlnet_weights": None}, r"Is it .*controlnet\?"),
    ],
)
def test_mistakes_are_reported_before_any_work(labels, changes, message, models, tmp_path):
    with pytest.raises(ValueError, match=message):
        sample(output_dir=tmp_path / "out", **{**models[2], "mask": write(tmp_path / "labels.nii", labels), **changes})
    assert not (tmp_path / "out").exists()
