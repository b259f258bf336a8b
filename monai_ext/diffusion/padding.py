"""The padding of latents, which a model with a record of its data neither learns nor draws."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from monai_ext.diffusion.inputs import EXTENT


@dataclass(frozen=True)
class Padding:
    """
    Pads latents at the high end of each axis, so that a denoiser can halve them.

    Attributes:
        data: the model's record. Without one, nothing is padded.
        multiple: what the denoiser needs.
    """

    data: Mapping[str, Any]
    multiple: int

    def size_for(self, size: Sequence[int]) -> list[int]:
        return [length + -length % self.multiple if self.data else length for length in size]

    def extent_of(self, item: Mapping[str, Any]) -> torch.Tensor:
        """An item's size without padding, in voxels of its latent. It is infinite if a transform has changed that."""
        factor = self.data["downsampling"]
        is_changed = "image" in item and [n * factor for n in item["image"].shape[1:]] != list(item["padded_size"])
        return torch.full([3], math.inf) if is_changed else torch.as_tensor(item["extent"]).cpu() / factor

    def within(self, conditions: Mapping[str, torch.Tensor], latent: torch.Tensor) -> dict[str, torch.Tensor]:
        """A copy of the conditions, in which all that is added to these latents lies outside their extent."""
        result = dict(conditions)
        size = list(latent.shape[2:])
        if EXTENT in result or self.size_for(size) != size:
            whole = latent.new_tensor([size]).expand(len(latent), 3)
            result[EXTENT] = torch.minimum(result.get(EXTENT, whole), whole)
        return result

    def blank(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Unscaled latents of nothing but padding."""
        values = torch.tensor(self.data.get("padding") or [0.0], device=device)
        return values.repeat(shape[1])[: shape[1]].view(1, -1, 1, 1, 1).expand(*shape)

    def pad_latent(self, latent: torch.Tensor) -> torch.Tensor:
        size = self.size_for(latent.shape[2:])
        if size == list(latent.shape[2:]):
            return latent
        result = self.blank([*latent.shape[:2], *size], latent.device).clone()
        cropped(result, latent.shape[2:]).copy_(latent)
        return result

    def pad_mask(self, mask: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        """Pad label maps with 0, on any grid, as their latents of this size are padded."""
        factor = mask.shape[-1] // size[-1]
        x, y, z = (factor * (length - own) for length, own in zip(self.size_for(size), size, strict=True))
        return pad(mask, [0, z, 0, y, 0, x]) if x or y or z else mask


def cropped(batch: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    x, y, z = size
    return batch[..., :x, :y, :z]
