"""The ControlNet's trainer and loss."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import adaptive_max_pool3d, l1_loss
from torch.optim import Optimizer

from monai_ext.diffusion.anatomy import PUBLISHED_LESIONS, region_contrastive_loss, without_lesions
from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.diffusion.schedule import draw_timesteps
from monai_ext.networks import enable_gradient_checkpointing
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.training import ControlNetTrainerSettings
from monai_ext.training.diffusion import Decode, Loss, sample_rows, validation_times
from monai_ext.training.label_maps import check_training_labels, masks_record, stacked_masks
from monai_ext.training.latent_checks import use_unscaled_latents
from monai_ext.training.task import Item, TrainingTask
from monai_ext.training.trainer import ResumableTrainer
from monai_ext.utils.pictures import draw, image_planes

logger = logging.getLogger(__name__)


class ControlNetTrainer(ResumableTrainer):
    """
    Trains a ControlNet for a frozen diffusion model, into `output_dir/controlnet`. `network` is its `ControlNetMaisi`.

    The arguments that aren't listed are those of `ResumableTrainer`. A new run has an `lr_decay` of 2, as NVIDIA's.

    Args:
        controlnet: the result of `monai_ext.workflows.build_controlnet`.
        diffusion_model: the model that it steers, which is frozen here.
        optimizer: the optimiser of `controlnet.network`.
        train_data_loader: gives items as `LatentDataset(scale=False, transform=LoadAlignedLabeld())` does.
        loss: compares the prediction with its target, voxel by voxel. By default it is L1.
        decode: turns a latent into an image, for the pictures.
        options: `evaluator`, `train_handlers`, `epoch_length`, and the config's settings, such as `max_steps`.

    Example:
        >>> import torch
        >>> from monai_ext.data import LoadAlignedLabeld
        >>> from monai_ext.training import ControlNetTrainer, ResumableLoader
        >>> from monai_ext.workflows import TrainingLatents, build_controlnet, build_diffusion_model
        >>> latents = TrainingLatents("cache")
        >>> model = build_diffusion_model(latents, diffusion_weights="run/diffusion")
        >>> controlnet = build_controlnet(latents, model)
        >>> optimizer = torch.optim.AdamW(controlnet.network.parameters(), 1e-5)
        >>> loader = ResumableLoader(latents.dataset("training", LoadAlignedLabeld()))
        >>> folder = ControlNetTrainer(controlnet, model, optimizer, loader, "run", latents.runtime, max_steps=1).run()
    """

    settings_class = ControlNetTrainerSettings

    def __init__(
        self,
        controlnet: ControlNetModel,
        diffusion_model: DiffusionModel,
        optimizer: Optimizer,
        train_data_loader: Iterable,
        output_dir: str | os.PathLike,
        runtime: Runtime,
        *,
        loss: Loss | None = None,
        decode: Decode | None = None,
        **options: Any,
    ) -> None:
        loss = loss or partial(l1_loss, reduction="none")
        task = self._task = ControlNetTask(controlnet, diffusion_model, loss, decode)
        super().__init__(task, {task.name: optimizer}, train_data_loader, output_dir, runtime, **options)
        if task.weighted_labels and loss(torch.zeros(1, 1, 2, 2, 2), torch.ones(1, 1, 2, 2, 2)).ndim == 0:
            raise ValueError("weighted_loss_label needs the loss of each voxel. Give the loss reduction='none'.")
        if self.settings.gradient_checkpointing:
            enable_gradient_checkpointing(controlnet.network)
            enable_gradient_checkpointing(diffusion_model.denoiser)  # The gradients pass through its way up.
        self.controlnet = controlnet
        self.network = controlnet.network
        use_unscaled_latents(self, diffusion_model)

    def _resume(self) -> str | None:
        validating_at = super()._resume()
        if self.settings.lesion_labels is None:
            self.settings.lesion_labels = self.controlnet.lesion_labels
        lesions = self.settings.lesion_labels
        if self.settings.contrastive_weight and not lesions:
            raise ValueError(
                f"contrastive_weight needs lesion_labels, the labels of your lesions. NVIDIA's are {PUBLISHED_LESIONS}."
            )
        self.controlnet.lesion_labels = lesions
        is_main = self.runtime.layout.is_main
        training = getattr(self.data_loader, "dataset", [])
        seen = check_training_labels(training, self.evaluator.dataset, is_main)
        self.controlnet.data |= masks_record(training, self._task.decode)
        self.controlnet.labels = sorted({*self.controlnet.labels, *seen}) if self.controlnet.labels and seen else []
        # Few datasets have all of NVIDIA's lesions.
        wanted = {
            "weighted_loss_label": self._task.weighted_labels,
            "lesion_labels": [] if lesions == PUBLISHED_LESIONS else lesions,
        }
        for name, labels in wanted.items():
            absent = sorted(set(labels) - set(seen))
            if absent and seen and is_main:
                logger.warning("%s has %s, but the label maps for training have only %s.", name, absent, seen)
        return validating_at


class ControlNetTask(TrainingTask):
    """The diffusion loss of a frozen model that a ControlNet steers."""

    name = "controlnet"

    def __init__(self, controlnet: ControlNetModel, model: DiffusionModel, loss: Loss, decode: Decode | None) -> None:
        super().__init__()
        self.controlnet = controlnet
        self.model = model.requires_grad_(False).eval()
        self.loss = loss
        self.decode = decode

    @property
    def weighted_labels(self) -> Sequence[int]:
        return self.settings.weighted_loss_label if self.settings.weighted_loss > 1 else []

    def trained(self) -> dict[str, torch.nn.Module]:
        return {self.name: self.controlnet}

    def identity(self) -> dict[str, Any]:
        return {
            "autoencoder": self.controlnet.autoencoder_id,
            "diffusion_weights": self.controlnet.denoiser_id,
            "controlnet": self.controlnet.definition,
        }

    def forward(self, batch: list[Item], step: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        latent = torch.stack([item["image"] for item in batch]).to(self.model.scale_factor.device)
        mask = stacked_masks(batch)
        # They are drawn here, because the contrastive loss predicts again from the same noisy latents.
        noise = torch.randn(self.model.noise_shape(latent.shape[2:], len(latent)), device=latent.device)
        timesteps = draw_timesteps(self.model.scheduler, noise)
        predict = partial(
            self.model, latent, self.model.conditions(batch), timesteps, controlnet=self.controlnet, noise=noise
        )
        prediction, target = predict(mask=mask)
        loss = self._weighted_loss(prediction, target, mask)
        if not self.settings.contrastive_weight:
            return loss, {"loss": loss}
        healthy = without_lesions(mask, self.controlnet.lesion_labels)
        lesions = healthy != mask.cpu()
        healthy_prediction = predict(mask=healthy)[0] if lesions.any() else prediction
        contrastive = region_contrastive_loss(prediction, healthy_prediction, target, lesions.to(target.device))
        loss = loss + self.settings.contrastive_weight * contrastive
        return loss, {"loss": loss, "contrastive_loss": contrastive}

    def validate(self, item: Item) -> float:
        mask = stacked_masks([item])
        predict = partial(
            self.model, item["image"][None], self.model.conditions([item]), controlnet=self.controlnet, mask=mask
        )
        pairs = map(predict, validation_times(self.model))
        return fmean(self._weighted_loss(prediction, target, mask).item() for prediction, target in pairs)

    def draw(self, item: Item) -> Image.Image:
        mask = stacked_masks([item])
        rows = {
            "the label map": image_planes(mask[0] / max(1, int(mask.max()))),
            **sample_rows(self.model, item, self.decode, controlnet=self.controlnet, mask=mask),
        }
        return draw(rows, item["image"].shape[1:], item.get("spacing", [1, 1, 1]))

    def _weighted_loss(self, prediction: torch.Tensor, target: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        errors = self.loss(prediction, target)
        if not self.weighted_labels:
            return errors.mean()
        is_chosen = torch.isin(mask.int(), torch.tensor(self.weighted_labels, dtype=torch.int, device=mask.device))
        is_weighted = adaptive_max_pool3d(is_chosen.float(), target.shape[2:]) > 0  # However thin a label is.
        return (errors * torch.where(is_weighted, self.settings.weighted_loss, 1.0).to(errors.device)).mean()
