import json
import unicodedata

import pytest

from monai_ext.data.io.discovery import find_scans
from monai_ext.data.modality import parse_modality
from tests.scans import touch, write_json


def test_a_folder_is_searched_at_any_depth_for_scans_alone(tmp_path):
    touch(tmp_path, "a/scan.nii.gz", "b/deep/scan.NII", "p.hdr", "p.img", "é 1.2.mha")
    touch(tmp_path, "a/scan.json", ".DS_Store", "a/._scan.nii.gz", "__MACOSX/a.nii", ".git/a.nii", "README")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert [scan.name() for scan in find_scans(tmp_path)] == ["a/scan", "b/deep/scan", "p", "é 1.2"]


def test_names_are_relative_to_the_common_folder_and_no_scan_comes_twice(tmp_path, monkeypatch):
    touch(tmp_path, "site/a/scan.nii", "site/b/scan.nii")
    monkeypatch.chdir(tmp_path / "site")
    assert [scan.name() for scan in find_scans(["a", "a/../b/scan.nii", tmp_path / "site/b"])] == ["a/scan", "b/scan"]
    assert [scan.name() for scan in find_scans("a/scan.nii")] == ["scan"]


@pytest.mark.parametrize(("name", "message"), [(".", "no scans in"), ("typo", "doesn't exist"), ("a.json", "exist")])
def test_inputs_without_scans_are_refused(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        find_scans(tmp_path / name)


def test_a_scan_that_links_lead_to_is_taken_once_by_its_own_name(tmp_path):
    touch(tmp_path, "data/v2/a.nii", "data/v2/series/1.dcm", "elsewhere/b.nii", "blob")
    for link, target in {
        "latest": "v2",
        "w": "v2/series",
        "best.nii": "v2/a.nii",
        "site": "../elsewhere",
        "site_again": "../elsewhere",
        "one.nii": "../blob",
        "two.nii": "../blob",
    }.items():
        (tmp_path / "data" / link).symlink_to(target)
    assert [scan.name() for scan in find_scans(tmp_path / "data")] == ["one", "site/b", "two", "v2/a", "v2/series"]
    (scan,) = find_scans(write_json(tmp_path / "data/list.json", {"train": ["latest/a.nii"], "val": ["v2/a.nii"]}))
    assert (scan.name(), scan.sections) == ("v2/a", ("validation",))


def test_a_scan_in_several_datalists_remembers_them_all(tmp_path):
    one, two = (write_json(tmp_path / name, ["a.nii", "a.nii"]) for name in ("1.json", "2.json"))
    (scan,) = find_scans([one, two])
    assert (scan.datalist, scan.other_datalists) == (one, ((two, tmp_path),))


def test_the_decathlon_form(tmp_path):
    document = {
        "name": "Spleen",
        "modality": {"0": "CT"},
        "labels": {"0": "background"},
        "tags": ["abdomen"],
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
        "test": ["./imagesTs/b.nii.gz"],
    }
    scans = find_scans(write_json(tmp_path / "dataset.json", document))
    assert [(scan.path, scan.checked_modality(), scan.sections, scan.fields) for scan in scans] == [
        (tmp_path / "imagesTr/a.nii.gz", "ct", ("training",), {"label": "./labelsTr/a.nii.gz"}),
        (tmp_path / "imagesTs/b.nii.gz", "ct", ("test",), {}),
    ]


def test_an_entry_has_its_own_modality_and_is_held_out_if_it_is_on_both_sides(tmp_path):
    document = {"training": [{"image": "a.nii", "modality": "mri_t1", "fold": 0}, "b.nii"], "Val": ["a.nii"]}
    a, b = find_scans([write_json(tmp_path / "list.json", document)], None, dataset_dir=tmp_path / "scans")
    assert (a.path, a.modality, a.fields) == (tmp_path / "scans/a.nii", "mri_t1", {"fold": 0})
    assert (a.sections, b.sections) == (("validation",), ("training",))
    assert [scan.modality for scan in find_scans(tmp_path / "list.json", "ct")] == ["mri_t1", "ct"]


def test_bare_paths_in_an_unknown_section_are_passed_over_with_a_warning(tmp_path, caplog):
    document = {"train": ["a.nii"], "external": [{"image": "b.nii"}], "holdout": ["c.nii"], "tags": ["abdomen"]}
    scans = find_scans(write_json(tmp_path / "list.json", document))
    assert [(scan.name(), scan.sections) for scan in scans] == [("a", ("training",)), ("b", ("external",))]
    passed_over, unknown = caplog.messages
    assert '"holdout" are passed over' in passed_over
    assert '"external" is unknown' in unknown


NAME = "sub/José 1.nii"
ENTRY = {"image": NAME, "modality": "ct"}
SPELLINGS = {
    "plain.json": json.dumps([NAME]).encode(),
    "entries.json": json.dumps([ENTRY]).encode(),
    "bom.json": json.dumps({"training": [ENTRY]}, ensure_ascii=False).encode("utf-8-sig"),
    "powershell.json": json.dumps({"training": [ENTRY]}).encode("utf-16"),
    "CAPITALS.JSON": json.dumps({"Training": [{"Image": NAME, "Modality": "CT"}]}).encode(),
    "backslash.json": json.dumps([".\\sub\\José 1.nii "]).encode(),
    "mac.json": json.dumps([unicodedata.normalize("NFD", NAME)]).encode(),
    "channels.json": json.dumps({"train": [{"image": [NAME]}], "validation": []}).encode(),
    "lines.txt": f'# id, image\r\n\r\n"{NAME}"\r\n'.encode("utf-8-sig"),
    "json.txt": json.dumps([NAME], indent=1).encode(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_datalists_as_people_write_them(name, tmp_path):
    touch(tmp_path, NAME)
    (tmp_path / name).write_bytes(SPELLINGS[name])
    (scan,) = find_scans(tmp_path / name, "ct")
    assert scan.path.samefile(tmp_path / NAME)
    assert (scan.checked_modality(), scan.sections, scan.fields) == ("ct", ("training",), {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[\n'a.nii']", "line 2, column 1"),
        ('{"training": ["a.nii"], "training": ["b.nii"]}', 'key "training" twice'),
        ('[{"image": "a.nii", "image": "b.nii"}]', 'key "image" twice'),
        pytest.param("[" * 100_000 + "]" * 100_000, "more than 100 deep", id="too deep to parse"),
        pytest.param('[{"image": "a.nii", "x": ' + "[" * 400 + "]" * 400 + "}]", "100 deep", id="too deep to save"),
        ('[{"image": ["a.nii", "b.nii"]}, {"image": ["a.nii", "c.nii"]}]', "with other contrasts"),
        ('{"EchoTime": 0.03}', "lists no scans"),
        ('{"training": ["a.nii", {"img": "b.nii"}]}', 'entry 2 of "training".*"img"'),
        ('[{"image": ["t1.nii", 2]}]', "list of paths"),
        ('[{"image": "a.nii", "age": 1}, {"image": "./a.nii", "age": 2}]', "again, with age 2"),
        ('[{"image": "a.nii", "modality": "ct"}, {"image": "a.nii", "modality": "mr"}]', "both as ct and as mr"),
    ],
)
def test_a_broken_datalist_is_named_with_the_cause(text, message, tmp_path):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(ValueError, match=f"list.json.*{message}"):
        find_scans(tmp_path / "list.json")


@pytest.mark.parametrize(
    ("text", "name"),
    [("CT", "ct"), (" Mr ", "mri"), ("MRI", "mri"), ("MR-T1", "mri_t1"), ("FLAIR", "mri_flair"), ("t1w", "mri_t1")],
)
def test_modalities_as_people_spell_them(text, name):
    assert parse_modality(text) == name


def test_an_unknown_modality_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match=r"'SPECT' is unknown.*ct_contrast"):
        find_scans(tmp_path, "SPECT")
