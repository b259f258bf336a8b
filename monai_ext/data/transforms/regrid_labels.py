"""Bringing label maps and regions onto another grid, without losing the thin ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_ext.data.io.volume import gather, slab_ranges, slabs_of
from monai_ext.data.transforms.regrid import regrid_slabs, steps_along


def regrid_labels(labels: np.ndarray, affine: np.ndarray, to_affine: np.ndarray, to_shape: Sequence[int]) -> np.ndarray:
    """
    Resample a label map by nearest neighbour. The arguments are those of `regrid_slabs`.

    A label that would vanish between the voxels of a coarser grid takes those that hold most of it. A boolean map is a
    region, which takes every voxel that it touches.
    """
    result = gather(regrid_slabs(labels, affine, to_affine, to_shape, nearest=True), np.empty(to_shape, labels.dtype))
    if steps_along(affine, to_affine).max() <= 1:
        return result
    mapping = np.linalg.solve(to_affine, affine)
    if labels.dtype == bool:
        for slices in slab_ranges(labels.shape):
            voxels = np.argwhere(labels[:, :, slices]) + np.array([0, 0, slices.start])
            result.flat[_covering(voxels, mapping, to_shape)] = True
        return result
    for label in sorted(set(labels_in(labels)) - set(labels_in(result)) - {0}):
        places, counts = np.unique(_covering(np.argwhere(labels == label), mapping, to_shape), return_counts=True)
        result.flat[_to_spare(result, places[2 * counts >= counts.max()])] = label
    return result


def labels_in(labels: np.ndarray) -> list[int]:
    """Return the distinct values of a label map ``[X, Y, Z]``, in ascending order."""
    found: set[int] = set()
    for slab in slabs_of(labels):
        voxels = slab.ravel("K")
        # Labels come in long runs, so only the first voxel of each run is sorted.
        run_starts = voxels[1:][voxels[1:] != voxels[:-1]]
        found.update(map(int, [voxels[0], *np.unique(run_starts)]))
    return sorted(found)


def _covering(voxels: np.ndarray, mapping: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the flat indices of the new grid's voxels in which the voxels ``[N, 3]`` of the old one lie."""
    indices = np.rint(voxels @ mapping[:3, :3].T + mapping[:3, 3]).astype(np.intp)
    return np.ravel_multi_index(tuple(indices.T), shape, mode="clip")


def _to_spare(labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the wanted voxels that leave each label at least half of its own, or else the nearest one that does."""
    values, sizes = np.unique(labels, return_counts=True)
    sizes[values == 0] = 2 * labels.size  # The background needs none.
    owners = labels.flat[wanted]
    spared = np.concatenate([wanted[owners == value][: size // 2] for value, size in zip(values, sizes, strict=True)])
    if spared.size or sizes.max() == 1:
        return spared
    is_last = np.isin(labels, values[sizes == 1])
    nearest = ndimage.distance_transform_edt(is_last, return_distances=False, return_indices=True)
    return np.ravel_multi_index(tuple(nearest.reshape(3, -1)[:, wanted[:1]]), labels.shape)
