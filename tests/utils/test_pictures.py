import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import ImageDraw

from monai_ext.data import Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.utils.pictures import draw, error_planes, image_planes, label_planes, latent_planes, point_inside


def test_planes_are_turned_as_radiologists_see_them():
    image = torch.zeros(1, 4, 6, 8)
    image[0, 2:, 3:, 4:] = 1  # right, anterior, superior
    for plane, shape in zip(image_planes(image), [(6, 4), (8, 4), (8, 6)], strict=True):
        expected = np.zeros((*shape, 3))
        expected[: shape[0] // 2, : shape[1] // 2] = 1
        np.testing.assert_array_equal(plane, expected)


@pytest.mark.parametrize(("error", "colour"), [(-9, [0, 0, 1]), (0, [1, 1, 1]), (1, [1, 0.5, 0.5])])
def test_errors_run_from_blue_to_red(error, colour):
    assert error_planes(torch.full((1, 2, 2, 2), float(error)), limit=2)[0][0, 0].tolist() == colour


def test_a_constant_latent_of_one_channel_is_grey():
    assert np.unique(latent_planes(torch.ones(1, 2, 2, 2))).tolist() == [0.5]


def test_planes_are_drawn_in_true_proportion():
    red = [np.ones((5, 5, 3)) * [1, 0, 0]] * 3
    pixels = np.asarray(draw({"": red}, size=(100, 100, 5), spacing=(1, 0.5, 5)))
    assert (pixels == [255, 0, 0]).all(axis=-1).sum() == 256 * 128 + 256 * 64 + 128 * 64


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR", "SLA"])
def test_the_letters_agree_with_the_affine(codes, tmp_path, monkeypatch):
    # The patient's right and front are bright: there, NIfTI's x and y are positive.
    affine = np.linalg.inv(nib.orientations.inv_ornt_aff(nib.orientations.axcodes2ornt(codes), (32, 32, 32)))
    assert "".join(nib.aff2axcodes(affine)) == codes
    world = nib.affines.apply_affine(affine, np.moveaxis(np.indices((32, 32, 32)), 0, -1))
    bright = (world[..., 0] > 12) & (world[..., 1] > 12)
    nib.save(nib.Nifti1Image(np.where(bright, 1000, 0).astype(np.int16), affine), tmp_path / "scan.nii")
    image = Preprocessing()(find_scans(tmp_path / "scan.nii", "mr")[0])[0]

    letters, write = [], ImageDraw.ImageDraw.text
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda *args: letters.append(args[1:3]) or write(*args))
    pixels = np.asarray(draw({"": image_planes(image)}, (32, 32, 32), (1, 1, 1)))
    marks = [(int(x), int(y), text) for (x, y), text in letters if len(text) == 1]
    assert "".join(text for *_, text in sorted(marks)) == "RLRLAP"
    for x, y, text in marks:
        inside = x + 30 if text in "RA" else x - 20
        assert pixels[y, inside].tolist() == [255 if text in "RA" else 0] * 3


def test_outlines_are_one_pixel_wide_and_leave_the_inside_to_the_scan():
    labels = np.zeros((1, 8, 8, 8), np.uint8)
    labels[0, 1:3, 5:7, 6:8] = 9  # The central planes miss it.
    through = point_inside(labels[0] > 0)
    red = [np.ones((8, 8, 3)) * [1, 0, 0]] * 3
    plain = np.asarray(draw({"": red}, (8, 8, 8), (1, 1, 1)))
    outlined = np.asarray(draw({"": red}, (8, 8, 8), (1, 1, 1), label_planes(labels, through)))
    # A voxel is 32 pixels wide. In two planes, the label's upper side is the picture's edge, which gets no line.
    assert (outlined != plain).any(axis=-1).sum() == 4 * 63 + 2 * (4 * 63 - 62)


def test_each_label_has_its_own_colour_and_0_is_black():
    colours = label_planes(torch.arange(256).reshape(1, 16, 16, 1))[0].reshape(256, 3)
    assert len(np.unique((colours * 255).round(), axis=0)) == 256
    assert colours[-1].tolist() == [0, 0, 0]
