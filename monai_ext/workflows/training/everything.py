"""From scans to a diffusion model in one call."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.utils import ensure_tuple

from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.hub import AUTOENCODERS, published_name
from monai_ext.networks.weights.runs import find_copy, find_model
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.functions import documents
from monai_ext.settings.shared import Inputs, ListingSettings, Location, PreprocessingSettings, RuntimeSettings
from monai_ext.settings.training import AutoencoderTraining, DiffusionTraining, WholeTraining
from monai_ext.training.estimate import describe_training
from monai_ext.workflows.batch.pipeline import on_main
from monai_ext.workflows.batch.preflight import list_scans, load_autoencoder, preprocessing_for
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.training.jobs import run_training
from monai_ext.workflows.training.plans import DOWNSAMPLING, plan_autoencoder, plan_diffusion
from monai_ext.workflows.training.presets import from_preset

logger = logging.getLogger(__name__)

_FOR_ENCODING = {"datalist", "flips", *ListingSettings.declared(), *PreprocessingSettings.declared()}


@documents(WholeTraining)
def train_all(inputs: Inputs, output_dir: Location, **settings: Any) -> Path:
    """
    Train the autoencoder unless `weights` gives one, encode into `output_dir/cache`, and train the diffusion model.

    The same call resumes wherever it was stopped. Returns `output_dir`, for `sample`. A setting that both trainings
    have, such as `max_steps`, holds for both.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    return run_all(WholeTraining, {"datalist": inputs, "output_dir": output_dir, **given})


def run_all(training: type[WholeTraining], given: Mapping[str, Any]) -> Path:
    """Do what `train_all` does, with the settings that were `given`."""
    given = training.checked_keys(given)
    run = Path(given["output_dir"]).expanduser()
    weights = given.get("weights")
    for_autoencoder = _among(given, AutoencoderTraining.keys())
    unused = sorted(for_autoencoder.keys() - DiffusionTraining.keys().keys()) if weights else []
    if unused:
        raise ValueError(f"{unused[0]} is for the autoencoder's training, but `weights` gives one. Leave it out.")
    runtime = Runtime(**_among(given, RuntimeSettings.declared()))
    preprocessing = Preprocessing(**_among(given, PreprocessingSettings.declared()))
    listing = _among(given, ListingSettings.declared())
    scans = on_main(
        runtime.layout, partial(list_scans, given["datalist"], listing.get("modality"), listing.get("dataset_dir"))
    )
    for_diffusion = _among(given, DiffusionTraining.keys().keys() - _FOR_ENCODING - {"weights"})
    if "with_labels" not in given and not (run / "checkpoints" / "diffusion.pt").exists():
        for_diffusion["with_labels"] = _have_labels(scans) or None

    if weights:
        weights = find_model(weights, "autoencoder")
        vae = load_autoencoder(runtime, weights)
        _announce(scans, preprocessing_for(vae, preprocessing, scans), vae.downsampling, given, runtime)
    else:
        plan = plan_autoencoder(scans, preprocessing, None, run, runtime, given.get("small", False))
        _announce(scans, plan.preprocess(preprocessing, scans), DOWNSAMPLING[plan.is_small], given, runtime)
        run_training(AutoencoderTraining, for_autoencoder)
    flips = given.get("flips", ())
    encode(
        given["datalist"],
        weights or run,
        run / "cache",
        **listing,
        flips=flips,
        preprocessing=preprocessing,
        runtime=runtime,
    )
    is_published = published_name(weights, AUTOENCODERS)
    if weights and not is_published and runtime.layout.is_main and not find_copy(run, "autoencoder", weights_id(vae)):
        vae.save_pretrained(run / "autoencoder_given")  # So that the run brings all that its samples need.
    run_training(DiffusionTraining, {**for_diffusion, "cache_dir": run / "cache", "weights": is_published})

    if runtime.layout.is_main:
        flags = [word for name, value in listing.items() for word in (f"--{name.replace('_', '-')}", value)]
        count = sum("training" in scan.sections for scan in scans)
        sample = ["--model", run, *(["--weights", weights] if is_published else []), "--count", count]
        score = [run / "samples", "--real", *ensure_tuple(given["datalist"]), *flags, "--output", run / "score"]
        commands = (["sample", *sample, "--output", run / "samples"], ["score", *score])
        lines = [shlex.join(["monai-ext", *map(str, words)]) for words in commands]
        logger.info("Next, draw a synthetic set and judge it:\n  %s", "\n  ".join(lines))
    return run


def _among(given: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def _have_labels(scans: Sequence[Scan]) -> bool:
    used = [scan for scan in scans if {"training", "validation"} & {*scan.sections}]
    lacking = [scan.path for scan in used if not label_map_path(scan)]
    if 0 < len(lacking) < len(used):
        raise ValueError(
            f"{len(lacking)} of {len(used)} scans have no label map, such as {lacking[0]}. Leave those scans out, or "
            "train without labels: --with-labels false."
        )
    return not lacking


def _announce(
    scans: Sequence[Scan], preprocessing: Preprocessing, downsampling: int, given: Mapping[str, Any], runtime: Runtime
) -> None:
    """Say how the scans will be prepared, and what the diffusion model's training will be."""
    shapes = (
        np.array([preprocessing.padded_size(scan) for scan in scans if "training" in scan.sections]) // downsampling
    )
    if not len(shapes):
        raise ValueError(f'{given["datalist"]} lists no scan under "training".')
    small = given.get("small", False)
    plan = plan_diffusion(
        shapes.tolist(), given.get("diffusion_weights"), given["output_dir"], runtime, small, given.get("levels")
    )
    with torch.device("meta"):
        network = from_preset(plan.denoiser if small else "maisi_denoiser")()
    steps = given.get("max_steps") or (plan.max_steps if small else DiffusionTraining.max_steps)
    size = np.median(shapes, axis=0).astype(int).tolist()
    if runtime.layout.is_main:
        logger.info("%s", preprocessing.in_words())
        batch_size = given.get("batch_size") or plan.batch_size
        logger.info("%s", describe_training("diffusion model", network, size, batch_size, steps, runtime.device))
