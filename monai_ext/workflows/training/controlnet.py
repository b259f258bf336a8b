"""The ControlNet of a training: a new one, or one to fine-tune."""

from __future__ import annotations

import os

from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.training.batches import set_seed
from monai_ext.training.initialization import quick_start_controlnet
from monai_ext.utils.arguments import flag
from monai_ext.workflows.training.latents import TrainingLatents

__all__ = ["build_controlnet"]


def build_controlnet(
    latents: TrainingLatents,
    diffusion_model: DiffusionModel,
    *,
    controlnet_weights: str | os.PathLike | None = None,
    quick_start: bool = False,
    seed: int = 0,
) -> ControlNetModel:
    """
    A ControlNet for this model and these latents. MONAI's `ControlNetMaisi` is its attribute `network`.

    The arguments are those of `train_controlnet`, and `seed` decides the weights that the denoiser doesn't give.
    """
    downsampling = int(latents.first["padded_size"][0]) // latents.first["image"].shape[1]
    set_seed(seed)
    if not controlnet_weights:
        controlnet = ControlNetModel.from_denoiser(diffusion_model, downsampling)
        controlnet.labels = [0]  # An empty list would say that its labels aren't known.
        if flag("quick_start", quick_start):
            quick_start_controlnet(controlnet.network)
        return controlnet
    controlnet = ControlNetModel.from_pretrained(controlnet_weights, diffusion_model)
    controlnet.check_partner(diffusion_model, downsampling)
    controlnet.autoencoder_id = diffusion_model.autoencoder_id
    controlnet.denoiser_id = diffusion_model.denoiser_id()
    return controlnet
