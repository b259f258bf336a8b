import csv
import json
import logging
import sys
import weakref
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter, zoom

from monai_ext.cli import main
from monai_ext.data import Preprocessing
from monai_ext.workflows import FailedInputsError, score
from monai_ext.workflows.scoring import job
from monai_ext.workflows.scoring.alignment import AlignedSearch
from monai_ext.workflows.scoring.fingerprints import Match
from monai_ext.workflows.scoring.realism import Figures, Realism
from tests.scans import write_json, write_scan
from tests.workflows.scoring.sets import real_cubes, run, sharpness, texture, write_set

FIGURES = ("fid", "kid", "precision", "recall")


@pytest.fixture(autouse=True)
def pictures_only_where_they_are_tested(request, monkeypatch):
    """Drawing them takes longer than scoring these small scans."""
    if "pictures" not in request.node.name:
        monkeypatch.setattr(job, "save_pictures", lambda *arguments: None)


def figures(result):
    return [result[name] for name in FIGURES]


def table(folder):
    with (folder / "report/score.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_verdict_grades_the_size_of_the_difference(tmp_path, caplog, monkeypatch):
    def graded(name, arrays):
        write_set(tmp_path / name, arrays)
        result = run(tmp_path, name)
        return result, result["modalities"]["ct"]

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(AlignedSearch, "__call__", lambda *arguments: Match(0, (), 1.0))  # It takes most of the time.
    write_set(tmp_path / "real", map(texture, range(10)))
    fresh, own = graded("fresh", map(texture, range(10, 20)))
    assert (own["difference"], "differ by no more than chance" in caplog.text) == ("none", True)
    blurred, own = graded("blurred", [gaussian_filter(texture(seed), 1.5) for seed in range(10, 20)])
    assert (own["difference"], "No: they differ from the real scans" in caplog.text) == ("large", True)
    assert fresh["fid"] < blurred["fid"] / 10
    assert abs(fresh["kid"]) < blurred["kid"] / 10
    assert min(fresh["precision"], fresh["recall"]) > 0.8 > 0.2 > max(blurred["precision"], blurred["recall"])
    assert fresh["baseline"] == blurred["baseline"]
    assert (blurred["too_few_scans"], own["baseline"]["scans"]) == (False, [5, 5])
    assert json.loads((tmp_path / "report/score.json").read_text()) == blurred

    _, own = graded("as_the_yardstick", [gaussian_filter(texture(seed), 1) for seed in range(10, 20)])
    assert own["kid"] == pytest.approx(own["kid_of_blurred"], rel=0.15)


@pytest.mark.parametrize(
    ("kid", "scatter", "p_value", "grade"),
    [
        (9, 50, 0.2, "none"),
        (9, 50, 0.001, "slight"),
        (9, 5, 0.001, "clear"),
        (30, 50, 0.001, "clear"),
        (60, 50, 0, "large"),
    ],
)
def test_a_significant_difference_is_graded_by_both_yardsticks(kid, scatter, p_value, grade):
    realism = Realism.__new__(Realism)
    realism.figures = Figures({"kid": kid, "scatter": scatter, "p_value": p_value}, (500, 500))
    realism.blurred = Figures({"kid": 40}, (10, 500))
    assert realism.grade == grade


def test_held_out_scans_give_the_baseline_and_can_be_copied_too(tmp_path):
    training = write_set(tmp_path / "real", map(texture, range(3)))
    held_out = write_set(tmp_path / "held_out", map(texture, range(3, 5)))
    samples = write_set(tmp_path / "synth", map(texture, range(3, 5)))
    write_json(tmp_path / "list.json", {"training": [*map(str, training)], "validation": [*map(str, held_out)]})
    result = run(tmp_path, real="list.json")
    assert figures(result["baseline"]) == figures(result)
    assert result["modalities"]["ct"]["fid_at_equal_size"] == pytest.approx(
        dict.fromkeys(["samples", "real"], result["fid"])
    )
    assert result["copies"] == [*map(str, samples)]


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_scans_are_pointed_out_and_still_scored(tmp_path, caplog, count):
    caplog.set_level(logging.INFO)
    write_set(tmp_path / "real", map(texture, range(count)))
    samples = write_set(tmp_path / "synth", [texture(0), texture(7)][:count])
    result = run(tmp_path)
    assert "too few scans to tell" in caplog.text
    assert np.isfinite(figures(result)).all()
    assert (result["too_few_scans"], result["baseline"]["fid"] is None) == (True, count == 1)
    assert result["copies"] == [str(samples[0])]


def test_orientation_spacing_and_empty_slices_do_not_count(tmp_path):
    write_set(tmp_path / "real", map(texture, range(2)))
    arrays = [gaussian_filter(texture(seed), 1) for seed in (5, 6)]
    write_set(tmp_path / "synth", arrays)
    expected = run(tmp_path)
    sagittal = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    padded = [np.pad(array, [(0, 9), (3, 0), (20, 30)], constant_values=-1000) for array in arrays]
    write_set(tmp_path / "synth", [array.transpose(1, 2, 0)[::-1] for array in padded], sagittal)
    assert figures(run(tmp_path)) == pytest.approx(figures(expected), rel=1e-3)
    write_set(
        tmp_path / "synth",
        [zoom(a, (2, 1, 2), grid_mode=True, mode="reflect") for a in arrays],
        np.diag([0.5, 1, 0.5, 1]),
    )
    assert run(tmp_path)["fid"] == pytest.approx(expected["fid"], rel=0.1)
    write_set(tmp_path / "synth", arrays, np.diag([2, 2, 2, 1]))
    assert run(tmp_path)["fid"] > 1.5 * expected["fid"]


def test_the_slices_show_the_field_that_both_sets_cover_without_a_rim(tmp_path):
    def note(images):
        seen.append(images[:, 0])
        return sharpness(images)

    seen = []
    write_set(tmp_path / "real", [np.pad(texture(0, (12, 12, 12)).clip(-300), 6, mode="reflect")])
    write_set(tmp_path / "synth", [texture(1, (6, 6, 6)).clip(-300)], np.diag([2, 2, 2, 1]))
    run(tmp_path, features=note)
    assert torch.cat(seen[1:]).min() == pytest.approx(0.35, abs=0.02)


@pytest.mark.slow
def test_copies_of_real_cubes_are_found_and_cubes_of_other_scans_are_not(tmp_path, real_data):
    cubes = [*real_cubes(real_data, "abdomen_pelvis_3mm")[::2], *real_cubes(real_data, "shoulder")[::2]]
    real = write_set(tmp_path / "real", cubes)
    noise = np.random.default_rng(0).normal(0, 50, cubes[0].shape)
    changes = [
        lambda cube: cube,
        lambda cube: cube[::-1, :, ::-1] + noise,
        lambda cube: gaussian_filter(cube, 1.5),
        lambda cube: np.pad(cube, [(0, 7), (0, 0), (0, 32)], constant_values=-1000),
        lambda cube: zoom(cube, (1.5, 1.5, 0.75), order=1, grid_mode=True, mode="reflect"),
    ]
    copies = [changes[index % len(changes)](cube) for index, cube in enumerate(cubes)]
    others = [*real_cubes(real_data, "chest_1p5mm")[::2], *real_cubes(real_data, "lumbar_spine_pir")]
    samples = write_set(tmp_path / "synth", [*copies, *others])
    assert run(tmp_path, slices=2)["copies"] == [str(path) for path in samples[: len(copies)]]
    rows = table(tmp_path)
    assert [row["nearest_real"] for row in rows[: len(real)]] == [*map(str, real)]
    assert [row["flip"] for row in rows[:3]] == ["", "xz", ""]


def write_sample(folder, name, array, labels, modality="ct"):
    """The files of a sample, as every release has written them."""
    write_scan(folder / f"{name}_mask.nii.gz", labels, np.eye(4))
    (folder / f"{name}.png").touch()
    write_json(folder / f"{name}.json", {"format_version": 1, "monai_ext": "0.2.0", "modality": modality})
    return write_scan(folder / f"{name}.nii.gz", array, np.eye(4))


def test_a_folder_of_samples_is_read_with_its_masks_and_gets_pictures(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    labels = np.zeros((24, 24, 24), np.uint8)
    labels[2:9, 3:12, 4:20] = 1
    labels[14:22, 5:9, 2:7] = 200

    def scan(seed, first, second):
        return np.select([labels == 1, labels == 200], [first, second], texture(seed)).astype(np.float32)

    for number, values in enumerate([(40, 600), (57, 700)]):
        write_scan(tmp_path / f"real/imagesTr/{number}.nii", scan(number, *values), np.eye(4))
        turned = nib.Nifti1Image(labels, np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, 1]])
        write_scan(tmp_path / f"real/labelsTr/{number}.nii", np.asarray(turned.dataobj), turned.affine)
    names = ["=a_mask_000", "s1/seg_000", "s1/seg_001"]
    paths = [write_sample(tmp_path / "synth", n, scan(5 + i, 50 + 5 * i, -100), labels) for i, n in enumerate(names)]

    result = run(tmp_path, modality=None)
    assert result["modalities"]["ct"]["labels"] == {
        "1": {"median": 55, "real_range": [40, 57], "samples": 3, "samples_within": 2, "real": 2},
        "200": {"median": -100, "real_range": [600, 700], "samples": 3, "samples_within": 0, "real": 2},
    }
    assert "label 200: -100 HU, outside 600 to 700" in caplog.text
    rows = [(row["sample"], row["median_label_1"]) for row in table(tmp_path)]
    assert rows == list(zip(map(str, paths), ["50", "55", "60"], strict=True))
    pictures = {path.name for path in (tmp_path / "report").glob("*.png")}
    assert pictures == {"ct_examples.png", "ct_closest.png", "ct_labels.png"}


def test_each_modality_has_its_own_figures_and_the_top_level_has_their_mean(tmp_path):
    def contrasts(seed):
        return [texture(seed), gaussian_filter(texture(seed + 50), 1) + 900]

    for name, seeds in {"real": (0, 1, 2), "synth": (3, 4)}.items():
        write_set(tmp_path / name, [np.stack(contrasts(seed), axis=-1) for seed in seeds])
        for index, modality in enumerate(("ct", "mri_t1")):
            write_set(tmp_path / modality / name, [contrasts(seed)[index] for seed in seeds])
    alone = {modality: run(tmp_path / modality, modality=modality) for modality in ("ct", "mri_t1")}
    both = run(tmp_path, modality="ct,t1")
    for modality, result in alone.items():
        assert figures(both["modalities"][modality]) == pytest.approx(figures(result))
    assert figures(both) == pytest.approx(np.mean([figures(result) for result in alone.values()], axis=0))
    assert both["baseline"]["fid"] == pytest.approx(np.mean([each["baseline"]["fid"] for each in alone.values()]))
    assert len(table(tmp_path)) == 4


def test_files_that_cannot_be_used_are_named_and_the_others_are_scored(tmp_path):
    _, empty = write_set(tmp_path / "real", [texture(0), np.full((8, 8, 8), -1000.0)])
    (tmp_path / "real/broken.nii").write_text("no scan")
    [good] = write_set(tmp_path / "synth", [texture(3)])
    other = write_sample(tmp_path / "synth", "mr", texture(4), np.zeros((24, 24, 24), np.uint8), "mri_t1")
    with pytest.raises(FailedInputsError) as error:
        run(tmp_path)
    failed = error.value.report.failed
    assert failed.keys() == {str(tmp_path / "real/broken.nii"), str(empty), str(other)}
    assert "is empty" in failed[str(empty)]
    assert "is mri_t1, but the other set has no such scan" in failed[str(other)]
    result = json.loads((tmp_path / "report/score.json").read_text())
    assert (result["failed"], result["not_checked"]) == (failed, [str(other)])
    assert [row["sample"] for row in table(tmp_path)] == [str(good)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modality": None}, "modality of the samples is missing"),
        ({"real": "mr.csv"}, "The samples are ct, but the real scans are mri_t1"),
        ({"real": "."}, "both a sample and a real scan"),
        ({"real": "report/score.csv"}, r"would overwrite .*score\.csv"),
        ({"real": "missing.nii"}, "missing.nii doesn't exist"),
        ({"segmenter_steps": -1}, "segmenter_steps is -1"),
        ({"slices": 1}, "slices is 1, .* at least 2"),
        ({"slices": 257}, "at most 256"),
        ({"features": lambda images: images.mean()}, r"for 2 images it gave a tensor of shape \[\]"),
        ({"features": lambda images: sharpness(images) / 0}, "8 that aren't finite"),
    ],
)
def test_refusals(tmp_path, options, message):
    write_set(tmp_path / "real", [texture(0)])
    write_set(tmp_path / "synth", [texture(1)])
    (tmp_path / "mr.csv").write_text("image,modality\nreal/00.nii,T1\n")
    (tmp_path / "report").mkdir()
    if "report" in options.get("real", ""):
        (tmp_path / "report/score.csv").write_text("image\n../real/00.nii\n")
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **options)
    assert not (tmp_path / "report/score.json").exists()


def test_a_table_of_the_users_is_kept_although_results_lie_beside_it(tmp_path):
    write_set(tmp_path / "real", [texture(0)])
    write_set(tmp_path / "synth", [texture(1)])
    assert run(tmp_path) == run(tmp_path)
    (tmp_path / "report/score.csv").write_text("sample,rating\n00.nii,good\n")
    with pytest.raises(ValueError, match=r"would overwrite .*score\.csv"):
        run(tmp_path)
    assert table(tmp_path) == [{"sample": "00.nii", "rating": "good"}]


def test_without_the_extra_the_command_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    write_set(Path("real"), [texture(0)])
    write_set(Path("synth"), [texture(1)])
    assert main(["score", "synth", "--real", "real", "--output", "report", "--modality", "ct"]) == 2
    assert "[score] of this package. Run `pip install transformers`" in capsys.readouterr().err
    assert not Path("report").exists()


def test_one_scan_is_in_memory_at_a_time(tmp_path, monkeypatch):
    def read_and_watch(self, scan, strict):
        assert not any(earlier() is not None for earlier in images)
        image, geometry = read(self, scan, strict)
        images.append(weakref.ref(image.untyped_storage()))
        return image, geometry

    images = []
    read = Preprocessing.__call__
    monkeypatch.setattr(Preprocessing, "__call__", read_and_watch)
    write_set(tmp_path / "real", map(texture, range(2)))
    write_set(tmp_path / "synth", map(texture, range(2, 4)))
    run(tmp_path)
    assert len(images) >= 4


def test_the_pictures_show_a_flipped_copy_as_its_source(tmp_path):
    write_set(tmp_path / "real", map(texture, range(2)))
    write_set(tmp_path / "synth", [texture(1)[:, ::-1]])
    run(tmp_path)
    left, right = np.split(np.asarray(Image.open(tmp_path / "report/ct_closest.png"), float)[60:], 2, axis=1)
    assert left.std() > 20
    assert np.abs(left - right).max() <= 1


def test_the_features_are_computed_on_the_gpu(tmp_path, cuda):
    devices = set()
    real = write_set(tmp_path / "real", map(texture, range(2)))
    samples = write_set(tmp_path / "synth", map(texture, range(2, 4)))
    expected = run(tmp_path, device="cpu")
    features = lambda images: devices.add(images.device) or sharpness(images)  # noqa: E731
    result = score(samples, real, tmp_path / "report", modality="ct", features=features, slices=4)
    assert devices == {torch.device(cuda)}
    assert figures(result) == pytest.approx(figures(expected), rel=1e-3)
