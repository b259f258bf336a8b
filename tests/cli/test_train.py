"""The command `train`."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from monai_ext.cli import main
from monai_ext.diffusion import DiffusionModel
from monai_ext.workflows import TrainingLoop, encode, from_preset, train, train_controlnet, train_diffusion
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, TINY, run_here

WEIGHTS = FIXTURES / "autoencoder_v1"
DENOISER = FIXTURES / "diffusion_v1"


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.add_labels(tiny.write_scans(tmp_path_factory.mktemp("scans")))


@pytest.fixture(scope="module")
def cache(datalist):
    encode(datalist, WEIGHTS, datalist.with_name("cache"))
    return datalist.with_name("cache")


def command(*words):
    return main(["train", *map(str, words)])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["autoencoder", "diffusion", "controlnet"])
def test_the_command_the_config_and_the_function_train_alike_and_resume_each_other(model, datalist, cache, tmp_path):
    if model == "autoencoder":
        keys = {"weights": WEIGHTS, "patch_size": 8, "validation_size": 8, "perceptual_weight": 0}
        keys["adversarial_weight"] = 0
        config, source, function = "train", {"datalist": datalist}, partial(train, datalist)
    else:
        keys = {"diffusion_weights": DENOISER}
        config, source = f"train_{model}", {"cache_dir": cache}
        function = partial(train_diffusion if model == "diffusion" else train_controlnet, cache_dir=cache)
    keys["num_workers"] = 0

    def by_command(folder, **more):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in {**keys, **more}.items()]
        assert command(model, *source.values(), "--output", folder, *flags) == 0

    def by_config(folder, **more):
        run_here(config, output_dir=folder, **source, **keys, **more)

    def by_function(folder, max_steps, **more):
        function(folder, TrainingLoop(max_steps=max_steps), **keys, **more)

    ways = [by_command, by_config, by_function]
    kept = {"ema_decay": 0.5, "lr_decay": 1}
    for turn in range(3):  # Each run is begun in one way, and goes on in the next without its kept settings.
        ways[turn](tmp_path / str(turn), max_steps=2, **kept)
        ways[(turn + 1) % 3](tmp_path / str(turn), max_steps=4)
        for name in (f"{model}_step2", model):
            expected = tiny.saved_weights(tmp_path / "0" / name)
            torch.testing.assert_close(tiny.saved_weights(tmp_path / str(turn) / name), expected, rtol=0, atol=0)
        assert kept.items() <= torch.load(tmp_path / str(turn) / "checkpoints" / f"{model}.pt")["settings"].items()


@pytest.mark.parametrize("name", ["$1+1", "@cache_dir", "%max_steps", "run #1", "a::b", "null", "007"])
def test_a_path_is_text_whatever_it_starts_with(name, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("diffusion", cache, "--output", name, "--config", TINY, "--max-steps", 1) == 0
    assert (tmp_path / name / "diffusion").is_dir()


@pytest.mark.parametrize("flag", ["--modality", "--max-steps", "--spacing", "--precision", "--device", "--weights"])
def test_only_a_schedule_is_an_expression(flag, datalist, tmp_path, capsys):
    expression = f"$open({str(tmp_path / 'evaluated')!r}, 'w')"
    scan = datalist.with_name("a.nii.gz")
    assert command("autoencoder", scan, "--output", tmp_path, "--small", "--modality", "ct", flag, expression) == 2
    assert "$open(" in capsys.readouterr().err
    assert not (tmp_path / "evaluated").exists()


def test_a_schedule_and_conditions_with_any_name_reach_the_training(datalist, tmp_path):
    table = datalist.with_name("fields.csv")
    table.write_text("image,modality,Body weight,icd-10\na.nii.gz,ct,61,x\nc.nii.gz,ct,70,y\n")
    encode(table, WEIGHTS, tmp_path / "cache")
    flags = ["--config", TINY, "--max-steps", 1, "--warmup-steps", 0, "--lr-schedule", "$lambda step: 0.5 / @max_steps"]
    flags += ["--conditions", "body weight=number", "icd-10=category"]
    assert command("diffusion", tmp_path / "cache", "--output", tmp_path, *flags) == 0
    assert tiny.curve(tmp_path, "diffusion", "learning_rate") == [pytest.approx(0.005)]
    conditions = DiffusionModel.from_pretrained(tmp_path).declared_conditions
    assert (conditions["body weight"].mean, conditions["icd-10"].categories) == (65.5, ["x", "y"])


def test_preprocessing_beside_a_cache_is_refused(cache, tmp_path, capsys):
    assert command("diffusion", cache, "--output", tmp_path, "--small", "--spacing", 2) == 2
    assert "--spacing would have no effect" in capsys.readouterr().err


def multiplying(item):
    """Nine levels, each of which names the one before it nine times."""
    return "_a0: &a0 {x: 1}\n" + "".join(f"_a{n + 1}: &a{n + 1} {item(n)}\n" for n in range(9))


def test_small_with_flags_of_each_kind(datalist, tmp_path, capsys):
    flags = "--patch-size 8 8 12 --validation-size 8 --max-steps 1 --learning-rate 1e-2 --gradient-checkpointing"
    assert command("autoencoder", datalist, "--output", tmp_path, "--small", *flags.split(), "--warmup-steps", 0) == 0
    assert tiny.curve(tmp_path, "autoencoder", "learning_rate") == [pytest.approx(1e-2, rel=0.02)]
    assert (
        tiny.saved_weights(tmp_path / "autoencoder").keys() == from_preset("laptop_autoencoder")().state_dict().keys()
    )
    [loss] = tiny.curve(tmp_path, "autoencoder", "validation_loss")
    assert f"Step 1: validation loss {loss:.4g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ("patch_size: 4096", "[4096, 4096, 4096]"),
        ("batch_size: 1000000000", "batch_size=1000000000"),
        ("accumulation_steps: 1000000000", "accumulation_steps=1000000000"),
        ("num_workers: 1000000", "num_workers is 1000000"),
        ("lr_schedule: cosine", "lr_schedule is 'cosine'"),
        ("augmentation: False", "augmentation is False"),
        ("optimizer: adamw", "optimizer is 'adamw'"),
        ("handlers: [stats]", "handlers has 'stats'"),
        ("learning_rate: 1e-4", "write 1.0e-4"),
        ("seed: 100000000000000000000000", "seed is 1"),
        ("seed: many", "seed is 'many'"),
        ("training:\n  max_steps: 3", "under `training`, such as `max_steps`"),
        ("max_steps: [3\nseed: 1", "mine.yaml is malformed"),
        ("- max_steps: 3", "must hold keys with their values"),
        ("model::channels: 3", "edits a block"),
        ("lr_schedule: $cosine", "'cosine' is not defined"),
        ("reconstruction_loss: {_target_: torch.nn.L3Loss}", "torch.nn.L3Loss"),
        ("loop::max_steps: 3", "edits a block"),
        ("job: {_target_: builtins.dict}", "no key `job`"),
        (multiplying(lambda n: f"[{f'*a{n}, ' * 9}]"), "100,000 values"),
        (multiplying(lambda n: f"{{<<: [{f'*a{n}, ' * 9}]}}"), "100,000 values"),
        (multiplying(lambda n: [f"%_a{n}"] * 9), "100,000 values"),
        ("_a: &a [*a]", "nested 50 deep"),
        ("_a: " + "[" * 2000 + "]" * 2000, "nested 50 deep"),
        ("trainer::checkpoint_every: 5", "--checkpoint-every would have no effect"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_gets_one_line_and_status_2_before_any_work(overlay, message, datalist, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(overlay)
    flags = ["--small", "--config", tmp_path / "mine.yaml", "--checkpoint-every", 2, "--scans-in-memory", 0]
    assert command("autoencoder", datalist, "--output", tmp_path / "run", *flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.dist
@pytest.mark.slow
def test_under_torchrun(cache, tmp_path):
    words = ["diffusion", cache, "--config", TINY, "--max-steps", 1, "--ema-decay", 0.9]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = ["--nproc-per-node=2", "-m", "monai_ext", "train", *map(str, words), "--output", tmp_path]
    subprocess.run([*torchrun, *program], check=True, timeout=600)
    (tmp_path / "twice.yaml").write_text("accumulation_steps: 4")
    assert command(*words, "--config", tmp_path / "twice.yaml", "--output", tmp_path / "alone") == 0
    expected = tiny.saved_weights(tmp_path / "alone" / "diffusion")
    torch.testing.assert_close(tiny.saved_weights(tmp_path / "diffusion"), expected)
