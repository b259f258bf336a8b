from collections import Counter

import pytest
import torch

from monai_ext.data import MODALITIES
from monai_ext.diffusion.guidance import Guidance, drop_labels
from tests.denoisers import diffusion_model

pytestmark = pytest.mark.usefixtures("engine_at_any_size")


@pytest.mark.parametrize(
    ("label", "shares"),
    [
        (1, {1: 0.9, 0: 0.1}),
        (3, {3: 0.81, 1: 0.09, 0: 0.1}),
        (8, {8: 0.9, 0: 0.1}),
        (9, {9: 0.81, 8: 0.09, 0: 0.1}),
        (33, {33: 0.81, 8: 0.09, 0: 0.1}),
        (MODALITIES["pet"], {MODALITIES["pet"]: 0.9, 0: 0.1}),
        (MODALITIES["cbct"], {MODALITIES["cbct"]: 0.9, 0: 0.1}),
    ],
)
def test_labels_are_dropped_as_often_as_in_nvidias_recipe(label, shares):
    torch.manual_seed(0)
    counts = Counter(drop_labels({"class_labels": torch.full((50_000,), label)}, 50_000, 0.1)["class_labels"].tolist())
    assert {key: count / 50_000 for key, count in counts.items()} == pytest.approx(shares, abs=0.005)


def test_conditions_drop_only_the_label_and_only_if_asked():
    model, items = diffusion_model(), [{"modality": "mri_t2", "spacing": [1, 2, 3]}]
    before = torch.get_rng_state()
    assert model.conditions(items)["class_labels"].tolist() == [10]
    assert torch.equal(torch.get_rng_state(), before)
    dropped = {name: value.tolist() for name, value in model.conditions(items, label_dropout=1).items()}
    assert dropped == {"class_labels": [0], "spacing_tensor": [[100, 200, 300]]}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("GET was unable to find an engine")])
@pytest.mark.parametrize(("room", "batches"), [(2, [2, 2]), (1, [2, 1, 1, 1, 1])])
def test_both_halves_run_as_one_batch_while_they_fit(room, batches, error):
    seen = []

    def predict(x, class_labels, spacing):
        seen.append(len(x))
        if len(x) > room:
            raise error
        return x * class_labels + spacing

    guided = Guidance(predict, {"class_labels": torch.tensor([0])}, scale=3, one_batch=True)
    for _ in range(2):
        assert guided(x=torch.tensor([2.0]), class_labels=torch.tensor([9]), spacing=torch.tensor([100.0])) == 154
    assert seen == batches


def test_only_the_networks_run_under_the_cpus_autocast():
    model, noise, types = diffusion_model(), torch.randn(1, 4, 2, 2, 2), set()
    conditions = model.conditions([{"modality": "ct", "spacing": [1, 1, 1]}])
    expected = model.sample([2, 2, 2], conditions, 2, noise=noise, guidance_scale=2)
    model.denoiser.conv_in.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        latent = model.sample([2, 2, 2], conditions, 2, noise=noise, guidance_scale=2)
    assert (types, latent.dtype) == ({torch.bfloat16}, torch.float32)
    torch.testing.assert_close(latent, expected, atol=0.1 * expected.abs().max(), rtol=0)
