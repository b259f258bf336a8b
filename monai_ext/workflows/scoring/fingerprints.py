"""Finding the real scan that each sample is nearest to, and telling whether it is a copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from scipy.fft import dctn
from torch import Tensor
from torch.nn.functional import normalize

from monai_ext.workflows.scoring.slices import BACKGROUND, resampling_matrix

__all__: list[str] = []

_FLIPS = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
_SIZE = 24
# In standard deviations of the foreground's position. A filled box spans 3.46, so this stays inside the scan.
_SPAN = 3.0
# Finer detail than this, in half waves across the cube, is lost in a noisy or blurred copy.
_HIGHEST_FREQUENCY = 8
# Amplitudes are raised to this power. Otherwise one strong edge would outweigh all else, and match any similar edge.
_COMPRESSION = 0.3
# A copy is at least this many times closer to its source than a typical real scan is to its nearest neighbour.
_CLOSER = 3
# This holds where the real scans give no threshold, because there is only one, or because most are duplicates.
_LEAST_THRESHOLD = 0.02
_CHUNK = 256


@dataclass(frozen=True)
class Match:
    """
    A scan's nearest real scan.

    Attributes:
        index: the real scan's place in its list.
        flip: the axes along which the scan must be mirrored to match it.
        distance: one less the correlation of their fingerprints: 0 if they are equal, and near 1 if they are unrelated.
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
    smoothed = _resample(image, middles, steps, counts)
    weights = (smoothed - min(BACKGROUND, smoothed.max().item() / 2)).clamp(min=0)
    centres = []
    spreads = []
    for axis in range(3):
        profile = weights.movedim(axis, 0).sum(dim=(1, 2)) / weights.sum()
        positions = middles[axis] + steps[axis] * (torch.arange(counts[axis]) - (counts[axis] - 1) / 2)
        centres.append(float(profile @ positions))
        spreads.append(float(profile @ (positions - centres[axis]) ** 2) ** 0.5)
    cube = _resample(image, centres, [_SPAN * spread / _SIZE for spread in spreads], [_SIZE] * 3)
    kept = _HIGHEST_FREQUENCY + 1
    spectrum = torch.from_numpy(dctn(cube.numpy(), norm="ortho")[:kept, :kept, :kept])
    frequency = torch.from_numpy(np.linalg.norm(np.indices(spectrum.shape), axis=0)).float()
    spectrum = spectrum * frequency * (frequency <= _HIGHEST_FREQUENCY)
    compressed = spectrum.sign() * spectrum.abs() ** _COMPRESSION
    return normalize(compressed.flatten(), dim=0).view_as(compressed)


def nearest(fingerprints: Sequence[Tensor], real: Tensor, skip_self: bool = False) -> list[Match]:
    """Return each fingerprint's nearest among `real`, under any flip. With `skip_self`, they are those of `real`."""
    matches = []
    for start in range(0, len(fingerprints), _CHUNK):
        chunk = torch.stack(list(fingerprints[start : start + _CHUNK]))
        flipped = (_flipped(chunk, flip).flatten(1) for flip in _FLIPS)
        correlations, flips = torch.stack([each @ real.flatten(1).T for each in flipped]).max(dim=0)
        if skip_self:
            correlations.diagonal(start).fill_(-torch.inf)
        for row, index in enumerate(correlations.argmax(dim=1).tolist()):
            distance = max(1 - correlations[row, index].item(), 0.0)
            matches.append(Match(index, _FLIPS[flips[row, index]], distance))
    return matches


def copy_threshold(between_real: Sequence[float]) -> float:
    """Return the distance below which a sample is a copy, from each real scan's distance to its nearest other one."""
    return max(median(between_real) / _CLOSER if between_real else 0.0, _LEAST_THRESHOLD)


def _resample(volume: Tensor, centres: Sequence[float], steps: Sequence[float], counts: Sequence[int]) -> Tensor:
    for centre, step, count in zip(centres, steps, counts, strict=True):
        matrix = resampling_matrix(len(volume), centre, step, count)
        volume = torch.tensordot(matrix, volume, dims=1).movedim(0, -1)
    return volume


def _flipped(fingerprints: Tensor, flip: Sequence[int]) -> Tensor:
    """Return the fingerprints of the mirrored scans. Mirroring changes the sign of each odd cosine."""
    flipped = fingerprints.clone()
    for axis in flip:
        flipped.movedim(1 + axis, 0)[1::2] *= -1
    return flipped
