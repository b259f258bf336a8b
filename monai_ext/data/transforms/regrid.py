"""Moving voxels between grids with parallel axes: reorienting, flipping and resampling are all this."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

__all__ = ["regrid", "same_voxels"]


def regrid(
    array: np.ndarray, affine: np.ndarray, to_affine: np.ndarray, to_shape: Sequence[int], nearest: bool = False
) -> np.ndarray:
    """
    Interpolate trilinearly, repeating the border. An axis whose voxels coincide is copied exactly.

    Args:
        array: ``[X, Y, Z]``.
        affine: where its voxels are.
        to_affine: where the result's are. Each axis must be parallel to one of `affine`'s.
        to_shape: the result's shape.
        nearest: take the nearest voxel instead, as labels need.
    """
    mapping = np.linalg.solve(affine, to_affine)
    order = np.abs(mapping[:3, :3]).argmax(axis=0)
    array = array.transpose(order)
    for axis, old_axis in enumerate(order):
        length = array.shape[axis]
        # Rounded, so that the error of inverting an affine neither blurs a copy nor breaks a tie.
        positions = np.round(mapping[old_axis, axis] * np.arange(to_shape[axis]) + mapping[old_axis, 3], 6)
        positions = positions.clip(0, length - 1)
        if nearest:  # A tie goes right, forward or up, however the voxels are stored.
            sign = np.sign(max(affine[:3, old_axis], key=abs))
            positions = sign * np.floor(sign * positions + 0.5)
        below = positions.astype(np.intp)
        if (positions != below).any():
            weights = (positions - below).astype(array.dtype).reshape(-1, *[1] * (2 - axis))
            lower, array = array.take(below, axis), array.take(np.minimum(below + 1, length - 1), axis)
            array -= lower
            array *= weights
            array += lower
        elif np.array_equal(below[::-1], np.arange(length)):
            array = np.flip(array, axis)
        elif not np.array_equal(below, np.arange(length)):
            array = array.take(below, axis)
    return array


def same_voxels(affine: np.ndarray, shape: Sequence[int], other_affine: np.ndarray, other_shape: Sequence[int]) -> bool:
    """Whether two grids have the same voxels, to a tenth of one, in whatever order and direction of axes."""
    mapping = np.linalg.solve(affine, other_affine)
    steps = np.round(mapping[:3, :3])
    if not np.array_equal(steps @ steps.T, np.eye(3)) or not np.array_equal(np.abs(steps) @ other_shape, shape):
        return False
    origin = np.where(steps.sum(axis=1) < 0, np.subtract(shape, 1), 0)
    drift = np.abs(mapping[:3, :3] - steps) @ other_shape + np.abs(mapping[:3, 3] - origin)
    return bool(drift.max() < 0.1)
