"""How a preprocessed image relates to its source, and the way back."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_ext.data.io.nifti import write_nifti
from monai_ext.data.io.volume import in_millimetres
from monai_ext.data.transforms.regrid import regrid

__all__ = ["Geometry"]


@dataclass(frozen=True)
class Geometry:
    """
    Everything that undoing the preprocessing needs, as plain lists and numbers.

    Attributes:
        original_size: the source's shape.
        original_affine: the source's affine, in `unit`.
        unit: the source's unit of length.
        affine: the image's affine, in mm.
        extent: the image's shape without the padding.
        padded_size: the image's shape.
        window: the source's intensities that became 0 and 1.
    """

    original_size: list[int]
    original_affine: list[list[float]]
    unit: str
    affine: list[list[float]]
    extent: list[int]
    padded_size: list[int]
    window: list[float]

    @property
    def spacing(self) -> list[float]:
        """The image's voxel size in mm."""
        return voxel_sizes(np.array(self.affine)).tolist()

    def restore(self, image: torch.Tensor) -> np.ndarray:
        """From an image ``[1, *padded_size]`` to a float32 array on the source's grid, in the source's units."""
        x, y, z = self.extent
        original_affine = in_millimetres(np.array(self.original_affine), self.unit)
        array = regrid(image[0, :x, :y, :z].numpy(), np.array(self.affine), original_affine, self.original_size)
        low, high = self.window
        return array * np.float32(high - low) + np.float32(low)

    def save(self, image: torch.Tensor, path: str | os.PathLike) -> None:
        """Restore an image and write it as a ``.nii.gz`` file."""
        write_nifti(Path(path), self.restore(image), np.array(self.original_affine), self.unit)
