"""The diffusion model's trainer and loss."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import l1_loss
from torch.optim import Optimizer

from monai_ext.diffusion.conditions import describe_conditions, kinds_of
from monai_ext.diffusion.inputs import LABELS_GIVEN
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import enable_gradient_checkpointing
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.training import DiffusionTrainerSettings
from monai_ext.training.batches import read_example
from monai_ext.training.label_maps import stacked_masks
from monai_ext.training.latent_checks import use_unscaled_latents
from monai_ext.training.task import Item, TrainingTask
from monai_ext.training.trainer import ResumableTrainer
from monai_ext.utils.pictures import Planes, draw, image_planes, latent_planes

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Decode = Callable[[torch.Tensor], torch.Tensor]

_PICTURE_STEPS = 10
_GIVEN_SHARE = 0.4  # of the examples whose label map is given, for a model that draws label maps too
_VALIDATION_TIMES = (0.125, 0.375, 0.625, 0.875)  # Fixed, because the loss varies more with time than with training.


class DiffusionTrainer(ResumableTrainer):
    """
    Trains a diffusion model on latents, into `output_dir/diffusion`. `network` is its denoiser.

    The arguments that aren't listed are those of `ResumableTrainer`. A new run has an `lr_decay` of 2, as NVIDIA's.

    Args:
        model: the result of `monai_ext.workflows.build_diffusion_model`.
        optimizer: the optimiser of `model.denoiser`.
        train_data_loader: gives items as `LatentDataset(scale=False)` does. The model scales them.
        loss: compares the prediction with its target.
        decode: turns a latent into an image, for the pictures.
        options: `evaluator`, `train_handlers`, `epoch_length`, and the config's settings, such as `max_steps`.

    Example:
        >>> import torch
        >>> from monai_ext.training import DiffusionTrainer, ResumableLoader
        >>> from monai_ext.workflows import TrainingLatents, build_diffusion_model, from_preset
        >>> latents = TrainingLatents("cache")
        >>> model = build_diffusion_model(latents, denoiser=from_preset("small_denoiser"))
        >>> optimizer = torch.optim.Adam(model.denoiser.parameters(), 1e-4)
        >>> loader = ResumableLoader(latents.dataset("training"))
        >>> folder = DiffusionTrainer(model, optimizer, loader, "run", latents.runtime, max_steps=1).run()
    """

    settings_class = DiffusionTrainerSettings

    def __init__(
        self,
        model: DiffusionModel,
        optimizer: Optimizer,
        train_data_loader: Iterable,
        output_dir: str | os.PathLike,
        runtime: Runtime,
        *,
        loss: Loss = l1_loss,
        decode: Decode | None = None,
        **options: Any,
    ) -> None:
        task = DiffusionTask(model, loss, decode)
        super().__init__(task, {task.name: optimizer}, train_data_loader, output_dir, runtime, **options)
        if self.settings.gradient_checkpointing:
            enable_gradient_checkpointing(model.denoiser)
        self.model = model
        self.network = model.denoiser
        training = getattr(train_data_loader, "dataset", [])
        first = read_example(training, 0, 0)[0] if len(training) else {}
        if "padded_size" in first and not model.data:
            model.example = {
                "size": torch.as_tensor(first["padded_size"]).tolist(),
                "modality": first["modality"],
                **{field: torch.as_tensor(first[field]).tolist() for field in ("spacing", *model.vectors)},
            }

    def _resume(self) -> str | None:
        validating_at = super()._resume()  # First, because the checkpoint brings the scale factor.
        use_unscaled_latents(self, self.model)
        if self.settings.label_dropout:
            self.model.label_dropout = self.settings.label_dropout
            for condition in self.model.declared_conditions.values():
                condition.knows_unknown = True
        return validating_at


class DiffusionTask(TrainingTask):
    """Trains a diffusion model on unscaled latents. With `decode`, its pictures show scans, and otherwise latents."""

    name = "diffusion"

    def __init__(self, model: DiffusionModel, loss: Loss, decode: Decode | None) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.decode = decode

    def trained(self) -> dict[str, torch.nn.Module]:
        return {self.name: self.model}

    def identity(self) -> dict[str, Any]:
        model = self.model
        identity = {"autoencoder": model.autoencoder_id, "scale_factor": self.settings.scale_factor}
        identity |= model.definitions
        if model.declared_conditions:
            # Whether unknown values are learnt may change in a run, with its label_dropout.
            fixed = {name: replace(each, knows_unknown=False) for name, each in model.declared_conditions.items()}
            identity |= {"conditions": kinds_of(fixed), "condition_statistics": describe_conditions(fixed)}
        return identity

    def forward(self, batch: list[Item], step: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        conditions = self.model.conditions(batch, self.settings.label_dropout)
        if self.model.label_codes:
            conditions[LABELS_GIVEN] = (torch.rand(len(batch)) < _GIVEN_SHARE).to(self.model.scale_factor.device)
        loss = self._loss(batch, conditions)
        return loss, {"loss": loss}

    def validate(self, item: Item) -> float:
        conditions = self.model.conditions([item])
        return fmean(self._loss([item], conditions, time).item() for time in validation_times(self.model))

    def _loss(self, batch: list[Item], conditions: Any, timesteps: torch.Tensor | None = None) -> torch.Tensor:
        latent = torch.stack([item["image"] for item in batch])
        return self.loss(*self.model(latent, conditions, timesteps, mask=self._masks(batch))).mean()

    def _masks(self, batch: list[Item]) -> torch.Tensor | None:
        return stacked_masks(batch) if self.model.label_codes else None

    def draw(self, item: Item) -> Image.Image:
        rows = sample_rows(self.model, item, self.decode, mask=self._masks([item]))
        return draw(rows, item["image"].shape[1:], item.get("spacing", [1, 1, 1]))


def sample_rows(model: DiffusionModel, item: Item, decode: Decode | None, **control: Any) -> dict[str, Planes]:
    """Return a picture's rows for an item and for a sample like it: scans if they can be decoded, and else latents."""
    given, real = item["image"][None].tensor_split([model.channels.given], dim=1)
    latents = {"the given contrast": given} if model.given_contrasts else {}
    latents[Path(item["source"]).name] = real
    latents["a sample with the same conditions"] = model.sample(
        real.shape[2:],
        model.conditions([item]),
        _PICTURE_STEPS,
        given=given if model.given_contrasts else None,
        **control,
    )
    return {
        title: image_planes(decode(each)[0]) if decode else latent_planes(each[0]) for title, each in latents.items()
    }


def validation_times(model: DiffusionModel) -> Sequence[torch.Tensor]:
    """Return the timesteps at which a held-out latent is tried, each as a batch of one."""
    return (torch.tensor(_VALIDATION_TIMES) * model.scheduler.num_train_timesteps).long().split(1)
