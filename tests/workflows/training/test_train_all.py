"""`train all`: the plan, the resuming, and a denoiser that learns label maps too."""

import json
import shlex
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.cli import main
from monai_ext.data import LatentCache, Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.diffusion import DiffusionModel
from monai_ext.training import ResumableLoader
from monai_ext.workflows import Runtime, generate, list_training_scans, sample, train_all, train_diffusion
from monai_ext.workflows.training.plans import plan_autoencoder, plan_diffusion
from monai_ext.workflows.training.split import split_folders
from tests.scans import write_json, write_scan
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, TINY
from tests.workflows.tiny import saved_weights

SHAPES = [(14, 16, 12), (16, 15, 12)]
SHORT = {"modality": "mri_t1", "overlays": TINY, "max_steps": 2, "patch_size": 8}


def pair(number, shape):
    """A bright ball of any size anywhere, with its label map."""
    random = np.random.default_rng(number)
    offsets = np.indices(shape).T - random.uniform(4, np.array(shape) - 4)
    labels = (random.uniform(2.5, 4.5) > np.linalg.norm(offsets, axis=-1).T).astype(np.uint8)
    return (300 + 600.0 * labels + random.normal(0, 10, shape)).astype(np.float32), labels * 7


def write_study(folder, count):
    for number in range(count):
        for kind, voxels in zip(("images", "labels"), pair(number, SHAPES[number % 2]), strict=True):
            write_scan(folder / kind / f"patient{number}.nii.gz", voxels, np.eye(4))
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), 4)


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    return train_all(study, tmp_path_factory.mktemp("run"), modality="mri_t1", small=True, max_steps=2)


def test_new_pairs_have_real_extents_and_no_patients_names(run, tmp_path):
    paths = sample(None, run, tmp_path, count=5)
    listed = json.loads((tmp_path / "datalist.json").read_text())["training"]
    assert [entry["image"] for entry in listed] == [f"mri_t1_seed0_00{number}.nii.gz" for number in range(5)]
    with pytest.raises(ValueError, match="requested_size"):
        sample(None, run, tmp_path, size=9)
    scans = generate(None, run, count=5)
    assert {scan.shape[1:] for scan in scans} == set(SHAPES)
    for path, entry, scan in zip(paths, listed, scans, strict=True):
        labels = nib.load(tmp_path / entry["label"]).get_fdata()
        assert labels.shape == scan.shape[1:] and set(np.unique(labels)) <= {0, 7}
        assert np.mean(labels == scan.meta["label"][0].numpy()) > 0.999
        assert json.loads(path.with_name(path.name.replace(".nii.gz", ".json")).read_text())["origin"] == "synthetic"


def test_a_batch_draws_what_one_by_one_does(run, study, tmp_path, monkeypatch):
    draw, sizes = partial(sample, None, run, masks=study / "labels", count=2), []
    denoise = DiffusionModel.sample
    monkeypatch.setattr(DiffusionModel, "sample", lambda *a, **k: sizes.append(len(k["noise"])) or denoise(*a, **k))
    together = draw(tmp_path / "together")
    monkeypatch.setattr("monai_ext.workflows.sampling.sampler._LARGEST_BATCH", 1)
    alone = draw(tmp_path / "alone")
    assert sizes == [8] + [1] * 8
    for first, second in zip(together, alone, strict=True):
        np.testing.assert_allclose(nib.load(first).get_fdata(), nib.load(second).get_fdata(), atol=0.1)


def test_a_datalist_that_says_only_mri_gets_the_models_own_contrast(run, study, tmp_path):
    entries = [{"label": str(study / "labels/patient0.nii.gz")}]
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "MRI"}, "training": entries}))
    [scan] = generate(None, run, masks=tmp_path / "dataset.json")
    assert scan.meta["modality"] == "mri_t1"


def test_a_model_of_labels_refuses_the_settings_of_a_controlnet(run, study):
    for setting in ({"keep_background": True}, {"fill_body": True}, {"lesion_labels": 7}):
        with pytest.raises(ValueError, match="are for a ControlNet"):
            generate(None, run, mask=study / "labels/patient0.nii.gz", **setting)


def test_a_label_that_the_model_never_saw_is_refused(run, tmp_path):
    mask = write_scan(tmp_path / "mask.nii", np.full(SHAPES[0], 2, np.uint8), np.eye(4))
    with pytest.raises(ValueError, match=r"has the labels \[2\], but the model knows only \[0, 7\]"):
        generate(None, run, mask=mask)


@pytest.mark.slow
def test_it_resumes_wherever_it_was_stopped(run, study, tmp_path):
    fit = partial(train_all, study, tmp_path, modality="mri_t1", small=True, max_steps=2)
    for _ in ("autoencoder", "diffusion"):
        with pytest.raises(KeyboardInterrupt):
            fit(handlers=[tiny.kill_after(1)])
    fit()
    for name in ("autoencoder", "diffusion"):
        torch.testing.assert_close(saved_weights(tmp_path / name), saved_weights(run / name), rtol=0, atol=0)


def test_with_given_weights_and_conditions_the_printed_command_draws_a_set(study, tmp_path, capsys):
    rows = [f"{study}/images/patient{n}.nii.gz,{study}/labels/patient{n}.nii.gz,{40 + n}" for n in range(2)]
    (tmp_path / "my list.csv").write_text("\n".join(["image,label,age", *rows]))
    words = [tmp_path / "my list.csv", "--output", tmp_path / "my run", "--weights", FIXTURES / "autoencoder_v1"]
    flags = f"--modality t1 --config {TINY} --max-steps 1 --conditions age=number"
    assert main(["train", "all", *map(str, words), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert printed.index("Plan for the diffusion model") < printed.index("Encoding")
    assert not (tmp_path / "my run/autoencoder").exists()
    draw, score = (shlex.split(line)[1:] for line in printed.splitlines()[-2:])
    assert main([*draw, "--set", "age=41"]) == 0
    assert [
        entry["age"] for entry in json.loads((tmp_path / "my run/samples/datalist.json").read_text())["training"]
    ] == [41, 41]
    assert score[:6] == ["score", draw[-1], "--real", str(words[0]), "--modality", "t1"]


def test_labelled_folders_are_split_for_score_and_no_scan_changes_sides(tmp_path, capsys):
    study, run = write_study(tmp_path / "study", 25), tmp_path / "run"
    flags = f"--output {run} --weights {FIXTURES / 'autoencoder_v1'} --modality t1 --config {TINY} --max-steps 1"
    assert main(["train", "all", str(study), *flags.split()]) == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-1])[3:5] == ["--real", str(run / "split.json")]

    def held_out(scans):
        return {scan.path.name for scan in scans if "training" not in scan.sections}

    before = held_out(find_scans(run / "split.json"))
    assert 2 <= len(before) <= 9
    assert held_out(entry.scan for entry in LatentCache(run / "cache").entries().values()) == before
    grown = write_study(tmp_path / "moved", 27)
    after = held_out(find_scans(split_folders(find_scans(grown, "t1"), run)))
    assert after - {"patient25.nii.gz", "patient26.nii.gz"} == before
    assert split_folders(find_scans(run / "split.json"), tmp_path / "other") is None


def test_a_scan_of_a_rare_size_is_seen_no_more_often_than_others():
    class Scans(list):
        shapes = [(2,)] * 8 + [(3,)] * 5 + [(4,)]

    scans = Scans({"image": torch.full(shape, number)} for number, shape in enumerate(Scans.shapes))
    loader = ResumableLoader(scans, batch_size=4)
    seen = torch.cat([batch["image"][:, 0] for _ in range(300) for batch in loader]).long().bincount()
    np.testing.assert_allclose(seen / seen.sum(), 1 / 14, rtol=0.25)  # With repeats alone, the last has 1 / 5.


def test_scans_of_which_only_some_have_labels_are_refused_before_any_work(study, tmp_path):
    entries = [{"image": f"{study}/images/patient{n}.nii.gz"} for n in range(2)]
    entries[0]["label"] = f"{study}/labels/patient0.nii.gz"
    with pytest.raises(ValueError, match="1 of 2 scans have no label map"):
        train_all(write_json(tmp_path / "list.json", entries), tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditions": {"agee": "number"}}, "agee"),
        ({"flips": ["q"]}, "'q'"),
        ({"scheduler": "rlfow"}, "rlfow"),
        ({"given_contrasts": 1}, "none to learn"),
        ({"diffusion_weights": FIXTURES / "diffusion_v1"}, "Give that as --weights"),
    ],
)
def test_what_the_denoisers_training_would_refuse_is_refused_before_the_autoencoders(
    settings, message, study, tmp_path
):
    with pytest.raises(ValueError, match=message):
        train_all(study, tmp_path / "run", **SHORT, **settings)
    assert not (tmp_path / "run").exists()


def test_an_overlay_holds_for_the_encoding_too_and_a_rerun_needs_no_weights(study, tmp_path):
    keys = {"with_labels": False, "spacing": 2, "flips": ["x"], "modality": "mr", "denoiser::num_res_blocks": 1}
    overlays = [TINY, write_json(tmp_path / "mine.json", keys)]
    train_all(study, tmp_path, weights=FIXTURES / "autoencoder_v1", overlays=overlays, max_steps=1)
    train_all(study, tmp_path, overlays=overlays, max_steps=2)
    model = DiffusionModel.from_pretrained(tmp_path)
    assert (model.label_codes, model.data["spacing"], len(LatentCache(tmp_path / "cache"))) == (None, [2, 2, 2], 8)
    assert not (tmp_path / "autoencoder").exists()


def test_a_resumed_small_run_keeps_its_decays_and_its_levels(run, tmp_path):
    fit = partial(train_diffusion, tmp_path, cache_dir=run / "cache", small=True)
    fit(max_steps=1, ema_decay=0.5, lr_decay=0, levels=1)
    fit(max_steps=2)
    assert {"ema_decay": 0.5, "lr_decay": 0}.items() <= torch.load(tmp_path / "checkpoints/diffusion.pt")[
        "settings"
    ].items()
    with pytest.raises(ValueError, match="levels is 2"):
        fit(max_steps=3, levels=2)


def test_only_a_flow_from_scratch_gets_the_sampler_multistep(run, study, tmp_path):
    assert DiffusionModel.from_pretrained(run).sampler == "multistep"
    earlier = {"weights": FIXTURES / "autoencoder_v1", "diffusion_weights": FIXTURES / "diffusion_v1"}
    tuned = train_all(study, tmp_path, modality="mri_t1", max_steps=1, num_workers=0, **earlier)
    assert DiffusionModel.from_pretrained(tuned).sampler == "euler"
    assert len(generate(None, tuned, inference_steps=1)) == 1


@pytest.mark.parametrize(
    ("shape", "spacing", "planned", "pad_to"),
    [((36, 50, 36), [1, 1, 1], None, 8), ((200, 200, 40), [1, 1, 5], [3.02, 3.02, 5], 8)],
)
def test_the_spacing_and_the_padding_follow_from_the_sizes(shape, spacing, planned, pad_to, tmp_path):
    scans = list_training_scans(write_scan(tmp_path / "a.nii", pair(0, shape)[0], np.diag([*spacing, 1])), "mr")
    data = plan_autoencoder(scans, Preprocessing(), None, None, Runtime(device="cpu"), small=True).data
    assert (data["spacing"], data["pad_to"]) == (planned and pytest.approx(planned, rel=0.02), pad_to)


@pytest.mark.parametrize(
    ("shape", "small", "expected"),
    [
        ((10, 14, 10), True, (8, 2)),
        ((20, 28, 20), True, (4, 3)),
        ((20, 28, 19), True, (4, 3)),
        ((64, 64, 32), False, (1,)),
    ],
)
def test_the_batch_and_the_levels_follow_from_the_latents(shape, small, expected):
    plan = plan_diffusion([shape] * 100, None, None, Runtime(device="cpu"), small)
    assert plan.batch_size == expected[0]
    assert not small or plan.denoiser == f"laptop_denoiser_{expected[1]}"


@pytest.mark.net
@pytest.mark.slow
def test_samples_fit_given_and_new_label_maps(tmp_path):
    run = train_all(write_study(tmp_path / "study", 48), tmp_path / "run", modality="mri_t1", small=True, max_steps=200)

    def dice(scan, labels):
        is_bright = scan[0].numpy() > 500  # The background is near 0, and the ball near 1000.
        return 2 * np.sum(is_bright & (labels > 0)) / max(is_bright.sum() + np.sum(labels > 0), 1)

    unseen = pair(1000, SHAPES[0])[1]
    given = generate(None, run, mask=write_scan(tmp_path / "unseen.nii", unseen, np.eye(4)), count=4)
    assert np.mean([dice(scan, unseen) for scan in given]) > 0.8
    new = generate(None, run, count=8)
    assert np.median([dice(scan, scan.meta["label"][0].numpy()) for scan in new]) > 0.7
