import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_ext.diffusion import ControlNetModel, DiffusionModel
from monai_ext.diffusion.conditions import describe_conditions, fit_conditions, read_values, value_warnings
from monai_ext.diffusion.finetuning import with_new_inputs
from tests.denoisers import DENOISER, diffusion_model, randomised

pytestmark = pytest.mark.usefixtures("engine_at_any_size")

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = {"age": "number", "sex": "Category", "report": "embedding"}
SCANS = [
    {"age": 40, "sex": "F", "report": [1, 2, 3]},
    {"age": "60", "sex": " m", "report": "[1, 2, 7]"},
    {"age": float("nan"), "sex": "f", "report": [1, 2, 5]},
]
PAIR = {"modality": "mri_t1, mri_flair", "spacing": [0.01] * 3}
VALUES = {"age": 55, "sex": "m", "report": [0, 2, 4]}


def conditional_model():
    return diffusion_model(partial(DENOISER, in_channels=8), conditions=fit_conditions(KINDS, SCANS), given_contrasts=1)


def prediction(model, item, **options):
    x, given = torch.randn(2, 1, 4, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    given = given if model.given_contrasts else None
    return model.predict(x, torch.tensor([300]), model.conditions([item]), given=given, **options)


def test_numbers_are_standardised_and_categories_listed():
    assert describe_conditions(fit_conditions(KINDS, SCANS)) == {
        "age": {"kind": "number", "knows_unknown": True, "mean": 50, "deviation": 10, "least": 40, "greatest": 60},
        "sex": {"kind": "category", "knows_unknown": False, "categories": ["F", "m"]},
        "report": {"kind": "embedding", "knows_unknown": False, "mean": [1, 2, 5], "deviation": (8 / 3) ** 0.5},
    }


def test_values_are_read_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save(tmp_path / "e.npy", np.array([[4, 5, 6]], np.float16))
    declared = fit_conditions({**KINDS, "grade": "category"}, [{**SCANS[0], "grade": 2.0}, {**SCANS[1], "grade": True}])
    typed = {"age": " 70", "sex": "f", "report": "e.npy", "grade": "2"}
    assert read_values(declared, typed) == {"age": 70, "sex": "F", "report": [4, 5, 6], "grade": "2"}
    typed = {"age": "N/A", "report": torch.ones(3), "grade": "true"}
    assert read_values(declared, typed) == {"age": None, "sex": None, "report": [1, 1, 1], "grade": "True"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"aeg": 1}, r"no condition 'aeg'. Its conditions are: age \(number\), sex"),
        ({"age": "70,5"}, "age is '70,5', but it must be a number"),
        ({"age": "inf"}, "must be a number"),
        ({"sex": "X"}, "knows only F, m"),
        ({"report": [1, 2]}, "must have 3 numbers.* has 2"),
        ({"report": [[1, 2, 3]] * 2}, "must be one vector"),
        ({"report": [1, 2, float("nan")]}, "NaN"),
        ({"report": "absent.npy"}, "absent.npy can't be read"),
        ({"report": __file__}, "or a .npy file"),
        (["age=70"], "by name"),
    ],
)
def test_a_wrong_value_is_refused_with_what_would_be_right(values, message):
    with pytest.raises(ValueError, match=message):
        read_values(fit_conditions(KINDS, SCANS), values)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"weight": "number"}, "no training scan has a value for it. Their fields are: age, report, sex"),
        ({"age": "integer"}, "the kinds are: number, category, embedding"),
        (["age"], "each field's kind"),
        ({"report": "embedding"}, "for odd.nii, but it must have 3 numbers"),
    ],
)
def test_a_wrong_declaration_is_refused(kinds, message):
    with pytest.raises(ValueError, match=message):
        fit_conditions(kinds, [*SCANS, {"source": "odd.nii", "report": [1]}])


def test_what_the_model_wasnt_trained_for_gets_a_warning():
    declared = fit_conditions(KINDS, SCANS)
    assert not list(value_warnings(declared, read_values(declared, {**VALUES, "age": None})))
    outside, unknown = value_warnings(declared, read_values(declared, {**VALUES, "age": 61, "sex": None}))
    assert "age is 61, outside the range of the training scans, 40 to 60" in outside
    assert "sex is unknown" in unknown


def test_each_value_is_dropped_alone_and_all_with_the_class_label():
    model = diffusion_model(conditions=fit_conditions({"age": "number", "sex": "category"}, SCANS))
    conditions = model.conditions([{**PAIR, **VALUES}] * 4000, label_dropout=0.2)
    no_age, no_sex = (conditions["condition_features"].reshape(-1, 2, 2) == 0).all(2).T
    no_class = conditions["class_labels"] == 0
    assert (no_age & no_sex)[no_class].all()
    shares = [each.float().mean() for each in (no_class, no_age[~no_class], (no_age & no_sex)[~no_class])]
    assert shares == pytest.approx([0.2, 0.2, 0.04], abs=0.02)


def test_a_category_that_only_a_held_out_scan_has_is_unknown():
    model = conditional_model()
    with pytest.warns(UserWarning, match="counts as unknown"):
        assert torch.equal(prediction(model, {**PAIR, "sex": "X"}), prediction(model, PAIR))


@torch.no_grad()
def test_guidance_pushes_towards_the_conditions_and_keeps_the_given_scan():
    model = conditional_model()
    noise, given = torch.randn(2, 1, 4, 2, 2, 2)
    conditions = model.conditions([{**PAIR, **VALUES}])
    latent = model.sample([2, 2, 2], conditions, 1, noise=noise, given=given, guidance_scale=3)

    unet = partial(
        model.denoiser, torch.cat([noise, 0.8 * given], 1), torch.tensor([1000]), spacing_tensor=torch.ones(1, 3)
    )
    u = unet(class_labels=torch.tensor([0]))
    shift = model.denoiser.condition_embedding(conditions["condition_features"])
    assert shift.abs().max() > 1
    model.denoiser.class_embedding.weight[11] += shift[0]  # FLAIR, the contrast that is drawn
    c = unet(class_labels=torch.tensor([11]))
    torch.testing.assert_close(0.8 * latent, noise + u + 3 * (c - u), atol=1e-4, rtol=0)


def test_training_noises_only_the_contrasts_that_arent_given():
    model = conditional_model()
    latent = torch.randn(1, 8, 2, 2, 2)
    noise = torch.randn(1, 4, 2, 2, 2)
    seen = []
    model.denoiser.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    _, target = model(latent, model.conditions([PAIR]), torch.tensor([250]), noise=noise)
    given, clean = (0.8 * latent).chunk(2, dim=1)
    torch.testing.assert_close(seen, [torch.cat([0.75 * clean + 0.25 * noise, given], 1)])
    torch.testing.assert_close(target, clean - noise)
    with pytest.raises(ValueError, match="`given` is missing"):
        model.sample([2, 2, 2], model.conditions([PAIR]))


def test_new_inputs_change_nothing_at_first_not_even_under_an_earlier_controlnet():
    old = diffusion_model(conditions=fit_conditions({"sex": "category"}, SCANS))
    conditions = fit_conditions({"age": "number"}, [{"age": 3, "sex": "D"}], old.declared_conditions)
    new = with_new_inputs(old, conditions, 1, 8)
    assert new.declared_conditions["sex"].categories == ["F", "m", "D"]
    controlnet = randomised(ControlNetModel.from_denoiser(old, 1))
    controlnet.check_partner(new, 1)
    control = {"controlnet": controlnet, "embedded_mask": controlnet.embed_mask(torch.ones(1, 1, 2, 2, 2))}
    expected = prediction(old, {**PAIR, "modality": "mri_flair", "sex": "m"}, **control)
    torch.testing.assert_close(prediction(new, {**PAIR, **VALUES}, **control), expected)
    prediction(new, {**PAIR, **VALUES}).abs().sum().backward()
    assert new.denoiser.conv_in.conv.weight.grad[:, 4:].any()
    assert all(branch[-1].weight.grad.any() for branch in new.denoiser.condition_embedding.branches)


def test_only_a_model_with_new_inputs_is_saved_in_a_new_format(tmp_path):
    for version, model in enumerate([diffusion_model(), conditional_model()], start=1):
        model.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["format_version"] == version
        loaded = DiffusionModel.from_pretrained(tmp_path)
        assert loaded.config == model.config
        assert torch.equal(prediction(loaded, {**PAIR, **VALUES}), prediction(model, {**PAIR, **VALUES}))


def test_a_model_of_format_version_2_still_gives_the_same_prediction():
    model = DiffusionModel.from_pretrained(FIXTURES / "diffusion_v2")
    x = torch.linspace(-1, 1, 32).reshape(1, 4, 2, 2, 2)
    result = model.predict(x, torch.tensor([300]), model.conditions([{**PAIR, **VALUES}]), given=x.flip(1))
    assert result[0, :, 0, 0, 0].tolist() == pytest.approx([-0.2838, 0.4669, -0.0149, 0.0014], abs=1e-3)


def test_unicode_forms_and_spaces_make_no_new_category():
    sites = ["Z\u00fcrich Nord", "Zu\u0308rich\u00a0Nord", "z\u00fcrich  nord", "250.1", "250.10"]
    declared = fit_conditions({"site": "category"}, [{"Site": site} for site in sites])
    assert declared["site"].categories == ["250.1", "250.10", "Z\u00fcrich Nord"]
    assert read_values(declared, {"SITE": sites[1]}) == {"site": "Z\u00fcrich Nord"}


def test_a_huge_embedding_is_refused_unread(tmp_path):
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.float32, (2**31,))
    with pytest.raises(ValueError, match="at most 65,536 numbers, and has 2,147,483,648"):
        fit_conditions({"report": "embedding"}, [{"report": str(tmp_path / "huge.npy")}])
