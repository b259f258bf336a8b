"""
Finding a moved copy: a thumbnail is aligned with the likeliest real ones, and then their detail is compared.

Patients share their coarse anatomy, so only the detail tells a copy. The detail is the second difference along a probe:
three nearby voxels in a row. That needs nothing outside the part of a scan that remains, and ignores shading.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import avg_pool3d, grid_sample, normalize

from monai_ext.workflows.scoring.fingerprints import FLIPS, Match
from monai_ext.workflows.scoring.slices import filled_slices, resample

# A typical real scan has this many voxels in its thumbnail, whose box is this much longer, to leave room for shifts.
_VOXELS = 40**3
_MARGIN = 1.15
# These are in voxels of a thumbnail: the blur against noise, the gap within a probe, the step of the search over
# shifts, and the first step of the alignment.
_SMOOTHING = 0.6
_GAP = 2
_COARSE = 3
_FIRST_STEP = 0.4
# A few probes are used to align, and more to measure the distance.
_FEW = 500
_PROBES = 6000
# With room for fewer probes than this, a close match is more easily chance, so the distance is raised.
_AMPLE_PROBES = 30_000
# The shortlist has this many real scans that fit once they are shifted, and this many that fit as they lie.
_SHIFTED = 12
_IN_PLACE = 4
_FINALISTS = 3
_STEPS = 10
# A match that covers less than this share of the sample's detail counts for less.
_LEAST_OVERLAP = 0.5
_CHUNK = 4


class Thumbnails:
    """Makes thumbnails on one grid, from the lengths and the spacing in mm of a typical real scan."""

    def __init__(self, lengths: Sequence[float], spacing: Sequence[float]) -> None:
        self.step = max((math.prod(lengths) / _VOXELS) ** (1 / 3), min(spacing))
        self.size = [
            _COARSE * next_fast_len(max(math.ceil(_MARGIN * each / self.step / _COARSE), 2)) for each in lengths
        ]

    def __call__(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """Return a volume's thumbnail. It is NaN beyond the scan, and where that is erased, padded or clipped."""
        steps = [self.step / each for each in spacing]
        centres = []
        for length, filled, step, count in zip(image.shape, filled_slices(image), steps, self.size, strict=True):
            # The box leaves the scan's middle only as far as it must to take in the foreground.
            reach = step * count / 2
            centres.append(float(np.median([(length - 1) / 2, int(filled[0]) + reach, int(filled[-1]) - reach])))
        least = image.min()
        known = resample((image > least).float(), centres, steps, self.size)
        values = _smoothed(resample(image - least, centres, steps, self.size), known, _SMOOTHING)
        return values.where(known > 0.8, torch.nan).half()


class AlignedSearch:
    """Finds the nearest among real thumbnails, under flips and affine maps."""

    def __init__(self, real: Sequence[Tensor]) -> None:
        self.real = real
        coarse = torch.empty(len(real), *(length // _COARSE for length in real[0].shape))
        for row, thumbnail in zip(coarse, real, strict=True):
            row[:] = _coarse_detail(thumbnail)
        self.spectra = torch.fft.rfftn(coarse, dim=(1, 2, 3))

    def __call__(self, thumbnail: Tensor, skip: Collection[int] = ()) -> Match | None:
        """Return the best match but for the real scans in `skip`, or None if there is too little to compare."""
        every = _probes(thumbnail)
        if len(every) < _FEW:
            return None
        probes = every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:_PROBES]].long()
        values = thumbnail[probes.unbind(-1)].float()
        shifted, shifts = self._best_shifts(thumbnail)
        in_place = self._in_place(values[:_FEW], probes[:_FEW])
        shifted[:, list(skip)] = in_place[:, list(skip)] = -torch.inf
        shortlist = [(flip, index, shifts[flip, index]) for flip, index in _best(shifted, _SHIFTED)]
        shortlist += [(flip, index, torch.zeros(3)) for flip, index in _best(in_place, _IN_PLACE)]

        points = torch.stack([_mirrored(probes, FLIPS[flip], thumbnail.shape) + shift for flip, _, shift in shortlist])
        real = torch.stack([_with_weights(self.real[index]) for _, index, _ in shortlist])
        # Slopes reach further than the detail does, so they lead the way.
        points = _align(values, points, real, _slope, _STEPS)
        kept = _correlation_at(values, points[:, : 2 * _FEW], real, _detail).argsort(descending=True)[:_FINALISTS]
        points = _align(values, points[kept], real[kept], _detail, 2 * _STEPS)
        correlation, best = _correlation_at(values, points, real[kept], _detail).max(dim=0)
        flip, index, _ = shortlist[kept[best]]
        distance = (1 - correlation.item()) * max(_AMPLE_PROBES / len(every), 1) ** 0.25
        return Match(index, FLIPS[flip], max(distance, 0.0))

    def _best_shifts(self, thumbnail: Tensor) -> tuple[Tensor, Tensor]:
        """For each flip and real scan, the highest correlation over all coarse shifts, and that shift."""
        coarse = _coarse_detail(thumbnail)
        spectra = torch.stack([torch.fft.rfftn(coarse.flip(axes)).conj() for axes in FLIPS])
        correlations = torch.empty(len(FLIPS), len(self.real))
        places = torch.empty_like(correlations, dtype=torch.long)
        for start in range(0, len(self.real), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            by_shift = torch.fft.irfftn(spectra[:, None] * self.spectra[chunk], coarse.shape)
            correlations[:, chunk], places[:, chunk] = by_shift.flatten(2).max(dim=2)
        size = torch.tensor(coarse.shape)
        shifts = (torch.stack(torch.unravel_index(places, coarse.shape), dim=-1) + size // 2) % size - size // 2
        return correlations, _COARSE * shifts.float()

    def _in_place(self, values: Tensor, probes: Tensor) -> Tensor:
        """The correlation for each flip and real scan without a shift. It finds remains too small to show coarsely."""
        places = torch.stack([_mirrored(probes, axes, self.real[0].shape) for axes in FLIPS]).unbind(-1)
        differences = torch.empty(len(FLIPS), len(self.real), len(probes))
        for index, real in enumerate(self.real):
            differences[:, index] = _detail(real[places].float())
        return _correlation(_detail(values), differences.nan_to_num(), differences.isfinite())


@torch.enable_grad()
def _align(values: Tensor, points: Tensor, real: Tensor, measure: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    """Move each candidate's points `[probes, 3, 3]` by the affine map that raises its correlation most."""
    offsets = points - points.mean(dim=(1, 2), keepdim=True)
    # In these units, each of the map's twelve numbers moves the points about equally far.
    offsets = torch.cat([offsets / offsets.std(dim=(1, 2), keepdim=True), torch.ones_like(points[..., :1])], dim=-1)
    change = torch.zeros(len(real), 4, 3, requires_grad=True)

    def moved(by: Tensor, count: int) -> Tensor:
        return points[:, :count] + torch.einsum("cpki,cij->cpkj", offsets[:, :count], by)

    optimizer = torch.optim.Adam([change], betas=(0.6, 0.9), maximize=True)
    tried = []
    for step in range(steps):
        correlations = _correlation_at(values, moved(change, _FEW), real, measure)
        tried.append((correlations.detach(), change.detach().clone()))
        optimizer.param_groups[0]["lr"] = _FIRST_STEP * (1 - step / steps)
        optimizer.zero_grad()
        correlations.sum().backward()
        optimizer.step()
    # The first steps can throw a candidate that already fits out of place, so the last map need not be the best.
    correlations, changes = map(torch.stack, zip(*tried, strict=True))
    return moved(changes[correlations.argmax(dim=0), torch.arange(len(real))], _PROBES)


def _correlation_at(values: Tensor, points: Tensor, real: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Correlate a measure of the sample's first probes with that of each candidate `[2, X, Y, Z]` at its points."""
    grid = ((2 * points + 1) / torch.tensor(real.shape[2:]) - 1).flip(-1)[:, None]
    weighted, known = grid_sample(real, grid, align_corners=False)[:, :, 0].unbind(1)
    own = measure(values[: points.shape[1]])
    return _correlation(own, measure(weighted / known.clamp(min=0.5)), (known > 0.5).all(dim=-1))


def _detail(values: Tensor) -> Tensor:
    return values[..., 0] - 2 * values[..., 1] + values[..., 2]


def _slope(values: Tensor) -> Tensor:
    return values[..., 2] - values[..., 0]


def _correlation(detail: Tensor, real: Tensor, shared: Tensor) -> Tensor:
    """Correlate a sample's detail `[probes]` with that of real scans `[..., probes]`, where both have it."""
    own = _compressed(detail, torch.ones_like(detail))
    real = _compressed(real * shared, shared)
    energy = (own.square() * shared).sum(dim=-1).clamp(min=_LEAST_OVERLAP * own.square().sum() + 1e-12)
    return normalize(real, dim=-1) @ own / energy.sqrt()


def _compressed(differences: Tensor, known: Tensor) -> Tensor:
    """Limit the largest differences, or else the strong edges that all patients have would outweigh the rest."""
    typical = differences.abs().sum(dim=-1, keepdim=True) / known.sum(dim=-1, keepdim=True).clamp(min=1)
    return torch.tanh(differences / typical.clamp(min=1e-6))


def _probes(thumbnail: Tensor) -> Tensor:
    """The indices `[probes, 3, 3]` of the voxels of every probe that lies in what is known."""
    known = thumbnail.isfinite()
    probes = []
    for axis, step in enumerate(_GAP * torch.eye(3, dtype=torch.long)):
        first = known.unfold(axis, 2 * _GAP + 1, 1)[..., ::_GAP].all(dim=-1).nonzero()
        probes.append(first.short()[:, None] + (torch.arange(3)[:, None] * step).short())
    return torch.cat(probes)


def _coarse_detail(thumbnail: Tensor) -> Tensor:
    values, known = avg_pool3d(_with_weights(thumbnail), _COARSE)
    detail = values - known * _smoothed(values, known, 1)
    return normalize(_compressed(detail.flatten(), known.flatten()), dim=0).view_as(detail)


def _with_weights(thumbnail: Tensor) -> Tensor:
    return torch.stack([thumbnail.nan_to_num(), thumbnail.isfinite()]).float()


def _smoothed(weighted: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """The local mean of values that have been multiplied by their weights."""
    above, below = torch.from_numpy(gaussian_filter(np.stack([weighted, weights]), (0, *[sigma] * 3), mode="constant"))
    return above / below.clamp(min=1e-6)


def _mirrored(points: Tensor, axes: Sequence[int], size: Sequence[int]) -> Tensor:
    return torch.where(torch.tensor([axis in axes for axis in range(3)]), torch.tensor(size) - 1 - points, points)


def _best(correlations: Tensor, count: int) -> list[tuple[int, int]]:
    """The flips and the real scans with the highest of these correlations `[flips, scans]`."""
    values, places = correlations.flatten().topk(min(count, correlations.numel()))
    return [divmod(place, correlations.shape[1]) for place in places[values.isfinite()].tolist()]
