import copy
import json
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from monai.data import decollate_batch
from monai.losses import PerceptualLoss
from monai.transforms import RandFlip, RandShiftIntensity, Resize
from monai.utils import optional_import
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import leaky_relu

from monai_ext.cli import main
from monai_ext.data import Preprocessing
from monai_ext.data.io.discovery import find_scans
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.training import RandomPatches, ResumableLoader
from monai_ext.training.autoencoder import AutoencoderTask
from monai_ext.workflows import AutoencoderLosses, Runtime, train
from tests.workflows import tiny
from tests.workflows.configs import run_here
from tests.workflows.tiny import AfterStep, loop, saved_weights

FIXTURES = Path(__file__).parents[2] / "fixtures"
ADVERSARIAL = AutoencoderLosses(adversarial_weight=0.1, discriminator=tiny.DISCRIMINATOR)
SGD = {"optimizer": torch.optim.SGD}  # Adam would blow up the rounding in gradients that are 0 in theory


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture
def run(datalist):
    augmentation = [RandFlip(0.5), RandShiftIntensity(0.1, prob=1.0)]
    settings = {**tiny.PLAIN, "augmentation": augmentation}
    return partial(train, datalist, autoencoder=tiny.AUTOENCODER, patch_size=16, validation_size=8, **settings)


class Squared(torch.nn.MSELoss):
    """Stands in for the perceptual loss."""


def test_each_network_gets_the_gradient_of_its_own_loss_and_no_other():
    weights = {"kl_weight": 1e-3, "perceptual_weight": 0.3, "adversarial_weight": 0.1}
    losses = AutoencoderLosses(**weights, perceptual=Squared, discriminator=tiny.DISCRIMINATOR)
    recipe, image = AutoencoderTask(tiny.AUTOENCODER(), losses, tiny.DISCRIMINATOR()), torch.rand(2, 1, 16, 16, 16)
    autoencoder, discriminator = copy.deepcopy((recipe.autoencoder, recipe.discriminator))
    torch.manual_seed(0)
    total, figures = recipe([{"image": each} for each in image], step=1)
    total.backward()

    def verdict(volume):
        return leaky_relu(discriminator(volume)[-1], 0.05)  # the slope is that of MONAI's least-squares loss

    torch.manual_seed(0)
    result, mu, sigma = autoencoder(image)
    own = (
        (result - image).abs().mean()
        + 1e-3 * kl_divergence(Normal(mu, sigma), Normal(0, 1)).sum() / 2
        + 0.3 * (result - image).square().mean()
        + 0.1 * (verdict(result) - 1).square().mean()
    )
    opposed = (verdict(result.detach()).square().mean() + (verdict(image) - 1).square().mean()) / 2
    torch.testing.assert_close((figures["loss"], figures["discriminator"]), (own, opposed))
    for loss, reference, network in (
        (own, autoencoder, recipe.autoencoder),
        (opposed, discriminator, recipe.discriminator),
    ):
        expected = torch.autograd.grad(loss, list(reference.parameters()))
        torch.testing.assert_close([parameter.grad for parameter in network.parameters()], list(expected))


def test_warm_up_curves_and_pictures(run, tmp_path, capsys):
    losses = AutoencoderLosses(adversarial_weight=0.1, adversarial_start=2, discriminator=tiny.DISCRIMINATOR)
    rates = []
    seen = AfterStep(lambda engine: rates.extend(each.param_groups[0]["lr"] for each in engine.optimizers.values()))
    folder = run(
        tmp_path, loop(3, seen, warmup_steps=2, lr_schedule=lambda step: 1 / step**2, checkpoint_every=2), losses=losses
    )

    assert rates == pytest.approx([0.01 / 2] * 2 + [0.01 / 4] * 2 + [0.01 / 9] * 2)
    assert ["adversarial" in output for output in seen.outputs] == [False, False, True]
    assert tiny.curve(tmp_path, "autoencoder", "loss") == pytest.approx([output["loss"] for output in seen.outputs])
    assert [picture.step for picture in tiny.logged(tmp_path, "autoencoder").Images("picture")] == [2, 3]
    assert "3/3" in capsys.readouterr().err
    assert folder == tmp_path / "autoencoder"


@pytest.mark.slow
def test_the_best_model_is_kept_beside_the_latest_across_a_resume(run, tmp_path):
    def spoil(engine):
        engine.recipe.autoencoder.decoder.blocks[-1].conv.conv.bias.data += 10

    run(tmp_path, loop(1, checkpoint_every=1))
    run(tmp_path, loop(3, AfterStep(spoil), checkpoint_every=1))
    snapshot = saved_weights(tmp_path / "autoencoder_best")
    run(tmp_path, loop(4, checkpoint_every=1))
    torch.testing.assert_close(saved_weights(tmp_path / "autoencoder_best"), snapshot, rtol=0, atol=0)

    losses = tiny.curve(tmp_path, "autoencoder", "validation_loss")
    image = Preprocessing()(find_scans(run.args[0])[3])[0][None, :, 12:20, 12:20, 12:20]
    for name, expected in (("autoencoder_best", min(losses)), ("autoencoder", losses[-1])):
        result = AutoencoderKlMaisi.from_pretrained(tmp_path / name).reconstruct(image)
        assert (result - image).abs().mean().item() == pytest.approx(expected, rel=1e-4)
    assert losses[-1] > 5 * min(losses)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_weights(precision, run, tmp_path):
    run = partial(run, losses=ADVERSARIAL, runtime=Runtime(precision=precision))
    options = {"checkpoint_every": 2, "warmup_steps": 4, "accumulation_steps": 2}
    expected = saved_weights(run(tmp_path / "whole", loop(5, **options)))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "killed", loop(5, tiny.kill_after(3), **options))
    resumed = AfterStep()
    actual = saved_weights(run(tmp_path / "killed", loop(5, resumed, num_workers=2, **options)))
    assert len(resumed.outputs) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert tiny.curve(tmp_path / "killed", "autoencoder", "loss") == tiny.curve(
        tmp_path / "whole", "autoencoder", "loss"
    )


def test_a_kill_while_saving_leaves_the_checkpoint_before(run, tmp_path, monkeypatch):
    run(tmp_path, loop(1))
    before = (tmp_path / "checkpoints" / "autoencoder.pt").read_bytes()

    def die(content, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", die)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, loop(2))
    assert (tmp_path / "checkpoints" / "autoencoder.pt").read_bytes() == before

    monkeypatch.undo()
    (tmp_path / "checkpoints" / ".partial-0123abcd-autoencoder.pt").write_bytes(b"what a kill leaves")
    run(tmp_path, loop(2))
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()] == ["autoencoder.pt"]


def test_a_finished_run_is_left_alone_and_another_is_refused(run, tmp_path, caplog):
    before = saved_weights(run(tmp_path, loop(2)))
    torch.testing.assert_close(saved_weights(run(tmp_path, loop(2))), before, rtol=0, atol=0)
    assert "Raise max_steps" in caplog.text
    with pytest.raises(ValueError, match=r"seed=0.*seed=1"):
        run(tmp_path, loop(3, seed=1))
    with pytest.raises(ValueError, match=r"norm_num_groups=2.*norm_num_groups=4"):
        run(tmp_path, loop(3), autoencoder=partial(tiny.AUTOENCODER, norm_num_groups=4))


def test_a_checkpoint_of_format_version_1_still_resumes(run, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copyfile(FIXTURES / "autoencoder_checkpoint_v1.pt", tmp_path / "checkpoints" / "autoencoder.pt")
    steps = []
    seen = AfterStep(
        lambda engine: steps.extend(state["step"] for state in engine.optimizers["autoencoder"].state.values())
    )
    stored = AutoencoderKlMaisi.from_pretrained(FIXTURES / "autoencoder_v1")
    folder = run(tmp_path, loop(3, seen, learning_rate=0), autoencoder=partial(AutoencoderKlMaisi, **stored.config))
    assert {int(step) for step in steps} == {3}
    torch.testing.assert_close(saved_weights(folder), stored.state_dict(), rtol=0, atol=0)


def test_an_overflow_in_float16_skips_its_step_and_ends_the_run_only_if_it_goes_on(run, tmp_path, caplog):
    weights, overflowing = [], {3, 4}

    def note(trainer):
        weights.append(torch.nn.utils.parameters_to_vector(trainer.network.parameters()).detach())
        assert trainer.optimizer.defaults["fused"]

    def loss(result, image):  # Its gradients stay finite.
        return 1e-4 * (result - image).abs().mean() + (torch.inf if len(weights) + 1 in overflowing else 0)

    run = partial(run, losses=AutoencoderLosses(reconstruction=loss), runtime=Runtime(precision="float16"))
    run(tmp_path, loop(5, AfterStep(note), checkpoint_every=2))
    assert [torch.equal(*pair) for pair in pairwise(weights)] == [False, True, True, False]
    assert "Step 3 is skipped" in caplog.text and "validation loss is NaN or infinite after step 4" in caplog.text
    overflowing = range(100)
    with pytest.raises(ValueError, match=r"10 steps in a row, up to 15, on .*bfloat16 or float32"):
        run(tmp_path, loop(20, AfterStep(note)))


@pytest.mark.parametrize(
    ("what", "poison"), [("loss is", lambda x: x * torch.nan), ("gradients are", lambda x: (x * 0).sqrt())]
)
def test_nan_stops_the_run_and_names_the_step_and_the_scan(what, poison, run, tmp_path):
    trainers = []

    def loss(result, image):
        value = (result - image).abs().mean()
        return poison(value) if trainers and trainers[-1].state.iteration == 3 else value

    good = saved_weights(run(tmp_path / "good", loop(2)))
    with pytest.raises(
        ValueError, match=rf"{what} NaN.* at step 3, on .*last good checkpoint is .*autoencoder\.pt"
    ) as error:
        run(
            tmp_path,
            loop(5, AfterStep(trainers.append), checkpoint_every=1),
            losses=AutoencoderLosses(reconstruction=loss),
        )
    [([item], _)] = trainers[-1].state.batch
    assert f"on {item['source']}. " in str(error.value)
    checkpoint = torch.load(tmp_path / "checkpoints" / "autoencoder.pt")
    assert checkpoint["step"] == 2
    torch.testing.assert_close(dict(checkpoint["networks"]["autoencoder"]), good, rtol=0, atol=0)


def test_accumulation_averages_the_gradients_of_consecutive_batches(run, tmp_path):
    def gradients(folder, steps, **options):
        found = []
        keep = AfterStep(lambda engine: found.append([p.grad.clone() for p in engine.recipe.parameters()]))
        run(tmp_path / folder, loop(steps, keep, learning_rate=0, **options), losses=ADVERSARIAL)
        return found

    [together], (first, second) = gradients("together", 1, accumulation_steps=2), gradients("apart", 2)
    torch.testing.assert_close(together, [(a + b) / 2 for a, b in zip(first, second, strict=True)])


def test_splits_and_checkpointing_change_only_how_it_runs(run, tmp_path):
    networks = []
    seen = AfterStep(lambda engine: networks.append(engine.recipe.autoencoder))
    expected = saved_weights(run(tmp_path / "plain", loop(2, **SGD)))
    folder = run(tmp_path, loop(2, seen, **SGD), gradient_checkpointing=True, runtime=Runtime(num_splits=2))
    torch.testing.assert_close(saved_weights(folder), expected)
    assert (networks[0].num_splits, networks[0].use_checkpoint) == (2, True)


def test_mixed_precision_gives_nearly_the_same_losses(run, tmp_path, monkeypatch):
    # Older versions of torch draw other numbers in bfloat16 than in float32.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(like.shape).to(like))
    plain, mixed = AfterStep(), AfterStep()
    run(tmp_path / "plain", loop(2, plain, **SGD), losses=ADVERSARIAL)
    folder = run(tmp_path, loop(2, mixed, **SGD), losses=ADVERSARIAL, runtime=Runtime(precision="bfloat16"))
    assert mixed.outputs != plain.outputs
    assert mixed.outputs[-1]["loss"] == pytest.approx(plain.outputs[-1]["loss"], rel=0.1)
    assert {tensor.dtype for tensor in saved_weights(folder).values()} == {torch.float32}


def test_a_quick_start_begins_with_little_noise_and_keeps_detail(run, tmp_path):
    image = torch.rand(1, 1, 32, 32, 32)
    network = AutoencoderKlMaisi.from_pretrained(run(tmp_path, loop(1, learning_rate=0), quick_start=True))
    mu, sigma = network.encode(image)
    assert sigma.mean() < 0.1
    correlations = torch.corrcoef(torch.cat([image[0, :, 3::4, 3::4, 3::4], mu[0]]).flatten(1))[0, 1:]
    assert correlations.abs().max() > 0.7


def test_fine_tuning_starts_from_the_weights(run, tmp_path):
    folder = run(tmp_path, loop(1, learning_rate=0), weights=FIXTURES / "autoencoder_v1", autoencoder=None)
    torch.testing.assert_close(saved_weights(folder), saved_weights(FIXTURES / "autoencoder_v1"), rtol=0, atol=0)


def test_patches_are_random_parts_of_the_scans_and_only_mr_gets_its_augmentation(datalist):
    scans = find_scans(datalist)[:2]
    patches = RandomPatches(
        scans, [8, 8, 16], augmentation=[lambda x: x.add_(1)], mr_augmentation=[lambda x: x * 0 + 7], scans_in_memory=1
    )
    loader = ResumableLoader(patches, batch_size=2)
    batches = [decollate_batch(batch) for _ in range(3) for batch in loader]
    ct, mr = ([item["image"] for batch in batches for item in batch if item["source"] == str(s.path)] for s in scans)
    windows = Preprocessing()(scans[0])[0][0].unfold(0, 8, 1).unfold(1, 8, 1).unfold(2, 16, 1) + 1
    assert all((windows == patch).flatten(3).all(dim=-1).any() for patch in ct)
    assert len({patch.sum().item() for patch in ct}) == 3
    assert all(torch.equal(patch, torch.full((1, 8, 8, 16), 8.0)) for patch in mr)


def test_held_out_scans_are_not_trained_on(run, tmp_path):
    sources = []
    seen = AfterStep(lambda engine: sources.extend(Path(item["source"]).name for item in engine.state.batch[0][0]))
    run(tmp_path, loop(2, seen, batch_size=3))
    assert sorted(sources) == ["a.nii.gz"] * 2 + ["b.nii.gz"] * 2 + ["c.nii.gz"] * 2


def no_weights():
    raise ConnectionError("no route")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_size": [16, 18, 16]}, r"patch_size is \[16, 18, 16\].*multiples of 4"),
        ({"patch_size": [16, 16]}, "patch_size must be"),
        ({"patch_size": 4, "losses": ADVERSARIAL}, "discriminator can't take.*adversarial_weight"),
        ({"autoencoder": partial(tiny.AUTOENCODER, in_channels=2)}, "in_channels=2"),
        ({"autoencoder": partial(tiny.AUTOENCODER, in_channels=2, out_channels=2)}, r"a\.nii\.gz .* 1 contrast,"),
        ({"autoencoder": torch.nn.Identity()}, "_mode_: callable"),
        ({"augmentation": [Resize([8, 8, 8])]}, "augmentation must keep patch_size"),
        ({"losses": AutoencoderLosses(perceptual_weight=1, perceptual=no_weights)}, "its weights.*perceptual_weight 0"),
    ],
)
def test_mistakes_are_reported_before_the_first_step(options, message, run, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        run(tmp_path, loop(2, AfterStep(pytest.fail)), **options)


def test_a_missing_scan_is_reported_before_the_first_step(datalist, tmp_path):
    entries = [str(datalist.with_name("a.nii.gz")), "gone.nii.gz"]
    (tmp_path / "list.json").write_text(json.dumps({"training": entries[:1], "validation": entries[1:]}))
    with pytest.raises(ValueError, match=r"gone\.nii\.gz"):
        train(
            tmp_path / "list.json",
            tmp_path,
            loop(2, AfterStep(pytest.fail)),
            modality="ct",
            autoencoder=tiny.AUTOENCODER,
            **tiny.PLAIN,
        )


@pytest.mark.skipif(optional_import("lpips")[1], reason="the extra is installed")
def test_the_perceptual_loss_names_its_package_before_any_work(tmp_path, capsys):
    losses = AutoencoderLosses(perceptual_weight=0.3, perceptual=partial(PerceptualLoss, 3, "squeeze"))
    with pytest.raises(ValueError, match=r"pip install lpips.*perceptual_weight 0"):
        train("never_read.json", tmp_path / "run", loop(), losses=losses)
    assert main(["train", "autoencoder", "never_read.json", "--output", str(tmp_path / "run")]) == 2
    assert "pip install lpips" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_default_losses_train_with_a_squeezenet_of_random_weights(datalist, tmp_path, monkeypatch):
    lpips = pytest.importorskip("lpips")
    # Only SqueezeNet's own weights are a download. LPIPS brings those of its last layers.
    monkeypatch.setattr("monai.losses.perceptual.LPIPS", partial(lpips.LPIPS, pnet_rand=True))
    keys = {"datalist": datalist, "weights": FIXTURES / "autoencoder_v1", "patch_size": 32, "validation_size": 8}
    keys |= {"max_steps": 2, "warmup_steps": 0, "num_workers": 0}
    folders = [run_here("train", output_dir=tmp_path / str(w), perceptual_weight=w, **keys) for w in (0.3, 0)]

    def first(weight, tag):
        return tiny.curve(tmp_path / str(weight), "autoencoder", tag)[0]

    assert first(0.3, "perceptual") > 0
    assert first(0.3, "loss") == pytest.approx(first(0, "loss") + 0.3 * first(0.3, "perceptual"), rel=1e-5)
    with_it, without = map(saved_weights, folders)
    assert not all(torch.equal(with_it[name], without[name]) for name in without)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 0}, "max_steps"),
        ({"batch_size": 1.5}, "batch_size"),
        ({"learning_rate": "1e-4"}, r"write 1\.0e-4"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        loop(**options)
