"""What one step has learnt of the data, the next one knows."""

import json
import shutil
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.data import LatentCache, Preprocessing
from monai_ext.diffusion import ControlNetModel, DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import (
    Runtime,
    encode,
    generate,
    list_training_scans,
    reconstruct,
    sample,
    train,
    train_controlnet,
    train_diffusion,
)
from monai_ext.workflows.training.plans import plan_autoencoder
from tests.denoisers import diffusion_model
from tests.scans import write_json, write_scan
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES
from tests.workflows.tiny import loop

WEIGHTS = FIXTURES / "autoencoder_v1"
SHAPES = {"odd": (12, 12, 12), "p": (22, 18, 14), "q": (22, 18, 14), "r": (26, 18, 14)}


def phantom(shape):
    """A CT of a body in air, and a label map of one small organ in it."""
    ct = np.full(shape, -1000, np.int16)
    ct[2:-2, 2:-2] = 40
    labels = np.zeros(shape, np.uint8)
    labels[5:8, 5:8, 5:8] = 3
    return ct, labels


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret_study")
    entries = []
    for name, shape in SHAPES.items():
        ct, labels = phantom(shape)
        affine = np.diag([4.0, 4, 4, 1])
        write_scan(folder / f"{name}.nii.gz", ct, affine)
        write_scan(folder / f"{name}_organ.nii.gz", labels, affine)
        write_scan(folder / f"{name}_body.nii.gz", np.maximum(labels, ct > 0).astype(np.uint8), affine)
        modality = "ct_contrast" if name == "odd" else "ct"
        entries.append({"image": f"{name}.nii.gz", "label": f"{name}_organ.nii.gz", "modality": modality})
    return write_json(folder / "list.json", {"training": entries})


@pytest.fixture(scope="module")
def run(datalist, tmp_path_factory):
    """Trained at 8 mm in a narrow window. Only the first call is told so."""
    run = tmp_path_factory.mktemp("run")
    settings = {"spacing": 8, "intensity_range": [-500, 500], "pad_to": 4, **tiny.PLAIN}
    train(datalist, run, loop(1), autoencoder=tiny.AUTOENCODER, patch_size=8, **settings)
    encode(datalist, run, run / "cache")
    train_diffusion(run, loop(1), cache_dir=run / "cache", denoiser=tiny.DENOISER)
    return run


def test_encode_and_reconstruct_follow_the_autoencoder(run, datalist, tmp_path):
    told = Preprocessing(8, intensity_range=[-500, 500], pad_to=4)
    assert LatentCache(run / "cache").settings.preprocessing == told.describe()
    scan = datalist.with_name("p.nii.gz")
    reconstruct(scan, run, tmp_path / "plain", modality="ct")
    reconstruct(scan, run, tmp_path / "told", modality="ct", preprocessing=told)
    assert (tmp_path / "plain/p.nii.gz").read_bytes() == (tmp_path / "told/p.nii.gz").read_bytes()


def test_a_flag_comes_first_and_then_an_existing_cache(run, datalist, tmp_path):
    encode(datalist, run, tmp_path, preprocessing=Preprocessing("native", pad_to=8))
    expected = Preprocessing(intensity_range=[-500, 500], pad_to=8).describe()
    assert LatentCache(tmp_path).settings.preprocessing == expected
    assert set(encode(datalist, run, tmp_path).done.values()) == {"unchanged"}


def test_the_range_of_ct_isnt_given_to_mr(run, datalist, tmp_path):
    mr = write_scan(tmp_path / "mr.nii", np.random.default_rng(0).uniform(0, 3000, (8, 8, 8)))
    encode(mr, run, tmp_path / "cache", modality="mr")
    assert "intensity_range" not in LatentCache(tmp_path / "cache").settings.preprocessing
    both = [{"image": str(mr), "modality": "mr"}, {"image": str(datalist.with_name("p.nii.gz")), "modality": "ct"}]
    with pytest.raises(ValueError, match="don't suit all of these scans"):
        encode(write_json(tmp_path / "both.json", both), run, tmp_path / "both")


def test_a_resumed_autoencoder_keeps_its_preprocessing(run, datalist, tmp_path):
    shutil.copytree(run / "checkpoints", tmp_path / "checkpoints")
    train(datalist, tmp_path, loop(2), autoencoder=tiny.AUTOENCODER, patch_size=8, **tiny.PLAIN)
    assert AutoencoderKlMaisi.from_pretrained(tmp_path).data == AutoencoderKlMaisi.from_pretrained(run).data


def test_a_run_that_encodes_on_the_fly_keeps_its_preprocessing_and_hands_it_on(datalist, tmp_path):
    fit = partial(train_diffusion, inputs=datalist, weights=WEIGHTS, denoiser=tiny.DENOISER)
    fit(tmp_path, loop(1), spacing=6, intensity_range=[0, 99], pad_to=8)
    for folder in (fit(tmp_path, loop(2)), fit(tmp_path / "tuned", loop(1), diffusion_weights=tmp_path)):
        model = DiffusionModel.from_pretrained(folder)
        assert (model.data["spacing"], model.intensity_range, model.data["pad_to"]) == ([6, 6, 6], [0, 99], 8)


def test_the_records_name_no_scan_and_an_older_release_refuses_them(run):
    for name in ("autoencoder", "diffusion"):
        text = (run / name / "config.json").read_text()
        assert json.loads(text)["format_version"] == 3
        assert not any(word in text for word in ("secret_study", ".nii", "odd"))


def test_a_sample_has_the_usual_modality_and_a_real_extent_or_any_that_is_asked_for(run):
    draw = partial(generate, None, run, inference_steps=1)
    [usual], [rare], [asked] = draw(), draw(modality="ct_contrast"), draw(size=[9, 5, 13])
    assert (usual.meta["modality"], usual.shape, usual.pixdim.tolist()) == ("ct", (1, 11, 9, 7), [8, 8, 8])
    assert (rare.shape, asked.shape) == ((1, 6, 6, 6), (1, 9, 5, 13))


def test_the_padding_is_not_learnt(run):
    model = DiffusionModel.from_pretrained(run)
    item = {"modality": "ct", "spacing": [8] * 3, "extent": [9, 8, 4]}
    prediction, target = model(torch.randn(1, 4, 3, 3, 3), model.conditions([item]))
    differs = (prediction != target).all(dim=1)[0]
    assert differs[:, :2, :1].all() and differs.sum() == 6


def test_a_real_scan_is_drawn_at_the_models_spacing(run, datalist, tmp_path):
    [path] = sample(None, run, tmp_path, init=datalist.with_name("p.nii.gz"), inference_steps=2)
    assert json.loads(path.with_name("ct_seed0_000.json").read_text())["spacing"] == [8, 8, 8]
    assert nib.load(path).shape == SHAPES["p"]


def controlnet(run, datalist, folder, labels="organ", **settings):
    listed = write_json(datalist.with_name(f"{labels}.json"), json.loads(datalist.read_text().replace("organ", labels)))
    encode(listed, run, folder / "cache")
    train_controlnet(folder, loop(1), cache_dir=folder / "cache", diffusion_weights=run, **settings)
    return partial(generate, None, run, controlnet_weights=folder, inference_steps=1)


@pytest.mark.parametrize(("labels", "is_erased"), [("organ", False), ("body", True)])
def test_a_sample_is_erased_only_where_0_was_air_in_training(labels, is_erased, run, datalist, tmp_path):
    draw = partial(controlnet(run, datalist, tmp_path, labels), mask=datalist.with_name(f"p_{labels}.nii.gz"))
    [plain], [kept] = draw(), draw(keep_background=True)
    assert (kept[0, :2] > -500).any()
    assert (plain[0, :2] == -500).all() if is_erased else torch.equal(plain, kept)


def test_a_controlnet_that_saw_filled_bodies_fills_them_or_refuses(run, datalist, tmp_path):
    draw = controlnet(run, datalist, tmp_path, fill_body=True)
    train_controlnet(tmp_path, loop(2), cache_dir=tmp_path / "cache", diffusion_weights=run)
    assert ControlNetModel.from_pretrained(tmp_path).data == {
        "spacing": [8] * 3,
        "fill_body": True,
        "zero_is_air": True,
    }
    torch.testing.assert_close(draw(masks=datalist), draw(masks=datalist, fill_body=True), rtol=0, atol=0)
    with pytest.raises(ValueError, match="neither the label 200 nor a CT"):
        draw(mask=datalist.with_name("p_organ.nii.gz"))


@pytest.mark.parametrize("name", ["autoencoder", "diffusion", "controlnet"])
def test_weights_that_a_checkpoint_would_hide_are_refused(name, run, datalist, tmp_path):
    cache = {"cache_dir": run / "cache"}
    function, key = {
        "autoencoder": (partial(train, datalist, autoencoder=tiny.AUTOENCODER, patch_size=8, **tiny.PLAIN), "weights"),
        "diffusion": (partial(train_diffusion, denoiser=tiny.DENOISER, **cache), "diffusion_weights"),
        "controlnet": (partial(train_controlnet, diffusion_weights=run, **cache), "controlnet_weights"),
    }[name]
    first, second = (function(tmp_path / str(steps), loop(steps)) for steps in (1, 2))
    with pytest.raises(ValueError, match="began from scratch"):
        function(first.parent, loop(3), **{key: second})
    for steps in (1, 2):
        function(tmp_path / "tuned", loop(steps), **{key: first})
    with pytest.raises(ValueError, match="began from other weights"):
        function(tmp_path / "tuned", loop(3), **{key: second})


def test_the_advice_for_resuming_a_fine_tuned_run_works(datalist, tmp_path):
    tune = partial(train, datalist, tmp_path, patch_size=8, **tiny.PLAIN)
    tune(loop(1), weights=WEIGHTS)
    with pytest.raises(ValueError, match="To resume it, give what it began with, also any weights"):
        tune(loop(2), autoencoder=partial(tiny.AUTOENCODER, latent_channels=3))
    assert json.loads((tune(loop(2), weights=WEIGHTS) / "training.json").read_text())["step"] == 2


def test_a_published_file_is_known_by_its_name_and_another_needs_a_modality(tmp_path):
    content = {"unet_state_dict": diffusion_model().denoiser.state_dict(), "scale_factor": 1.0}
    options = {"denoiser": partial(tiny.DENOISER, num_channels=[4, 8]), "size": 8, "inference_steps": 1}
    for name in ("diff_unet_3d_rflow-mr.pt", "mine.pt"):
        torch.save(content, tmp_path / name)
    [scan] = sample(WEIGHTS, tmp_path / "diff_unet_3d_rflow-mr.pt", tmp_path, **options)
    record = json.loads(scan.with_name("mri_t1_seed0_000.json").read_text())
    assert (record["guidance_scale"], record["sampler"]) == (15, "euler")
    with pytest.raises(ValueError, match="Give --modality"):
        generate(WEIGHTS, tmp_path / "mine.pt", **options)


@pytest.mark.parametrize(("length", "pad_to"), [(70, 4), (40, 32)])
def test_an_autoencoder_that_learns_from_patches_without_padding_gets_none_later(length, pad_to, tmp_path):
    scans = list_training_scans(write_scan(tmp_path / "a.nii", phantom([length] * 3)[0]), "ct")
    assert plan_autoencoder(scans, Preprocessing(), None, None, Runtime(), small=False).data["pad_to"] == pad_to


def test_a_run_of_format_version_3_draws_what_it_did_and_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run_0.4", tmp_path / "run")
    [scan], stored = generate(None, run), torch.load(run / "sample.pt")
    torch.testing.assert_close(scan.as_tensor()[:, ::2, ::2, ::2], stored["scan"], atol=0.2, rtol=0)
    assert torch.equal(scan.meta["label"][:, ::2, ::2, ::2], stored["labels"])
    encode(tiny.add_labels(tiny.write_scans(tmp_path)), run, run / "cache")
    assert LatentCache(run / "cache").settings.preprocessing == Preprocessing(4, pad_to=8).describe()
    before = DiffusionModel.from_pretrained(run).config
    train_diffusion(run, cache_dir=run / "cache", small=True, max_steps=4)
    after = DiffusionModel.from_pretrained(run).config
    assert all(after[key] == before[key] for key in ("denoiser", "prior", "label_codes", "sampler", "scale_factor"))
    assert len(tiny.curve(run, "diffusion", "loss")) == 1
