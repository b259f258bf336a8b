"""Label maps as channels on the latent's grid, so that a denoiser can draw them and be given them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch.nn.functional import avg_pool3d, interpolate, normalize

_USUAL_DIMENSIONS = 16  # They keep up to 128 labels well apart.
_MOST_DIMENSIONS_OF_HALVES = 4
_SCALE = 1.75  # against latents of unit deviation


@dataclass(frozen=True)
class LabelCodes:
    """
    Each label is a unit vector, as far from the others as can be, and a cell holds the mean of its voxels' vectors.

    So a label of any thickness shows in its cell, and a mixture of two labels is never nearest to a third.

    Attributes:
        labels: the labels in ascending order, starting with 0.
        vectors: the vector of each.
        downsampling: how many times shorter each axis of a latent is than that of its label map.
    """

    labels: list[int]
    vectors: list[list[float]]
    downsampling: int

    @classmethod
    def of(cls, labels: Sequence[int], downsampling: int) -> LabelCodes:
        """Spread the labels over a sphere by letting them repel each other."""
        known = sorted({0, *labels})
        dimensions = min(len(known) - 1, max(_USUAL_DIMENSIONS, len(known) // 8))
        start = torch.eye(len(known), dimensions) - 0.2
        vectors = normalize(start + 0.1 * torch.randn(start.shape, generator=torch.Generator().manual_seed(0)))
        for _ in range(300):
            nearness = (20 * vectors @ vectors.T).fill_diagonal_(-torch.inf).softmax(dim=1)
            vectors = normalize(vectors - 0.2 * nearness @ vectors)
        return cls(known, vectors.double().round(decimals=4).tolist(), downsampling)

    @property
    def channels(self) -> int:
        return len(self.vectors[0]) * self._cells**3

    def encode(self, mask: torch.Tensor) -> torch.Tensor:
        """Turn label maps `[N, 1, X, Y, Z]` into `channels` on the latent's grid. The background is 0 in all."""
        vectors = torch.tensor(self.vectors, device=mask.device)
        table = vectors.new_zeros(256, vectors.shape[1])  # A label that only held-out maps have counts as background.
        table[self.labels] = _SCALE * (vectors - vectors[0])
        indices = mask.int()
        means = torch.cat([avg_pool3d(column[indices], self.downsampling // self._cells) for column in table.T], dim=1)
        return rearrange(means, "n c (x i) (y j) (z k) -> n (c i j k) x y z", **self._split)

    def decode(self, channels: torch.Tensor) -> torch.Tensor:
        """Turn channels into label maps `[N, 1, X, Y, Z]` in uint8, with smooth borders."""
        vectors = torch.tensor(self.vectors, device=channels.device)
        means = rearrange(channels / _SCALE, "n (c i j k) x y z -> n c (x i) (y j) (z k)", **self._split)
        size = [length * self.downsampling for length in channels.shape[2:]]
        best = means.new_full((len(means), 1, *size), -torch.inf)
        mask = torch.zeros_like(best, dtype=torch.uint8)
        for label, vector in zip(self.labels, vectors, strict=True):  # One at a time, because a scan may be large.
            nearness = torch.einsum("ncxyz,c->nxyz", means, vector)[:, None] + vector @ vectors[0]
            nearness = interpolate(nearness, size, mode="trilinear")
            mask.masked_fill_(nearness > best, label)
            best = torch.maximum(best, nearness)
        return mask

    @property
    def _cells(self) -> int:
        """The cells along each axis of a latent's voxel. Few labels can afford two, if that is coarse."""
        return 2 if len(self.vectors[0]) <= _MOST_DIMENSIONS_OF_HALVES and self.downsampling >= 4 else 1

    @property
    def _split(self) -> dict[str, int]:
        return dict.fromkeys("ijk", self._cells)
