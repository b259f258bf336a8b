"""How far apart two sets of scans are, by the features of their slices: FID, KID, precision and recall."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from monai_ext.ops.memory import trim_heap

METRICS = ("fid", "kid", "precision", "recall")

_NEIGHBOURS = 3
_PERMUTATIONS = 999
# About this many slices are compared with all the others at a time.
_CHUNK = 128


def compare_sets(samples: Tensor, real: Tensor, patients: tuple[Sequence, Sequence] | None = None) -> dict[str, float]:
    """
    Return each of `METRICS` as its mean over the planes, with two yardsticks for the KID.

    `p_value` is from shuffling the patients between the sets. `scatter` is the KID's counterpart within the real set:
    the variance of its scans, in the space in which the KID is the squared distance between the sets' means.

    Slices of one patient resemble each other. Comparing them would bias the KID, and would shrink the neighbourhoods of
    precision and recall to nothing. So within a set, a slice is only compared with other patients', if there are any.

    Args:
        samples: the features `[scans, planes, slices, F]` of one set.
        real: those of the other set.
        patients: for each set, whose each scan is. By default each is another patient's.
    """
    names = patients or (range(len(samples)), range(len(real)))
    own, other = (torch.from_numpy(np.unique(each, return_inverse=True)[1]) for each in names)
    planes = list(zip(samples.unbind(1), real.unbind(1), strict=True))
    kernel = sum(_kernel_between_scans(torch.cat(pair)) for pair in planes) / torch.tensor(len(planes))
    alone = fmean(_kernel(scan, scan).mean().item() for scan in real.flatten(0, 1))
    is_apart = other[:, None] != other
    scatter = alone - kernel[len(samples) :, len(samples) :][is_apart].mean().item() if other.any() else 0.0

    shares = normalize(one_hot(torch.cat([own, other + own.max() + 1])).double(), p=1, dim=0)
    kernel = shares.T @ kernel @ shares
    is_sample = (torch.arange(len(kernel)) <= own.max()).double()
    generator = torch.Generator().manual_seed(0)
    shuffled = is_sample[torch.rand(_PERMUTATIONS, len(kernel), generator=generator).argsort(dim=1)]
    kids = _kernel_distances(kernel, torch.cat([is_sample[None], shuffled]))
    return {
        "fid": fmean(_frechet_distance(first, second) for first, second in planes),
        "kid": kids[0].item(),
        "precision": fmean(_share_covered(first, second, other) for first, second in planes),
        "recall": fmean(_share_covered(second, first, own) for first, second in planes),
        "p_value": (kids >= kids[0]).double().mean().item(),
        "scatter": scatter,
    }


def _frechet_distance(first: Tensor, second: Tensor) -> float:
    # MONAI's FIDMetric takes the root of the covariances' product, which fails with fewer slices than features. With
    # covariances AᵀA and BᵀB, the trace of that root is the sum of the singular values of ABᵀ, at any rank.
    first_mean, first_factor = _mean_and_covariance_factor(first)
    second_mean, second_factor = _mean_and_covariance_factor(second)
    traces = first_factor.square().sum() + second_factor.square().sum()
    root = torch.linalg.svdvals(first_factor @ second_factor.T).sum()
    return max(((first_mean - second_mean).square().sum() + traces - 2 * root).item(), 0.0)


def _mean_and_covariance_factor(scans: Tensor) -> tuple[Tensor, Tensor]:
    slices = scans.flatten(0, 1).double()
    mean = slices.mean(dim=0)
    return mean, torch.linalg.qr(slices - mean, mode="r").R / (len(slices) - 1) ** 0.5


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    """The KID's cubic kernel, for each pair of slices."""
    return (first.double() @ second.double().T).div_(first.shape[1]).add_(1).pow_(3)


def _kernel_between_scans(scans: Tensor) -> Tensor:
    """For each two scans `[slices, F]`, the kernel's mean over their pairs of different slices."""
    count, slices = scans.shape[:2]
    every = scans.flatten(0, 1).double()
    kernel = every.new_empty(count, count)
    for rows in _chunks(count, max(_CHUNK // slices, 1)):
        values = _kernel(scans[rows].flatten(0, 1), every)
        values.diagonal(rows.start * slices).zero_()
        kernel[rows] = values.view(-1, slices, count, slices).mean(dim=(1, 3))
    kernel.diagonal().mul_(slices / (slices - 1))
    return kernel


def _kernel_distances(kernel: Tensor, first: Tensor) -> Tensor:
    """The KID for each row of `first`, which has 1 for the patients of one set and 0 for those of the other."""

    def within(members: Tensor) -> Tensor:
        count = members[0].sum()
        own = members @ kernel.diagonal()
        return own if count == 1 else (((members @ kernel) * members).sum(dim=1) - own) / (count * (count - 1))

    second = 1 - first
    between = ((first @ kernel) * second).sum(dim=1) / (first[0].sum() * second[0].sum())
    return within(first) + within(second) - 2 * between


def _share_covered(scans: Tensor, by: Tensor, patients: Tensor) -> float:
    """The share of slices that are as close to some slice of `by` as that slice's third-nearest neighbour is."""
    points, centres = (each.flatten(0, 1).double() for each in (scans, by))
    owners = patients.repeat_interleave(by.shape[1]) if patients.any() else torch.arange(len(centres))
    rank = min(_NEIGHBOURS, len(centres) - int(owners.bincount().max()))
    is_covered = torch.zeros(len(points), dtype=torch.bool)
    for rows in _chunks(len(centres), _CHUNK):
        distances = torch.cdist(centres[rows], centres).masked_fill_(owners[rows, None] == owners, torch.inf)
        radii = distances.topk(rank, largest=False).values[:, -1:]
        is_covered |= (torch.cdist(centres[rows], points) <= radii).any(dim=0)
    return is_covered.double().mean().item()


def _chunks(count: int, size: int) -> Iterator[slice]:
    """Yield the rows of each chunk, and hand back its memory, which the allocator would keep without reusing it."""
    for start in range(0, count, size):
        yield slice(start, start + size)
        trim_heap()
