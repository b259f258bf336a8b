"""`sample --masks`: a synthetic dataset, and reruns into its folder."""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, load_decathlon_datalist
from PIL import Image

from monai_ext.cli import main
from monai_ext.data.io.discovery import find_scans
from monai_ext.diffusion import ControlNetModel
from monai_ext.diffusion.conditions import fit_conditions
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.workflows import FailedInputsError, Runtime, generate, sample
from monai_ext.workflows.sampling.files import find_samples
from tests.denoisers import diffusion_model, randomised
from tests.ranks import World
from tests.workflows import tiny
from tests.workflows.configs import run_here

WEIGHTS = Path(__file__).parents[2] / "fixtures" / "autoencoder_v1"
LABELS = np.random.default_rng(0).choice([0, 1, 6], (8, 7, 6)).astype(np.uint8)
PATIENTS = [{"age": 30, "report": [0, 1]}, {"age": 80, "report": [1, 0]}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A training's folder whose autoencoder was trained further after the diffusion model."""
    folder = tmp_path_factory.mktemp("run")
    model = diffusion_model(conditions=fit_conditions({"age": "number", "report": "embedding"}, PATIENTS))
    model.autoencoder_id = weights_id(AutoencoderKlMaisi.from_pretrained(WEIGHTS))
    model.save_pretrained(folder / "diffusion")
    controlnet = randomised(ControlNetModel.from_denoiser(model, 4))
    controlnet.labels = [0, 1, 6]
    controlnet.save_pretrained(folder / "controlnet")
    tiny.AUTOENCODER().save_pretrained(folder / "autoencoder")
    shutil.copytree(WEIGHTS, folder / "autoencoder_step400")
    return folder


@pytest.fixture
def draw(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("masks/s1/seg.nii.gz")
    write("masks/s2/seg.nii.gz")
    return partial(sample, None, run, masks="masks", inference_steps=1)


def write(path, voxels=LABELS, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)


def voxels(path):
    return nib.load(path).get_fdata()


def listed(folder="synth"):
    return [entry["image"] for entry in json.loads(Path(folder, "datalist.json").read_text())["training"]]


def stamps(folder="synth"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("seg*")}


def test_each_mask_gets_scans_of_its_own_that_monai_and_encode_can_list(draw, run):
    assert main(f"sample --model {run} --masks masks --count 2 --steps 1 --set age=50 --output first".split()) == 0
    Path("first").rename("synth")
    assert listed() == [f"s{patient}/seg_00{number}.nii.gz" for patient in (1, 2) for number in (0, 1)]
    entries = load_decathlon_datalist("synth/datalist.json")
    assert len({voxels(entry["image"]).tobytes() for entry in entries}) == 4
    for entry in entries:
        np.testing.assert_array_equal(voxels(entry["label"]), LABELS)
        np.testing.assert_array_equal(voxels(entry["image"])[LABELS == 0], -1000)
    assert [(scan.modality, scan.fields["age"]) for scan in find_scans("synth/datalist.json")] == [("ct", 50)] * 4
    record = json.loads(Path("synth/s1/seg_001.json").read_text())
    assert record["weights"] == "autoencoder_step400"

    # Neither the order nor the other masks matter.
    write("masks/a.nii")
    Path("list.txt").write_text("masks/s2/seg.nii.gz\nmasks/a.nii\n")
    scans = generate(None, run, masks="list.txt", inference_steps=1, conditions={"age": 50})
    np.testing.assert_array_equal(scans[1][0], voxels("synth/s2/seg_000.nii.gz"))


def test_a_set_holds_no_outer_folder_and_no_embedding_and_yet_a_rerun_knows_them(draw, run, tmp_path, caplog):
    draw("synth", conditions={"report": [0.123456, 0.75]})
    assert caplog.text.count("still a patient's data") == 1
    text = "".join(path.read_text() for path in Path("synth").rglob("*.json"))
    for secret in (tmp_path.name, run.name, "masks", "0.12345"):
        assert secret not in text
    assert json.loads(Path("synth/s1/seg_000.json").read_text())["origin"] == "real_label_map"
    assert b"follows a real label map" in nib.load("synth/s1/seg_000.nii.gz").header["descrip"].item()
    assert len(draw("synth", conditions={"report": [0.123456, 0.75]}, count=2)) == 4
    with pytest.raises(ValueError, match="was drawn with conditions"):
        draw("synth", conditions={"report": [0.123457, 0.75]})


def test_a_set_with_records_of_version_1_is_completed(draw):
    shutil.copytree(WEIGHTS.with_name("samples_v1"), "synth")
    write("old/seg.nii")
    [new] = draw("new", masks="old")
    # The fixture's networks had other random weights.
    ids = {key: json.loads(Path("new/seg_000.json").read_text())[key] for key in ("denoiser_id", "controlnet_id")}
    Path("synth/seg_000.json").write_text(json.dumps(json.loads(Path("synth/seg_000.json").read_text()) | ids))
    before = stamps()
    options = {"masks": "old", "count": 2, "runtime": Runtime(device="cpu", precision="float32")}
    with pytest.raises(ValueError, match="was drawn with conditions"):
        draw("synth", conditions={"age": 50, "report": [0.25, 0.5]}, **options)
    draw("synth", conditions={"age": 50, "report": [0.25, 0.75]}, **options)
    assert before.items() < stamps().items()
    assert listed() == [new.name, "seg_001.nii.gz"]
    assert [record["origin"] for _, record in find_samples(Path("synth"))] == ["real_label_map"] * 2


def test_a_rerun_draws_only_what_is_missing(draw):
    paths = draw("synth")
    expected = voxels(paths[1])
    kept = {path: stamp for path, stamp in stamps().items() if path.parent.name == "s1"}
    # As after a kill between the renaming of a sample's mask and that of its scan.
    paths[1].unlink()
    Path("synth/datalist.json").unlink()
    write("synth/s2/.partial-abcdefgh/seg_000.nii.gz")

    assert len(draw("synth", count=2)) == len(listed()) == 4
    np.testing.assert_array_equal(voxels(paths[1]), expected)
    assert kept.items() <= stamps().items()
    assert len(list(Path("synth/s2").iterdir())) == 8


@pytest.mark.slow
def test_a_real_kill_loses_nothing(draw, run):
    command = f"sample --model {run} --masks masks --count 10 --steps 1 --device cpu --output".split()
    with subprocess.Popen([sys.executable, "-m", "monai_ext", *command, "synth"]) as process:
        while not Path("synth/s1/seg_002.nii.gz").exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    finished = {path: path.stat().st_mtime_ns for path in Path("synth").glob("s?/seg_???.nii.gz")}
    assert 0 < len(finished) < 20

    assert main([*command, "synth"]) == 0
    assert finished.items() <= stamps().items()
    assert len(list(Path("synth").glob("s?/*"))) == 4 * 20
    expected = generate(None, run, masks="masks", count=10, inference_steps=1, runtime=Runtime(device="cpu"))
    for name, scan in zip(listed(), expected, strict=True):
        np.testing.assert_allclose(voxels(Path("synth", name)), scan[0], atol=0.2)


@pytest.mark.slow
def test_a_rerun_that_would_mix_two_sets_is_refused(draw, run):
    draw("synth")
    before = stamps()
    shutil.copytree(run, "other")
    randomised(ControlNetModel.from_denoiser(diffusion_model(), 4)).save_pretrained("other/controlnet")
    for changes, message in [
        ({"seed": 1}, "seed 0, not 1"),
        ({"inference_steps": 2}, "inference_steps 1, not 2"),
        ({"modality": "t1"}, "modality 'ct', not 'mri_t1'"),
        ({"spacing": 2}, "spacing None"),
        ({"conditions": {"age": 40}}, "conditions"),
        ({"controlnet_weights": "other/controlnet"}, "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw("synth", count=2, **changes)
    write("masks/s2/seg.nii.gz", LABELS[::-1])
    with pytest.raises(ValueError, match="another mask than s2/seg has now"):
        draw("synth", count=2)
    assert stamps() == before


@pytest.mark.slow
def test_a_run_whose_denoiser_was_trained_further_takes_the_controlnets_own(draw, run):
    shutil.copytree(run, "further")
    Path("further/diffusion").rename("further/diffusion_step400")
    diffusion_model(seed=1).save_pretrained("further/diffusion")
    found, expected = (generate(WEIGHTS, m, mask="masks/s1/seg.nii.gz", inference_steps=1) for m in ("further", run))
    assert torch.equal(found[0], expected[0])


def test_a_bad_mask_is_named_once_and_the_others_are_done(draw, caplog):
    write("masks/s1/seg.nii.gz", LABELS * np.float32(0.5))
    write("masks/s2/seg.nii.gz", LABELS + 1)
    with pytest.raises(FailedInputsError, match=r"1 of 2 inputs failed:\s+\S+s1.seg\.nii\.gz"):
        draw("synth", count=2)
    assert caplog.text.count("must be whole numbers") == 1
    assert caplog.text.count("never seen the labels [2, 7]") == 1
    assert listed() == ["s2/seg_000.nii.gz", "s2/seg_001.nii.gz"]


@pytest.mark.slow
def test_an_entry_brings_its_own_modality_and_conditions(draw, run):
    np.save("masks/e.npy", [1.0, 0.0])
    Path("masks/list.csv").write_text("Label;Modality;age;report\ns1/seg.nii.gz;T1;35;e.npy\ns2/seg.nii.gz;;NA;\n")
    keys = {"masks": "masks/list.csv", "conditions": {"age": 70}, "inference_steps": 1, "precision": "float32"}
    first, second = run_here("sample", diffusion_weights=run, output_dir="synth", **keys)
    np.testing.assert_array_equal(voxels(second), voxels(draw("plain", conditions={"age": 70})[1]))
    own = draw("own", modality="mri_t1", conditions={"age": 35, "report": [1, 0]})[0]
    np.testing.assert_array_equal(voxels(first), voxels(own))


def test_an_entry_brings_a_condition_whose_name_is_reserved(draw):
    sites = [{"datalist_source": site} for site in ("north", "south")]
    model = diffusion_model(conditions=fit_conditions({"datalist_source": "category"}, sites))
    model.save_pretrained("sites/diffusion")
    ControlNetModel.from_denoiser(model, 4).save_pretrained("sites/controlnet")
    Path("masks/list.csv").write_text("label,source\ns1/seg.nii.gz,south\n")
    sample(WEIGHTS, "sites", "synth", masks="masks/list.csv", inference_steps=1)
    assert json.loads(Path("synth/seg_000.json").read_text())["conditions"] == {"datalist_source": "south"}


@pytest.mark.slow
def test_the_controlnet_sees_the_filled_body_and_the_written_mask_stays_the_users(draw, run, caplog):
    body = np.zeros((16, 16, 8), bool)
    body[3:13, 2:12] = True
    organ = np.zeros(body.shape, np.uint8)
    organ[5:8, 5:7, 2:5] = 6
    write("task/imagesTr/a.nii.gz", np.where(body, 40, -1000).astype(np.int16))
    write("task/labelsTr/a.nii.gz", organ[::-1], nib.affines.from_matvec(np.diag([-1.0, 1, 1]), [15, 0, 0]))
    write("task/labelsTr/alone.nii.gz", organ)
    path, _ = draw("synth", masks="task/labelsTr", fill_body=True)
    assert "alone.nii.gz is listed without a CT" in caplog.text
    np.testing.assert_array_equal(voxels("synth/a_000_mask.nii.gz"), organ[::-1])

    write("filled/a.nii.gz", np.where(body & (organ == 0), 200, organ).astype(np.uint8))
    [expected] = generate(None, run, masks="filled", inference_steps=1)
    assert isinstance(expected, MetaTensor)
    np.testing.assert_array_equal(voxels(path)[::-1], expected[0])


@pytest.mark.slow
def test_an_interrupted_run_lists_what_it_has_drawn(draw, monkeypatch):
    save = Image.Image.save

    def interrupt(picture, path, **options):
        if "s2" in path.parts:
            raise KeyboardInterrupt
        save(picture, path, **options)

    write("masks/s3/seg.nii.gz")
    monkeypatch.setattr(Image.Image, "save", interrupt)
    monkeypatch.setattr("monai_ext.workflows.batch.pipeline.io_threads", lambda: 1)
    with pytest.raises(KeyboardInterrupt):
        draw("synth")
    assert listed() == ["s1/seg_000.nii.gz"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": "masks/s1/seg.nii.gz"}, "Both --mask and --masks"),
        ({"masks": "nowhere"}, "doesn't exist"),
        ({"size": 8}, "Leave the size unset"),
        ({"noise": torch.zeros(1, 4, 2, 2, 2)}, "one `noise` gives one scan"),
        ({"count": 600_000}, "at most 1,000,000"),
        ({"fill_body": True}, "a CT as `image`"),
        ({"conditions": {"agee": 3}}, "Its conditions are: age"),
        ({"output_dir": "masks/synth"}, "would be taken for masks"),
        ({"output_dir": "."}, r"datalist\.json would be overwritten"),
    ],
)
def test_mistakes_are_reported_before_any_work(changes, message, draw):
    Path("datalist.json").write_text('{"training": []}')
    with pytest.raises((ValueError, OSError), match=message):
        draw(**{"output_dir": "synth", **changes})
    assert not list(Path().rglob("*_000*"))


def draw_on_ranks(run, folder, ranks_per_volume):
    runtime = Runtime(num_splits=ranks_per_volume, device="cpu")
    options = {"masks": folder / "masks", "init": folder / "ct.nii", "count": 2, "inference_steps": 2}
    with pytest.raises(FailedInputsError, match="1 of 3"):
        sample(None, run, folder / f"by_{ranks_per_volume}", runtime=runtime, **options)
    return listed(folder / f"by_{ranks_per_volume}")


@pytest.mark.slow
@pytest.mark.dist
def test_several_processes_draw_the_same_set(draw, run, tmp_path):
    write("ct.nii", LABELS * np.float32(100) - 300)
    expected = draw("synth", init="ct.nii", count=2, inference_steps=2)
    Path("masks/bad.nii").touch()
    world = World(2)
    try:
        for ranks_per_volume in (1, 2):
            assert world.run(draw_on_ranks, run, tmp_path, ranks_per_volume) == [listed()] * 2
            for path in expected:
                drawn = voxels(Path(f"by_{ranks_per_volume}", *path.parts[1:]))
                np.testing.assert_allclose(drawn, voxels(path), atol=0.2)
    finally:
        world.stop()
