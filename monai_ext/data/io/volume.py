"""A volume on disk whose header has been read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

__all__ = ["MILLIMETRES", "Volume", "in_millimetres", "is_usable"]

#: NIfTI's units of length.
MILLIMETRES = {"mm": 1.0, "meter": 1000.0, "micron": 0.001}


@dataclass(frozen=True)
class Volume:
    """
    Attributes:
        shape: its number of voxels along each axis.
        affine: from voxel indices to RAS coordinates, in `unit`.
        read: returns the voxels as a new float32 array, with slope and intercept applied.
        unit: a key of `MILLIMETRES`.
        doubts: what the user should be told about the header.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    read: Callable[[], np.ndarray]
    unit: str = "mm"
    doubts: tuple[str, ...] = ()


def in_millimetres(affine: np.ndarray, unit: str) -> np.ndarray:
    """An affine in `unit`, converted."""
    return np.diag([MILLIMETRES[unit]] * 3 + [1.0]) @ affine


def is_usable(affine: np.ndarray) -> bool:
    """Whether an affine spans three dimensions."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)
