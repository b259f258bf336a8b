"""New scans from a diffusion model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.data.io.nifti import write_nifti
from monai_ext.data.modality import is_ct, parse_modality
from monai_ext.data.transforms.intensity import default_window
from monai_ext.networks.denoiser import MAISI_DENOISER
from monai_ext.networks.diffusion_model import DiffusionModel
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.training.batches import derive_seed
from monai_ext.utils.arguments import integer, per_axis
from monai_ext.utils.pictures import draw, image_planes, save_picture
from monai_ext.workflows.preflight import check_budget, load_autoencoder
from monai_ext.workflows.runtime import Runtime

__all__ = ["sample"]

logger = logging.getLogger(__name__)

# For a model that doesn't say what it was trained on: a small CT of the abdomen.
_FALLBACK = {
    "size": [256, 256, 128],
    "spacing": [1.5, 1.5, 2.0],
    "modality": "ct",
    "top_region_index": [0, 0, 1, 0],
    "bottom_region_index": [0, 0, 1, 0],
}


@torch.no_grad()
def sample(
    weights: str | os.PathLike,
    diffusion_weights: str | os.PathLike,
    output_dir: str | os.PathLike,
    *,
    size: int | Sequence[int] | None = None,
    spacing: float | Sequence[float] | None = None,
    modality: str | None = None,
    top_region_index: Sequence[float] | None = None,
    bottom_region_index: Sequence[float] | None = None,
    count: int = 1,
    seed: int = 0,
    inference_steps: int | None = None,
    denoiser: Callable[[], torch.nn.Module] | None = None,
    scheduler: Any = None,
    runtime: Runtime | None = None,
) -> list[Path]:
    """
    Draw scans, and write each as a `.nii.gz` file in RAS with a PNG beside it. Returns the former.

    CT is in Hounsfield units from -1000 to 1000. MR starts at 0 and has its 99.5th percentile near 1000.
    The size and the conditions that aren't given are those of the first scan that the model was trained on.

    Args:
        weights: the autoencoder that the diffusion model was trained with.
        diffusion_weights: a folder that `train_diffusion` wrote, or a file in NVIDIA's layout.
        output_dir: gets files such as `ct_seed0_000.nii.gz`.
        size: in voxels.
        spacing: in mm.
        modality: such as `"ct"` or `"mri_t1"`.
        top_region_index: one-hot over head and neck, chest, abdomen and below, for a model that knows body regions.
        bottom_region_index: likewise.
        count: of scans. Each depends only on the seed and its own number.
        seed: of the noise.
        inference_steps: by default 30 for rectified flow, and all for DDPM. With fewer, DDPM is sampled by DDIM.
        denoiser: the architecture of a file in NVIDIA's layout, as for `train_diffusion`.
        scheduler: likewise, its scheduler.
        runtime: how to run the networks; by default `Runtime()`.
    """
    runtime = runtime or Runtime()
    integer("count", count, minimum=1)
    integer("seed", seed, minimum=0)
    if inference_steps is not None:
        integer("inference_steps", inference_steps, minimum=1)
    vae = load_autoencoder(runtime, weights)
    model = DiffusionModel.load(diffusion_weights, denoiser or MAISI_DENOISER, scheduler, runtime.device).eval()
    model.check_latents(weights_id(vae), vae.latent_channels, weights)
    regions = {"top_region_index": top_region_index, "bottom_region_index": bottom_region_index}
    wish = _complete(model, {"size": size, "spacing": spacing, "modality": modality, **regions}, vae.downsampling)
    conditions, latent_size = model.conditions([wish]), [length // vae.downsampling for length in wish["size"]]

    check_budget(runtime, vae, "decode", [[vae.latent_channels, *latent_size]])

    folder, layout = Path(output_dir).expanduser(), runtime.layout
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{wish['modality']}_seed{seed}_{number:03d}.nii.gz" for number in range(count)]
    for number, path in layout.share(enumerate(paths)):
        torch.manual_seed(derive_seed(seed, number))
        latent: Any = None
        with layout.together(), runtime.autocast():
            if layout.is_leader:  # only the decoding is split
                latent = model.sample(latent_size, conditions, inference_steps, progress=layout.is_main).cpu()
        image = runtime.decode(vae, layout.from_leader(latent))[0]
        if layout.is_leader:
            _write(path, image, wish["spacing"], wish["modality"])
    layout.collect(None)
    return paths


def _complete(model: DiffusionModel, given: dict[str, Any], downsampling: int) -> dict[str, Any]:
    """The size and conditions of the scans, checked, and with defaults for those that are None."""
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := [name for name in given if name.endswith("_region_index") and name not in model.vectors]:
        raise ValueError(f"{unknown[0]} is given, but this model was trained without body regions. Leave it unset.")
    wish = {**_FALLBACK, **model.example, **given}
    wish["size"], wish["spacing"] = per_axis("size", wish["size"], int), per_axis("spacing", wish["spacing"], float)
    wish["modality"] = parse_modality(wish["modality"])
    multiple = downsampling * model.multiple
    if any(length % multiple for length in wish["size"]):
        nearest = [max(1, round(length / multiple)) * multiple for length in wish["size"]]
        raise ValueError(f"size is {wish['size']}, but these networks need multiples of {multiple}, such as {nearest}.")
    if model.modalities and wish["modality"] not in model.modalities:
        logger.warning("The model has never seen %s, only %s.", wish["modality"], ", ".join(model.modalities))
    return wish


def _write(path: Path, image: torch.Tensor, spacing: list[float], modality: str) -> None:
    if not image.isfinite().all():
        raise ValueError(f"{path.name} came out with NaN or infinite values. Check the weights and the precision.")
    image = image.clamp(0, 1 if is_ct(modality) else None)  # the range of the scans that it learnt from
    low, high = default_window(modality)
    write_nifti(path, (image[0] * (high - low) + low).numpy(), np.diag([*spacing, 1.0]))
    size = "×".join(map(str, image.shape[1:]))
    caption = f"synthetic {modality}, {size} voxels of {'×'.join(f'{step:.3g}' for step in spacing)} mm"
    picture = draw({caption: image_planes(image)}, image.shape[1:], spacing)
    save_picture(picture, path.with_name(path.name.replace(".nii.gz", ".png")))
    logger.info("Wrote %s", path)
