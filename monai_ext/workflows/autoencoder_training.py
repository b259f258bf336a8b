"""Training the autoencoder on patches of scans."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from monai_ext.data.io.discovery import Inputs
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.infer_config import IMAGE_CONFIG
from monai_ext.training.autoencoder import AutoencoderLosses, AutoencoderRecipe, build
from monai_ext.training.initialization import quick_start_autoencoder
from monai_ext.training.loop import TrainingLoop, fit
from monai_ext.training.patches import CentralPatches, RandomPatches
from monai_ext.utils.arguments import flag, integer, per_axis
from monai_ext.workflows.pipeline import on_main
from monai_ext.workflows.preflight import list_scans
from monai_ext.workflows.runtime import Runtime

__all__ = ["train"]

logger = logging.getLogger(__name__)


def train(
    inputs: Inputs,
    output_dir: str | os.PathLike,
    loop: TrainingLoop,
    *,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    weights: str | os.PathLike | None = None,
    autoencoder: Callable[[], AutoencoderKlMaisi] | None = None,
    quick_start: bool = False,
    losses: AutoencoderLosses | None = None,
    patch_size: int | Sequence[int] = 64,
    validation_size: int | Sequence[int] = 128,
    augmentation: Sequence[Callable] = (),
    mr_augmentation: Sequence[Callable] = (),
    scans_in_memory: int = 0,
    gradient_checkpointing: bool = False,
    preprocessing: Preprocessing | None = None,
    runtime: Runtime | None = None,
) -> Path:
    """
    Train the autoencoder, or resume its training. Returns `output_dir/autoencoder`, for `from_pretrained`.

    Args:
        inputs: files, folders and datalists. A datalist's `validation` section selects the best model.
        output_dir: gets the models, the checkpoint and the TensorBoard logs.
        loop: how long and how fast to train.
        modality: for every scan whose datalist entry names none.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
        weights: those to start from, as `from_pretrained` takes them. They bring their own architecture.
        autoencoder: builds the network if there are no `weights`; by default the one of MAISI.
        quick_start: give that network initial weights from which it learns much more in a few hundred steps.
        losses: by default L1 and KL alone.
        patch_size: in voxels. Smaller scans are padded.
        validation_size: of the box in the middle of each validation scan that is reconstructed.
        augmentation: MONAI array transforms for each patch.
        mr_augmentation: likewise, but only for MR, and applied first.
        scans_in_memory: how many scans are read once rather than for every patch.
        gradient_checkpointing: recompute each block in the backward pass, to save memory.
        preprocessing: by default `Preprocessing()`.
        runtime: how to run the network; by default `Runtime()`.
    """
    runtime, preprocessing = runtime or Runtime(), preprocessing or Preprocessing()
    patch, box = per_axis("patch_size", patch_size, int), per_axis("validation_size", validation_size, int)
    integer("scans_in_memory", scans_in_memory, minimum=0)
    scans = on_main(runtime.layout, partial(list_scans, inputs, modality, dataset_dir))
    for_training, held_out = ([s for s in scans if section in s.sections] for section in ("training", "validation"))
    if not for_training:
        raise ValueError(f'{inputs} lists no scan under "training".')

    torch.manual_seed(loop.seed)
    network = AutoencoderKlMaisi.from_pretrained(weights) if weights else _initialise(autoencoder, quick_start)
    if flag("gradient_checkpointing", gradient_checkpointing):
        network.enable_gradient_checkpointing()
    recipe = AutoencoderRecipe(runtime.place(network), losses or AutoencoderLosses()).to(runtime.device)
    recipe.check_patch_size(patch)

    if runtime.layout.is_main:
        logger.info("Scans for training: %d, for validation: %d.", len(for_training), len(held_out))
    training = RandomPatches(for_training, preprocessing, scans_in_memory, patch, augmentation, mr_augmentation)
    room = max(0, scans_in_memory - len(for_training))
    validation = CentralPatches(held_out, preprocessing, room, box, network.downsampling)
    return fit(recipe, training, validation, Path(output_dir).expanduser(), loop, runtime)


def _initialise(builder: Callable[[], AutoencoderKlMaisi] | None, quick_start: bool) -> AutoencoderKlMaisi:
    network = build("autoencoder", builder or partial(AutoencoderKlMaisi, **IMAGE_CONFIG))
    if not isinstance(network, AutoencoderKlMaisi):
        raise ValueError(f"autoencoder must be a monai_ext.networks.AutoencoderKlMaisi, but is a {type(network)}.")
    if flag("quick_start", quick_start):
        quick_start_autoencoder(network)
    return network
