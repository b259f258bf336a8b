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

from monai_ext.data.cache.store import stored_settings
from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.io.label_maps import read_label_map
from monai_ext.data.record import as_for_denoiser
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing, parse_flips
from monai_ext.diffusion.conditions import fit_conditions
from monai_ext.diffusion.definitions import define_scheduler
from monai_ext.networks.weights.folder import read_config
from monai_ext.networks.weights.hub import AUTOENCODERS, DENOISERS, known_as, published_name
from monai_ext.networks.weights.runs import GIVEN_AUTOENCODER, find_copy, find_model, run_folder
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.functions import documents
from monai_ext.settings.shared import Inputs, ListingSettings, Location, PreprocessingSettings, RuntimeSettings
from monai_ext.settings.training import AutoencoderTraining, DiffusionTraining, WholeTraining
from monai_ext.training.checkpoints import checkpoint_path
from monai_ext.training.estimate import describe_training
from monai_ext.workflows.batch.pipeline import on_main
from monai_ext.workflows.batch.preflight import list_scans, load_autoencoder, preprocessing_for
from monai_ext.workflows.config.checks import is_plain
from monai_ext.workflows.config.overlays import overlay_items
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.training.denoiser_inputs import fields_of
from monai_ext.workflows.training.jobs import run_training
from monai_ext.workflows.training.plans import DOWNSAMPLING, plan_autoencoder, plan_diffusion
from monai_ext.workflows.training.presets import from_preset
from monai_ext.workflows.training.split import split_folders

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
    # The trainings read the overlays themselves, but what happens between them must obey those too.
    overlaid = {key: value for key, value in overlay_items(ensure_tuple(given.get("overlays", ()))) if is_plain(value)}
    settings = _among(overlaid, training.keys()) | given
    settings = {name: value for name, value in settings.items() if value is not None}
    run = Path(settings["output_dir"]).expanduser()
    runtime = Runtime(**_among(settings, RuntimeSettings.declared()))
    preprocessing = Preprocessing(**_among(settings, PreprocessingSettings.declared()))
    listing = _among(settings, ListingSettings.declared())
    scans = on_main(
        runtime.layout, partial(list_scans, given["datalist"], listing.get("modality"), listing.get("dataset_dir"))
    )
    with_labels = on_main(runtime.layout, partial(_check_for_diffusion, scans, settings, run))

    weights = _trained_autoencoder(settings, run)
    unused = sorted(_among(given, AutoencoderTraining.keys()).keys() - DiffusionTraining.keys().keys())
    if unused and weights not in (None, run):
        raise ValueError(f"{unused[0]} is for the autoencoder's training, but that is given. Leave it out.")
    if split := on_main(runtime.layout, partial(split_folders, scans, run)):
        given["datalist"] = settings["datalist"] = split
        scans = list_scans(split, None, None)

    if weights is None:
        plan = plan_autoencoder(scans, preprocessing, None, run, runtime, settings.get("small", False))
        _announce(scans, plan.preprocess(preprocessing, scans), DOWNSAMPLING[plan.is_small], settings, runtime)
        run_training(AutoencoderTraining, _among(given, AutoencoderTraining.keys()))
    else:
        vae = load_autoencoder(runtime, weights)
        if not stored_settings(run / "cache"):  # With one, the next line about the plan is the training's own.
            if "diffusion_weights" in settings:
                denoiser = find_model(settings["diffusion_weights"], "diffusion")
                preprocessing = as_for_denoiser(preprocessing, read_config(denoiser))
            prepared = preprocessing_for(vae, preprocessing, scans)
            on_main(runtime.layout, partial(logger.info, "%s", prepared.in_words()))
            _announce(scans, prepared, vae.downsampling, settings, runtime)

    encoding = {**listing, **_among(settings, ["flips"]), "preprocessing": preprocessing, "runtime": runtime}
    encode(given["datalist"], weights or run, run / "cache", **encoding)
    published = published_name(weights, AUTOENCODERS)
    if weights and not published and runtime.layout.is_main and not find_copy(run, "autoencoder", weights_id(vae)):
        # With a copy, the run brings all that its samples need.
        is_taken = (run / GIVEN_AUTOENCODER).exists()
        vae.save_pretrained(run / (f"{GIVEN_AUTOENCODER}_{weights_id(vae)[:8]}" if is_taken else GIVEN_AUTOENCODER))
    for_diffusion = _among(given, DiffusionTraining.keys().keys() - _FOR_ENCODING)
    for_diffusion |= {"cache_dir": run / "cache", "weights": published, "with_labels": with_labels}
    run_training(DiffusionTraining, for_diffusion)
    if runtime.layout.is_main:
        logger.info(
            "Next, draw a synthetic set and judge it:\n  %s", "\n  ".join(_next_commands(scans, settings, published))
        )
    return run


def _among(given: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def _trained_autoencoder(settings: Mapping[str, Any], run: Path) -> Any:
    """The one that is given, or that has encoded the run's cache, or that of the denoiser to fine-tune, if any."""
    denoiser = settings.get("diffusion_weights")
    own_id = read_config(find_model(denoiser, "diffusion")).get("autoencoder_id") if denoiser else None
    if "weights" in settings:
        cache = stored_settings(run / "cache")
        return find_model(settings["weights"], "autoencoder", cache.weights if cache else own_id)
    if denoiser and (name := known_as(denoiser, DENOISERS)):
        return DENOISERS[name].autoencoder
    if stored_settings(run / "cache"):
        return run
    if denoiser and not run_folder(denoiser):
        raise ValueError(f"{denoiser} models the latents of its own autoencoder. Give that as --weights.")
    return find_model(denoiser, "autoencoder", own_id) if denoiser else None


def _check_for_diffusion(scans: Sequence[Scan], settings: Mapping[str, Any], run: Path) -> bool | None:
    """Refuse now what the later steps would refuse after the autoencoder's training. Returns `with_labels`."""
    used = [scan for scan in scans if {"training", "validation"} & {*scan.sections}]
    training = [scan for scan in used if "training" in scan.sections]
    if not training:
        raise ValueError(f'{settings["datalist"]} lists no scan under "training".')
    parse_flips(settings.get("flips"))
    define_scheduler(settings.get("scheduler", "rflow"))
    if "diffusion_weights" not in settings:
        fit_conditions(settings.get("conditions"), list(map(fields_of, training)))
    if settings.get("given_contrasts", 0) >= len(training[0].checked_modalities()):
        raise ValueError(f"given_contrasts is {settings['given_contrasts']}, so {training[0].path} has none to learn.")

    with_labels = settings.get("with_labels")
    if with_labels is False or checkpoint_path(run, "diffusion").exists():
        return with_labels
    maps = {scan.path: label_map_path(scan) for scan in used}
    lacking = [scan for scan, labels in maps.items() if not labels]
    if lacking and (with_labels or len(lacking) < len(used)):
        raise ValueError(
            f"{len(lacking)} of {len(used)} scans have no label map, such as {lacking[0]}. Leave those scans out, or "
            "train without labels: --with-labels false."
        )
    for labels in filter(None, maps.values()):
        read_label_map(labels, largest=255)
    return None if lacking else True


def _next_commands(scans: Sequence[Scan], settings: Mapping[str, Any], weights: str | None) -> list[str]:
    run = Path(settings["output_dir"]).expanduser()
    training = [scan for scan in scans if "training" in scan.sections]
    given = training[0].paths[: read_config(run / "diffusion").get("given_contrasts", 0)]
    what = ["--given", *given] if given else ["--count", len(training)]
    autoencoder = ["--weights", weights] if weights else []
    sample = ["sample", "--model", run, *autoencoder, *what, "--output", run / "samples"]
    listing = _among(settings, ListingSettings.declared())
    flags = [word for name, value in listing.items() if value for word in (f"--{name.replace('_', '-')}", value)]
    score = ["score", run / "samples", "--real", *ensure_tuple(settings["datalist"]), *flags, "--output", run / "score"]
    return [shlex.join(["monai-ext", *map(str, words)]) for words in (sample, score)]


def _announce(
    scans: Sequence[Scan], preprocessing: Preprocessing, downsampling: int, given: Mapping[str, Any], runtime: Runtime
) -> None:
    """Say what the diffusion model's training will be, before the steps that lead to it."""
    sizes = np.array([preprocessing.padded_size(scan) for scan in scans if "training" in scan.sections])
    shapes = (sizes // downsampling).tolist()
    small = given.get("small", False)
    plan = plan_diffusion(
        shapes, given.get("diffusion_weights"), given["output_dir"], runtime, small, given.get("levels")
    )
    with torch.device("meta"):
        network = from_preset(plan.denoiser if small else "maisi_denoiser")()
    steps = given.get("max_steps") or (plan.max_steps if small else DiffusionTraining.max_steps)
    if runtime.layout.is_main:
        batch_size = given.get("batch_size") or plan.batch_size
        logger.info("%s", describe_training("diffusion model", network, shapes, batch_size, steps, runtime.device))
