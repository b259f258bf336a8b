"""Slices at one scale, from scans of any size and spacing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

#: The axis that is normal to each plane of an RAS volume.
PLANES = {"axial": 2, "coronal": 1, "sagittal": 0}
#: The pixels along each side of a slice.
SLICE_SIZE = 224
#: Scaled intensities up to this are background. In CT that is -800 HU.
BACKGROUND = 0.1

# A slice is empty if it has less than this share of the foreground of the fullest slice.
_LEAST_FOREGROUND = 0.05


def cut_slices(image: Tensor, spacing: Sequence[float], field_of_view: Sequence[float], count: int) -> Tensor:
    """
    Cut evenly spread slices that aren't empty, and centre the foreground in each.

    Args:
        image: an RAS volume `[X, Y, Z]` with values from 0 to 1.
        spacing: its voxel size in mm.
        field_of_view: the lengths in mm along the three axes that slices show. The rest of each square is black.
        count: how many slices to cut in each plane.

    Returns:
        `[planes, count, SLICE_SIZE, SLICE_SIZE]`, as radiologists see them: the patient's right or front at left.
    """
    filled = filled_slices(image)
    box = [slice(int(indices[0]), int(indices[-1]) + 1) for indices in filled]
    planes = []
    for normal in PLANES.values():
        axes = [axis for axis in range(3) if axis != normal]
        pixel = max(field_of_view[axis] for axis in axes) / SLICE_SIZE
        across, up = (_framing_matrix(box[axis], spacing[axis], pixel, field_of_view[axis]) for axis in axes)
        chosen = ((torch.arange(count) + 0.5) * len(filled[normal]) / count).long()
        slices = image.movedim(normal, 0)[filled[normal][chosen], box[axes[0]], box[axes[1]]]
        planes.append((up @ slices.mT @ across.T).flip(1, 2))
    return torch.stack(planes)


def resample(volume: Tensor, centres: Sequence[float], steps: Sequence[float], counts: Sequence[int]) -> Tensor:
    """Resample a volume, with the arguments of `resampling_matrix` for each axis."""
    for centre, step, count in zip(centres, steps, counts, strict=True):
        matrix = resampling_matrix(len(volume), centre, step, count)
        volume = torch.tensordot(matrix, volume, dims=1).movedim(0, -1)
    return volume


def resampling_matrix(length: int, centre: float, step: float, count: int) -> Tensor:
    """
    The matrix `[count, length]` that resamples one axis linearly, without aliasing, and with zeros beyond its ends.

    Args:
        length: the voxels along the axis.
        centre: the index at which the middle of the result lies.
        step: the distance between the result's points, in voxels.
        count: the number of those points.
    """
    positions = centre + step * (torch.arange(count) - (count - 1) / 2)
    width = max(step, 1.0)
    reach = int(width) + 1
    indices = positions.floor()[:, None] + torch.arange(-reach, reach + 1)
    weights = (1 - (indices - positions[:, None]).abs() / width).clamp(min=0)
    weights /= weights.sum(dim=1, keepdim=True)
    weights *= (indices >= 0) & (indices < length)
    return torch.zeros(count, length).scatter_add_(1, indices.long().clamp(0, length - 1), weights)


def _framing_matrix(voxels: slice, spacing: float, pixel: float, field_of_view: float) -> Tensor:
    """Resample the middle of these voxels to a row of pixels. The last three arguments are lengths in mm."""
    length = voxels.stop - voxels.start
    matrix = resampling_matrix(length, (length - 1) / 2, pixel / spacing, SLICE_SIZE)
    offsets = pixel * (torch.arange(SLICE_SIZE) - (SLICE_SIZE - 1) / 2)
    is_shown = offsets.abs() <= min(length * spacing, field_of_view) / 2
    # The edge must not fade to black over a voxel: the features would react to that rim more than to the tissue.
    return normalize(matrix, p=1, dim=1) * is_shown[:, None]


def filled_slices(image: Tensor) -> list[Tensor]:
    """For each axis, the indices of the slices that aren't empty, or of all if the whole scan is."""
    foreground = (image > BACKGROUND).numpy()
    filled = []
    for axis in range(3):
        others = tuple(other for other in range(3) if other != axis)
        varies = image.amax(others) > image.amin(others)
        areas = torch.from_numpy(foreground.sum(others)) * varies
        filled.append((areas >= _LEAST_FOREGROUND * areas.max()).nonzero()[:, 0])
    return filled
