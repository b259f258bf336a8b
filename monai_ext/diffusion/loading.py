"""Reading a diffusion model: a published one, a saved one, or a file in NVIDIA's layout."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

from monai_ext.diffusion.condition_embedding import EMBEDDING_NAME
from monai_ext.diffusion.definitions import (
    GIVING_WAY,
    MAISI_DENOISER,
    Definition,
    check_definition,
    define,
    define_scheduler,
    read_switches,
    same_training,
    without_unused_projections,
)
from monai_ext.networks.weights.folder import read_model
from monai_ext.networks.weights.hub import DENOISERS, known_as, locate, published_name
from monai_ext.networks.weights.runs import find_model
from monai_ext.networks.weights.state_dicts import StateDict, unwrap

logger = logging.getLogger(__name__)


def read_diffusion_model(
    weights: str | os.PathLike, denoiser: Any, scheduler: Any
) -> tuple[dict[str, Any], StateDict, str | None]:
    """Return the config, the denoiser's weights and the published name, for `DiffusionModel.from_pretrained`."""
    weights = find_model(weights, "diffusion")
    if denoiser is not None:
        define("denoiser", denoiser)  # It admits a class of the user's own.
    content, config = read_model(locate(weights, DENOISERS))
    state = unwrap(content, weights)
    name = known_as(weights, DENOISERS) if config is None else published_name(weights, DENOISERS)
    advice = ""
    if config is None:
        own_scheduler = DENOISERS[name].scheduler if name else scheduler
        config = _describe_bare_file(content, denoiser or MAISI_DENOISER, own_scheduler, weights)
        state = without_unused_projections(state, config["denoiser"], weights)
        advice = "\nSet `denoiser` to the architecture that they were trained with."
    elif not {"denoiser", "scheduler", "scale_factor"} <= config.keys():
        raise ValueError(
            f"{weights} is not a diffusion model. An autoencoder belongs under `weights`, and a ControlNet under "
            "`controlnet_weights`."
        )
    schedule = _choose_scheduler(config["scheduler"], scheduler, weights)
    unet_state = {key: value for key, value in state.items() if not key.startswith(f"{EMBEDDING_NAME}.")}
    try:
        check_definition(config["denoiser"], unet_state, weights)
    except ValueError as error:
        raise ValueError(f"{error}{advice}") from None

    config["scheduler"] = schedule
    if "scale_factor" in content:  # In NVIDIA's layout it lies beside the weights, where their scripts may change it.
        config["scale_factor"] = float(content["scale_factor"])
    if name:
        config["example"] = dict(DENOISERS[name].defaults)
    return config, state, name


def _choose_scheduler(own: Definition, scheduler: Any, source: object) -> Definition:
    """Return a model's own scheduler, with the clipping of the user's `scheduler`, which must otherwise be the same."""
    if scheduler in (None, *GIVING_WAY):
        return own
    given = define_scheduler(scheduler)
    if not same_training(given, own):
        raise ValueError(f"{source} was trained with the scheduler {own}. Leave `scheduler` unset.")
    return {**own, **{key: value for key, value in given.items() if key.startswith("clip_sample")}}


def _describe_bare_file(content: Mapping[str, Any], denoiser: Any, scheduler: Any, source: object) -> dict[str, Any]:
    if content.get("scale_factor") is None:
        raise ValueError(f"{source} has no scale_factor beside its unet_state_dict, so it is not a diffusion model.")
    expected = define("denoiser", denoiser)
    switches = read_switches(unwrap(content, source), expected)
    if scheduler is None:
        # Of NVIDIA's models, only the one for DDPM knows body regions and no modality.
        is_ddpm = switches["include_top_region_index_input"] and not switches["num_class_embeds"]
        scheduler = "ddpm" if is_ddpm else "rflow"
        logger.info("%s doesn't name its scheduler. Taking %s; set `scheduler` if that is wrong.", source, scheduler)
    schedule = define_scheduler(scheduler)
    if "num_train_timesteps" in content:
        schedule.setdefault("num_train_timesteps", int(content["num_train_timesteps"]))
    return {"denoiser": {**expected, **switches}, "scheduler": schedule}
