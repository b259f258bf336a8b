"""Drawing scans with loaded models: encode the real contrasts, denoise, decode, and return to the output's grid."""

from __future__ import annotations

import hashlib
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from monai_ext import __version__
from monai_ext.data.io.label_maps import LabelMap
from monai_ext.data.modality import is_ct
from monai_ext.diffusion.schedule import takes_plain_flow_steps
from monai_ext.networks.weights.hub import DENOISERS
from monai_ext.networks.weights.state_dicts import digest
from monai_ext.runtime.runtime import Runtime, is_finite
from monai_ext.training.batches import derive_seed
from monai_ext.utils.hardware import is_out_of_memory
from monai_ext.workflows.batch.preflight import check_budget
from monai_ext.workflows.sampling.advice import input_warnings
from monai_ext.workflows.sampling.conditioning import Conditioning
from monai_ext.workflows.sampling.denoising import Denoised, denoise_batch
from monai_ext.workflows.sampling.grids import from_drawing_grid, output_affine
from monai_ext.workflows.sampling.inputs import SampleInputs, erases, read_inputs
from monai_ext.workflows.sampling.models import load_models
from monai_ext.workflows.sampling.records import (
    FORMAT_VERSION,
    file_digests,
    input_names,
    origin_of,
    without_embeddings,
)
from monai_ext.workflows.sampling.request import SampleRequest

logger = logging.getLogger(__name__)

# The latent voxels of a batch, on a CPU and on a GPU.
_BATCH_VOXELS = (90_000, 500_000)
_LARGEST_BATCH = 8
_TISSUE = 0.3  # On the autoencoder's scale, what is brighter than this is not air. In CT it is -400 HU.


class Sampler:
    """
    The models of a request, loaded once for all its scans.

    Attributes:
        conditioning: that of the call itself, in which a mistake is refused even for a set of masks.
        settings: what decides every scan of the request alike, in types that JSON can hold.
    """

    def __init__(self, request: SampleRequest, runtime: Runtime, named: bool = False) -> None:
        self.request = request
        self.runtime = runtime
        self.models = load_models(request, runtime, named)
        self._warned: set[str] = set()
        self._waiting: dict[tuple[int, ...], dict[int, tuple[SampleRequest, int]]] = {}
        self._ready: dict[int, Denoised] = {}
        self.conditioning = Conditioning.of(request, self.models)

        model = self.models.diffusion
        lesion_labels = self._lesion_labels()
        scheduler = model.scheduler_for([model.multiple] * 3, request.inference_steps, sampler=request.sampler)
        self.settings: dict[str, Any] = {
            **self.models.ids,
            "scale_factor": model.scale_factor.item(),
            "scheduler": model.definitions["scheduler"],
            "seed": request.seed,
            "sampler": request.sampler or model.sampler,
            "inference_steps": scheduler.num_inference_steps,
            "guidance_scale": self._guidance_scale(lesion_labels),
            "lesion_labels": lesion_labels,
            "keep_background": request.keep_background,
            "fill_body": request.fill_body,
            "strength": self._strength(),
            "precision": runtime.precision,
            "window": list(runtime.windows.decode) if runtime.windows else None,
        }

    @property
    def draws_labels(self) -> bool:
        """Whether each scan comes with a new label map."""
        return self.models.diffusion.label_codes is not None and not self.request.has_masks

    def read(self, request: SampleRequest, number: int = 0) -> SampleInputs:
        """Read the inputs of the request itself or of one of its masks, and warn of what the models don't know."""
        inputs = read_inputs(request, self.models, seed_of(request, number))
        if self.runtime.layout.is_main or request.mask_name:
            for warning in input_warnings(request, self.models, inputs, self.settings):
                self._warn_once(warning)
        return inputs

    def check_budget(self, sizes: Iterable[Sequence[int]]) -> None:
        """Refuse a `max_memory` that is too small for images of these sizes."""
        vae = self.models.vae
        if self.request.init_paths or self.models.diffusion.given_contrasts:
            check_budget(self.runtime, vae, "reconstruct", ([vae.config["in_channels"], *size] for size in sizes))
        else:
            latents = map(self.models.latent_size, sizes)
            check_budget(self.runtime, vae, "decode", ([vae.latent_channels, *size] for size in latents))

    def expect(self, scans: Iterable[tuple[SampleRequest, int, Sequence[int]]]) -> None:
        """Name the scans that this replica will draw, each with its padded size, so that small ones share a batch."""
        model = self.models.diffusion
        is_from_noise = not (self.request.init_paths or model.given_contrasts)
        # A batch may round differently, so a model without a record draws one by one, to the same bits.
        if model.data and is_from_noise and takes_plain_flow_steps(model.scheduler):
            for request, number, size in scans:
                self._waiting.setdefault(tuple(size), {})[seed_of(request, number)] = (request, number)

    def scans(self, request: SampleRequest, inputs: SampleInputs) -> Iterator[tuple[int, np.ndarray, SampleInputs]]:
        """Draw the scans that fall to this replica. Only the first rank of its group gets them, with their numbers."""
        layout = self.runtime.layout
        latents = self.encode(inputs.images[None])
        numbers = layout.share(range(request.count))
        if not self.draws_labels:
            self.expect((request, number, inputs.geometry.padded_size) for number in numbers)
        for number in numbers:
            inputs = self.read(request, number) if self.draws_labels else inputs
            if layout.is_leader:
                yield number, *self.restore(*self.draw(latents, inputs, seed_of(request, number)))
            else:
                self.draw(latents, inputs, seed_of(request, number))

    def encode(self, images: torch.Tensor) -> torch.Tensor | None:
        """The μ of a batch of `SampleInputs.images`, if that has any contrasts."""
        return self.runtime.encode(self.models.vae, images)[0] if images.shape[1] else None

    def draw(self, latents: torch.Tensor | None, inputs: SampleInputs, seed: int) -> tuple[torch.Tensor, SampleInputs]:
        """The decoder's output `[C, *padded_size]`, and the inputs with a drawn mask. A group's ranks all call it."""
        layout = self.runtime.layout
        latent: Any = None
        with layout.together(), _explaining_memory(inputs.geometry.padded_size):
            if layout.is_leader:  # Only the autoencoder is split among the ranks.
                if seed not in self._ready:
                    batch = self._batch(inputs, seed)
                    denoised = denoise_batch(self.request, self.models, self.runtime, self.settings, latents, batch)
                    self._ready |= zip(batch, denoised, strict=True)
                latent, labels = self._ready.pop(seed)
                if labels is not None:
                    if not labels.any():
                        self._warn_once("Some drawn label maps are empty. If none of yours is, train the model longer.")
                    on_grid = from_drawing_grid(labels, inputs.geometry)
                    mask = LabelMap("The drawn label map", on_grid, output_affine(inputs.geometry))
                    inputs = replace(inputs, mask=mask)
        return self.runtime.decode(self.models.vae, layout.from_leader(latent))[0], inputs

    def restore(self, image: torch.Tensor, inputs: SampleInputs) -> tuple[np.ndarray, SampleInputs]:
        """The result of `draw`, with the scan `[C, X, Y, Z]` on its final grid and in its own units."""
        if not is_finite(image):
            raise ValueError("The decoder gave NaN or infinite values. Check the weights and the precision.")
        for contrast, modality in zip(image, inputs.conditioning.drawn, strict=True):
            # Clamped as the scans were that the model learnt from.
            contrast.clamp_(0, 1 if self.models.diffusion.intensity_range or is_ct(modality) else None)
        restored = inputs.geometry.restore(image)
        scan = restored[None] if restored.ndim == 3 else np.moveaxis(restored, 3, 0)
        if inputs.inpaint is not None:
            for drawn, source in zip(scan, inputs.source, strict=True):
                np.copyto(drawn, source, where=~inputs.inpaint)
        elif inputs.steering is not None and erases(self.request, self.models):
            self._erase(scan, inputs.steering == 0, inputs.geometry.intensity_ranges)
        return scan, inputs

    def describe(self, request: SampleRequest, inputs: SampleInputs, number: int) -> dict[str, Any]:
        """How one scan is made, in types that JSON can hold. Most keys are arguments of `sample`."""
        return {
            "format_version": FORMAT_VERSION,
            "monai_ext": __version__,
            "origin": origin_of(request),
            **{key: os.path.basename(source) for key, source in self.models.sources.items()},
            **self.settings,
            "revisions": self.models.revisions,
            "device": self.runtime.device.type,
            "number": number,
            "noise_id": None if request.noise is None else digest({"noise": request.noise.detach()}),
            "size": inputs.geometry.extent,
            "spacing": inputs.spacing,
            "modality": ", ".join(inputs.conditioning.drawn),
            "intensity_ranges": inputs.geometry.intensity_ranges,
            **inputs.regions,
            "conditions": without_embeddings(inputs.conditioning.values),
            **input_names(request),
            "file_digests": file_digests(request),
        }

    def _batch(self, inputs: SampleInputs, seed: int) -> dict[int, SampleInputs]:
        """This scan's inputs by its seed, and those of further scans of its size, as far as they are small."""
        size = inputs.geometry.padded_size
        room = _BATCH_VOXELS[self.runtime.device.type == "cuda"] // math.prod(self.models.latent_size(size))
        waiting = self._waiting.get(tuple(size), {})
        waiting.pop(seed, None)
        batch = {seed: inputs}
        while waiting and len(batch) < min(room, _LARGEST_BATCH):
            other = next(iter(waiting))
            with suppress(ValueError, OSError):  # A bad mask is reported when its turn comes.
                its_inputs = self.read(*waiting.pop(other))
                if its_inputs.geometry.padded_size == size:
                    batch[other] = its_inputs
        return batch

    def _erase(self, scan: np.ndarray, outside: np.ndarray, intensity_ranges: list[list[float]]) -> None:
        low, high = intensity_ranges[0]
        tissue = scan[0] > low + _TISSUE * (high - low)
        if 2 * np.count_nonzero(tissue & outside) > np.count_nonzero(tissue):
            self._warn_once(
                "Most of the body that was drawn lies where the mask is 0, and is erased. If 0 doesn't stand for air "
                "in your label maps, use --fill-body or --keep-background."
            )
        for contrast, (air, _) in zip(scan, intensity_ranges, strict=True):
            np.copyto(contrast, air, where=outside)

    def _lesion_labels(self) -> list[int] | None:
        if self.request.lesion_labels is not None:
            return self.request.lesion_labels
        return list(self.models.controlnet.lesion_labels) if self.models.controlnet else None

    def _strength(self) -> float | None:
        if not self.request.init_paths:
            return None
        return float(self.request.strength or (0.5 if self.request.inpaint is None else 1))

    def _guidance_scale(self, lesion_labels: list[int] | None) -> float:
        model = self.models.diffusion
        scale = self.request.guidance_scale
        if scale is None:
            scale = DENOISERS[model.published].guidance_scale if model.published else 0
        if scale and not self.models.takes_conditions and not lesion_labels:
            raise ValueError(
                f"guidance_scale is {scale}, but guidance works on the modality, on conditions or on a mask's lesions, "
                "and this model has none of them. Leave it unset."
            )
        if self.runtime.layout.is_main:
            if scale and self.models.takes_conditions and model.label_dropout == 0:
                logger.warning("The model was trained without label dropout, so guidance may make its scans worse.")
            if not scale and lesion_labels and self.request.lesion_labels is not None:
                logger.warning("lesion_labels has no effect without guidance. Give --guidance-scale, from 1 to 5.")
        return float(scale)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s", warning)


@contextmanager
def _explaining_memory(size: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error) and "can't allocate memory" not in str(error):  # The CPU's allocator says so.
            raise
        raise ValueError(
            f"The denoiser ran out of memory for {'×'.join(map(str, size))} voxels, which --max-memory can't change. "
            "Ask for a smaller --size, or for a coarser --spacing."
        ) from None


def seed_of(request: SampleRequest, number: int) -> int:
    """The seed of one scan's noise. It doesn't depend on which other scans are drawn, or on where."""
    if request.mask_name is None or request.mask is None:
        return derive_seed(request.seed, number)
    name = hashlib.sha256(os.fsencode(request.mask_name)).digest()
    return derive_seed(request.seed, number, int.from_bytes(name, "big"))
