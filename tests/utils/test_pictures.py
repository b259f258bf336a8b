import numpy as np
import pytest
import torch

from monai_ext.utils.pictures import draw, error_planes, image_planes, latent_planes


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
