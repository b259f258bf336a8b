"""A coarser grid averages a scan, and keeps every label."""

import numpy as np
import pytest
from nibabel.affines import from_matvec

from monai_ext.data import LoadScan, Preprocessing
from monai_ext.data.transforms.regrid_labels import regrid_labels
from tests.scans import voxels, write_scan

COARSER = from_matvec(3 * np.eye(3), [1, 1, 1])


@pytest.mark.parametrize("direction", [1, -1])
def test_a_coarser_voxel_is_the_mean_of_those_that_it_covers(direction, tmp_path):
    array = voxels((12, 9, 10)).clip(-1000, 1000)
    path = write_scan(
        tmp_path / "a.nii", array[::direction].transpose(2, 0, 1), np.diag([direction, 1, 1, 1])[:, [2, 0, 1, 3]]
    )
    image = LoadScan("ct", Preprocessing(spacing=(3, 1, 5), pad_to=1))(path)[0]
    np.testing.assert_allclose(image * 2000 - 1000, array.reshape(4, 3, 9, 2, 5).mean((1, 4)), atol=1e-3)


@pytest.mark.parametrize("spacing", [2, 2.5, 3, 4.2])
def test_stripes_finer_than_the_grid_become_even(spacing, tmp_path):
    stripes = np.resize(np.int16([-200, 200]), (8, 8, 42))
    image = LoadScan("ct", Preprocessing(spacing, pad_to=1))(write_scan(tmp_path / "a.nii", stripes, np.eye(4)))
    assert (image * 2000 - 1000).abs().max() < 70


def test_a_thin_label_takes_the_voxels_that_it_lies_in():
    labels = np.zeros((12, 6, 6), np.uint8)
    labels[3:] = 200
    labels[0], labels[8, :3] = 1, 2
    expected = labels[1::3, 1::3, 1::3].copy()
    expected[0], expected[2, 0] = 1, 2
    np.testing.assert_array_equal(regrid_labels(labels, np.eye(4), COARSER, (4, 2, 2)), expected, strict=True)


@pytest.mark.parametrize("width", [1, 6])
def test_labels_that_share_their_coarse_voxels_all_survive(width):
    labels = np.zeros((12, 6, 6), np.uint8)
    labels[3:6, 1 : 1 + width, 1 : 1 + width] = np.reshape([1, 2, 3], (3, 1, 1))
    assert np.unique(regrid_labels(labels, np.eye(4), COARSER, (4, 2, 2))).tolist() == [0, 1, 2, 3]


def test_a_region_takes_every_voxel_that_it_touches():
    region = np.random.default_rng(0).random((12, 9, 6)) < 0.03
    expected = region.reshape(4, 3, 3, 3, 2, 3).any((1, 3, 5))
    np.testing.assert_array_equal(regrid_labels(region, np.eye(4), COARSER, (4, 3, 2)), expected)
