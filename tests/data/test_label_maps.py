import pickle

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from monai_ext.data import LatentDataset, LoadAlignedLabeld, Preprocessing, ScanError
from monai_ext.data.datasets.label_check import check_label_maps
from monai_ext.data.io.label_lists import find_label_maps
from monai_ext.data.io.label_maps import read_label_map
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.body import fill_body
from tests.encoding import encode
from tests.scans import AFFINE, touch, write_json, write_scan

LABELS = np.zeros((20, 17, 9), np.uint8)
LABELS[3:15, 2:12, 1:7] = np.random.default_rng(0).choice([1, 3, 200], (12, 10, 6))


def write_with_a_slope(path, values, dtype):
    nib.save(nib.Nifti1Image(values.astype(float), AFFINE, dtype=dtype), path)
    return path


def moved(*voxels):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), voxels)


@pytest.mark.parametrize("dtype", [np.int16, np.uint8, None])
def test_values_that_are_whole_but_for_their_storage_are_read_as_whole(dtype, tmp_path):
    if dtype:
        path = write_with_a_slope(tmp_path / "map.nii", LABELS, dtype)
    else:
        path = write_scan(tmp_path / "map.nii", np.nextafter(LABELS.astype(np.float32), -1))
    assert (nib.load(path).get_fdata() != LABELS).any()
    label_map = read_label_map(path, largest=255)
    np.testing.assert_array_equal(label_map.labels, LABELS, strict=True)
    assert label_map.present() == [0, 1, 3, 200]


@pytest.mark.parametrize("value", [100.5, 200.03, np.nan, np.inf, 1035, -1])
def test_a_value_that_is_no_label_is_shown(value, tmp_path):
    path = write_scan(tmp_path / "map.nii", np.where(LABELS == 3, value, LABELS + 1e-5).astype(np.float32))
    with pytest.raises(ScanError, match=f"map.nii has the value {value}, but labels must be whole"):
        read_label_map(path, largest=255)


def test_a_coarse_slope_neither_hides_interpolation_nor_lost_labels(tmp_path):
    for values in (np.linspace(0, 200, LABELS.size).reshape(LABELS.shape), LABELS * 5.0):
        with pytest.raises(ScanError, match="must be whole"):
            read_label_map(write_with_a_slope(tmp_path / "map.nii", values, np.uint8))


def test_without_a_limit_large_and_negative_labels_are_kept(tmp_path):
    labels = LABELS.astype(np.int32) * 1035 - 1
    np.testing.assert_array_equal(read_label_map(write_scan(tmp_path / "map.nii", labels)).labels, labels)


def test_a_mask_for_each_organ_gets_advice_to_merge_them(tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    layers = np.stack([LABELS == 1, LABELS == 3], axis=3).astype(np.uint8)
    write_scan(tmp_path / "organs/liver.nii", layers[..., 0])
    write_scan(tmp_path / "channels.nii", layers)
    sitk.WriteImage(sitk.GetImageFromArray(layers, isVector=True), tmp_path / "layers.seg.nrrd")
    for name in ("organs", "channels.nii", "layers.seg.nrrd"):
        with pytest.raises(ScanError, match=f"{name} (is a folder|has 2 layers).*Merge them"):
            read_label_map(tmp_path / name)


def test_a_cropped_map_is_padded_whatever_the_order_of_its_axes(tmp_path):
    cropped = nib.Nifti1Image(LABELS[3:15, 2:12, 1:7], moved(3, 2, 1))
    for turn in ([[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]):
        nib.save(cropped.as_reoriented(turn), tmp_path / "map.nii")
        padded = read_label_map(tmp_path / "map.nii").on_grid(AFFINE, LABELS.shape, "the scan")
        np.testing.assert_array_equal(padded.labels, LABELS)


def test_a_map_is_brought_onto_the_grid_of_a_preprocessed_image(tmp_path):
    flipped = AFFINE @ np.diag([-1, 1, 1, 1])
    _, geometry = Preprocessing()(Scan(write_scan(tmp_path / "scan.nii", affine=flipped), tmp_path, "ct"))
    label_map = read_label_map(write_scan(tmp_path / "map.nii", LABELS, flipped))
    np.testing.assert_array_equal(label_map.on_image(geometry, "the scan"), LABELS[::-1])


@pytest.mark.parametrize(
    "affine", [moved(3.5, 2, 1), moved(9, 2, 1), moved(-1, 2, 1), AFFINE @ np.diag([1, 1.1, 1, 1])]
)
def test_a_map_off_the_lattice_or_beyond_the_scan_is_refused(affine, tmp_path):
    label_map = read_label_map(write_scan(tmp_path / "map.nii", LABELS[3:15, 2:12, 1:7], affine))
    with pytest.raises(ScanError, match="isn't on the grid of its scan the scan"):
        label_map.on_grid(AFFINE, LABELS.shape, "the scan")


def phantom():
    """Return a CT of a cut-off body with a lung above a thin table, its labels, and the filled labels."""
    ct = np.full((30, 28, 9), -1000, np.int16)
    ct[4:24, 6:24] = 40
    filled = np.where(ct > 0, 200, 0).astype(np.uint8)
    ct[8:14, 10:18] = -900
    ct[2:28, 1:4] = 300
    labels = np.zeros_like(filled)
    labels[16:20, 10:14, 2:5] = 7
    filled[labels > 0] = 7
    return ct, labels, filled


def test_the_body_is_filled_with_its_lungs_and_without_the_table():
    ct, labels, filled = phantom()
    affine = np.diag([1.5, 1.5, 1.5, 1])
    np.testing.assert_array_equal(fill_body(labels, ct, affine), filled, strict=True)
    assert labels.max() == 7
    assert (fill_body(labels, np.zeros_like(ct), affine) == np.where(labels, 7, 200)).all()


def disc(x, y, radius):
    return np.hypot(*(np.indices((72, 48)) - np.reshape([x, y], (2, 1, 1)))) < radius


def section(kind):
    """Return an axial slice of a CT, and the body in it."""
    body = {
        "two legs": disc(22, 24, 11) | disc(50, 24, 10),
        "arms": disc(36, 24, 18) | disc(8, 24, 6) | disc(64, 24, 6),
        "cut by the field": disc(36, 24, 30),
        "lungs and little air": disc(36, 24, 41),
    }.get(kind, disc(36, 27, 18))
    ct = np.where(body, 40, -1000)
    if kind == "lungs and little air":
        ct[disc(10, 24, 15) | disc(52, 24, 12)] = -850  # The border cuts the first open.
    if kind == "hollow table":
        ct[6:66, :10] = 200
        ct[7:65, 1:9] = -900
    if kind == "solid table":
        ct[6:66, :7] = 200
    return ct, body


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(
    "kind", ["two legs", "arms", "cut by the field", "lungs and little air", "hollow table", "solid table"]
)
def test_the_body_is_found_but_for_its_edge(kind, axes):
    ct, body = (np.dstack([plane] * 6) for plane in section(kind))
    affine = np.diag([4.0, 4, 5, 1])[:, [*axes, 3]]
    found = fill_body(np.zeros(ct.shape, np.uint8).transpose(axes), ct.transpose(axes), affine) == 200
    edge = ndimage.maximum_filter(body, 3) & ~ndimage.minimum_filter(body, 3)
    assert not ((found != body.transpose(axes)) & ~edge.transpose(axes)).any()


def test_training_fills_the_body_of_a_ct_once(tmp_path):
    ct, labels, filled = phantom()
    for name, array in {"ct": ct, "mr": ct, "t1": -ct, "map": labels}.items():
        write_scan(tmp_path / f"{name}.nii", array)
    entries = [
        {"image": "ct.nii", "modality": "ct", "label": "map.nii"},
        {"image": "mr.nii", "modality": "mr", "label": "map.nii"},
        {"image": ["t1.nii", "ct.nii"], "modality": "t1,ct", "label": "map.nii"},
    ]
    encode(write_json(tmp_path / "list.json", entries), tmp_path, flips=["x"])
    loader = LoadAlignedLabeld(fill_body=True)
    dataset = LatentDataset(tmp_path / "cache", transform=loader)
    found = check_label_maps(dataset.descriptions(), loader)
    assert (found.labels, found.empty, found.filled) == ([0, 7, 200], [], 2)

    (tmp_path / "ct.nii").unlink()
    expected = [view for each in (filled, labels, filled) for view in (each, each[::-1])]
    for item, view in zip(pickle.loads(pickle.dumps(dataset)), expected, strict=True):
        np.testing.assert_array_equal(item["label"][0, :30, :28, :9], view)
    with pytest.raises(ScanError, match=r"ct\.nii.*doesn't exist"):
        check_label_maps(dataset.descriptions(), LoadAlignedLabeld(fill_body=True))


def test_all_faults_come_in_one_error_and_empty_maps_are_listed(tmp_path):
    write_scan(tmp_path / "cropped.nii", LABELS[3:15, 2:12, 1:7], moved(3, 2, 1))
    write_scan(tmp_path / "empty.nii", LABELS * 0)
    write_scan(tmp_path / "large.nii", LABELS + np.int16(835))
    write_scan(tmp_path / "shifted.nii", LABELS, moved(1, 0, 0))
    labels = ["cropped.nii", "empty.nii", "large.nii", "shifted.nii", "gone.nii", None, 1]
    entries = [{"image": write_scan(tmp_path / f"{n}.nii").name, "label": label} for n, label in enumerate(labels)]
    encode(write_json(tmp_path / "list.json", entries), tmp_path)
    items = LatentDataset(tmp_path / "cache").descriptions()

    found = check_label_maps(items[:2], LoadAlignedLabeld())
    assert (found.labels, found.empty) == ([0, 1, 3, 200], [str(tmp_path / "1.nii")])
    with pytest.raises(ScanError, match="5 of 7 label maps") as failure:
        check_label_maps(items, LoadAlignedLabeld())
    causes = ["value 1035", "isn't on the grid", "doesn't exist", "has no 'label'", "must be the path"]
    for line, cause in zip(str(failure.value).splitlines()[1:], causes, strict=True):
        assert cause in line


def test_label_maps_in_folders_are_told_apart_and_find_their_scans(tmp_path):
    touch(tmp_path, "each/s1/seg.nii.gz", "each/s2/seg.nii.gz", "each/notes.txt")
    assert [each.name for each in find_label_maps(tmp_path / "each")] == ["s1/seg", "s2/seg"]
    touch(tmp_path, "task/labelsTr/a.nii.gz", "task/labelsTr/b.nii.gz", "task/imagesTr/a_0000.nii.gz")
    for folder in ("task/labelsTr", "task"):
        found = [(each.name, each.images) for each in find_label_maps(tmp_path / folder)]
        assert found == [("a", (tmp_path / "task/imagesTr/a_0000.nii.gz",)), ("b", ())]
    touch(tmp_path, "task/labelsTs/a.nii.gz")
    assert [each.name for each in find_label_maps(tmp_path / "task")] == ["labelsTr/a", "labelsTr/b", "labelsTs/a"]
    touch(tmp_path, "nested/labelsTr/s1/seg.nii.gz", "nested/imagesTr/s1/ct.nii.gz")
    assert [each.name for each in find_label_maps(tmp_path / "nested")] == ["s1/seg"]


def test_label_maps_in_datalists_bring_their_fields(tmp_path, caplog):
    entries = [
        {"label": "m/a.nii", "image": "ct.nii", "modality": "CT", "age": 70, "given": ["t1.nii"]},
        {"label": "m/a.nii", "age": None},
        {"image": "other.nii"},
    ]
    write_json(tmp_path / "list.json", {"training": entries, "test": ["scan.nii"]})
    (tmp_path / "list.csv").write_text(
        "Label;Image;Modality;age;Given\nm/a.nii;ct.nii;CT;70;t1.nii\nm/a.nii;;;;\n;other.nii;;;\n"
    )
    for name in ("list.json", "list.csv"):
        first, second = find_label_maps(tmp_path / name)
        assert (first.name, first.path, first.fields) == ("a", tmp_path / "m/a.nii", {"age": 70})
        assert (first.scan().path, first.scan().modality) == (tmp_path / "ct.nii", "CT")
        assert first.given == (tmp_path / "t1.nii",)
        assert (second.name, second.fields, second.scan(), second.modality) == ("a-2", {}, None, None)
    assert caplog.text.count("are passed over") == 2
    (tmp_path / "list.txt").write_text("m/b.nii\nm/a.nii\nm/b.nii\n")
    assert [each.name for each in find_label_maps(tmp_path / "list.txt")] == ["a", "b"]
    shared = write_json(tmp_path / "shared.json", {"modality": "MR", "training": [{"label": "a.nii"}]})
    assert [find_label_maps(shared, inherit_modality=each)[0].modality for each in (True, False)] == ["MR", None]
    with pytest.raises(ValueError, match="no label maps"):
        find_label_maps(write_json(tmp_path / "scans.json", [{"image": "a.nii"}]))
