"""The diffusion model's loss."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from monai_ext.networks.diffusion_model import DiffusionModel
from monai_ext.training.recipe import Item, Recipe
from monai_ext.utils.pictures import draw, image_planes, latent_planes

__all__: list[str] = []

_VALIDATION_TIMES = (0.125, 0.375, 0.625, 0.875)  # fixed, because the loss varies more with time than with training
_PICTURE_STEPS = 10


class DiffusionRecipe(Recipe):
    """Trains a diffusion model on unscaled latents. With `decode`, its pictures show scans as well."""

    name = "diffusion"

    def __init__(
        self,
        model: DiffusionModel,
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        decode: Callable[[torch.Tensor], torch.Tensor] | None,
        fixed_scale_factor: float | None,
    ) -> None:
        super().__init__()
        self.model, self.loss, self.decode, self.fixed_scale_factor = model, loss, decode, fixed_scale_factor

    def trained(self) -> dict[str, torch.nn.Module]:
        return {self.name: self.model}

    def identity(self) -> dict[str, Any]:
        return {
            "autoencoder": self.model.autoencoder_id,
            "scale_factor": self.fixed_scale_factor,
            **self.model.definitions,
        }

    def forward(self, batch: list[Item], step: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        loss = self.loss(*self.model(torch.stack([item["image"] for item in batch]), self.model.conditions(batch)))
        return loss, {"loss": loss}

    def validate(self, item: Item) -> float:
        latent, conditions = item["image"][None], self.model.conditions([item])
        timesteps = (torch.tensor(_VALIDATION_TIMES) * self.model.inferer.scheduler.num_train_timesteps).long()
        return fmean(self.loss(*self.model(latent, conditions, timestep[None])).item() for timestep in timesteps)

    def draw(self, item: Item) -> Image.Image:
        sample = self.model.sample(item["image"].shape[1:], self.model.conditions([item]), _PICTURE_STEPS)
        rows = {
            f"latent of {Path(item['source']).name}": latent_planes(item["image"]),
            "sampled latent, with the same conditions": latent_planes(sample[0]),
        }
        if self.decode:
            rows["decoded sample"] = image_planes(self.decode(sample)[0])
        return draw(rows, item["padded_size"], item["spacing"])

    def export(self, folder: Path) -> None:
        self.model.save(folder)
