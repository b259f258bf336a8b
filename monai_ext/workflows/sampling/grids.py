"""The grid on which a scan is drawn, and its relation to the grid on which the scan is written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation

from monai_ext.data.io.volume import MILLIMETRES, in_millimetres
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.regrid_labels import regrid_labels


def geometry_for(
    affine: np.ndarray, size: Sequence[int], unit: str, spacing: Sequence[float] | None, multiple: int
) -> Geometry:
    """
    The geometry of a scan that has no real scan as its source. Its intensities are left as they are.

    Args:
        affine: the grid on which the scan is written, in mm.
        size: the size of that grid.
        unit: the unit of length for the file's header.
        spacing: the voxel size at which it is drawn, in RAS. By default it is that of `affine`.
        multiple: what the size at which it is drawn is padded to.
    """
    orientation = io_orientation(affine)
    ras_affine = affine @ inv_ornt_aff(orientation, size)
    extent = np.array(size)[np.argsort(orientation[:, 0])]
    if spacing is not None:  # The new voxels start at the same corner, and cover the old ones.
        zoom = np.array(spacing) / voxel_sizes(ras_affine)
        ras_affine = ras_affine @ from_matvec(np.diag(zoom), (zoom - 1) / 2)
        extent = np.ceil(extent / zoom - 1e-3).clip(1)
    return Geometry(
        original_size=list(size),
        original_affine=(np.diag([1 / MILLIMETRES[unit]] * 3 + [1]) @ affine).tolist(),
        unit=unit,
        affine=ras_affine.tolist(),
        extent=[int(length) for length in extent],
        padded_size=[int(length + -length % multiple) for length in extent],
        window=[0.0, 1.0],
    )


def ras_spacing(affine: np.ndarray) -> list[float]:
    """A grid's voxel size along RAS."""
    return voxel_sizes(affine)[np.argsort(io_orientation(affine)[:, 0])].tolist()


def output_affine(geometry: Geometry) -> np.ndarray:
    """The affine of the grid on which the scan is written, in mm."""
    return in_millimetres(np.array(geometry.original_affine), geometry.unit)


def to_drawing_grid(labels: np.ndarray, geometry: Geometry) -> torch.Tensor:
    """Labels from the grid on which the scan is written, as uint8 `[1, 1, *padded_size]` with 0 in the padding."""
    padded = np.zeros(geometry.padded_size, np.uint8)
    x, y, z = geometry.extent
    padded[:x, :y, :z] = regrid_labels(labels, output_affine(geometry), np.array(geometry.affine), geometry.extent)
    return torch.from_numpy(padded)[None, None]


def from_drawing_grid(labels: torch.Tensor, geometry: Geometry) -> np.ndarray:
    """The way back from `to_drawing_grid`."""
    x, y, z = geometry.extent
    drawn = labels[0, 0, :x, :y, :z].numpy()
    return regrid_labels(drawn, np.array(geometry.affine), output_affine(geometry), geometry.original_size)
