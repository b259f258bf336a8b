"""The bundle's configs, the flags and the Python functions agree with the settings' declarations."""

import inspect

import numpy as np
import pytest
import yaml

from monai_ext import workflows
from monai_ext.cli import main
from monai_ext.cli.commands import COMMANDS
from monai_ext.cli.parser import flags_of
from monai_ext.data import Preprocessing
from monai_ext.settings import batch, training
from monai_ext.settings.declaration import REQUIRED
from monai_ext.settings.sampling import GenerateSettings, SampleSettings
from monai_ext.settings.shared import PreprocessingSettings
from monai_ext.workflows.config.checks import CONFIGS
from monai_ext.workflows.config.references import needs

JOBS = {
    "encode": (batch.EncodeSettings, workflows.encode),
    "decode": (batch.DecodeSettings, workflows.decode),
    "inference": (batch.ReconstructSettings, workflows.reconstruct),
    "evaluate": (batch.EvaluateSettings, workflows.evaluate),
    "sample": (SampleSettings, workflows.sample),
    "train": (training.AutoencoderTraining, workflows.train),
    "train_diffusion": (training.DiffusionTraining, workflows.train_diffusion),
    "train_controlnet": (training.ControlNetTraining, workflows.train_controlnet),
}
#: A config is chosen with its overlays, and can't hold a tensor.
NO_KEYS = {"small", "overlays", "noise"}


def is_derived(value):
    return isinstance(value, dict) or str(value).startswith(("$", "@", "[{"))


@pytest.mark.parametrize("name", JOBS)
def test_a_config_has_each_setting_with_its_default_and_uses_it(name):
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_bytes())
    declared = {"datalist" if key == "inputs" else key: each for key, each in JOBS[name][0].keys().items()}
    for key in declared.keys() - NO_KEYS:
        default = declared[key].default
        value = None if is_derived(config[key]) or config[key] == [] else config[key]
        assert value == (None if default is REQUIRED or default == () else default), key
    plain = {key for key, value in config.items() if not key.startswith("_") and not is_derived(value)}
    assert plain <= declared.keys()
    assert declared.keys() - NO_KEYS <= {reference.partition("::")[0] for reference in needs(config, "run")}


def test_the_overlay_small_sets_only_declared_settings():
    declared = {key for each in training.TRAININGS.values() for key in each.keys()}  # noqa: SIM118
    assert {key for key in yaml.safe_load((CONFIGS / "small.yaml").read_bytes()) if key[0] != "_"} <= declared


@pytest.mark.parametrize(("settings", "function"), [*JOBS.values(), (PreprocessingSettings, Preprocessing)])
def test_a_function_takes_each_setting_with_its_default(settings, function):
    parameters = inspect.signature(function).parameters
    for name, setting in settings.declared().items():
        assert parameters[name].default in (inspect.Parameter.empty, setting.default), name


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_shows_each_flag_with_its_text(name, capsys):
    with pytest.raises(SystemExit):
        main([*name.split(), "--help"])
    shown = "".join(capsys.readouterr().out.split())
    for setting in COMMANDS[name].settings.keys().values():
        if setting.kind.metavar:
            assert flags_of(setting)[0] in shown
            assert "".join(setting.description.split()) in shown


def test_numpy_values_count_as_numbers():
    settings = GenerateSettings(
        diffusion_weights="run", size=np.array([8, 16, 8]), spacing=np.float32(1.5), count=np.int64(2)
    )
    assert repr([settings.size, settings.spacing, settings.count]) == "[[8, 16, 8], [1.5, 1.5, 1.5], 2]"


def test_a_kept_setting_is_the_given_one_then_the_runs_then_the_default():
    settings = training.DiffusionTrainerSettings(ema_decay=0.5).resumed({"ema_decay": 0.9, "label_dropout": 0.3})
    assert settings.kept() == {"ema_decay": 0.5, "label_dropout": 0.3, "lr_decay": 2.0}
