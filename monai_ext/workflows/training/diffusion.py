"""The diffusion model of a training: a new one that suits the latents, or one to fine-tune or to steer."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.networks.blocks import CrossAttentionBlock, SABlock

from monai_ext.diffusion.definitions import MAISI_DENOISER, class_of, define, define_scheduler
from monai_ext.diffusion.finetuning import with_new_inputs
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.training.batches import set_seed
from monai_ext.training.initialization import balance_embeddings, quick_start_denoiser
from monai_ext.utils.arguments import flag
from monai_ext.workflows.training.denoiser_inputs import (
    check_fields,
    drawn_channels,
    learn_conditions,
    resumed_identity,
)
from monai_ext.workflows.training.latents import TrainingLatents
from monai_ext.workflows.training.presets import chosen_arguments

__all__ = ["build_diffusion_model"]

logger = logging.getLogger(__name__)

# How the preset `small_denoiser` differs in the checkpoints of earlier releases. Their runs go on as they began.
_EARLIER_SMALL = {"norm_num_groups": 16, "include_spacing_input": True}


def build_diffusion_model(
    latents: TrainingLatents,
    *,
    denoiser: Callable[[], torch.nn.Module] | None = None,
    diffusion_weights: str | os.PathLike | None = None,
    scheduler: Any = None,
    scale_factor: float | None = None,
    quick_start: bool = False,
    seed: int = 0,
    conditions: Mapping[str, str] | None = None,
    given_contrasts: int | None = None,
) -> DiffusionModel:
    """
    A denoiser for these latents, together with its scheduler and scale factor. The U-Net is its attribute `denoiser`.

    The arguments are those of `train_diffusion`, and `seed` decides the initial weights. The architecture of
    `diffusion_weights` takes the place of a preset's. A value in `denoiser` that you have set must agree with it.
    Unless `conditions` is None, a model that has conditions is also given the categories that are new in these latents.
    """
    weights = diffusion_weights
    set_seed(seed)
    if weights:
        model = _trained_model(latents, weights, denoiser, scheduler, conditions, given_contrasts)
    else:
        model = _new_model(latents, denoiser, scheduler, conditions or {}, given_contrasts or 0)
        if flag("quick_start", quick_start):
            quick_start_denoiser(model.denoiser)
        if quick_start or model.declared_conditions:
            balance_embeddings(model.denoiser)
    flash = getattr(denoiser, "keywords", {}).get("use_flash_attention")
    if flash is not None:
        # MONAI's constructor refuses it without a GPU, although its attention blocks run with it on a CPU too.
        for block in model.denoiser.modules():
            if isinstance(block, SABlock | CrossAttentionBlock):
                block.use_flash_attention = flash
    model.check_latents(latents.autoencoder_id, len(latents.first["image"]), latents.source)
    if (model.modalities or model.published) and model.intensity_range != latents.intensity_range:
        ranges = [each or "the modality's own" for each in (model.intensity_range, latents.intensity_range)]
        logger.warning("%s was trained with the intensity range %s, but these latents have %s.", weights, *ranges)
    model.autoencoder_id = latents.autoencoder_id
    model.intensity_range = latents.intensity_range
    check_fields(latents, model)

    if scale_factor is not None:
        model.set_scale_factor(scale_factor)
    elif not weights and not latents.is_resumed:  # A checkpoint brings the factor that its run began with.
        model.set_scale_factor(latents.scale_factor())
    if model.modalities or not weights:  # What a bare file was trained on stays unknown.
        seen = {scan.checked_modality() for scan in latents.scans if "training" in scan.sections}
        model.modalities = sorted(seen.union(model.modalities))
    return model


def _new_model(
    latents: TrainingLatents, denoiser: Any, scheduler: Any, conditions: Mapping[str, str], given_contrasts: int
) -> DiffusionModel:
    definition = define("denoiser", denoiser or MAISI_DENOISER)
    chosen = chosen_arguments(denoiser)
    drawn = drawn_channels(latents, given_contrasts)
    if chosen.get("out_channels", drawn) != drawn:
        raise ValueError(
            f"The latents of {latents.source} have {drawn} channels to learn, but the denoiser has "
            f"out_channels={chosen['out_channels']}."
        )
    definition["out_channels"] = drawn
    if chosen.get("in_channels", drawn) == drawn:  # The given latents join the input that the user has described.
        definition["in_channels"] = len(latents.first["image"])
    schedule = define_scheduler(scheduler or "rflow")
    saved = resumed_identity(latents)
    if saved.get("denoiser") == {**definition, **_EARLIER_SMALL} and not chosen.keys() & _EARLIER_SMALL.keys():
        definition = saved["denoiser"]
        schedule = saved["scheduler"] if scheduler == "rflow_small" else schedule
    declared = learn_conditions(latents, conditions, {}, saved)
    model = DiffusionModel(
        definition, schedule, latents.runtime.device, conditions=declared, given_contrasts=given_contrasts
    )
    model.label_dropout = 0.0
    return model


def _trained_model(
    latents: TrainingLatents,
    weights: str | os.PathLike,
    denoiser: Any,
    scheduler: Any,
    conditions: Mapping[str, str] | None,
    given_contrasts: int | None,
) -> DiffusionModel:
    """Load a model, and give it the inputs that it lacks."""
    model = DiffusionModel.from_pretrained(
        weights, denoiser=denoiser, scheduler=scheduler, device=latents.runtime.device
    )
    if (
        getattr(denoiser, "keywords", {}).get("include_top_region_index_input")
        and "top_region_index" not in model.vectors
    ):
        raise ValueError(f"{weights} knows no body regions, and can't gain them. Leave body_region off.")
    _check_architecture(denoiser, model, weights)
    given = model.given_contrasts if given_contrasts is None else given_contrasts
    drawn = drawn_channels(latents, given)
    if given < model.given_contrasts:
        raise ValueError(f"given_contrasts is {given}, but {weights} takes {model.given_contrasts}. Leave it unset.")
    if drawn != model.denoiser.out_channels:
        raise ValueError(
            f"With given_contrasts={given}, the latents of {latents.source} have {drawn} channels to learn, but "
            f"{weights} has out_channels={model.denoiser.out_channels}. Fine-tuning can't change how many it draws."
        )
    known = model.declared_conditions
    declared = known if conditions is None else learn_conditions(latents, conditions, known, resumed_identity(latents))
    if declared == known and given == model.given_contrasts:
        return model
    return with_new_inputs(model, declared, given, len(latents.first["image"]))


def _check_architecture(denoiser: Any, model: DiffusionModel, weights: str | os.PathLike) -> None:
    """Raise if the user gave the denoiser an argument that the model of these weights doesn't have."""
    own = model.definitions["denoiser"]
    actual = {name: each.default for name, each in inspect.signature(class_of(own)).parameters.items()} | own
    actual.pop("use_flash_attention", None)  # It is no part of the architecture.
    wanted = define("denoiser", denoiser) if denoiser else {}
    for name in sorted(chosen_arguments(denoiser).keys() - {"use_flash_attention"}):
        if wanted[name] != actual.get(name):
            raise ValueError(
                f"The denoiser's {name}={wanted[name]} conflicts with diffusion_weights, because {weights} has "
                f"{name}={actual.get(name)}. Take it out of `denoiser`."
            )
