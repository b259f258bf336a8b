"""No command loses a file of the user's, or an edit of theirs."""

import errno
import fcntl
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from monai_ext.diffusion import ControlNetModel
from monai_ext.utils.files import locked
from monai_ext.workflows import decode, encode, evaluate, export_cache, reconstruct, sample, train
from tests.denoisers import diffusion_model
from tests.scans import write_json, write_scan
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES

WEIGHTS = FIXTURES / "autoencoder_v1"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scan(Path("scans/a.nii.gz"))
    for seed, name in enumerate(["masks/one/x", "masks/one/y", "masks/two/x"]):
        write_scan(Path(f"{name}.nii.gz"), np.random.default_rng(seed).integers(0, 2, (8, 8, 8), np.uint8), np.eye(4))


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    model = diffusion_model()
    model.save_pretrained(run / "diffusion")
    ControlNetModel.from_denoiser(model, 4).save_pretrained(run / "controlnet")
    return partial(sample, WEIGHTS, run, "out", inference_steps=1)


def files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and path.name[0] != "."}


@pytest.mark.parametrize(
    ("job", "name"),
    [
        ("decode", "a.nii.gz"),
        ("reconstruct", "a.nii.gz"),
        ("evaluate", "evaluation/a.png"),
        ("evaluate", "evaluation/metrics.csv"),
        ("export", "a_emb.nii.gz"),
        ("export", "datalist_emb.json"),
        ("sample", "ct_seed0_000.nii.gz"),
        ("sample", "ct_seed0_000.json"),
        ("sample", "ct_seed0_000.png"),
        ("set", "x_000_mask.nii.gz"),
    ],
)
def test_a_job_replaces_its_own_results_and_refuses_any_other_file(job, name, draw):
    encode("scans", WEIGHTS, "cache", modality="ct")
    run = {
        "decode": partial(decode, WEIGHTS, "cache", "out"),
        "reconstruct": partial(reconstruct, "scans", WEIGHTS, "out", modality="ct"),
        "evaluate": partial(evaluate, "scans", WEIGHTS, "out", modality="ct"),
        "export": partial(export_cache, "cache", "out"),
        "sample": partial(draw, size=8),
        "set": partial(draw, masks="masks/one"),
    }[job]
    theirs = Path("out", name)
    theirs.parent.mkdir(parents=True)
    write_scan(theirs, seed=5) if name.endswith(".gz") else theirs.write_text("{}")
    before = files()
    with pytest.raises(ValueError, match=theirs.name):
        run()
    assert files() == before
    theirs.unlink()
    run()
    first = files()
    run()
    assert theirs in first and files() == first
    if not name.endswith(".gz"):
        theirs.write_text("{}")  # The job's own results lie beside it now.
        with pytest.raises(ValueError, match=theirs.name):
            run()


def test_a_sample_that_is_the_input_stays(draw):
    [first] = draw(size=8)
    before = files()
    with pytest.raises(ValueError, match="take the place of that input"):
        draw(init=first)
    assert files() == before


def test_a_reconstruction_never_takes_the_place_of_a_sample(draw):
    [drawn] = draw(size=8)
    before = files()
    with pytest.raises(ValueError, match="would overwrite a sample"):
        reconstruct(write_scan(Path("other", drawn.name)), WEIGHTS, "out", modality="ct")
    assert files() == before


def test_a_rerun_keeps_the_edits_of_the_datalist_and_each_mask_its_section(draw):
    sections = {"training": [{"label": "masks/one/x.nii.gz"}], "test": [{"label": "masks/one/y.nii.gz"}]}
    masks = write_json(Path("masks.json"), sections)
    draw(masks=masks, count=2)
    document = json.loads(Path("out/datalist.json").read_text())
    assert [entry["image"] for entry in document["test"]] == ["y_000.nii.gz", "y_001.nii.gz"]
    document["test"].pop()
    document["validation"] = [{**document["training"].pop(), "quality": "good"}]
    write_json(Path("out/datalist.json"), {**document, "licence": "ours"})
    draw(masks=masks, count=3)
    after = json.loads(Path("out/datalist.json").read_text())
    assert (after["validation"], after["licence"]) == (document["validation"], "ours")
    assert [entry["image"][:5] for entry in after["training"] + after["test"]] == ["x_000", "x_002", "y_000", "y_002"]


def test_masks_from_another_folder_are_added_to_a_set(draw):
    draw(masks="masks/one")
    before = files()
    paths = draw(masks=["masks/one", "masks/two"])
    assert [path.as_posix() for path in paths] == ["out/x_000.nii.gz", "out/y_000.nii.gz", "out/two/x_000.nii.gz"]
    assert {path for path, content in before.items() if files()[path] != content} == {Path("out/datalist.json")}
    assert len(json.loads(Path("out/datalist.json").read_text())["training"]) == 3


def test_a_second_run_into_a_set_is_refused_while_the_first_draws(draw):
    with locked(Path("out/.sample.lock"), ""), pytest.raises(OSError, match="Another run is drawing"):
        draw(masks="masks/one")
    assert not files()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_trains_and_resumes(code, monkeypatch):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    for steps in (1, 2):
        train("scans", "out", tiny.loop(steps), modality="ct", weights=WEIGHTS, patch_size=8, **tiny.PLAIN)
    assert len(tiny.curve(Path("out"), "autoencoder", "loss")) == 2


def test_an_unfinished_model_is_kept_for_a_cache_at_any_depth():
    fit = partial(train, "scans", "out", modality="ct", weights=WEIGHTS, patch_size=8, **tiny.PLAIN)
    with pytest.raises(KeyboardInterrupt):
        fit(tiny.loop(2, tiny.kill_after(1), checkpoint_every=1))
    encode("scans", "out", "out/caches/ct/1mm", modality="ct")
    shutil.copytree("out/autoencoder", "copy")
    fit(tiny.loop(2))
    assert Path("out/autoencoder_step1/model.safetensors").read_bytes() == Path("copy/model.safetensors").read_bytes()
