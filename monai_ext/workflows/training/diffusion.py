"""The diffusion model of a training: a new one that suits the latents, or one to fine-tune or to steer."""

from __future__ import annotations

import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.networks.blocks import CrossAttentionBlock, SABlock

from monai_ext.data import LoadAlignedLabeld
from monai_ext.diffusion.definitions import GIVING_WAY, MAISI_DENOISER, class_of, define, define_scheduler
from monai_ext.diffusion.finetuning import with_new_inputs
from monai_ext.diffusion.inputs import Channels
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.diffusion.prior import Prior
from monai_ext.diffusion.schedule import build_scheduler, takes_plain_flow_steps
from monai_ext.networks.weights.folder import DATA_KEY
from monai_ext.training.batches import set_seed
from monai_ext.training.checkpoints import SCRATCH
from monai_ext.training.initialization import balance_embeddings, quick_start_denoiser
from monai_ext.utils.arguments import flag
from monai_ext.workflows.training.denoiser_inputs import (
    check_fields,
    check_labels_are_known,
    drawn_channels,
    learn_conditions,
    learn_labels,
)
from monai_ext.workflows.training.latents import TrainingLatents
from monai_ext.workflows.training.presets import chosen_arguments
from monai_ext.workflows.training.remembering import measure_prior, remember_scans

logger = logging.getLogger(__name__)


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
    with_labels: bool | None = None,
) -> DiffusionModel:
    """
    A denoiser for these latents, together with its scheduler and scale factor. The U-Net is its attribute `denoiser`.

    The arguments are those of `train_diffusion`, and `seed` decides the initial weights. The architecture of
    `diffusion_weights` takes the place of a preset's. A value in `denoiser` that you have set must agree with it.
    If `conditions` is None beside `diffusion_weights`, the model is one to steer, and stays as it is.
    """
    weights = diffusion_weights
    is_trained = conditions is not None or not weights
    saved = latents.checkpoint("diffusion") if is_trained else {}
    identity = saved.get("identity", {})
    # What a resumed run has measured. One without any began before models had a record, and goes on without.
    earlier = saved.get("model") or {}
    if saved and with_labels not in (None, bool(earlier.get("label_codes"))):
        raise ValueError(f"with_labels is {with_labels}, but the run that is resumed began otherwise. Leave it unset.")
    codes = LabelCodes(**earlier["label_codes"]) if earlier.get("label_codes") else None
    set_seed(seed)
    if weights:
        model = _trained_model(
            latents, weights, denoiser, scheduler, conditions, given_contrasts, identity, codes or with_labels
        )
    else:
        if not saved and scale_factor is None:  # A checkpoint brings the factor that its run began with.
            scale_factor = latents.scale_factor()
        codes = codes or (learn_labels(latents) if with_labels else None)
        set_seed(seed)
        model = _new_model(
            latents, denoiser, scheduler, conditions or {}, given_contrasts or 0, saved, codes, scale_factor
        )
        if flag("quick_start", quick_start) and not model.prior:
            quick_start_denoiser(model.denoiser)
        if quick_start or model.declared_conditions:
            balance_embeddings(model.denoiser)
        model.start = SCRATCH  # type: ignore[assignment]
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
    if is_trained and (earlier.get(DATA_KEY) or not saved):
        remember_scans(model, latents)
    if saved:
        model.sampler = earlier.get("sampler", "euler")
    if is_trained and model.label_codes:
        check_labels_are_known(latents, model.label_codes)
    if model.modalities or not weights:  # What a bare file was trained on stays unknown.
        seen = {scan.checked_modality() for scan in latents.scans if "training" in scan.sections}
        model.modalities = sorted(seen.union(model.modalities))
    return model


def _new_model(
    latents: TrainingLatents,
    denoiser: Any,
    scheduler: Any,
    conditions: Mapping[str, str],
    given_contrasts: int,
    saved: Mapping[str, Any],
    codes: LabelCodes | None,
    scale_factor: Any,
) -> DiffusionModel:
    definition = define("denoiser", denoiser or MAISI_DENOISER)
    schedule = define_scheduler(scheduler or "rflow")
    chosen = chosen_arguments(denoiser)
    identity = saved.get("identity", {})
    if identity and getattr(denoiser, "is_small", False):  # A small preset gives way to what a run began with.
        definition = {**identity["denoiser"], **{name: definition[name] for name in chosen}}
        schedule = identity["scheduler"] if scheduler in GIVING_WAY else schedule

    drawn = drawn_channels(latents, given_contrasts)
    is_flow = takes_plain_flow_steps(build_scheduler(schedule))
    prior = None
    if saved:
        prior = Prior(**saved["model"]["prior"]) if (saved["model"] or {}).get("prior") else None
    elif is_flow and getattr(denoiser, "preset", "").startswith("laptop"):
        prior = measure_prior(latents, drawn, scale_factor, codes, LoadAlignedLabeld())
    channels = Channels(drawn, codes.channels if codes else 0, len(latents.first["image"]) - drawn, prior is not None)
    if chosen.get("out_channels", drawn) != drawn:
        raise ValueError(
            f"The latents of {latents.source} have {drawn} channels to learn, but the denoiser has "
            f"out_channels={chosen['out_channels']}."
        )
    if prior and not saved and "num_channels" not in chosen:  # A level must be wider than what it predicts.
        least = 16 * math.ceil(channels.arguments["out_channels"] / 12)
        definition["num_channels"] = [max(count, least) for count in definition["num_channels"]]
    if chosen.get("in_channels", drawn) == drawn:  # The other inputs join the one that the user has described.
        definition |= channels.arguments
    model = DiffusionModel(
        {**definition, "out_channels": channels.arguments["out_channels"]},
        schedule,
        latents.runtime.device,
        conditions=learn_conditions(latents, conditions, {}, identity),
        given_contrasts=given_contrasts,
        label_codes=codes,
        prior=prior,
    )
    model.label_dropout = 0.0
    model.sampler = "multistep" if is_flow else "euler"
    return model


def _trained_model(
    latents: TrainingLatents,
    weights: str | os.PathLike,
    denoiser: Any,
    scheduler: Any,
    conditions: Mapping[str, str] | None,
    given_contrasts: int | None,
    identity: Mapping[str, Any],
    labels: LabelCodes | bool | None,
) -> DiffusionModel:
    """Load a model, and give it the inputs that it lacks. `labels` are a resumed run's codes, or `with_labels`."""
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
    if drawn != model.channels.drawn:
        raise ValueError(
            f"With given_contrasts={given}, the latents of {latents.source} have {drawn} channels to learn, but "
            f"{weights} has out_channels={model.channels.drawn}. Fine-tuning can't change how many it draws."
        )
    known = model.declared_conditions
    declared = known if conditions is None else learn_conditions(latents, conditions, known, identity)
    if labels is False and model.label_codes:
        raise ValueError(f"with_labels is False, but {weights} draws label maps, and can't stop. Leave it unset.")
    codes = None if model.label_codes or not labels else learn_labels(latents) if labels is True else labels
    start = model.denoiser_id()
    if declared != known or given != model.given_contrasts or codes:
        model = with_new_inputs(model, declared, given, len(latents.first["image"]), codes)
    model.start = start  # type: ignore[assignment]
    return model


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
