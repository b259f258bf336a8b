"""What a latent cache knows about one latent, and about all of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from monai_ext.data.errors import CacheError
from monai_ext.data.io.files import Content
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry

__all__ = ["Entry", "Moments", "Settings", "scale_factor_of"]


@dataclass(frozen=True)
class Settings:
    """
    What the latents of one cache have in common.

    Attributes:
        weights: the identity of the autoencoder's weights.
        preprocessing: as `Preprocessing.describe` gives it.
        precision: that in which the autoencoder ran.
    """

    weights: str
    preprocessing: dict[str, Any]
    precision: str

    def differences(self, other: Settings) -> list[str]:
        """Phrases such as ``precision float32, not bfloat16``, with this one's value first."""
        ours, theirs = ({"weights": s.weights, **s.preprocessing, "precision": s.precision} for s in (self, other))
        return [
            f"{key} {ours[key][:12]}, not {theirs[key][:12]}"
            if key == "weights"
            else f"{key} {ours.get(key)}, not {theirs.get(key)}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]


@dataclass(frozen=True)
class Moments:
    """The number of a latent's values, and the expected mean and variance of μ + σ·ε over them."""

    count: int
    mean: float
    variance: float

    @classmethod
    def of(cls, mu: torch.Tensor, sigma: torch.Tensor) -> Moments:
        """Exact, since ε has mean 0 and variance 1: nothing is drawn."""
        mean, deviation = mu.numpy().astype(float), sigma.numpy().astype(float)
        return cls(mean.size, float(mean.mean()), float(mean.var() + (deviation**2).mean()))


def scale_factor_of(latents: Iterable[Moments]) -> float:
    """1 / std of μ + σ·ε over all values of all these latents."""
    latents = list(latents)
    count = sum(part.count for part in latents)
    mean = sum(part.count * part.mean / count for part in latents)
    variance = sum(part.count * (part.variance + (part.mean - mean) ** 2) / count for part in latents)
    if not variance > 0:
        raise CacheError("There is no scale factor, because there are no latents or they are constant.")
    return variance**-0.5


@dataclass(frozen=True)
class Entry:
    """
    One view of one scan: everything in its file but μ and σ.

    Attributes:
        scan: the source as it was listed.
        content: what the source held when it was encoded.
        flip: the axes along which it was mirrored, or ``""``.
        geometry: of the image that was encoded.
        shape: the latent's, ``[C, X, Y, Z]``.
        moments: the latent's share of the scale factor.
        frozen: whether μ is an imported sample and σ is 0, so that its noise is the same on every read.
    """

    scan: Scan
    content: Content
    flip: str
    geometry: Geometry
    shape: list[int]
    moments: Moments
    frozen: bool = False
