import csv
import logging

import numpy as np
import pytest

from monai_ext.workflows.scoring import job
from tests.scans import write_json, write_scan
from tests.workflows.scoring import planted
from tests.workflows.scoring.copy_rates import rates
from tests.workflows.scoring.sets import run, texture, write_set


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(job, "save_pictures", lambda *arguments: None)


def rows(folder):
    with (folder / "report/score.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_sample(folder, name, array, **record):
    folder.mkdir(exist_ok=True)
    write_json(folder / f"{name}.json", {"format_version": 1, "monai_ext": "0.3.0", "modality": "ct", **record})
    return str(write_scan(folder / f"{name}.nii.gz", array, np.eye(4)))


def test_every_disguise_is_seen_through_with_fixed_thresholds(tmp_path, caplog):
    real = write_set(tmp_path / "real", map(texture, range(3)))
    random = np.random.default_rng(0)
    ball = np.linalg.norm(np.indices([24] * 3) - 10, axis=0) < 8
    copies = [change(texture(1), random) for change in planted.CHANGES if change is not planted.coarser]
    copies += [np.where(ball, texture(1), -1000), texture(1) / 4 + 128, texture(1) + 1024]
    samples = write_set(tmp_path / "synth", [*copies, texture(5), np.where(ball, texture(6), -1000)])
    result = run(tmp_path)
    assert (result["copies"], result["not_checked"]) == ([*map(str, samples[:-2])], [])
    assert {row["nearest_real"] for row in rows(tmp_path)[:-2]} == {str(real[1])}
    assert result["modalities"]["ct"]["fixed_thresholds"]
    assert "These are fixed thresholds" in caplog.text


@pytest.mark.slow
def test_the_thresholds_come_from_other_patients(tmp_path):
    def thresholds(patients):
        entries = [{"image": str(path), "patient": name} for path, name in zip(real, patients, strict=True)]
        write_json(tmp_path / "real.json", entries)
        own = run(tmp_path, real="real.json")["modalities"]["ct"]
        assert not own["fixed_thresholds"]
        return np.array([own["copy_threshold"], own["aligned_copy_threshold"]])

    size = (20, 20, 20)
    real = write_set(tmp_path / "real", [texture(n // 2, size) + 0.8 * texture(100 + n, size) for n in range(12)])
    write_set(tmp_path / "synth", [texture(50, size)])
    assert (thresholds(range(12)) < 0.7 * thresholds([n // 2 for n in range(12)])).all()


@pytest.mark.slow
def test_the_rates_on_real_ct(tmp_path, real_data):
    found = rates(real_data, "ct", 1, tmp_path)
    assert found.pop("other")[0] == found.pop("other_erased")[0] == 0
    del found["coarser"], found["moved_in_every_way"]
    assert all(copies == total for copies, total in found.values())


@pytest.mark.parametrize("other", ["ct", "ct_contrast"])
def test_a_copy_is_found_among_all_real_scans_of_its_kind(tmp_path, caplog, other):
    real = write_set(tmp_path / "real", map(texture, range(2)))
    (tmp_path / "real.csv").write_text(f"image,modality\n{real[0]},{other}\n{real[1]},ct_contrast\n")
    [sample] = write_set(tmp_path / "synth", [texture(1)])
    result = run(tmp_path, real="real.csv")
    assert result["copies"] == [str(sample)]
    assert (result["kid"] is None) == ("look real? This was not checked" in caplog.text) == (other != "ct")


def test_a_record_of_inpainting_makes_a_copy_even_outside_the_folders_datalist(tmp_path, caplog):
    write_set(tmp_path / "real", [texture(0)])
    write_sample(tmp_path / "synth", "a", texture(1))
    write_json(tmp_path / "synth/datalist.json", {"monai_ext": "0.3.0", "training": [{"image": "a.nii.gz"}]})
    inpainted = write_sample(tmp_path / "synth", "b", texture(2), inpaint="region.nii", init="scan.nii")
    assert run(tmp_path)["copies"] == [inpainted]
    assert "kept a real scan's voxels" in caplog.text


def test_what_was_not_checked_is_never_called_no_copy(tmp_path, caplog):
    write_set(tmp_path / "real", [texture(0)])
    speck = np.pad(texture(0)[10:14, 10:14, 10:14], 10, constant_values=-1000)
    too_little = [write_sample(tmp_path / "synth", "a", speck), write_sample(tmp_path / "synth", "b", 0 * speck - 1000)]
    earlier = write_sample(tmp_path / "synth", "b_earlier1", texture(0))
    result = run(tmp_path)
    assert (result["copies"], result["not_checked"]) == ([], [*too_little, earlier])
    assert result["modalities"]["ct"]["scans"] == [2, 1]
    assert [row["copy"] for row in rows(tmp_path)] == ["not checked"] * 2
    assert "Do they copy a patient? This was not checked for 2 of 2" in caplog.text
    assert "no copy" not in caplog.text.lower()
