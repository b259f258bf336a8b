"""A denoiser together with everything that is needed to draw latents from it."""

from __future__ import annotations

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.functional import pad

from monai_ext.diffusion.anatomy import without_lesions
from monai_ext.diffusion.condition_embedding import (
    FEATURES,
    add_condition_embedding,
    condition_features,
    conditioned,
)
from monai_ext.diffusion.conditions import Condition, describe_conditions, restore_conditions
from monai_ext.diffusion.definitions import Definition, build_network
from monai_ext.diffusion.denoising import denoise, touched_by
from monai_ext.diffusion.guidance import Guidance, drop_labels, unconditional
from monai_ext.diffusion.inputs import EXTENT, LABELS, LABELS_GIVEN, Channels
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.loading import read_diffusion_model
from monai_ext.diffusion.padding import Padding, cropped
from monai_ext.diffusion.prior import Prior, inside_scan, place_channels
from monai_ext.diffusion.schedule import (
    build_scheduler,
    draw_timesteps,
    inference_scheduler,
    scheduler_warnings,
    training_target,
)
from monai_ext.execution.replay import replayed
from monai_ext.networks.acceleration import constant_weights
from monai_ext.networks.weights.folder import DATA_KEY, write_model
from monai_ext.networks.weights.runs import where_kept
from monai_ext.networks.weights.state_dicts import digest, load_strictly
from monai_ext.settings.kinds import LESIONS
from monai_ext.utils.modalities import MODALITIES

logger = logging.getLogger(__name__)

# The conditions that are vectors, and their lengths. NVIDIA's denoisers take them times 100.
_VECTORS = {"spacing": 3, "top_region_index": 4, "bottom_region_index": 4}
VECTOR_SCALE = 100
_DEFAULT_STRENGTH = 0.5


class Steering(Protocol):
    """What a diffusion model needs of a `ControlNetModel`."""

    lesion_labels: list[int]

    def embed_mask(self, mask: torch.Tensor) -> torch.Tensor: ...

    def __call__(self, *args: Any) -> Any: ...


class DiffusionModel(nn.Module):
    """
    A denoiser with its noise scheduler. Get one from `from_pretrained` or `monai_ext.workflows.build_diffusion_model`.

    Latents are *unscaled* as the autoencoder gives and takes them, and *scaled* once multiplied by `scale_factor`.

    Args:
        denoiser: the network's class as a dotted path under `_target_`, beside its arguments.
        scheduler: the noise scheduler, in the same form.
        device: where the network is built.
        conditions: what `declared_conditions` of another model holds.
        given_contrasts: how many of a scan's contrasts are given. Their latents follow the noisy one in the input.
        label_codes: how label maps become channels, if it draws those too.
        prior: the Gaussian from which the denoiser predicts only the difference, if any.

    Attributes:
        denoiser: the network.
        scheduler: the scheduler that it is trained with.
        scale_factor: what latents are multiplied by before the denoiser sees them.
        declared_conditions: the datalist fields that it learnt from, each with its `kind`.
        given_contrasts: as above.
        autoencoder_id: the `weights_id` of the autoencoder whose latents it models, if known.
        modalities: the modalities that it was trained on, if known.
        example: the size and conditions of a usual scan that it was trained on, if known.
        data: what else it remembers of those scans, such as their spacing and their sizes. It may be empty.
        sampler: the one that it is sampled with by default.
        intensity_range: the intensities that became 0 and 1 in those scans, if the modality's rule wasn't used.
        label_dropout: the probability with which its training dropped class labels, if known. Guidance needs some.
        published: its name, if it is one of NVIDIA's models.

    Example:
        A denoising loop of your own, which gives what `sample` does::

            import torch
            from monai_ext.diffusion import DiffusionModel

            model = DiffusionModel.from_pretrained("run/diffusion")
            conditions = model.conditions([{"modality": "ct", "spacing": [1.5, 1.5, 2.0]}])
            x = torch.randn(1, model.denoiser.out_channels, 8, 8, 8)
            scheduler = model.scheduler_for(x.shape[2:], steps=10)
            with torch.no_grad():
                for timestep in scheduler.timesteps:
                    prediction = model.predict(x, timestep[None], conditions)
                    x, estimate = scheduler.step(prediction, timestep, x)
            latent = x / model.scale_factor  # for the autoencoder's `decode`
    """

    scale_factor: torch.Tensor
    scheduler: Any

    def __init__(
        self,
        denoiser: Definition,
        scheduler: Definition,
        device: str | torch.device = "cpu",
        *,
        conditions: Mapping[str, Condition] | None = None,
        given_contrasts: int = 0,
        label_codes: LabelCodes | None = None,
        prior: Prior | None = None,
    ) -> None:
        super().__init__()
        self.definitions = {"denoiser": denoiser, "scheduler": scheduler}
        self.denoiser = build_network(denoiser, torch.device(device))
        self.declared_conditions = dict(conditions or {})
        if conditions:
            add_condition_embedding(self.denoiser, conditions)
        self.given_contrasts = given_contrasts
        self.label_codes = label_codes
        self.prior = prior.to(device) if prior else None
        labels = label_codes.channels if label_codes else 0
        channels = Channels(self.denoiser.out_channels - labels, labels, has_place=prior is not None)
        self.channels = replace(channels, given=self.denoiser.in_channels - sum(channels.parts))
        # RFlowScheduler never initialises itself as a Module, so it can't be a submodule.
        object.__setattr__(self, "scheduler", build_scheduler(scheduler))
        self.register_buffer("scale_factor", torch.ones((), device=device))
        self.autoencoder_id: str | None = None
        self.modalities: list[str] = []
        self.example: dict[str, Any] = {}
        self.data: dict[str, Any] = {}
        self.sampler = "euler"
        self.intensity_range: list[float] | None = None
        self.label_dropout: float | None = None
        self.published: str | None = None
        # The fields of `_VECTORS` that the denoiser takes, and what a latent's size must be a multiple of.
        self.vectors = [field for field in _VECTORS if getattr(self.denoiser, f"include_{field}_input", False)]
        self.multiple: int = 2 ** (len(self.denoiser.block_out_channels) - 1)
        for warning in scheduler_warnings(self.scheduler):
            logger.warning("%s", warning)

    @classmethod
    def from_pretrained(
        cls,
        weights: str | os.PathLike,
        *,
        denoiser: Any = None,
        scheduler: Any = None,
        device: str | torch.device = "cpu",
    ) -> DiffusionModel:
        """
        Open a published model by its name, a saved model, or a file in NVIDIA's layout.

        Args:
            weights: the name, the file, or the folder of the model or of its run.
            denoiser: the network's class, or a `functools.partial` of it. It is needed for a class that isn't MONAI's,
                and for a file in NVIDIA's layout that isn't of one of NVIDIA's architectures.
            scheduler: `"rflow"`, `"ddpm"` or a class in the same form, for such a file. For any other model it must be
                the one that it was trained with, but may clip differently.
            device: where to put the model.
        """
        config, state, name = read_diffusion_model(weights, denoiser, scheduler)
        with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away.
            model = cls.from_config(config, device, weights)
        load_strictly(model.denoiser, state, weights)
        model.set_scale_factor(config["scale_factor"])
        model.published = name
        return model

    @classmethod
    def from_config(cls, config: Mapping[str, Any], device: str | torch.device, source: object) -> DiffusionModel:
        """Build the model of a `config`, with new weights. `source` names it in errors."""
        model = cls(
            config["denoiser"],
            config["scheduler"],
            device,
            conditions=restore_conditions(config.get("conditions", {}), source),
            given_contrasts=config.get("given_contrasts", 0),
            label_codes=LabelCodes(**config["label_codes"]) if config.get("label_codes") else None,
            prior=Prior(**config["prior"]) if config.get("prior") else None,
        )
        for name in ("autoencoder_id", "modalities", "example", DATA_KEY, "sampler", "intensity_range"):
            setattr(model, name, config.get(name, getattr(model, name)))
        # A model that lists its modalities and no dropout was trained here from scratch, without any.
        model.label_dropout = config.get("label_dropout", 0.0 if model.modalities else None)
        return model

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write a folder for `from_pretrained`."""
        write_model(folder, self.denoiser, self.config)

    @property
    def config(self) -> dict[str, Any]:
        """All that is saved besides the denoiser's weights."""
        config: dict[str, Any] = {
            **self.definitions,
            "scale_factor": self.scale_factor.item(),
            "autoencoder_id": self.autoencoder_id,
            "modalities": self.modalities,
            "example": self.example,
            "intensity_range": self.intensity_range,
            "label_dropout": self.label_dropout,
        }
        if self.declared_conditions or self.given_contrasts:
            config["given_contrasts"] = self.given_contrasts
            config["conditions"] = describe_conditions(self.declared_conditions)
        if self.data or self.label_codes or self.prior:
            config[DATA_KEY] = self.data
            config["sampler"] = self.sampler
            config["label_codes"] = self.label_codes and asdict(self.label_codes)
            config["prior"] = self.prior and self.prior.config
        return config

    def denoiser_id(self) -> str:
        """Return a digest of the denoiser's weights as they are now."""
        return digest(self.denoiser.state_dict())

    def set_scale_factor(self, value: float) -> None:
        """Set `scale_factor` to a positive number."""
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"scale_factor must be a positive number, but is {value!r}.")
        self.scale_factor.fill_(value)

    def check_latents(self, autoencoder_id: str, channels: int, source: object) -> None:
        """Raise unless this models the latents of `source`, whose contrasts have so many channels together."""
        if self.autoencoder_id not in (None, autoencoder_id):
            raise ValueError(
                f"The diffusion model belongs to the autoencoder {self.autoencoder_id[:12]}, but {source} has "
                f"{autoencoder_id[:12]}, whose latents mean something else. Use the weights that it was trained with."
                f"{where_kept(source, self.autoencoder_id)}"
            )
        if self.channels.drawn + self.channels.given != channels or bool(self.channels.given) > self.given_contrasts:
            raise ValueError(
                f"The latents of {source} have {channels} channels, but the denoiser has "
                f"in_channels={self.denoiser.in_channels} and out_channels={self.denoiser.out_channels}."
            )

    def conditions(self, items: Sequence[Mapping[str, Any]], label_dropout: float = 0.0) -> dict[str, torch.Tensor]:
        """
        Turn the fields of a batch's items into the `conditions` of `forward`, `predict` and `sample`.

        Args:
            items: each has `modality`, and `spacing` and the body regions if the denoiser takes them. A declared
                condition that an item lacks is unknown. With several contrasts, `modality` lists them all with commas
                between, and the first that isn't given decides the class label. `extent` is the image's size without
                its padding.
            label_dropout: the probability with which each declared condition becomes unknown, and with which all of
                them do together with the class label.
        """
        result = {f"{field}_tensor": torch.stack([_vector(item, field) for item in items]) for field in self.vectors}
        if self.denoiser.num_class_embeds:
            result["class_labels"] = torch.tensor([self._class_label(item["modality"]) for item in items])
        if self.declared_conditions:
            result[FEATURES] = condition_features(self.declared_conditions, items, label_dropout)
        if self.data.get("padding") and all("extent" in item for item in items):
            result[EXTENT] = torch.stack([self._padding.extent_of(item) for item in items])
        result = drop_labels(result, len(items), label_dropout)
        return {name: value.to(self.scale_factor.device) for name, value in result.items()}

    def forward(
        self,
        latent: torch.Tensor,
        conditions: Mapping[str, torch.Tensor],
        timesteps: torch.Tensor | None = None,
        *,
        controlnet: Steering | None = None,
        mask: torch.Tensor | None = None,
        noise: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """
        Add noise to latents, and let the denoiser predict. Returns the prediction and its target, for a loss.

        The two are equal where there is nothing to learn: in the padding, and in a label map that is given.

        Args:
            latent: unscaled latents `[N, C, X, Y, Z]` of all contrasts, the given ones first, as a cache holds them.
            conditions: the result of `conditions`.
            timesteps: one for each latent. By default they are drawn at random.
            controlnet: a ControlNet that steers the denoiser.
            mask: the label maps for that ControlNet or for `label_codes`, `[N, 1, ...]`, on the encoded images' grid.
            noise: what is added, in the `noise_shape`. By default it is drawn at random.
        """
        size = latent.shape[2:]
        latent = latent.to(self.scale_factor.device)
        conditions = self._padding.within(conditions, latent)
        latent = self._padding.pad_latent(latent)
        mask = None if mask is None else self._padding.pad_mask(mask, size)
        given, clean = latent.tensor_split([self.channels.given], dim=1)
        clean = clean * self.scale_factor
        is_learnt = torch.ones_like(clean, dtype=torch.bool)
        if self.label_codes:
            labels = self._label_channels(mask)
            is_given = conditions.setdefault(LABELS_GIVEN, labels.new_zeros(len(labels), dtype=torch.bool))
            conditions[LABELS] = labels
            clean = torch.cat([clean, labels], dim=1)
            is_learnt = torch.cat([is_learnt, ~_per_item(is_given).expand_as(labels)], dim=1)
        if EXTENT in conditions:
            is_learnt = is_learnt & (inside_scan(conditions[EXTENT], clean.shape[2:]) > 0)

        noise = torch.randn_like(clean) if noise is None else noise.to(clean.device)
        timesteps = (draw_timesteps(self.scheduler, clean) if timesteps is None else timesteps).to(clean.device)
        noisy = self.scheduler.add_noise(clean, noise, timesteps)
        embedded = None if controlnet is None or mask is None else controlnet.embed_mask(mask)
        prediction = self.predict(
            noisy,
            timesteps,
            conditions,
            given=given if self.given_contrasts else None,
            controlnet=controlnet,
            embedded_mask=embedded,
        )
        target = training_target(self.scheduler, clean, noise, timesteps)
        return cropped(torch.where(is_learnt, prediction, target), size), cropped(target, size)

    def predict(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        conditions: Mapping[str, torch.Tensor],
        *,
        given: torch.Tensor | None = None,
        controlnet: Steering | None = None,
        embedded_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """
        Run the denoiser once. Returns what a scheduler's `step` takes, in float32.

        Args:
            x: noisy scaled latents in the `noise_shape`, on the model's device.
            timesteps: one for each latent.
            conditions: the result of `conditions`.
            given: the unscaled latents of the given contrasts, if the model has any.
            controlnet: a ControlNet that steers the denoiser.
            embedded_mask: the result of that ControlNet's `embed_mask`.
        """
        if (controlnet is None) != (embedded_mask is None):
            raise ValueError("A ControlNet needs a mask, and a mask needs a ControlNet. Give both or neither.")
        arguments = dict(conditions)
        timesteps = timesteps.to(x.device).expand(len(x))
        noise_share = _per_item(timesteps / self.scheduler.num_train_timesteps) if self.prior else x.new_ones(())
        others = []
        if given is not None or self.given_contrasts:
            given = self._checked("given", given, [len(x), self.channels.given, *x.shape[2:]])
            others.append(given * self.scale_factor)
        extent = arguments.pop(EXTENT, None)
        if self.prior:
            others.append(place_channels(x.new_full((len(x), 3), math.inf) if extent is None else extent, x.shape[2:]))
        if self.label_codes:
            is_given = _per_item(arguments.pop(LABELS_GIVEN, x.new_zeros(len(x), dtype=torch.bool)))
            is_clean = is_given & (torch.arange(x.shape[1], device=x.device) >= self.channels.drawn).view(-1, 1, 1, 1)
            if LABELS in arguments:
                x = torch.where(is_clean, torch.cat([x[:, : self.channels.drawn], arguments.pop(LABELS)], dim=1), x)
            noise_share = noise_share * ~is_clean
            others.append(is_given.expand_as(x[:, :1]).to(x.dtype))
        features = arguments.pop(FEATURES) if self.declared_conditions else None

        def network(x: torch.Tensor) -> torch.Tensor:
            x = torch.cat([x, *others], dim=1) if others else x
            if controlnet is not None:
                down, middle = controlnet(x, timesteps, arguments.get("class_labels"), embedded_mask)
                arguments.update(down_block_additional_residuals=down, mid_block_additional_residual=middle)
            with conditioned(self.denoiser, features):
                return self.denoiser(x, timesteps=timesteps, **arguments).float()

        return self.prior.velocity(network, x, noise_share) if self.prior else network(x)

    @torch.no_grad()
    def sample(
        self,
        size: Sequence[int],
        conditions: Mapping[str, torch.Tensor],
        steps: int | None = None,
        progress: bool = False,
        *,
        guidance_scale: float = 0.0,
        noise: torch.Tensor | None = None,
        given: torch.Tensor | None = None,
        init: torch.Tensor | None = None,
        strength: float | None = None,
        inpaint: torch.Tensor | None = None,
        controlnet: Steering | None = None,
        mask: torch.Tensor | None = None,
        lesion_labels: Sequence[int] | None = None,
        sampler: str | None = None,
    ) -> torch.Tensor:
        """
        Draw an unscaled latent `[N, C, *size]` for each item. All noise comes from the CPU's generator.

        A model with `label_codes` and no `mask` draws a label map too. Its channels follow the latent's.

        Args:
            size: the latent's size.
            conditions: the result of `conditions`.
            steps: as for `scheduler_for`.
            progress: whether to show a progress bar.
            guidance_scale: how strongly to push towards the class label, the declared conditions and the mask's
                lesions. 0 turns guidance off.
            noise: the noise to start from, in the `noise_shape`. By default it is drawn at random.
            given: the unscaled latents of the given contrasts, if the model has any.
            init: an unscaled latent to start from, after noise is added to it.
            strength: how much noise that is, as for `scheduler_for`. By default it is 0.5, or 1 with `inpaint`.
            inpaint: a mask `[1, 1, ...]` on the grid of the image or of the latent. Where it is 0, `init` is kept.
            controlnet: a ControlNet that steers the denoiser.
            mask: the label maps for that ControlNet or for `label_codes`, `[N, 1, ...]`, on the grid of the image.
            lesion_labels: the labels of `mask` that guidance pushes towards. By default they are the ControlNet's.
            sampler: as for `scheduler_for`.
        """
        count = len(next(iter(conditions.values()))) if conditions else 1 if noise is None else len(noise)
        shape = self.noise_shape(size, count)
        if init is None and (strength is not None or inpaint is not None):
            raise ValueError("strength and inpaint say what to keep of `init`, but there is none.")
        if strength is None:
            strength = _DEFAULT_STRENGTH if init is not None and inpaint is None else 1.0
        scheduler = self.scheduler_for(shape[2:], steps, strength, sampler)
        noise = self._checked("noise", torch.randn(shape) if noise is None else noise, shape)

        start = self._padding.blank([count, self.channels.drawn, *size], noise.device)
        inputs = self._padding.within(conditions, start)
        kept = redrawn = None
        if init is not None or EXTENT in inputs:
            start = start if init is None else self._checked("init", init, list(start.shape))
            kept, redrawn = self._kept(start, inpaint, inputs.get(EXTENT))
        replacements = unconditional(conditions)
        if given is not None:
            inputs["given"] = self._padding.pad_latent(
                self._checked("given", given, [count, self.channels.given, *size])
            )
        mask = None if mask is None else self._padding.pad_mask(mask, size)
        if mask is not None and self.label_codes:
            inputs[LABELS] = self._label_channels(mask)
            inputs[LABELS_GIVEN] = noise.new_ones(count, dtype=torch.bool)
        elif mask is not None:
            if controlnet is None:
                raise ValueError("A mask needs a ControlNet. Give both or neither.")
            inputs["embedded_mask"] = controlnet.embed_mask(mask)
            lesions = (
                controlnet.lesion_labels if lesion_labels is None else LESIONS.check("lesion_labels", lesion_labels)
            )
            if guidance_scale and lesions:
                healthy = without_lesions(mask, lesions)
                if (healthy != mask.cpu()).any():
                    replacements["embedded_mask"] = controlnet.embed_mask(healthy)

        def predict_from(x: Any, timesteps: Any, given: Any = None, embedded_mask: Any = None, **others: Any) -> Any:
            return self.predict(x, timesteps, others, given=given, controlnet=controlnet, embedded_mask=embedded_mask)

        predict = replayed(predict_from, [self, controlnet] if isinstance(controlnet, nn.Module) else [self])
        if guidance_scale and replacements:
            predict = Guidance(predict, replacements, guidance_scale, one_batch=noise.device.type == "cuda")
        with constant_weights():
            latent = denoise(functools.partial(predict, **inputs), scheduler, noise, kept, redrawn, progress)
        latent, labels = cropped(latent, size).tensor_split([self.channels.drawn], dim=1)
        return latent / self.scale_factor if mask is not None else torch.cat([latent / self.scale_factor, labels], 1)

    def noise_shape(self, size: Sequence[int], count: int = 1) -> list[int]:
        """The shape in which latents of this size are denoised. A model with a record of its `data` pads them."""
        return [count, self.denoiser.out_channels, *self._padding.size_for(size)]

    def scheduler_for(
        self, size: Sequence[int], steps: int | None = None, strength: float = 1.0, sampler: str | None = None
    ) -> Any:
        """
        Return a scheduler for one sample, with MONAI's `timesteps`, `add_noise` and `step(prediction, timestep, x)`.

        Args:
            size: the latent's size, on which the timesteps of rectified flow depend.
            steps: how many steps the whole way from pure noise takes. By default rectified flow takes 30 with
                `euler` and 10 with `multistep`, and DDPM all of its own.
            strength: the share of the scheduler's time at which to start. The steps before that time are left out.
            sampler: `"euler"` or `"multistep"`. By default it is the model's.
        """
        return inference_scheduler(self.definitions["scheduler"], size, steps, strength, sampler or self.sampler)

    @property
    def _padding(self) -> Padding:
        return Padding(self.data, self.multiple)

    def _kept(self, init: torch.Tensor, inpaint: Any, extent: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scaled latent that denoising starts from, and where it doesn't return to that, if not everywhere."""
        size = init.shape[2:]
        redrawn = None if extent is None else inside_scan(extent, self._padding.size_for(size)) > 0
        if inpaint is not None:
            touched = self._padding.pad_mask(touched_by(inpaint, size).to(init.device), size)
            redrawn = touched if redrawn is None else touched & redrawn
        return pad(self._padding.pad_latent(init) * self.scale_factor, [0] * 7 + [self.channels.labels]), redrawn

    def _label_channels(self, mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None or self.label_codes is None:
            raise ValueError("This model learns label maps too, so it needs each latent's `mask`.")
        return self.label_codes.encode(mask.as_subclass(torch.Tensor).to(self.scale_factor.device))

    def _class_label(self, modality: str) -> int:
        contrasts = [each.strip() for each in modality.split(",")]
        if len(contrasts) <= self.given_contrasts:
            raise ValueError(
                f"modality is {modality!r}, but it must list the model's {self.given_contrasts} given contrasts and "
                "then those that it draws, with commas between."
            )
        drawn = contrasts[self.given_contrasts]
        if drawn not in MODALITIES:
            raise ValueError(f"modality is {drawn!r}, but it must be one of {', '.join(MODALITIES)}.")
        if MODALITIES[drawn] >= self.denoiser.num_class_embeds:
            raise ValueError(
                f"{drawn} has the class {MODALITIES[drawn]}, but num_class_embeds is only "
                f"{self.denoiser.num_class_embeds}."
            )
        return MODALITIES[drawn]

    def _checked(self, name: str, latent: torch.Tensor | None, shape: list[int]) -> torch.Tensor:
        """Return a latent as a plain float32 tensor on the model's device, if it has this shape."""
        if latent is None or list(latent.shape) != shape:
            found = "is missing" if latent is None else f"has the shape {list(latent.shape)}"
            needed = f"latents of the shape {shape}" if shape[1] else "none"
            raise ValueError(f"`{name}` {found}, but this model takes {needed}.")
        return latent.as_subclass(torch.Tensor).to(self.scale_factor.device, torch.float32)


def _per_item(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, 1, 1, 1, 1)


def _vector(item: Mapping[str, Any], field: str) -> torch.Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        vector = torch.as_tensor(item.get(field), dtype=torch.float32).reshape(_VECTORS[field])
        if vector.isfinite().all():
            return vector * VECTOR_SCALE
    scan = f" for {item['source']}" if "source" in item else ""
    raise ValueError(
        f"The denoiser needs {field} as a list of {_VECTORS[field]} numbers, but it is {item.get(field)!r}{scan}."
    )
