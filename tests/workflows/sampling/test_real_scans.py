"""`--given`, `--init` and `--inpaint`: results on a real scan's grid and in its units."""

import hashlib
import json
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform

from monai_ext.cli import main
from monai_ext.diffusion import ControlNetModel, DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import generate, reconstruct, sample
from monai_ext.workflows.sampling.sampler import Sampler
from tests.denoisers import DENOISER, diffusion_model, monai_latent, monai_scan, randomised
from tests.workflows import tiny

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

WEIGHTS = Path(__file__).parents[2] / "fixtures" / "autoencoder_v1"
SPACING = [1.0, 1.5, 2.0]
AFFINE = nib.affines.from_matvec(np.diag(SPACING), [5, -7, 11])
CT = np.random.default_rng(0).integers(-1200, 3000, (20, 17, 9)).astype(np.int16)
REGION = np.zeros(CT.shape, np.int16)
REGION[3:9, 10:15, 2:7] = 1035


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    plain = diffusion_model()
    plain.save_pretrained(folder / "plain")
    randomised(ControlNetModel.from_denoiser(plain, 4)).save_pretrained(folder / "controlnet")
    paired = diffusion_model(partial(DENOISER, in_channels=8), given_contrasts=1)
    paired.example = {"modality": "ct, mri_t2"}
    paired.save_pretrained(folder / "paired")
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, voxels, codes="PIR"):
    image = nib.Nifti1Image(voxels, AFFINE)
    nib.save(image.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes))), path)
    return path


def in_ras(path, source):
    image = nib.load(path)
    np.testing.assert_array_equal(image.affine, nib.load(source).affine)
    return nib.as_closest_canonical(image).get_fdata()


def test_a_given_scan_joins_the_denoisers_input_and_the_result_has_the_units_of_what_is_drawn(models):
    noise = torch.randn(1, 4, 8, 8, 8)
    [path] = sample(WEIGHTS, models / "paired", "out", given=[write("ct.nii", CT)], noise=noise, inference_steps=2)

    image = np.pad((CT.clip(-1000, 1000) + 1000) / 2000, [(0, 12), (0, 15), (0, 23)])
    with torch.no_grad():
        given = AutoencoderKlMaisi.from_pretrained(WEIGHTS).encode(torch.tensor(image).float()[None, None])[0] * 0.8
    network = DENOISER(in_channels=8)
    network.load_state_dict(tiny.saved_weights(models / "paired"))
    latent = monai_latent(lambda x, **inputs: network(torch.cat([x, given], 1), **inputs), noise, 2, 10, SPACING)
    expected = monai_scan(WEIGHTS, latent / 0.8, ct=False)[0, :20, :17, :9]
    np.testing.assert_allclose(in_ras(path, "ct.nii"), expected, atol=0.2)
    record = json.loads(Path("out/mri_t2_seed0_000.json").read_text())
    assert (record["modality"], record["given"]) == ("mri_t2", ["ct.nii"])
    assert record["file_digests"] == {"given": hashlib.sha256(Path("ct.nii").read_bytes()).hexdigest()}


def test_a_sample_says_what_it_began_from_and_its_picture_shows_no_real_scan(models, caplog, monkeypatch):
    def origin(path):
        record = json.loads(path.with_name(path.name.replace(".nii.gz", ".json")).read_text())
        return record["origin"], nib.load(path).header["descrip"].item().decode()

    [plain] = sample(WEIGHTS, models / "plain", "plain", size=8, inference_steps=1)
    assert origin(plain) == ("synthetic", "monai-ext sample: synthetic")
    assert "a patient's data" not in caplog.text
    monkeypatch.setattr(Sampler, "draw", lambda self, latents, inputs, seed: (torch.full([1, 32, 32, 32], 0.5), inputs))
    for name, voxels in {"first": CT, "second": CT[::-1].copy()}.items():
        [path] = sample(WEIGHTS, models / "plain", name, init=write("ct.nii", voxels))
        assert origin(path) == ("real_scan", "monai-ext sample: began from a real scan: a patient's data")
    assert caplog.text.count("begin from a real scan, so they are still a patient's data") == 2
    assert Path("first/ct_seed0_000.png").read_bytes() == Path("second/ct_seed0_000.png").read_bytes()


def test_the_least_strength_gives_the_reconstruction_in_the_sources_units(models):
    mr = write("mr.nii", CT * np.float32(7) + 9000)
    [path] = sample(WEIGHTS, models / "plain", "out", init=mr, modality="t1", strength=1e-6)
    reconstruct(mr, WEIGHTS, "direct", modality="t1")
    expected = in_ras("direct/mr.nii.gz", mr).clip(CT.min() * 7 + 9000)
    assert expected.std() > 100
    np.testing.assert_allclose(in_ras(path, mr), expected, atol=3)


@pytest.mark.parametrize("more", ["", "--spacing 2 --controlnet {models}/controlnet --mask lesion.nii"])
def test_inpainting_changes_the_region_and_keeps_every_other_voxel(more, models):
    write("ct.nii", CT)
    write("region.nii", REGION, "LPS")
    write("lesion.nii", (REGION[:6] > 0).astype(np.uint8), "RAS")  # It is cropped, and marks half of the region.
    flags = f"--weights {WEIGHTS} --init ct.nii --inpaint region.nii --steps 2 --count 2 {more.format(models=models)}"
    assert main(f"sample --model {models}/plain --output out {flags}".split()) == 0
    first, second = (in_ras(f"out/ct_seed0_00{number}.nii.gz", "ct.nii") for number in (0, 1))
    np.testing.assert_array_equal(first[REGION == 0], CT[REGION == 0])
    assert (first != CT)[REGION > 0].all()
    assert np.abs(first - second)[REGION > 0].mean() > 10
    assert np.abs(first[REGION > 0]).max() <= 1000
    assert json.loads(Path("out/ct_seed0_000.json").read_text())["strength"] == 1


def test_inpainting_fills_the_body_for_a_controlnet_that_takes_0_for_air(models, caplog):
    controlnet = ControlNetModel.from_pretrained(models / "controlnet")
    controlnet.labels = [0, 1, 200]
    controlnet.save_pretrained("controlnet")
    files = {"init": write("ct.nii", CT), "inpaint": write("region.nii", REGION)}
    files |= {"mask": write("lesion.nii", (REGION > 0).astype(np.uint8)), "controlnet_weights": "controlnet"}
    draw = partial(generate, WEIGHTS, models / "plain", inference_steps=1, **files)
    [scan] = draw()
    assert "label 200" not in caplog.text
    assert torch.equal(scan, draw(fill_body=True)[0])
    assert not torch.equal(scan, draw(keep_background=True)[0])


def test_a_thin_region_is_inpainted_at_a_coarser_spacing(models):
    region = np.zeros(CT.shape, np.uint8)
    region[4] = 1
    files = {"init": write("ct.nii", CT, "RAS"), "inpaint": write("region.nii", region)}
    first, second = generate(WEIGHTS, models / "plain", spacing=4, inference_steps=2, count=2, **files)
    assert (first - second)[0, 4].abs().mean() > 10


def test_each_contrast_has_its_own_range(models):
    model = DiffusionModel.from_pretrained(models / "paired")
    draw = partial(generate, WEIGHTS, "ranges", inference_steps=1)
    model.intensity_range = [0, 1]
    model.save_pretrained("ranges")
    [scaled] = draw(given=write("scaled.nii", (CT + 200) / np.float32(500)))
    model.intensity_range = [-200, 300, 5, 15]
    model.save_pretrained("ranges")
    [scan] = draw(given=write("ct.nii", CT))
    assert scaled.std() > 0.01
    np.testing.assert_allclose(scan, 5 + 10 * scaled, atol=1e-3)


@pytest.mark.slow
def test_a_given_scan_and_a_start_work_together(models):
    mr = (CT[::-1] + 1200) * np.float32(9)
    files = {"given": write("ct.nii", CT, "LAS"), "init": write("mr.nii", mr, "RAS")}
    draw = partial(generate, WEIGHTS, models / "paired", inference_steps=2, inpaint=write("region.nii", REGION))
    [scan] = draw(**files)
    np.testing.assert_array_equal(scan[0].numpy()[REGION == 0], mr[REGION == 0])
    [same] = draw(**{**files, "given": write("turned.nii", CT, "SLP")})
    [other] = draw(**{**files, "given": write("other.nii", CT[::-1])})
    assert torch.equal(scan, same)
    assert (scan - other).abs().max() > 10


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("plain", {"given": "ct.nii"}, "trained without given_contrasts"),
        ("paired", {}, "draws mri_t2 from a given ct"),
        ("paired", {"given": ["ct.nii", "ct.nii"]}, "given has 2 files, but the model needs 1"),
        ("paired", {"given": "ct.nii", "init": "longer.nii"}, "isn't on the grid"),
        ("plain", {"keep_background": True}, "no mask to follow"),
        ("plain", {"strength": 0.5}, "Name one with --init"),
        ("plain", {"inpaint": "empty.nii"}, "Name one with --init"),
        ("plain", {"init": "ct.nii", "strength": 0}, "above 0 and at most 1"),
        ("plain", {"init": "ct.nii", "strength": float("nan")}, "above 0 and at most 1"),
        ("plain", {"init": "ct.nii", "size": 32}, "Leave the size unset"),
        ("plain", {"init": "ct.nii", "spacing": 0.001}, "coarser spacing"),
        ("plain", {"init": "missing.nii"}, r"missing\.nii"),
        ("plain", {"init": "ct.nii", "inpaint": "longer.nii"}, "isn't on the grid"),
        ("plain", {"init": "ct.nii", "inpaint": "empty.nii"}, "nothing to inpaint"),
        ("plain", {"conditions": {"age": 70}}, "trained without `conditions`"),
    ],
)
def test_mistakes_are_reported_before_any_work(model, options, message, models):
    write("ct.nii", CT)
    write("longer.nii", np.tile(CT, (2, 1, 1)))
    write("empty.nii", REGION * 0)
    with pytest.raises(ValueError, match=message):
        sample(WEIGHTS, models / model, "out", **options)
    assert not Path("out").exists()
