"""From a scan's file to the image that the autoencoder takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation

from monai_ext.data.io.reading import MAX_VOXELS, check_size, open_volume
from monai_ext.data.io.volume import Volume, in_millimetres
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.fixed_transform import describe_transform
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.intensity import scale_intensity
from monai_ext.data.transforms.regrid import regrid

__all__ = ["MULTIPLE", "Preprocessing", "flip_view", "parse_flips"]

#: Sizes are padded to this, which leaves a latent that MAISI's denoiser can halve three times.
MULTIPLE = 32

_MAISI_MULTIPLE = 128
_AXES = "xyz"


class Preprocessing:
    """
    Reorient to RAS, scale intensities by MAISI's rule for the modality, and bring the size to a multiple of 32.

    Args:
        spacing: resample trilinearly to this voxel size in mm, one number or three. By default it is kept.
        grid: ``"pad"`` adds zeros at the high end of each axis. ``"maisi"`` resizes each axis to the nearest
            multiple of 128, as NVIDIA does.
        transform: MONAI intensity transforms for the scaled image, before it is padded. Decoding doesn't undo them.
            Random ones are refused.
        max_voxels: a scan with more voxels than this is refused before it is read.
    """

    def __init__(
        self,
        spacing: float | Sequence[float] | None = None,
        grid: str = "pad",
        transform: Callable | None = None,
        max_voxels: int = MAX_VOXELS,
    ) -> None:
        if grid not in ("pad", "maisi"):
            raise ValueError(f"grid must be 'pad' or 'maisi', but it is {grid!r}.")
        if grid == "maisi" and spacing is not None:
            raise ValueError("grid='maisi' sets the spacing by resizing, so it can't be combined with a spacing.")
        if not isinstance(max_voxels, int | float) or not 1 <= max_voxels < math.inf:
            raise ValueError(f"max_voxels must be a positive, finite number, but it is {max_voxels!r}.")
        self.spacing = None if spacing is None else _parse_spacing(spacing)
        self.grid = grid
        self.transform = transform
        self.max_voxels = int(max_voxels)
        self._steps = describe_transform(transform) if transform else []

    def __call__(self, scan: Scan) -> tuple[torch.Tensor, Geometry]:
        """Read a scan. Returns the float32 image ``[1, X, Y, Z]``, and the geometry that leads back from it."""
        modality = scan.checked_modality()
        volume = open_volume(scan.path, self.max_voxels)
        affine, extent = self._place(volume)
        check_size(scan.path, tuple(_padded(extent)), self.max_voxels, verb="would be preprocessed to")
        array = volume.read()
        window = scale_intensity(array, modality, scan.path)

        image = np.zeros((1, *_padded(extent)), np.float32)
        inside = image[:, : extent[0], : extent[1], : extent[2]]
        inside[0] = regrid(array, in_millimetres(volume.affine, volume.unit), affine, extent)
        if self.transform:
            inside[:] = np.asarray(self.transform(torch.from_numpy(inside.copy())))
        geometry = Geometry(
            original_size=list(volume.shape),
            original_affine=volume.affine.tolist(),
            unit=volume.unit,
            affine=affine.tolist(),
            extent=extent,
            padded_size=_padded(extent),
            window=list(window),
        )
        return torch.from_numpy(image), geometry

    def padded_size(self, scan: Scan) -> list[int]:
        """The size that a scan's image will have, from its header alone."""
        return _padded(self._place(open_volume(scan.path, self.max_voxels))[1])

    def describe(self) -> dict[str, Any]:
        """Every option that changes the image."""
        return {"spacing": self.spacing, "grid": self.grid, "transform": self._steps}

    def _place(self, volume: Volume) -> tuple[np.ndarray, list[int]]:
        """The image's affine and extent. Its first voxel shares its outer corner with the source's."""
        affine = in_millimetres(volume.affine, volume.unit)
        orientation = io_orientation(affine)
        affine = affine @ inv_ornt_aff(orientation, volume.shape)
        size = np.array(volume.shape)[orientation[:, 0].argsort()]
        if self.grid == "maisi":
            extent = np.maximum(np.round(size / _MAISI_MULTIPLE), 1) * _MAISI_MULTIPLE
            step = size / extent
        else:
            step = np.ones(3) if self.spacing is None else self.spacing / voxel_sizes(affine)
            # Headers hold float32, whose error must not decide which way a half is rounded.
            extent = np.maximum(np.floor(size / step + 0.501), 1)
        return affine @ from_matvec(np.diag(step), (step - 1) / 2), [int(length) for length in extent]


def parse_flips(flips: str | Sequence[str] | None) -> list[str]:
    """The views of a scan for flips such as ``["x", "xy"]``. The first is the scan as it is, ``""``."""
    views = {""}
    for flip in [flips] if isinstance(flips, str) else flips or ():
        if not isinstance(flip, str) or not set(flip.lower()) <= set(_AXES):
            raise ValueError(f"A flip names axes of the RAS image, such as 'x' (left-right) or 'xy', not {flip!r}.")
        views.add("".join(sorted(set(flip.lower()))))
    return sorted(views)


def flip_view(image: torch.Tensor, geometry: Geometry, flip: str) -> tuple[torch.Tensor, Geometry]:
    """Mirror an image along some of ``"xyz"``. The padding stays at the high end, and the affine follows the voxels."""
    if not flip:
        return image, geometry
    x, y, z = geometry.extent
    flipped = torch.zeros_like(image)
    flipped[:, :x, :y, :z] = image[:, :x, :y, :z].flip([1 + _AXES.index(axis) for axis in flip])
    orientation = np.array([(index, -1 if axis in flip else 1) for index, axis in enumerate(_AXES)])
    return flipped, replace(geometry, affine=(geometry.affine @ inv_ornt_aff(orientation, geometry.extent)).tolist())


def _padded(extent: Sequence[int]) -> list[int]:
    return [math.ceil(length / MULTIPLE) * MULTIPLE for length in extent]


def _parse_spacing(spacing: float | Sequence[float]) -> list[float]:
    try:
        values = np.broadcast_to(np.asarray(spacing, dtype=float), 3)
    except (TypeError, ValueError):
        values = np.zeros(3)
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"spacing must be one positive number of mm, or three, but it is {spacing!r}.")
    return values.tolist()
