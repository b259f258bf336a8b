"""The ControlNet of a training: a new one, or one to fine-tune."""

from __future__ import annotations

import os

from monai_ext.data.record import grids_record
from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks.weights.folder import DATA_KEY
from monai_ext.networks.weights.state_dicts import digest
from monai_ext.training.batches import set_seed
from monai_ext.training.checkpoints import SCRATCH
from monai_ext.training.initialization import quick_start_controlnet
from monai_ext.utils.arguments import flag
from monai_ext.workflows.training.latents import TrainingLatents


def build_controlnet(
    latents: TrainingLatents,
    diffusion_model: DiffusionModel,
    *,
    controlnet_weights: str | os.PathLike | None = None,
    quick_start: bool = False,
    seed: int = 0,
    fill_body: bool | None = None,
) -> ControlNetModel:
    """
    A ControlNet for this model and these latents. MONAI's `ControlNetMaisi` is its attribute `network`.

    The arguments are those of `train_controlnet`, and `seed` decides the weights that the denoiser doesn't give.
    """
    if diffusion_model.label_codes:
        raise ValueError(
            "This diffusion model was trained --with-labels, so it follows label maps without a ControlNet."
        )
    set_seed(seed)
    if controlnet_weights:
        controlnet = ControlNetModel.from_pretrained(controlnet_weights, diffusion_model)
        controlnet.check_partner(diffusion_model, latents.downsampling)
        controlnet.autoencoder_id = diffusion_model.autoencoder_id
        controlnet.denoiser_id = diffusion_model.denoiser_id()
    else:
        controlnet = ControlNetModel.from_denoiser(diffusion_model, latents.downsampling)
        controlnet.labels = [0]  # An empty list would say that its labels aren't known.
        if flag("quick_start", quick_start):
            quick_start_controlnet(controlnet.network)
    controlnet.start = digest(controlnet.network.state_dict()) if controlnet_weights else SCRATCH  # type: ignore[assignment]
    resumed = (latents.checkpoint("controlnet").get("model") or {}).get(DATA_KEY, {})
    if fill_body is None:
        fill_body = (resumed or controlnet.data).get("fill_body", False)
    controlnet.data = {**controlnet.data, "spacing": grids_record(latents.grids)["spacing"], "fill_body": fill_body}
    return controlnet
