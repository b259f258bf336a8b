"""Held-out scans stay held out, and label maps aren't taken for scans."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_ext.data import LatentCache, LatentDataset, OnTheFlyDataset
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.label_lists import find_label_maps
from monai_ext.data.io.stray_labels import is_label_map
from monai_ext.workflows import export_cache, list_training_scans
from tests.encoding import cached, encode
from tests.scans import touch, voxels, write_json, write_scan, write_scans


@pytest.mark.parametrize("key", ["section", "Section", "split", "SPLIT "])
def test_an_entrys_own_section_is_obeyed(key, tmp_path):
    values = {"a": "Train", "b": "VAL", "c": " test", "d": ""}
    entries = [{"image": f"{name}.nii", key: value} for name, value in values.items()]
    write_json(tmp_path / "plain.json", entries)
    write_json(tmp_path / "sections.json", {"training": entries})
    (tmp_path / "list.csv").write_text(f"image,{key}\n" + "".join(f"{n}.nii,{value}\n" for n, value in values.items()))
    for name in ("list.csv", "plain.json", "sections.json"):
        scans = find_scans(tmp_path / name)
        assert [scan.sections for scan in scans] == [("training",), ("validation",), ("test",), ("training",)]
    assert scans[1].fields == {key: "VAL"}


def test_a_split_of_numbers_is_no_section(tmp_path, caplog):
    (tmp_path / "list.csv").write_text("image,split\na.nii,0\nb.nii,1\n")
    write_json(tmp_path / "list.json", [{"image": "a.nii", "split": 0}, {"image": "b.nii", "split": "1"}])
    for name in ("list.csv", "list.json"):
        assert [scan.sections for scan in find_scans(tmp_path / name)] == [("training",)] * 2
    assert not caplog.text


def test_a_held_out_section_wins_over_an_entrys_word(tmp_path, caplog):
    (scan,) = find_scans(write_json(tmp_path / "list.json", {"val": [{"image": "a.nii", "split": "train"}]}))
    assert scan.sections == ("validation",)
    assert "They stay held out" in caplog.text


@pytest.mark.parametrize(("split", "section"), [("Test", "test"), ("val", "validation"), ("fold_1", "training")])
def test_a_held_out_split_wins_over_a_section_for_training(split, section, tmp_path, caplog):
    (tmp_path / "list.csv").write_text(f"image,Section,split\na.nii,train,{split}\n")
    write_json(tmp_path / "list.json", [{"image": "a.nii", "section": "train", "split": split}])
    for name in ("list.csv", "list.json"):
        caplog.clear()
        assert [scan.sections for scan in find_scans(tmp_path / name)] == [(section,)]
        assert ("They stay held out" in caplog.text) == (section != "training")


def test_a_misspelt_section_is_named_once(tmp_path, caplog):
    (tmp_path / "list.csv").write_text("image,Split,Label\na.nii,validaton,m.nii\nb.nii,validaton,\n")
    a, _ = find_scans(tmp_path / "list.csv")
    assert (a.sections, a.fields) == (("validaton",), {"Split": "validaton", "Label": "m.nii", "label": "m.nii"})
    (message,) = caplog.messages
    assert '"validaton" is unknown' in message
    assert 'Did you mean "validation"?' in message


def test_encoding_again_mends_the_sections_of_a_cache(tmp_path, caplog):
    write_scans(tmp_path, 2)
    (tmp_path / "list.csv").write_text("image,split\nscan_0.nii.gz,train\nscan_1.nii.gz,test\n")
    encode(tmp_path / "list.csv", tmp_path)
    cache = WritableCache(tmp_path / "cache")
    entry, mu, sigma = cache.read(cache.files()[1])
    cache.write(replace(entry, scan=replace(entry.scan, sections=("training",))), mu, sigma)
    assert len(LatentDataset(cache, section="training")) == 2
    assert "run `monai-ext encode` again" in caplog.text

    assert encode(tmp_path / "list.csv", tmp_path) == ["unchanged", "updated"]
    (item,) = LatentDataset(cache, sample=False, scale=False, section="test")
    assert torch.equal(item["image"], mu)


def described(inputs, modality):
    scans = find_scans(inputs, modality)
    return [([path.name for path in scan.paths], *scan.sections, scan.fields.get("label")) for scan in scans]


def test_the_decathlons_folders_pair_scans_with_label_maps(tmp_path):
    touch(tmp_path, "imagesTr/a.nii.gz", "imagesTr/._a.nii.gz", "imagesTr/b.nii.gz", "imagesTs/c.nii.gz")
    touch(tmp_path, "labelsTr/a.nii.gz", "labelsTr/orphan.nii.gz", "LabelsTs/c.nrrd")
    expected = [
        (["a.nii.gz"], "training", "labelsTr/a.nii.gz"),
        (["b.nii.gz"], "training", None),
        (["c.nii.gz"], "test", "LabelsTs/c.nrrd"),
    ]
    assert described(tmp_path, "ct") == described(list(tmp_path.iterdir()), "ct") == expected
    assert described(tmp_path / "imagesTr", "ct") == expected[:2]
    assert [scan.name() for scan in find_scans(tmp_path / "labelsTr")] == ["a", "orphan"]


def test_nnunets_numbered_files_are_contrasts_if_each_has_a_modality(tmp_path, caplog):
    touch(tmp_path, *(f"imagesTr/{name}.nii" for name in ("a_0000", "a_0001", "b_0001")), "labelsTr/a.nii")
    assert described(tmp_path, "t1,t2") == [
        (["a_0000.nii", "a_0001.nii"], "training", "labelsTr/a.nii"),
        (["b_0000.nii", "b_0001.nii"], "training", None),
    ]
    assert [label for *_, label in described(tmp_path, "mr")] == ["labelsTr/a.nii", "labelsTr/a.nii", None]
    assert "give a modality for each" in caplog.text


def test_four_digits_may_number_the_cases(tmp_path):
    touch(tmp_path, *(f"{kind}Va/case_000{number}.nii" for kind in ("images", "labels") for number in (0, 1)))
    expected = [([f"case_000{number}.nii"], "validation", f"labelsVa/case_000{number}.nii") for number in (0, 1)]
    assert described(tmp_path, "t1,t2") == expected


def test_encoding_again_removes_label_maps_that_were_cached_as_scans(tmp_path):
    write_scan(tmp_path / "task/imagesTr/a.nii")
    write_scan(tmp_path / "task/imagesTs/b.nii", seed=1)
    label_map = write_scan(tmp_path / "task/labelsTr/a.nii", voxels(seed=2))
    encode(label_map, tmp_path)
    assert encode(tmp_path / "task", tmp_path) == ["encoded"] * 2
    assert [item["id"] for item in cached(tmp_path)] == ["imagesTr/a.nii", "imagesTs/b.nii"]

    shutil.copytree(label_map.parent, tmp_path / "task/labelsTs")
    (tmp_path / "task/labelsTs/a.nii").rename(tmp_path / "task/labelsTs/b.nii")
    assert encode(tmp_path / "task", tmp_path) == ["unchanged", "updated"]
    assert [item["label"] for item in cached(tmp_path)] == ["labelsTr/a.nii", "labelsTs/b.nii"]
    assert len(LatentCache(tmp_path / "cache")) == 2


@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), ("Images", "MASKS"), ("image", "mask")])
def test_label_maps_beside_the_images_become_their_labels(images, labels, tmp_path):
    touch(tmp_path, f"{images}/Case1.nii.gz", f"{images}/site/b.nii", f"{images}/c.nii")
    touch(tmp_path, f"{labels}/case1.NII", f"{labels}/site/b.nrrd", f"{labels}/orphan.nii")
    expected = [
        (["Case1.nii.gz"], "training", f"{labels}/case1.NII"),
        (["c.nii"], "training", None),
        (["b.nii"], "training", f"{labels}/site/b.nrrd"),
    ]
    assert described(tmp_path, "ct") == described(tmp_path / images, "ct") == expected
    found = {each.name: [path.name for path in each.images] for each in find_label_maps(tmp_path)}
    assert found == {"case1": ["Case1.nii.gz"], "orphan": [], "site/b": ["b.nii"]}


def test_folders_below_the_input_name_sections(tmp_path):
    root = tmp_path / "test"
    touch(root, "Train/a.nii", "val/images/b.nii", "val/labels/b.nii", "TESTING/deep/c.nii", "other/d.nii")
    expected = {"a": ("training",), "b": ("validation",), "c": ("test",), "d": ("training",)}
    for inputs in (root, list(root.iterdir())):
        assert {scan.path.stem: scan.sections for scan in find_scans(inputs)} == expected
    assert find_scans(root / "TESTING")[0].sections == ("training",)
    assert find_scans(write_json(root / "list.json", ["val/images/b.nii"]))[0].sections == ("training",)


def test_a_label_map_is_held_out_as_its_scan_would_be(tmp_path):
    def sections(*inputs):
        return [(each.path.stem, each.section) for each in find_label_maps([tmp_path / name for name in inputs])]

    touch(tmp_path, "task/labelsTr/a.nii", "task/labelsTs/site/b.nii", "task/labelsVa/c.nii")
    assert sections("task") == [("a", "training"), ("b", "test"), ("c", "validation")]
    touch(tmp_path, "test/train/a.nii", "test/val/b.nii")
    expected = [("a", "training"), ("b", "validation")]
    assert sections("test") == sections("test/train", "test/val/b.nii") == expected
    touch(tmp_path, "split/Test/images/a.nii", "split/Test/labels/a.nii")
    assert sections("split") == [("a", "test")]
    write_json(tmp_path / "list.json", {"train": ["a.nii", "b.nii"], "val": ["b.nii"]})
    assert sections("list.json") == expected


def test_a_folder_of_samples_is_read_by_its_datalist(tmp_path):
    touch(tmp_path, "drawn/a_000.nii.gz", "drawn/a_000_mask.nii.gz", "drawn/a_000_earlier1.nii.gz", "real/b.nii")
    entry = {"image": "a_000.nii.gz", "label": "a_000_mask.nii.gz", "modality": "mri_t1"}
    write_json(tmp_path / "drawn/datalist.json", {"monai_ext": "1", "training": [entry]})
    write_json(tmp_path / "real/datalist.json", {"training": []})
    drawn, real = find_scans(tmp_path, "ct")
    assert (drawn.name(), drawn.modality, drawn.fields) == ("drawn/a_000", "mri_t1", {"label": entry["label"]})
    assert (real.name(), real.modality) == ("real/b", "ct")
    assert [each.name for each in find_label_maps(tmp_path / "drawn")] == ["a_000_mask"]


def test_a_run_among_its_scans_never_reads_its_own_samples(tmp_path):
    touch(tmp_path, "a.nii", "run/checkpoints/diffusion.pt", "run/samples/b.nii", "run/scans/c.nii")
    write_json(tmp_path / "run/samples/datalist.json", {"monai_ext": "1", "training": [{"image": "b.nii"}]})
    for folder, expected in ((".", ["a", "c"]), ("run", ["c"]), ("run/samples", ["b"])):
        assert [scan.path.stem for scan in find_scans(tmp_path / folder)] == expected


def test_a_patient_on_both_sides_is_refused(tmp_path):
    rows = (
        "image,split,Patient\na.nii,train,P1\nb.nii,train,p1\nc.nii,val,P2\nd.nii,test,P2\ne.nii,train,\nf.nii,val,\n"
    )
    (tmp_path / "list.csv").write_text(rows)
    assert len({scan.patient for scan in find_scans(tmp_path / "list.csv")}) == 4
    (tmp_path / "list.csv").write_text(rows + "g.nii,test,P1\n")
    with pytest.raises(ValueError, match=r"'p1' is on both sides.*a\.nii.*g\.nii is in test"):
        find_scans(tmp_path / "list.csv")


ORGANS = np.arange(120, dtype=np.uint8).reshape(12, 10, 1).repeat(6, 0).repeat(6, 1).repeat(3, 2)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (voxels() % 3, True),
        ((voxels() > 0) * np.float32(255), True),
        (ORGANS, True),
        (voxels() % 100, False),
        (voxels() % 3 - 1, False),
        (voxels() % 3 / 2, False),
        (voxels() % 3 * 300, False),
    ],
    ids=["few", "binary", "many organs", "8-bit scan", "negative", "fractions", "large"],
)
def test_a_label_map_is_known_by_its_values(array, expected, tmp_path, caplog):
    assert is_label_map(find_scans(write_scan(tmp_path / "a.nii", array))[0]) == expected
    assert ("a.nii is a label map" in caplog.text) == expected


@pytest.mark.slow
def test_no_real_scan_is_taken_for_a_label_map_but_each_real_label_map_is(real_data):
    scans = find_scans([real_data / "volumes", real_data / "hippocampus", real_data / "formats"])
    assert [scan.path.name for scan in scans if is_label_map(scan)] == ["int64.nii.gz"]
    assert all(map(is_label_map, find_scans(real_data / "hippocampus/labels")))


def test_a_label_map_among_the_scans_is_never_learnt_from(tmp_path):
    scan, label_map = write_scan(tmp_path / "in/a.nii"), write_scan(tmp_path / "in/a_seg.nii", voxels() % 3)
    assert encode(scan.parent, tmp_path) == ["encoded", "passed over"]
    assert [item["id"] for item in cached(tmp_path)] == ["a.nii"]
    assert [each.path for each in list_training_scans(scan.parent, "ct")] == [scan]
    on_the_fly = OnTheFlyDataset(scan.parent, lambda image: (image, image), modality="ct", scale=False)
    assert [item["id"] for item in on_the_fly] == ["a.nii"]
    with pytest.raises(ValueError, match=r"only label maps.*a_seg\.nii"):
        encode(label_map, tmp_path)


def ids(folder, section):
    return [Path(item["source"]).stem for item in LatentDataset(folder / "cache", section=section)]


@pytest.mark.parametrize("moves", [False, True])
def test_a_scan_taken_off_its_datalist_is_not_trained_on_until_it_is_back(moves, tmp_path):
    project = tmp_path / "project"
    for seed, name in enumerate(["project/a.nii", "project/b.nii", "second/c.nii"]):
        write_scan(tmp_path / name, seed=seed)
    encode(write_json(project / "list.json", ["a.nii", "b.nii"]), tmp_path, flips=["x"])
    encode(tmp_path / "second", tmp_path)
    if moves:
        project = project.rename(tmp_path / "renamed")
    encode(write_json(project / "list.json", ["a.nii"]), tmp_path)
    assert ids(tmp_path, "training") == ids(tmp_path, None) == ["a", "a", "c"]
    assert LatentDataset(tmp_path / "cache").scale_factor == pytest.approx(LatentCache(tmp_path / "cache").scale_factor)
    assert len(export_cache(tmp_path / "cache", tmp_path / "out").done) == 3
    assert encode(write_json(project / "list.json", ["a.nii", "b.nii"]), tmp_path) == ["unchanged", "updated"]
    assert ids(tmp_path, "training") == ["a", "a", "b", "b", "c"]


def test_a_second_input_does_not_bring_a_held_out_scan_into_training(tmp_path):
    for seed, name in enumerate(["train/a.nii", "test/b.nii", "train/c.nii"]):
        write_scan(tmp_path / "data" / name, seed=seed)
    encode(tmp_path / "data", tmp_path)
    encode(tmp_path / "data/test", tmp_path)
    held_out = write_json(tmp_path / "one.json", {"val": ["data/train/c.nii"]})
    encode(held_out, tmp_path)
    encode(write_json(tmp_path / "two.json", ["data/train/c.nii"]), tmp_path)
    assert [ids(tmp_path, name) for name in ("training", "validation", "test")] == [["a"], ["c"], ["b"]]
    held_out.unlink()
    encode(tmp_path / "two.json", tmp_path)
    assert ids(tmp_path, "training") == ["a", "c"]


def test_a_patient_is_refused_on_the_other_side_of_a_second_input(tmp_path):
    a, b = ({"image": path.name, "patient": 7} for path in write_scans(tmp_path, 2))
    encode(write_json(tmp_path / "one.json", {"test": [a]}), tmp_path)
    with pytest.raises(ValueError, match="'7' is on both sides"):
        encode(write_json(tmp_path / "two.json", [b]), tmp_path)
    assert len(cached(tmp_path)) == 1


def test_a_scan_on_both_sides_of_an_old_cache_is_held_out(tmp_path):
    encode([write_scan(tmp_path / "a.nii"), write_scan(tmp_path / "b.nii", seed=1)], tmp_path)
    cache = WritableCache(tmp_path / "cache")
    entry, mu, sigma = cache.read(cache.files()[1])
    cache.write(replace(entry, scan=replace(entry.scan, sections=("training", "validation"))), mu, sigma)
    assert (ids(tmp_path, "training"), ids(tmp_path, "validation")) == (["a"], ["b"])
