"""A denoiser together with everything that is needed to draw latents from it."""

from __future__ import annotations

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.inferers import DiffusionInferer
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, RFlowScheduler
from torch import nn

from monai_ext.data import MODALITIES
from monai_ext.networks.denoiser import Definition, define, define_scheduler, instantiate, read_switches
from monai_ext.networks.weights.folder import read_model, write_model
from monai_ext.networks.weights.state_dicts import load_strictly, unwrap

__all__: list[str] = []

logger = logging.getLogger(__name__)

# The conditions that are vectors, and their lengths. NVIDIA's denoisers take them times 100.
_VECTORS = {"spacing": 3, "top_region_index": 4, "bottom_region_index": 4}
_VECTOR_SCALE = 100


class DiffusionModel(nn.Module):
    """
    Attributes:
        scale_factor: what latents are multiplied by before the denoiser sees them.
        autoencoder_id: the `weights_id` of the autoencoder whose latents it models, if known.
        modalities: those it was trained on, if known.
        example: the size and conditions of one scan that it was trained on, if known.
    """

    scale_factor: torch.Tensor

    def __init__(self, denoiser: Definition, scheduler: Definition, device: torch.device) -> None:
        super().__init__()
        self.definitions = {"denoiser": denoiser, "scheduler": scheduler}
        # MONAI refuses flash attention without a GPU, so it can't be part of a saved definition.
        self.denoiser = instantiate(denoiser, use_flash_attention=device.type == "cuda").to(device)
        # In the inferer, because RFlowScheduler never initialises itself as a Module, and so can't be a submodule.
        self.inferer: Any = DiffusionInferer(instantiate(scheduler))
        self.register_buffer("scale_factor", torch.ones((), device=device))
        self.autoencoder_id: str | None = None
        self.modalities: list[str] = []
        self.example: dict[str, Any] = {}

    @classmethod
    def load(cls, weights: str | os.PathLike, denoiser: Any, scheduler: Any, device: torch.device) -> DiffusionModel:
        """Open a saved model, or a file in NVIDIA's layout. Only the latter needs `denoiser` and `scheduler`."""
        content, config = read_model(Path(weights).expanduser())
        state = unwrap(content, weights)
        if config is None:
            config = _describe_bare_file(content, denoiser, scheduler, weights)
        elif "denoiser" not in config:
            raise ValueError(f"{weights} is not a diffusion model. An autoencoder belongs under `weights`.")
        elif scheduler is not None and define_scheduler(scheduler) != config["scheduler"]:
            raise ValueError(
                f"{weights} was trained with the scheduler {config['scheduler']}. Leave `scheduler` unset."
            )

        model = cls(config["denoiser"], config["scheduler"], device)
        try:
            load_strictly(model.denoiser, state, weights)
        except ValueError as error:
            raise ValueError(f"{error}\nSet `denoiser` to the architecture that they were trained with.") from None
        model.set_scale_factor(config["scale_factor"])
        model.autoencoder_id = config.get("autoencoder_id")
        model.modalities, model.example = config.get("modalities", []), config.get("example", {})
        return model

    def save(self, folder: Path) -> None:
        config = {
            **self.definitions,
            "scale_factor": self.scale_factor.item(),
            "autoencoder_id": self.autoencoder_id,
            "modalities": self.modalities,
            "example": self.example,
        }
        write_model(folder, self.denoiser.state_dict(), config)

    def set_scale_factor(self, value: float) -> None:
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"scale_factor must be a positive number, but is {value!r}.")
        self.scale_factor.fill_(value)

    @property
    def vectors(self) -> list[str]:
        """The fields, other than `modality`, that the denoiser is conditioned on."""
        return [field for field in _VECTORS if getattr(self.denoiser, f"include_{field}_input", False)]

    @property
    def multiple(self) -> int:
        """What a latent's size must be a multiple of."""
        return 2 ** (len(self.denoiser.block_out_channels) - 1)

    def check_latents(self, autoencoder_id: str, channels: int, source: object) -> None:
        """Raise unless the latents of `source` are the ones that this models."""
        if self.autoencoder_id not in (None, autoencoder_id):
            raise ValueError(
                f"The diffusion model belongs to the autoencoder {self.autoencoder_id[:12]}, but {source} has "
                f"{autoencoder_id[:12]}, whose latents mean something else. Use the weights that it was trained with."
            )
        if (self.denoiser.in_channels, self.denoiser.out_channels) != (channels, channels):
            raise ValueError(
                f"The latents of {source} have {channels} channels, but the denoiser has "
                f"in_channels={self.denoiser.in_channels} and out_channels={self.denoiser.out_channels}."
            )

    def conditions(self, items: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        """The denoiser's keyword arguments for a batch, from `modality` and the `vectors` of its items."""
        result = {f"{field}_tensor": torch.stack([_vector(item, field) for item in items]) for field in self.vectors}
        if classes := self.denoiser.num_class_embeds:
            labels = [MODALITIES[item["modality"]] for item in items]
            if max(labels) >= classes:
                raise ValueError(f"A modality has the class {max(labels)}, but num_class_embeds is only {classes}.")
            result["class_labels"] = torch.tensor(labels)
        return {name: value.to(self.scale_factor.device) for name, value in result.items()}

    def forward(
        self, latent: torch.Tensor, conditions: Mapping[str, torch.Tensor], timesteps: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Add noise to unscaled latents, at random timesteps unless given. Returns the prediction and its target."""
        scheduler, clean = self.inferer.scheduler, latent.to(self.scale_factor.device) * self.scale_factor
        noise = torch.randn_like(clean)
        is_flow = isinstance(scheduler, RFlowScheduler)
        if timesteps is None:
            count, end = (len(clean),), scheduler.num_train_timesteps
            timesteps = scheduler.sample_timesteps(clean) if is_flow else torch.randint(end, count)
        timesteps = timesteps.to(clean.device)
        prediction = self.inferer(clean, functools.partial(self.denoiser, **conditions), noise, timesteps).float()
        if is_flow:
            return prediction, clean - noise
        if scheduler.prediction_type == "v_prediction":
            return prediction, scheduler.get_velocity(clean, noise, timesteps)
        return prediction, clean if scheduler.prediction_type == "sample" else noise

    def sample(
        self, size: Sequence[int], conditions: Mapping[str, torch.Tensor], steps: int | None, progress: bool = False
    ) -> torch.Tensor:
        """One unscaled latent `[1, C, *size]`. By default rectified flow takes 30 steps, and DDPM all of its own."""
        scheduler, device = self._schedule(size, steps), self.scale_factor.device
        noise = torch.randn(1, self.denoiser.in_channels, *size).to(device)
        latent = self.inferer.sample(noise, functools.partial(self.denoiser, **conditions), scheduler, verbose=progress)
        return latent.float() / self.scale_factor

    def _schedule(self, size: Sequence[int], steps: int | None) -> Any:
        scheduler = self.inferer.scheduler
        total = scheduler.num_train_timesteps
        if isinstance(scheduler, RFlowScheduler):
            scheduler.set_timesteps(steps or 30, input_img_size_numel=math.prod(size))
        elif isinstance(scheduler, DDPMScheduler) and steps and steps != total:
            # MONAI's DDPM step goes back by one timestep, however many are skipped. DDIM can skip.
            arguments = {
                k: v for k, v in self.definitions["scheduler"].items() if k not in ("_target_", "variance_type")
            }
            scheduler = DDIMScheduler(**arguments)
            scheduler.set_timesteps(steps)
            # Its step goes back by this stride, which its own timesteps don't keep to.
            scheduler.timesteps = torch.arange(total - 1, -1, -(total // steps))
        else:
            scheduler.set_timesteps(steps or total)
        return scheduler


def _vector(item: Mapping[str, Any], field: str) -> torch.Tensor:
    try:
        vector = torch.as_tensor(item.get(field), dtype=torch.float32).reshape(_VECTORS[field])
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"The denoiser needs {field} as a list of {_VECTORS[field]} numbers, but it is {item.get(field)!r}"
            + (f" for {item['source']}." if "source" in item else ".")
        ) from None
    return vector * _VECTOR_SCALE


def _describe_bare_file(content: Mapping[str, Any], denoiser: Any, scheduler: Any, source: object) -> dict[str, Any]:
    if content.get("scale_factor") is None:
        raise ValueError(f"{source} has no scale_factor beside its unet_state_dict, so it is not a diffusion model.")
    switches = read_switches(unwrap(content, source))
    if scheduler is None:
        # Of NVIDIA's models, only the one for DDPM knows body regions and no modality.
        is_ddpm = switches["include_top_region_index_input"] and not switches["num_class_embeds"]
        scheduler = "ddpm" if is_ddpm else "rflow"
        logger.info("%s doesn't name its scheduler. Taking %s; set `scheduler` if that is wrong.", source, scheduler)
    schedule = define_scheduler(scheduler)
    if "num_train_timesteps" in content:
        schedule.setdefault("num_train_timesteps", int(content["num_train_timesteps"]))
    return {
        "denoiser": {**define("denoiser", denoiser), **switches},
        "scheduler": schedule,
        "scale_factor": float(content["scale_factor"]),
    }
