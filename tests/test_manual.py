"""The examples in the manual run as they stand, on tiny models, and with fewer steps where they train or sample."""

import json
import re
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.schedulers import RFlowScheduler

from monai_ext.diffusion import ControlNetModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights import weights_id
from monai_ext.networks.weights.folder import with_config
from monai_ext.networks.weights.hub import DENOISERS
from monai_ext.workflows.scoring import features
from tests import flag_tables
from tests.denoisers import diffusion_model
from tests.encoding import encode, weights
from tests.hub import hub_fixture  # noqa: F401
from tests.manual import DOCS, RUNNABLE, blocks, first_block, read_page, run_page
from tests.scans import voxels, write_json, write_scan
from tests.workflows import tiny
from tests.workflows.scoring.sets import sharpness

SHORT = {"train": "--max-steps 1", "sample": "--inference-steps 2"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scans(tmp_path):
    """The autoencoder `maisi-v1`, the folder `scans`, and the datalist of the page on inputs with its files."""
    weights(tmp_path).rename("maisi-v1")
    datalist = first_block("inputs.md", "json")
    Path("datalist.json").write_text(datalist)
    for seed, name in enumerate(["scans/a.nii.gz", *re.findall(r'"([\w/]+\.nii\.gz)"', datalist)]):
        write_scan(Path(name), seed=seed)


@pytest.fixture
def models(hub, monkeypatch):
    """A training's folder `run`, the same models under NVIDIA's names, and scans with label maps."""
    monkeypatch.setitem(DENOISERS["rflow-ct"].defaults, "size", [8, 8, 8])
    vae = tiny.AUTOENCODER()
    model = diffusion_model(scheduler=partial(RFlowScheduler, num_train_timesteps=2))
    model.example = {"size": [8, 8, 8]}
    model.autoencoder_id = weights_id(vae)
    controlnet = ControlNetModel.from_denoiser(model, 4)
    vae.save_pretrained("run/autoencoder")
    model.save_pretrained("run/diffusion")
    controlnet.save_pretrained("run/controlnet")
    for file, network, config in [
        ("autoencoder_v1.pt", vae, vae.config),
        ("diff_unet_3d_rflow-ct.pt", model.denoiser, model.config),
        ("controlnet_3d_rflow-ct.pt", controlnet.network, controlnet.config),
    ]:
        hub("NV-Generate-CT", file, with_config(network.state_dict(), config))
    labels = np.random.default_rng(0).choice([0, 1, 200], (8, 8, 8)).astype(np.int16)
    for name in ("labelsTr/a.nii.gz", "labelsTr/b.nii.gz", "region.nii.gz"):
        write_scan(Path(name), labels, np.eye(4))
    for name in ("imagesTr/a.nii.gz", "imagesTr/b.nii.gz"):
        write_scan(Path(name), labels * 5 - 500, np.eye(4))
    entry = {"image": "imagesTr/a.nii.gz", "label": "labelsTr/a.nii.gz", "modality": "ct"}
    write_json(Path("datalist.json"), {"training": [entry]})


def count(pattern):
    return len(list(Path().glob(pattern)))


def test_every_page_with_examples_is_run_by_a_test():
    tests = "".join(file.read_text(encoding="utf-8") for file in Path(__file__).parent.rglob("test_*.py"))
    run = set(re.findall(r'run_page\("([\w-]+\.md)"', tests))
    with_examples = {page.name for page in DOCS.glob("*.md") if blocks(page.name, *RUNNABLE)}
    assert with_examples == run


def test_the_tables_of_flags_are_the_declared_ones():
    assert read_page("cli.md") == flag_tables.current_page(), "Run `python -m tests.flag_tables`."


def test_migration():
    names = run_page("migration.md")
    assert names["b"].abs().max() > 0  # The page's own comparison isn't one of zeros.


def test_architecture():
    names = run_page("architecture.md")
    assert type(names["block"]) is not names["Bottleneck"]


def test_large_volumes(scans):
    run_page("large-volumes.md")
    assert count("out/a.nii.gz") == count("cache/entries/*") == 1


def test_cli(scans):
    names = run_page("cli.md")
    assert len(names["report"].done) == count("cache_2mm/entries/*") == 1


def test_inputs(scans):
    names = run_page("inputs.md")
    assert names["restored"].shape[1:] == nib.load("ct/a.nii.gz").shape
    labels = voxels() % 3 * 7
    files = {label: write_scan(Path(f"{label}.nii"), np.uint8(labels == label)) for label in (7, 14)}
    names["merge"](files, "merged.nii")
    np.testing.assert_array_equal(nib.load("merged.nii").get_fdata(), labels)


def test_cache(scans, capsys):
    run_page("cache.md")
    assert count("cache/entries/*") == 3
    assert nib.load("decoded/ct/a.nii.gz").shape == nib.load("ct/a.nii.gz").shape
    assert "a.nii.gz  torch.Size([4, 8, 8, 8])" in capsys.readouterr().out


def test_the_training_loop_of_the_cache_page_gets_fresh_noise_in_every_epoch(tmp_path):
    write_scan(tmp_path / "a.nii")
    encode(write_json(tmp_path / "list.json", [{"image": "a.nii", "top_region_index": [1, 0, 0, 0]}]), tmp_path)
    seen = set()
    exec(first_block("cache.md", "python") + "        seen.add(latents.sum().item())", {"seen": seen})
    assert len(seen) == 10


@pytest.mark.slow
def test_tutorial(monkeypatch, capsys):
    monkeypatch.setattr(features, "HubFeatures", lambda name: sharpness)  # The real one needs a download.
    dataset = Path("Task04_Hippocampus")
    labels = np.zeros(voxels().shape, np.uint8)
    labels[2:6, 2:6, 2:6] = 1
    for seed in range(25):
        write_scan(dataset / f"imagesTr/{seed}.nii.gz", seed=seed)
        write_scan(dataset / f"labelsTr/{seed}.nii.gz", labels)
    write_scan(dataset / "imagesTs/25.nii.gz", seed=25)
    write_json(dataset / "dataset.json", {"test": ["./imagesTs/25.nii.gz"]})
    (dataset / "imagesTr/._0.nii.gz").write_bytes(b"Mac OS X")
    run_page("tutorial.md", {**SHORT, "sample": "--steps 2 --count 3", "score": "--slices 2 --segmenter-steps 2"})

    page = read_page("tutorial.md")
    printed = re.findall(r"^  (monai-ext .*)", capsys.readouterr().out, re.MULTILINE)
    shown = re.findall(r"^monai-ext s.*", page, re.MULTILINE)
    trained_on = len(json.loads(Path("run/split.json").read_text())["training"])
    assert 15 < trained_on < 25
    assert printed == [re.sub(r"--count \d+", f"--count {trained_on}", line) for line in shown]
    assert count("run/samples/*_mask.nii.gz") == len(Path("run/score/score.csv").read_text().splitlines()[1:]) == 3
    for file in re.findall(r"`(run/[\w/]+\.[\w.]+)`", page):
        assert Path(file).is_file()


@pytest.mark.slow
def test_generating(models):
    run_page("generating.md")
    assert count("*/*.png") == 18


@pytest.mark.slow
def test_nvidia(models):
    run_page("nvidia.md")
    assert count("out/*.png") == count("imported/entries/*") == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_training(tmp_path):
    tiny.add_labels(tiny.write_scans(tmp_path))
    entries = [{"image": f"{name}.nii.gz", "label": f"label_{name}.nii.gz", "modality": "ct"} for name in "abc"]
    entries[1]["modality"] = "mri_t1"
    write_json(Path("scans.json"), {"training": entries[:2], "validation": entries[2:]})
    for name, content in re.findall(r"`(\S+)`:\n\n```(?:text|json)\n(.*?)```", read_page("training.md"), re.DOTALL):
        Path(name).write_text(content)
    Path("reports").mkdir()
    for seed, (report, scan) in enumerate([("a", "t1"), ("b", "flair")]):
        np.save(f"reports/{report}.npy", np.arange(5) * seed)
        write_scan(Path(f"{scan}.nii.gz"), seed=seed)

    run_page("training.md", SHORT)
    for model in ("run/autoencoder", "run/diffusion", "steps/controlnet", "python_run/autoencoder"):
        assert json.loads(Path(model, "training.json").read_text())["finished"]
    [record] = Path("samples").glob("*.json")
    assert json.loads(record.read_text())["conditions"]["age"] == 70
    [flair] = Path("flair").glob("*.nii.gz")
    np.testing.assert_allclose(nib.load(flair).affine, nib.load("t1.nii.gz").affine)
    assert Path("run/evaluation/metrics.csv").read_text().splitlines()[1].startswith("c,ct,")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_bundle(scans):
    vae = AutoencoderKlMaisi.from_pretrained("maisi-v1")
    torch.save(vae.state_dict(), "state_dict.pt")
    run_page("bundle.md", {"verify_net_in_out": "--weights maisi-v1", "ckpt_export": "--weights maisi-v1"})
    assert count("cache/entries/*") == count("model.ts") == 1
