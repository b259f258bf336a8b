"""What a latent cache knows about one latent, and about all of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from monai_ext.data.errors import CacheError
from monai_ext.data.io.files import Content
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import MULTIPLE
from monai_ext.utils.arguments import per_axis

#: The overlapping windows in which NVIDIA's scripts encode.
NVIDIA_WINDOW = [320, 320, 160]


@dataclass(frozen=True)
class CacheSettings:
    """
    What the latents of one cache have in common.

    Attributes:
        weights: the identity of the autoencoder's weights.
        preprocessing: as `Preprocessing.describe` gives it.
        precision: that in which the autoencoder ran.
        window: the size of the overlapping windows in which it ran, or None if it saw each scan whole.
    """

    weights: str
    preprocessing: dict[str, Any]
    precision: str
    window: list[int] | None = None

    def agree_on_nvidias_latents(self, other: CacheSettings) -> bool:
        """Return whether both have NVIDIA's grid, and differ at most in whether they name its windows."""
        return (
            self.preprocessing.get("grid") == "maisi"
            and all(each.window in (None, NVIDIA_WINDOW) for each in (self, other))
            and replace(self, window=other.window) == other
        )

    def differences(self, other: CacheSettings) -> list[str]:
        """Return phrases such as ``precision float32, not bfloat16``, with this one's value first."""
        ours, theirs = (
            {"weights": s.weights, "pad_to": MULTIPLE, **s.preprocessing, "precision": s.precision, "window": s.window}
            for s in (self, other)
        )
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
        """Compute them exactly. Nothing is drawn, since ε has mean 0 and variance 1."""
        variance = mu.numpy().var(dtype=float) + np.square(sigma.numpy(), dtype=float).mean()
        return cls(mu.numel(), float(mu.numpy().mean(dtype=float)), float(variance))


def scale_factor_of(latents: Iterable[Moments]) -> float:
    """Return 1 / std of μ + σ·ε over all values of all these latents."""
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
        moments: the latent's statistics, from which the scale factor is computed.
        frozen: whether μ is an imported sample and σ is 0, so that its noise is the same on every read.
    """

    scan: Scan
    content: Content
    flip: str
    geometry: Geometry
    shape: list[int]
    moments: Moments
    frozen: bool = False

    @property
    def is_from_nvidia(self) -> bool:
        """Whether it was imported from a file that says neither what its source was nor how it was encoded."""
        geometry = self.geometry
        return self.frozen and (geometry.original_size, geometry.original_affine) == (geometry.extent, geometry.affine)

    @property
    def spacing(self) -> list[float]:
        """The image's voxel size in mm. For an imported latent its datalist decides, as in NVIDIA's training."""
        listed = self.scan.fields.get("spacing") if self.frozen else None
        return parse_listed_spacing(listed) or self.geometry.spacing


def parse_listed_spacing(value: Any) -> list[float] | None:
    """Return a datalist's ``spacing`` as three numbers, or None if it isn't that."""
    try:
        return per_axis("spacing", value, float)
    except ValueError:
        return None
