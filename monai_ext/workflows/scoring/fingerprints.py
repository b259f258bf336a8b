"""Finding a coarse or noisy copy, by a fingerprint of the scan's lowest frequencies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import dctn
from torch import Tensor
from torch.nn.functional import normalize

from monai_ext.workflows.scoring.slices import BACKGROUND, resample

FLIPS = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
_SIZE = 24
# In standard deviations of the foreground's position. A filled box spans 3.46, so this stays inside the scan.
_SPAN = 3.0
# Finer detail than this, in half waves across the cube, is lost in a noisy or blurred copy.
_HIGHEST_FREQUENCY = 8
# Amplitudes are raised to this power. Otherwise one strong edge would outweigh all else, and match any similar edge.
_COMPRESSION = 0.3


@dataclass(frozen=True)
class Match:
    """
    A scan's nearest real scan.

    Attributes:
        index: the real scan's place in its list.
        flip: the axes along which the scan must be mirrored to match it.
        distance: one less the correlation of what is compared: 0 if they are equal, and near 1 if they are unrelated.
    """

    index: int
    flip: tuple[int, ...]
    distance: float

    @property
    def flip_name(self) -> str:
        """The axes of the flip as `encode --flip` spells them, such as "xz"."""
        return "".join("xyz"[axis] for axis in self.flip)


def fingerprint(image: Tensor) -> Tensor:
    """
    Reduce a volume `[X, Y, Z]` to the low frequencies of a small cube's cosine transform, scaled to unit length.

    The cube is placed by the foreground's centre and spread, so it doesn't depend on spacing or on padding.
    """
    # Smoothed first, so that noise in the air doesn't count as foreground.
    steps = [max(2.0, length / 64) for length in image.shape]
    counts = [math.ceil(length / step) + 2 for length, step in zip(image.shape, steps, strict=True)]
    middles = [(length - 1) / 2 for length in image.shape]
    smoothed = resample(image, middles, steps, counts)
    weights = (smoothed - min(BACKGROUND, smoothed.max().item() / 2)).clamp(min=1e-12)
    centres = []
    spreads = []
    for axis in range(3):
        profile = weights.movedim(axis, 0).sum(dim=(1, 2)) / weights.sum()
        positions = middles[axis] + steps[axis] * (torch.arange(counts[axis]) - (counts[axis] - 1) / 2)
        centres.append(float(profile @ positions))
        spreads.append(float(profile @ (positions - centres[axis]) ** 2) ** 0.5)
    cube = resample(image, centres, [_SPAN * spread / _SIZE for spread in spreads], [_SIZE] * 3)
    kept = _HIGHEST_FREQUENCY + 1
    spectrum = torch.from_numpy(dctn(cube.numpy(), norm="ortho")[:kept, :kept, :kept])
    frequency = torch.from_numpy(np.linalg.norm(np.indices(spectrum.shape), axis=0)).float()
    spectrum = spectrum * frequency * (frequency <= _HIGHEST_FREQUENCY)
    compressed = spectrum.sign() * spectrum.abs() ** _COMPRESSION
    return normalize(compressed.flatten(), dim=0).view_as(compressed)


def nearest(own: Tensor, real: Tensor, skip: Collection[int] = ()) -> Match:
    """Return a fingerprint's nearest among `real` under any flip, but for those whose places are in `skip`."""
    correlations = torch.stack([_flipped(own, flip).flatten() for flip in FLIPS]) @ real.flatten(1).T
    correlations[:, list(skip)] = -torch.inf
    flip, index = divmod(int(correlations.argmax()), len(real))
    return Match(index, FLIPS[flip], max(1 - correlations.max().item(), 0.0))


def _flipped(own: Tensor, flip: Sequence[int]) -> Tensor:
    """Return the fingerprint of the mirrored scan. Mirroring changes the sign of each odd cosine."""
    flipped = own.clone()
    for axis in flip:
        flipped.movedim(axis, 0)[1::2] *= -1
    return flipped
