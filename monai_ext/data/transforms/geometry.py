"""How a preprocessed image relates to its source, and the way back."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_ext.data.io.nifti import write_nifti_slabs
from monai_ext.data.io.volume import gather, in_millimetres
from monai_ext.data.transforms.regrid import regrid_slabs

#: It goes up when a file that an earlier release accepted gives another image. See `cache/migration.py`.
READER_VERSION = 3


@dataclass(frozen=True)
class Geometry:
    """
    Everything that undoing the preprocessing needs, as plain lists and numbers. Caches store these fields by name.

    Attributes:
        original_size: the source's three spatial sizes. For uneven slices, those of an even grid at the smallest step.
        original_affine: the affine of that grid, in `unit`.
        unit: the source's unit of length.
        affine: the image's affine, in mm.
        extent: the image's size without the padding.
        padded_size: the image's size.
        window: the intensities that became 0 and 1 in the first contrast. The name is that of the released format.
        other_intensity_ranges: those two intensities for each further contrast.
        reader_version: the `READER_VERSION` with which the source was read.
    """

    original_size: list[int]
    original_affine: list[list[float]]
    unit: str
    affine: list[list[float]]
    extent: list[int]
    padded_size: list[int]
    window: list[float]
    other_intensity_ranges: list[list[float]] = field(default_factory=list)
    reader_version: int = 1

    @property
    def spacing(self) -> list[float]:
        """The image's voxel size in mm."""
        return voxel_sizes(np.array(self.affine)).tolist()

    @property
    def source_affine(self) -> np.ndarray:
        """The `original_affine` in mm."""
        return in_millimetres(np.array(self.original_affine), self.unit)

    @property
    def intensity_ranges(self) -> list[list[float]]:
        """For each contrast, the source's intensities that became 0 and 1."""
        return [self.window, *self.other_intensity_ranges]

    def restore(self, image: torch.Tensor) -> np.ndarray:
        """
        Bring an image ``[C, *padded_size]`` back to the source's grid and intensities.

        Returns:
            A float32 array ``[X, Y, Z]``, or ``[X, Y, Z, C]`` for several contrasts.
        """
        contrasts = self._contrasts(image)
        return gather(self._restored_slabs(image, contrasts), np.empty(self._shape(contrasts), np.float32))

    def save(self, image: torch.Tensor, path: str | os.PathLike | Sequence[str | os.PathLike]) -> None:
        """Restore an image and write it as ``.nii.gz``: to one file, which is 4D for several contrasts, or one each."""
        paths = [path] if isinstance(path, str | os.PathLike) else path
        contrasts = self._contrasts(image)
        groups = [contrasts] if len(paths) == 1 else [[contrast] for contrast in contrasts]
        for file, group in zip(paths, groups, strict=True):
            slabs = self._restored_slabs(image, group)
            affine = np.array(self.original_affine)
            write_nifti_slabs(Path(file), slabs, self._shape(group), np.dtype(np.float32), affine, self.unit)

    def _contrasts(self, image: torch.Tensor) -> list[int]:
        expected = [len(self.intensity_ranges), *self.padded_size]
        if list(image.shape) != expected:
            raise ValueError(
                f"Only an image of the preprocessed scan's shape, {expected}, can be restored, not {list(image.shape)}."
            )
        return list(range(len(image)))

    def _shape(self, contrasts: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.original_size) if len(contrasts) == 1 else (*self.original_size, len(contrasts))

    def _restored_slabs(self, image: torch.Tensor, contrasts: Sequence[int]) -> Iterator[np.ndarray]:
        x, y, z = self.extent
        for contrast in contrasts:
            array = image[contrast, :x, :y, :z].detach().to("cpu", torch.float32).numpy()
            low, high = self.intensity_ranges[contrast]
            for slab in regrid_slabs(array, np.array(self.affine), self.source_affine, self.original_size):
                yield slab * np.float32(high - low) + np.float32(low)
