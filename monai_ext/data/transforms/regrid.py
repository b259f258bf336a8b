"""Reorient, flip or resample a volume onto another grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from monai_ext.data.io.volume import slab_ranges


def steps_along(affine: np.ndarray, to_affine: np.ndarray) -> np.ndarray:
    """Return how many voxels of a grid one voxel of another spans, along each of the first grid's axes."""
    return np.abs(np.linalg.solve(affine, to_affine)[:3, :3]).max(axis=1).round(4)  # Headers hold float32.


def average_for(
    array: np.ndarray, affine: np.ndarray, to_affine: np.ndarray, slice_positions: np.ndarray | None = None
) -> None:
    """
    Replace each value, in place, by the mean over a voxel of a coarser grid around it.

    Interpolating then averages, where it would pick single values. The arguments are those of `regrid_slabs`.
    """
    for axis, step in enumerate(steps_along(affine, to_affine)):
        if step > 1 and array.shape[axis] > 1:
            is_uneven = axis == 2 and slice_positions is not None
            means = _box_means(np.asarray(slice_positions if is_uneven else range(array.shape[axis]), float), step)
            for plane in np.moveaxis(np.moveaxis(array, axis, 0), 2, 0):
                plane[:] = means @ plane


def _box_means(centres: np.ndarray, width: float) -> sparse.csr_matrix:
    """Return the matrix whose rows weigh the voxels at `centres` by how much of a box around one of them they fill."""
    edges = np.concatenate([[centres[0] - 0.5], (centres[:-1] + centres[1:]) / 2, [centres[-1] + 0.5]])
    overlaps = (np.diff(edges.clip(centre - width / 2, centre + width / 2)) for centre in centres)
    return sparse.vstack([sparse.csr_matrix(row / row.sum(), dtype=np.float32) for row in overlaps], format="csr")


def regrid_slabs(
    array: np.ndarray,
    affine: np.ndarray,
    to_affine: np.ndarray,
    to_shape: Sequence[int],
    nearest: bool = False,
    slice_positions: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """
    Interpolate trilinearly, repeating the border. An axis whose voxels coincide is copied exactly.

    Args:
        array: ``[X, Y, Z]``.
        affine: where its voxels are.
        to_affine: where the result's voxels are. Each axis must be parallel to one of `affine`'s.
        to_shape: the result's shape.
        nearest: take the nearest voxel instead, as labels need.
        slice_positions: if the array's slices are unevenly spaced, the third coordinate that `affine` takes for each.

    Yields:
        The result in slabs along its third axis. They may be views of `array`.
    """
    mapping = np.linalg.solve(affine, to_affine)
    order = np.abs(mapping[:3, :3]).argmax(axis=0)
    indices = []
    for axis, old_axis in enumerate(order):
        positions = mapping[old_axis, axis] * np.arange(to_shape[axis]) + mapping[old_axis, 3]
        if old_axis == 2 and slice_positions is not None:
            positions = np.interp(positions, slice_positions, np.arange(len(slice_positions)))
        # Rounded, so that the error of inverting an affine neither blurs a copy nor breaks a tie.
        positions = np.round(positions, 6).clip(0, array.shape[old_axis] - 1)
        if nearest:  # A tie goes right, forward or up, however the voxels are stored.
            sign = np.sign(max(affine[:3, old_axis], key=abs))
            positions = sign * np.floor(sign * positions + 0.5)
        indices.append(positions)

    array = array.transpose(order)
    for slices in slab_ranges(to_shape, weight=array.size / math.prod(to_shape)):
        depths = indices[2][slices]
        first = math.floor(depths.min())
        slab = array[:, :, first : math.ceil(depths.max()) + 1]
        for axis, positions in enumerate((indices[0], indices[1], depths - first)):
            slab = _interpolate(slab, positions, axis)
        yield slab


def _interpolate(array: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """Return the values at fractional indices along one axis."""
    length = array.shape[axis]
    below = positions.astype(np.intp)
    if (positions != below).any():
        array = np.ascontiguousarray(array)  # Otherwise each `take` would make this copy for itself.
        lower = array.take(below, axis)
        result = array.take(np.minimum(below + 1, length - 1), axis)
        result -= lower
        result *= (positions - below).astype(array.dtype).reshape(-1, *[1] * (2 - axis))
        result += lower
        return result
    if np.array_equal(below, np.arange(length)):
        return array
    return np.flip(array, axis) if np.array_equal(below[::-1], np.arange(length)) else array.take(below, axis)
