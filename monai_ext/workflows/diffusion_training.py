"""Training a diffusion model on latents: those of a cache, or encoded on the fly."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import l1_loss

from monai_ext.data import LatentCache, LatentDataset, OnTheFlyDataset, Preprocessing
from monai_ext.data.io.discovery import Inputs
from monai_ext.data.scan import Scan
from monai_ext.networks import enable_gradient_checkpointing
from monai_ext.networks.denoiser import MAISI_DENOISER, define, define_scheduler
from monai_ext.networks.diffusion_model import DiffusionModel
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.training.checkpoints import checkpoint_path
from monai_ext.training.diffusion import DiffusionRecipe
from monai_ext.training.initialization import quick_start_denoiser
from monai_ext.training.loop import TrainingLoop, fit
from monai_ext.utils.arguments import flag
from monai_ext.workflows.preflight import list_scans, load_autoencoder
from monai_ext.workflows.runtime import Runtime

__all__ = ["train_diffusion"]

logger = logging.getLogger(__name__)


def train_diffusion(
    output_dir: str | os.PathLike,
    loop: TrainingLoop,
    *,
    cache_dir: str | os.PathLike | None = None,
    inputs: Inputs | None = None,
    weights: str | os.PathLike | None = None,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    preprocessing: Preprocessing | None = None,
    flips: Sequence[str] = (),
    diffusion_weights: str | os.PathLike | None = None,
    denoiser: Callable[[], torch.nn.Module] | None = None,
    quick_start: bool = False,
    scheduler: Any = None,
    scale_factor: float | None = None,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = l1_loss,
    gradient_checkpointing: bool = False,
    runtime: Runtime | None = None,
) -> Path:
    """
    Train a diffusion model, or resume its training. Returns `output_dir/diffusion`, for `sample`.

    Args:
        output_dir: gets the models, the checkpoint and the TensorBoard logs.
        loop: how long and how fast to train.
        cache_dir: the latents. With it, the next six arguments aren't used, and no autoencoder is loaded.
        inputs: scans to encode on the fly, if there is no `cache_dir`.
        weights: the autoencoder that encodes them.
        modality: as for `encode`.
        dataset_dir: as for `encode`.
        preprocessing: as for `encode`.
        flips: as for `encode`.
        diffusion_weights: a model to fine-tune: a folder that this wrote, or a file in NVIDIA's layout.
        denoiser: the network's class, or a `functools.partial` of it with keywords; by default the one of MAISI.
        quick_start: give that network initial weights from which it learns much more in a few hundred steps.
        scheduler: `"rflow"`, `"ddpm"`, or a class as for `denoiser`; by default that of `diffusion_weights`, or rflow.
        scale_factor: by default that of `diffusion_weights`, or 1 / std of the latents.
        loss: compares the prediction with its target.
        gradient_checkpointing: recompute each block in the backward pass, to save memory.
        runtime: how to run the networks; by default `Runtime()`.
    """
    runtime, denoiser, output_dir = runtime or Runtime(), denoiser or MAISI_DENOISER, Path(output_dir).expanduser()
    latents: Callable[..., Any]
    if cache_dir:
        cache = LatentCache(cache_dir)
        scans = [entry.scan for entry in cache.entries().values()]
        latents, autoencoder_id, decode = partial(LatentDataset, cache), cache.settings.weights, None
    elif inputs and weights:
        scans, vae = list_scans(inputs, modality, dataset_dir), load_autoencoder(runtime, weights)
        latents = partial(
            OnTheFlyDataset,
            inputs,
            partial(runtime.encode, vae),
            modality=modality,
            dataset_dir=dataset_dir,
            preprocessing=preprocessing,
            flips=flips,
            downsampling=vae.downsampling,
        )
        autoencoder_id, decode = weights_id(vae), partial(runtime.decode, vae)
        loop = replace(loop, num_workers=0)  # the autoencoder lives in this process
    else:
        raise ValueError("train_diffusion needs a cache_dir, or else scans and the autoencoder's weights.")
    training = latents(section="training", scale=False)
    validation: Any = latents(section="validation", scale=False) if "validation" in training.sections else []

    torch.manual_seed(loop.seed)
    if diffusion_weights:
        model = DiffusionModel.load(diffusion_weights, denoiser, scheduler, runtime.device)
        if (
            define("denoiser", denoiser).get("include_top_region_index_input")
            and "top_region_index" not in model.vectors
        ):
            raise ValueError(f"{diffusion_weights} knows no body regions, and can't gain them. Leave body_region off.")
    else:
        model = DiffusionModel(define("denoiser", denoiser), define_scheduler(scheduler or "rflow"), runtime.device)
        if flag("quick_start", quick_start):
            quick_start_denoiser(model.denoiser)
    first = training[0]
    model.check_latents(autoencoder_id, len(first["image"]), cache_dir or weights)
    for section, examples in (("training", training), ("validation", validation)):
        if examples:
            _check_examples(model, examples, [scan for scan in scans if section in scan.sections])

    if scale_factor is not None:
        model.set_scale_factor(scale_factor)
    elif not diffusion_weights and not checkpoint_path(output_dir, DiffusionRecipe.name).exists():
        model.set_scale_factor(latents(scale=True).scale_factor)
    if model.modalities or not diffusion_weights:  # what a bare file was trained on stays unknown
        seen = {scan.checked_modality() for scan in scans if "training" in scan.sections}
        model.modalities = sorted(seen.union(model.modalities))
    model.autoencoder_id = autoencoder_id
    model.example = {
        "size": first["padded_size"].tolist(),
        "modality": first["modality"],
        **{field: torch.as_tensor(first[field]).tolist() for field in ("spacing", *model.vectors)},
    }
    if flag("gradient_checkpointing", gradient_checkpointing):
        enable_gradient_checkpointing(model.denoiser)

    if runtime.layout.is_main:
        logger.info("Latents for training: %d, for validation: %d.", len(training), len(validation))
    return fit(DiffusionRecipe(model, loss, decode, scale_factor), training, validation, output_dir, loop, runtime)


def _check_examples(model: DiffusionModel, latents: LatentDataset | OnTheFlyDataset, scans: Sequence[Scan]) -> None:
    """Raise now, rather than at some step, unless the denoiser can take every latent and its conditions."""
    latents.require(*model.vectors)
    for scan in scans:
        model.conditions(
            [{**scan.fields, "source": scan.path, "spacing": [1] * 3, "modality": scan.checked_modality()}]
        )
    for index, shape in enumerate(latents.shapes):
        if any(length % model.multiple for length in shape):
            raise ValueError(
                f"The latent of {latents[index]['source']} has the size {list(shape)}, but the denoiser needs "
                f"multiples of {model.multiple}. Give it fewer levels, or encode with `--grid maisi`."
            )
