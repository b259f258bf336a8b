import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import GaussianSmooth

from monai_ext.data import Preprocessing, ScanError
from monai_ext.data.io.discovery import find_scans
from tests.scans import AFFINE, voxels, write_json, write_scan

PIR = np.array([[0, 0, 1.5, -20], [-1.0, 0, 0, 35], [0, -2.5, 0, 8], [0, 0, 0, 1]])
ARRAYS = {"t1": voxels(seed=1) + 1100, "ct": voxels(seed=2).clip(-1000, 1000), "t2": voxels(seed=3) * 3}
FILES = [f"{name}/a.nii.gz" for name in ARRAYS]


def listed(tmp_path, form):
    for file, array in zip(FILES, ARRAYS.values(), strict=True):
        write_scan(tmp_path / file, array, PIR)
    document = [{"image": FILES, "modality": ["mri_t1", "CT", "T2w"]}]
    if form != "files":
        write_scan(tmp_path / "all.nii.gz", np.stack(list(ARRAYS.values()), -1), PIR)
        document = {"modality": {"2": "T2w", "0": "T1w", "1": "CT"}, "training": [{"image": "./all.nii.gz"}]}
    (scan,) = find_scans(write_json(tmp_path / "dataset.json", document))
    return scan


@pytest.mark.parametrize("options", [{}, {"spacing": 2, "transform": GaussianSmooth()}], ids=["plain", "resampled"])
@pytest.mark.parametrize("form", ["files", "4D"])
def test_each_contrast_is_preprocessed_as_it_would_be_alone(form, options, tmp_path):
    scan, preprocessing = listed(tmp_path, form), Preprocessing(**options)
    alone = [preprocessing(find_scans(tmp_path / name, name)[0]) for name in ARRAYS]
    image, geometry = preprocessing(scan)
    assert torch.equal(image, torch.cat([each for each, _ in alone]))
    assert geometry.intensity_ranges == [each.window for _, each in alone]
    assert scan.checked_modality() == "mri_t1, ct, mri_t2"
    assert preprocessing.padded_size(scan) == list(image.shape[1:])


@pytest.mark.parametrize("form", ["files", "4D"])
def test_contrasts_come_back_as_they_came(form, tmp_path):
    scan = listed(tmp_path, form)
    image, geometry = Preprocessing()(scan)
    geometry.save(image, [tmp_path / "out" / f"{name}.nii.gz" for name in scan.names()])
    for file in FILES if form == "files" else ["all.nii.gz"]:
        back, source = nib.load(tmp_path / "out" / file), nib.load(tmp_path / file)
        np.testing.assert_allclose(back.get_fdata(), source.get_fdata(), atol=2e-3)
        np.testing.assert_allclose(back.affine, PIR)


def test_one_modality_holds_for_all_files(tmp_path):
    (scan,) = find_scans(write_json(tmp_path / "list.json", [{"image": FILES}]), "MR")
    assert scan.checked_modalities() == ["mri"] * 3


@pytest.mark.parametrize(
    ("shape", "affine"),
    [((20, 17, 8), AFFINE), ((20, 17, 9), AFFINE + 0.2 * np.eye(4, k=3)), ((20, 17, 9), AFFINE * [1, 1.02, 1, 1])],
    ids=["shape", "origin", "spacing"],
)
def test_differing_grids_are_refused(shape, affine, tmp_path):
    write_scan(tmp_path / "t1.nii")
    write_scan(tmp_path / "t2.nii", voxels(shape), affine)
    (scan,) = find_scans(write_json(tmp_path / "list.json", [{"image": ["t1.nii", "t2.nii"]}]), "mr")
    with pytest.raises(ScanError, match=r"t2\.nii isn't on the grid of .*t1\.nii"):
        Preprocessing()(scan)


@pytest.mark.parametrize(
    ("image", "modality", "cause"),
    [
        ("4d.nii", "mr", "3 time points.*one modality for each"),
        ("4d.nii", ["t1", "t2"], "2 modalities, but it holds 3 channels"),
        ("3d.nii", ["t1", "t2"], "2 modalities, but it holds 1 volume"),
        (["3d.nii", "4d.nii"], ["t1", "t2"], "3 time points"),
        (["3d.nii", "3d.nii"], ["t1", "t2", "pd"], "2 files, but with 3 modalities"),
    ],
)
def test_each_contrast_needs_its_modality(image, modality, cause, tmp_path):
    write_scan(tmp_path / "3d.nii")
    write_scan(tmp_path / "4d.nii", voxels((20, 17, 9, 3)))
    (scan,) = find_scans(write_json(tmp_path / "list.json", [{"image": image, "modality": modality}]))
    with pytest.raises(ScanError, match=cause):
        Preprocessing()(scan)
