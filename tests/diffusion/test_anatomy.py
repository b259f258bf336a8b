from functools import partial

import pytest
import torch
from torch.nn.functional import conv3d, interpolate

from monai_ext.diffusion import ControlNetModel
from monai_ext.diffusion.anatomy import PUBLISHED_LESIONS, body_regions, region_contrastive_loss, without_lesions
from tests.denoisers import DENOISER, diffusion_model, randomised


def rods(*labels):
    """A label map that changes along one axis only."""
    return torch.tensor(labels, dtype=torch.uint8).reshape(1, 1, -1, 1, 1).expand(1, 1, -1, 4, 4)


def test_nvidias_lesions_become_their_organs():
    mask = rods(26, 24, 27, 116, 117, 176, 128, 129, 28, 200, 23, 200, 23, 31)
    assert torch.equal(
        without_lesions(mask, PUBLISHED_LESIONS), rods(1, 4, 62, 14, 5, 22, 128, 129, 28, 200, 31, 200, 31, 31)
    )


def test_each_of_the_users_lesions_gets_the_commonest_label_around_it():
    mask = rods(9, 2, 2, 9, 8, 9, 2, 5, 9, 5, 0, 0, 8, 0).clone()
    mask[0, 0, 9, 0, 0] = 1
    expected = rods(2, 2, 2, 2, 2, 2, 2, 5, 5, 5, 0, 0, 0, 0).clone()
    expected[0, 0, 9, 0, 0] = 1
    assert torch.equal(without_lesions(mask, [8, 9]), expected)
    assert mask[0, 0, 0, 0, 0] == 9


@pytest.mark.parametrize(("labels", "top", "bottom"), [((30, 1, 200), 1, 2), ((94, 120), 0, 3), ((14,), 2, 2)])
def test_the_body_regions_are_the_first_and_the_last_that_the_mask_shows(labels, top, bottom):
    one_hot = torch.eye(4).tolist()
    assert body_regions(rods(*labels)) == {"top_region_index": one_hot[top], "bottom_region_index": one_hot[bottom]}
    assert body_regions(rods(0, 200).numpy()) is None


@pytest.mark.parametrize("gap", [1, 10])
def test_the_contrastive_loss_is_nvidias(gap):
    torch.manual_seed(0)
    prediction, healthy, target = gap * torch.randn(3, 2, 4, 4, 4, 4)
    lesions = torch.rand(2, 1, 16, 16, 16) < 0.05
    inside = interpolate(lesions.float(), size=4).bool().expand_as(target)
    outside = (interpolate(conv3d(lesions.float(), torch.ones(1, 1, 3, 3, 3), padding=1), size=4) < 0.5).expand_as(
        target
    )
    expected = (healthy - target)[outside].abs().mean() - min((prediction - healthy)[inside].abs().mean(), 2)
    torch.testing.assert_close(region_contrastive_loss(prediction, healthy, target, lesions), expected)
    without_any = region_contrastive_loss(prediction, healthy, target, lesions & False)
    torch.testing.assert_close(without_any, (healthy - target).abs().mean())


def test_a_thin_lesion_counts_in_the_contrastive_loss():
    prediction, healthy, target = torch.randn(3, 1, 4, 2, 2, 2)
    lesions = torch.zeros(1, 1, 8, 8, 8, dtype=torch.bool)
    lesions[:, :, 2] = True
    expected = (healthy - target)[:, :, 1].abs().mean() - (prediction - healthy)[:, :, 0].abs().mean()
    torch.testing.assert_close(region_contrastive_loss(prediction, healthy, target, lesions), expected)


@pytest.mark.parametrize("classes", [16, None])
@pytest.mark.parametrize(("own", "asked", "replacement"), [([9], None, 2), ([], [9], 2), ([9], [], 9), ([], None, 9)])
@torch.no_grad()
def test_guidance_pushes_away_from_the_mask_without_lesions_and_from_no_class(classes, own, asked, replacement):
    model = diffusion_model(partial(DENOISER, num_class_embeds=classes, include_spacing_input=False))
    controlnet = randomised(ControlNetModel.from_denoiser(model, 2))
    controlnet.lesion_labels = own
    noise = torch.randn(1, 4, 2, 2, 2)

    def velocity(lesion, label):
        inputs = {"timesteps": torch.tensor([1000.0]), "class_labels": torch.tensor([label])}
        planes = torch.cat([rods(2, lesion, 2, 2) // 2**bit % 2 for bit in range(8)], 1).float()
        down, middle = controlnet.network(noise, controlnet_cond=planes, **inputs)
        return model.denoiser(
            noise, down_block_additional_residuals=down, mid_block_additional_residual=middle, **inputs
        )

    options = {"controlnet": controlnet, "mask": rods(2, 9, 2, 2), "lesion_labels": asked}
    latent = model.sample(
        [2, 2, 2], model.conditions([{"modality": "ct"}]), 1, noise=noise, guidance_scale=3, **options
    )
    torch.testing.assert_close(
        0.8 * latent, noise + 3 * velocity(9, 1) - 2 * velocity(replacement, 0), atol=1e-4, rtol=0
    )
    assert (velocity(9, 0) - velocity(2, 0)).abs().max() > 0.01
