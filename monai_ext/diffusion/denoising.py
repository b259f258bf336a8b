"""The loop that turns noise into a latent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import adaptive_max_pool3d
from tqdm import tqdm


def denoise(
    predict: Callable[..., torch.Tensor],
    scheduler: Any,
    noise: torch.Tensor,
    init: torch.Tensor | None,
    redrawn: torch.Tensor | None,
    progress: bool,
) -> torch.Tensor:
    """
    Take all of a scheduler's steps on the device of `noise`, and return the scaled latent.

    Args:
        predict: the denoiser, with the keyword arguments `x` and `timesteps`.
        scheduler: the result of `DiffusionModel.scheduler_for`.
        noise: the noise to start from, `[N, C, X, Y, Z]`.
        init: a scaled latent to which that noise is added, as much as the first timestep stands for.
        redrawn: where it is False, `init` is kept.
        progress: whether to show a progress bar.
    """
    timesteps = scheduler.timesteps
    on_device = timesteps.to(noise.device)  # One copy, because each would make the host wait for the device.
    x = noise if init is None else scheduler.add_noise(init, noise, on_device[:1])
    for index, timestep in enumerate(tqdm(timesteps, disable=not progress)):
        prediction = predict(x=x, timesteps=on_device[index : index + 1].float().expand(len(x)))
        x = scheduler.step(prediction, timestep, x)[0]
        if redrawn is not None and init is not None:
            # What is kept gets as much noise as the rest still has, so that the denoiser sees one scan.
            following = on_device[index + 1 : index + 2]
            x = torch.where(redrawn, x, scheduler.add_noise(init, noise, following) if len(following) else init)
    return x


def touched_by(mask: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Return which voxels of a latent of this size the mask touches."""
    if mask.ndim != 5 or mask.shape[:2] != (1, 1) or any(a % b for a, b in zip(mask.shape[2:], size, strict=True)):
        raise ValueError(
            f"inpaint has the shape {list(mask.shape)}, but it must be [1, 1] and a multiple of {list(size)}."
        )
    return adaptive_max_pool3d((mask.as_subclass(torch.Tensor) != 0).float(), list(size)).bool()
