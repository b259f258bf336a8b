"""From the inputs of some scans of one size to their latents."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from monai_ext.runtime.runtime import Runtime, is_finite
from monai_ext.workflows.sampling.grids import to_drawing_grid
from monai_ext.workflows.sampling.inputs import SampleInputs
from monai_ext.workflows.sampling.models import Models
from monai_ext.workflows.sampling.request import SampleRequest

#: A latent as a batch of one, and its label map if that was drawn too.
Denoised = tuple[torch.Tensor, torch.Tensor | None]


def denoise_batch(
    request: SampleRequest,
    models: Models,
    runtime: Runtime,
    settings: Mapping[str, Any],
    real: torch.Tensor | None,
    batch: Mapping[int, SampleInputs],
) -> list[Denoised]:
    """
    Denoise scans together. Each gets the noise of its own seed, as it would alone.

    Args:
        request: what was asked for.
        models: the networks.
        runtime: how to run them.
        settings: those of the `Sampler`.
        real: the latents of the given contrasts and of `init`. With those, the batch has one scan.
        batch: the inputs of each scan, by its seed.
    """
    model = models.diffusion
    first = next(iter(batch.values()))
    size = models.latent_size(first.geometry.padded_size)
    given, init = (None, None) if real is None else real.tensor_split([model.channels.given], dim=1)
    items = [
        each.conditioning.item({"spacing": each.spacing, "extent": each.geometry.extent, **each.regions})
        for each in batch.values()
    ]
    masks = [to_drawing_grid(each.steering, each.geometry) for each in batch.values() if each.steering is not None]
    draws_labels = model.label_codes is not None and not masks
    # All random numbers are drawn on the CPU, so its generator is the only one to seed and to put back.
    with torch.random.fork_rng(devices=[]), runtime.autocast():
        noises = []
        for seed in batch:
            torch.default_generator.manual_seed(seed)
            noise = torch.randn(model.noise_shape(size)) if request.noise is None else request.noise
            noises.append((noise, torch.randn(noise.shape) if draws_labels else noise))
        sample = partial(
            model.sample,
            size,
            model.conditions(items),
            request.inference_steps,
            progress=runtime.layout.is_main and request.masks is None and not draws_labels,
            sampler=settings["sampler"],
            guidance_scale=settings["guidance_scale"],
            given=given if model.given_contrasts else None,
        )
        for_scans, for_labels = (torch.cat(each) for each in zip(*noises, strict=True))
        mask = torch.cat(masks) if masks else None
        if model.label_codes and draws_labels:  # The scan is drawn again for the finished map, so that it fits that.
            mask = model.label_codes.decode(sample(noise=for_labels)[:, model.channels.drawn :]).cpu()
        latents = sample(
            noise=for_scans,
            init=init if request.init_paths else None,
            strength=settings["strength"],
            inpaint=None if first.inpaint is None else to_drawing_grid(first.inpaint, first.geometry),
            controlnet=models.controlnet,
            mask=mask,
            lesion_labels=settings["lesion_labels"],
        ).cpu()
    if not is_finite(latents):
        cure = runtime.overflow_cure if runtime.precision == "float16" else "Check its weights"
        raise ValueError(f"The denoiser gave NaN or infinite values. {cure}.")
    labels = mask.split(1) if mask is not None and draws_labels else [None] * len(batch)
    return list(zip(latents.split(1), labels, strict=True))
