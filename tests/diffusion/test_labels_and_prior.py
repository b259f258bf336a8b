"""Label maps as channels, and the Gaussian from which a small denoiser predicts the difference."""

import pytest
import torch

from monai_ext.diffusion.finetuning import with_new_inputs
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.prior import Prior, place_channels
from tests.denoisers import diffusion_model


@pytest.mark.parametrize("count", [2, 3, 14, 101, 256])
def test_any_number_of_labels_comes_back_and_a_border_has_no_third_label(count):
    codes = LabelCodes.of(range(count), 4)
    order = torch.randperm(count).to(torch.uint8)
    mask = order.repeat_interleave(8).roll(1).view(1, 1, -1, 1, 1).expand(-1, -1, -1, 4, 4)
    channels = codes.encode(mask)
    assert channels.shape[1] == codes.channels <= 32
    decoded = codes.decode(channels + 0.02 * torch.randn_like(channels))
    is_own_or_a_neighbours = (decoded == mask) | (decoded == mask.roll(2, 2)) | (decoded == mask.roll(-2, 2))
    assert is_own_or_a_neighbours.all()
    assert (decoded == mask).float().mean() > 0.85


def test_one_voxel_of_a_label_shows_in_its_cell():
    mask = torch.zeros(1, 1, 8, 8, 8, dtype=torch.uint8)
    mask[..., 5, 2, 6] = 70
    assert LabelCodes.of(range(100), 4).encode(mask).any(dim=1).nonzero().tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("share", [0.1, 0.6, 1.0])
def test_the_prior_alone_is_the_best_linear_prediction_and_leaves_the_network_unit_variances(share):
    clean, noise = 2 + 3 * torch.randn(1, 1, 100, 100, 40), torch.randn(1, 1, 100, 100, 40)
    x, target = (1 - share) * clean + share * noise, clean - noise
    line = torch.linalg.lstsq(torch.stack([x.flatten(), torch.ones(x.numel())], 1), target.view(-1, 1)).solution
    seen = []
    prior = Prior([2.0], [9.0])
    alone = prior.velocity(lambda x: seen.append(x) or torch.zeros_like(x), x, torch.tensor(share))
    torch.testing.assert_close(alone, line[0] * x + line[1], atol=0.1, rtol=0)
    unit = prior.velocity(torch.ones_like, x, torch.tensor(share)) - alone
    assert [seen[0].std().item(), ((target - alone) / unit).std().item()] == pytest.approx([1, 1], abs=0.01)


def test_the_place_channels_say_where_the_scan_ends():
    place = place_channels(torch.tensor([[2.5, 2, 2]]), [4, 2, 2])[0, :, :, 0, 0]
    torch.testing.assert_close(place[:2], torch.tensor([[1, 1, 0.5, 0], [-0.6, 0.2, 1, 1.5]]))


def test_a_model_that_gains_labels_predicts_what_it_did():
    model = diffusion_model()
    labelled = with_new_inputs(model, {}, 0, 4, LabelCodes.of([0, 1, 2], 4)).eval()
    x, time = torch.randn(1, 20, 4, 4, 4), torch.tensor([500.0])
    conditions = model.conditions([{"modality": "ct", "spacing": [0.01] * 3}])
    torch.testing.assert_close(labelled.predict(x, time, conditions)[:, :4], model.predict(x[:, :4], time, conditions))
