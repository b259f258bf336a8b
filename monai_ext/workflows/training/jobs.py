"""The three trainings. A command and a Python function both run the packaged config, which is the one assembly."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_ext.settings.functions import documents
from monai_ext.settings.shared import Inputs, Location, PreprocessingSettings
from monai_ext.settings.training import AutoencoderTraining, ControlNetTraining, DiffusionTraining, Training
from monai_ext.workflows.config.bundle import config_mistake
from monai_ext.workflows.config.checks import CONFIGS, GIVEN
from monai_ext.workflows.config.overlays import read_config
from monai_ext.workflows.config.references import needs
from monai_ext.workflows.training.loop import TrainingLoop

_FOR_ENCODING = {"datalist", "modality", "flips", "preprocessing", *PreprocessingSettings.declared()}


@documents(AutoencoderTraining)
def train(inputs: Inputs, output_dir: Location, loop: TrainingLoop | None = None, **settings: Any) -> Path:
    """
    Train the autoencoder on `inputs`, or resume its training. Returns `output_dir/autoencoder`.

    `loop` is another way to give some of the settings. A setting that is None has its default.
    """
    return run_training(AutoencoderTraining, _given(loop, datalist=inputs, output_dir=output_dir, **settings))


@documents(DiffusionTraining)
def train_diffusion(
    output_dir: Location, loop: TrainingLoop | None = None, *, inputs: Inputs | None = None, **settings: Any
) -> Path:
    """
    Train a diffusion model, or resume its training. Returns `output_dir/diffusion`.

    `loop` is as for `train`, and `inputs` is another name for `datalist`.
    """
    return run_training(DiffusionTraining, _given(loop, output_dir=output_dir, **{"datalist": inputs, **settings}))


@documents(ControlNetTraining)
def train_controlnet(output_dir: Location, loop: TrainingLoop | None = None, **settings: Any) -> Path:
    """Train a ControlNet, or resume its training. Returns `output_dir/controlnet`. `loop` is as for `train`."""
    return run_training(ControlNetTraining, _given(loop, output_dir=output_dir, **settings))


def run_training(training: type[Training], given: Mapping[str, Any]) -> Path:
    """Run a training's config, with `small.yaml`, the overlays and the `given` settings, each over those before it."""
    keys = training.checked_keys(given)
    small = [CONFIGS / "small.yaml"] if keys.pop("small", False) else []
    overlays = ensure_tuple(keys.pop("overlays", ()))
    parser = read_config([CONFIGS / training.config, *small], overlays)
    parser.globals[GIVEN] = {}
    for name, value in keys.items():
        if training.keys()[name].is_expression(value):
            parser[name] = value
        else:
            _set_literally(parser, name, value)
    try:
        parser.get_parsed_content("initialize")
        _check_all_are_used(parser.get(), keys)
        return ensure_tuple(parser.get_parsed_content("run"))[0]
    except (RuntimeError, ImportError) as error:
        is_wrapped = str(error).startswith("Failed to instantiate")
        failure = config_mistake(error) or (error.__cause__ if is_wrapped else None) or error
    raise failure  # Outside the handler, so that MONAI's wrapping stays out of the traceback.


def _given(loop: TrainingLoop | None, **settings: Any) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in vars(loop or TrainingLoop()).items():
        if value is not None and given.setdefault(name, value) != value:
            raise ValueError(f"{name} is {given[name]!r}, but the loop has {value!r}. Set only one.")
    return given


def _set_literally(parser: ConfigParser, name: str, value: Any) -> None:
    """MONAI takes `$`, `@`, `%` and `#` in a config's text for its own signs, but not in an expression's result."""
    if value is None or isinstance(value, int | float):
        parser[name] = value
    else:
        parser.globals[GIVEN][name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        parser[name] = f"${GIVEN}[{name!r}]"


def _check_all_are_used(config: dict[str, Any], keys: Mapping[str, Any]) -> None:
    used = {reference.partition("::")[0] for reference in needs(config, "run")} | {"datalist"}
    for unused, reason in (
        (keys.keys() - used, "an overlay or another argument replaces what uses it"),
        (keys.keys() & _FOR_ENCODING if keys.get("cache_dir") else (), "the cache has its scans encoded already"),
    ):
        if unused:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(unused))
            raise ValueError(f"{flags} would have no effect, because {reason}.")
