"""Four ranks must give what one process does. Run as a module, this file is their program."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.workflows import (
    AutoencoderLosses,
    Runtime,
    encode,
    evaluate,
    sample,
    train,
    train_controlnet,
    train_diffusion,
)
from tests.workflows import tiny

pytestmark = [pytest.mark.dist, pytest.mark.slow]

FIXTURES = Path(__file__).parents[2] / "fixtures"
WEIGHTS = FIXTURES / "autoencoder_v1"
BATCHES_PER_STEP = 8


def work(datalist, folder, runtime, kill=False):
    def loop(*handlers):
        # Adam would blow up the rounding in gradients that are 0 in theory.
        options = {"optimizer": partial(torch.optim.SGD, momentum=0.9), "checkpoint_every": 1}
        return tiny.loop(2, *handlers, accumulation_steps=BATCHES_PER_STEP // runtime.layout.num_replicas, **options)

    losses = AutoencoderLosses(adversarial_weight=0.1, adversarial_start=1, discriminator=tiny.DISCRIMINATOR)
    options = {"weights": WEIGHTS, "runtime": runtime, "gradient_checkpointing": True}
    fit = partial(
        train, datalist, folder, **tiny.PLAIN | {"losses": losses}, patch_size=16, validation_size=16, **options
    )
    if kill:
        with pytest.raises(KeyboardInterrupt):
            fit(loop(tiny.kill_after(1)))
        runtime.layout.collect(None)
    fit(loop())
    train_diffusion(folder, loop(), inputs=datalist, denoiser=tiny.DENOISER, **options)
    frozen = {"cache_dir": datalist.with_name("cache"), "diffusion_weights": FIXTURES / "diffusion_v1"}
    train_controlnet(folder, loop(), weighted_loss_label=[5], weighted_loss=2, runtime=runtime, **frozen)
    evaluate(datalist, WEIGHTS, folder, section="all", runtime=runtime)
    sample(WEIGHTS, FIXTURES / "diffusion_v1", folder / "samples", count=3, inference_steps=2, runtime=runtime)


def stop_one_rank(datalist, folder, runtime):
    """Only the last rank gets SIGTERM, and each rank's discriminator computes gradients of its own."""
    rank, trainers = torch.distributed.get_rank(), []

    def discriminator():
        network = tiny.DISCRIMINATOR()
        for parameter in network.parameters():
            parameter.register_hook(lambda gradient: gradient + 0.01 * rank)
        return network

    def send(trainer):
        trainers.append(trainer)
        if (rank, trainer.state.iteration) == (3, 2):
            os.kill(os.getpid(), signal.SIGTERM)

    losses = AutoencoderLosses(adversarial_weight=0.1, discriminator=discriminator)
    options = {"weights": WEIGHTS, "losses": losses, "patch_size": 16, "runtime": runtime}
    with pytest.raises(SystemExit, match="143"):
        train(datalist, folder, tiny.loop(50, tiny.AfterStep(send)), **options)
    assert torch.load(folder / "checkpoints" / "autoencoder.pt")["step"] == 2
    torch.save(trainers[-1].recipe.state_dict(), folder / f"rank-{rank}.pt")


def program(datalist, folder):
    work(datalist, folder / "4x1", Runtime())
    runtime = Runtime(num_splits=2)
    work(datalist, folder / "2x2", runtime, kill=True)

    stop_one_rank(datalist, folder / "stopped", runtime)

    def loss(result, image):
        return (result - image).abs().mean() * (torch.nan if runtime.layout.replica == 1 else 1)

    with pytest.raises(ValueError, match="NaN or infinite at step 1, on") as error:
        options = {"weights": WEIGHTS, "losses": AutoencoderLosses(reconstruction=loss), "patch_size": 16}
        train(datalist, folder / "nan", tiny.loop(), runtime=runtime, **options)
    (folder / f"nan-{torch.distributed.get_rank()}.txt").write_text(str(error.value))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    datalist = tiny.add_labels(tiny.write_scans(folder / "scans"))
    encode(datalist, WEIGHTS, datalist.with_name("cache"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    module = "tests.workflows.training.test_training_distributed"
    subprocess.run([*torchrun, "--nproc-per-node=4", "-m", module, datalist, folder], check=True, timeout=600)
    work(datalist, folder / "alone", Runtime())
    return folder


@pytest.mark.parametrize("layout", ["4x1", "2x2"])
@pytest.mark.parametrize("model", ["autoencoder", "diffusion", "controlnet"])
def test_training(model, layout, results):
    actual, expected = (tiny.saved_weights(results / name / model) for name in (layout, "alone"))
    torch.testing.assert_close(actual, expected)
    for tag in ("loss", "validation_loss"):
        curves = (tiny.curve(results / name, model, tag) for name in (layout, "alone"))
        assert next(curves) == pytest.approx(next(curves), rel=1e-4)


@pytest.mark.parametrize("layout", ["4x1", "2x2"])
def test_evaluation_and_sampling(layout, results):
    def figures(folder):
        return np.loadtxt(folder / "evaluation" / "metrics.csv", delimiter=",", skiprows=1, usecols=range(2, 10))

    def samples(folder):
        return [nib.load(folder / "samples" / f"ct_seed0_00{number}.nii.gz").get_fdata() for number in range(3)]

    np.testing.assert_allclose(figures(results / layout), figures(results / "alone"), rtol=1e-3)
    np.testing.assert_allclose(samples(results / layout), samples(results / "alone"), atol=0.2)


def test_sigterm_on_one_rank_stops_all_and_no_weight_has_drifted(results):
    first, *others = (torch.load(results / "stopped" / f"rank-{rank}.pt") for rank in range(4))
    assert any(key.startswith("discriminator.") for key in first)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_nan_on_one_replica_stops_all_with_the_same_message(results):
    [message] = {(results / f"nan-{rank}.txt").read_text() for rank in range(4)}
    assert message.count(".nii.gz") == 1


if __name__ == "__main__":
    program(*map(Path, sys.argv[1:]))
