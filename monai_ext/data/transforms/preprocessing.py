"""From a scan's file to the image that the autoencoder takes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from monai_ext.data.io.reading import MAX_VOXELS, check_size, open_contrasts
from monai_ext.data.io.volume import Volume, gather, in_millimetres
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.fixed_transform import describe_transform
from monai_ext.data.transforms.geometry import READER_VERSION, Geometry
from monai_ext.data.transforms.intensity import intensity_rules, scale_intensity
from monai_ext.data.transforms.regrid import average_for, regrid_slabs
from monai_ext.utils.arguments import integer, per_axis

#: Sizes are padded to this by default, which leaves a latent that MAISI's denoiser can halve three times.
MULTIPLE = 32

_MAISI_MULTIPLE = 128
_AXES = "xyz"


class Preprocessing:
    """
    Reorient to RAS, scale intensities by MAISI's rule for the modality, and pad the size to a multiple of 32.

    In a job, an option that is None follows the cache or the autoencoder. ``"native"`` as the spacing or the intensity
    range asks for the scans' own all the same.

    Args:
        spacing: resample to this voxel size in mm, one number or three. By default it is kept. A coarser voxel is the
            mean of those that it covers. A DICOM series whose slice distance changes is refused without it.
        grid: ``"pad"`` adds zeros at the high end of each axis. ``"maisi"`` resizes each axis to the nearest
            multiple of 128, as NVIDIA does.
        transform: MONAI intensity transforms for the scaled image, before it is padded. Decoding doesn't undo them.
            Random ones are refused.
        max_voxels: a scan with more voxels than this is refused before it is read.
        intensity_range: the two intensities that become 0 and 1, in place of the modality's rule. Values beyond them
            are clipped, in MR too. For a range for each contrast, give a list of pairs, or their numbers in one list.
        pad_to: the multiple to pad each axis to. The norms' statistics include the padding, so its amount changes the
            latent everywhere. The autoencoder needs a multiple of its downsampling factor, which is 4 for MAISI.

    Example:
        >>> from monai_ext.data import LoadScan, Preprocessing
        >>> preprocessing = Preprocessing(spacing=2.0, intensity_range=(-175, 250))
        >>> image = LoadScan("ct", preprocessing)("scans/a.nii.gz")
    """

    def __init__(
        self,
        spacing: float | Sequence[float] | None = None,
        grid: str | None = None,
        transform: Callable | None = None,
        max_voxels: int = MAX_VOXELS,
        intensity_range: Sequence[float] | Sequence[Sequence[float]] | None = None,
        pad_to: int | None = None,
    ) -> None:
        options = {"spacing": spacing, "grid": grid, "intensity_range": intensity_range, "pad_to": pad_to}
        self._given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        spacing = None if _is_native(spacing) else spacing
        intensity_range = None if _is_native(intensity_range) else intensity_range
        grid = "pad" if grid is None else grid
        if grid not in ("pad", "maisi"):
            raise ValueError(f"grid must be 'pad' or 'maisi', but it is {grid!r}.")
        if grid == "maisi" and spacing is not None:
            raise ValueError("grid='maisi' sets the spacing by resizing, so it can't be combined with a spacing.")
        if not isinstance(max_voxels, int | float) or not 1 <= max_voxels < math.inf:
            raise ValueError(f"max_voxels must be a positive, finite number, but it is {max_voxels!r}.")
        self.spacing = None if spacing is None else per_axis("spacing", spacing, float)
        self.grid = grid
        self.transform = transform
        self.max_voxels = int(max_voxels)
        self.intensity_range = None if intensity_range is None else _parse_range(intensity_range)
        self.pad_to = MULTIPLE if pad_to is None else integer("pad_to", pad_to)
        self._steps = describe_transform(transform) if transform else []

    def __call__(self, scan: Scan, strict: bool = True) -> tuple[torch.Tensor, Geometry]:
        """
        Read a scan. Returns the float32 image ``[contrasts, X, Y, Z]``, and the geometry that leads back from it.

        Without `strict`, no scan is refused for its intensities, such as a CT that isn't in Hounsfield units.
        """
        modalities = scan.checked_modalities()
        rules = intensity_rules(modalities, self.intensity_range, scan.path)
        scalers = [
            partial(scale_intensity, modality=modality, intensity_range=self.intensity_range and rule, strict=strict)
            for modality, rule in zip(modalities, rules, strict=True)
        ]
        volumes = self._open(scan)
        affine, extent = self._place(volumes[0])
        size = self._padded(extent)
        shape = (*size, len(modalities)) if len(modalities) > 1 else tuple(size)
        check_size(scan.path, shape, self.max_voxels, verb="would be preprocessed to")
        for volume in volumes:
            volume.check()

        image = np.zeros((len(modalities), *size), np.float32)
        inside = image[:, : extent[0], : extent[1], : extent[2]]
        ranges: list[list[float]] = []
        for path, volume, own in zip(scan.paths, volumes, np.split(inside, len(volumes)), strict=True):
            ranges += self._fill(own, affine, volume, scalers[len(ranges) : len(ranges) + len(own)], path)
        if self.transform:
            for contrast in inside:
                contrast[:] = np.asarray(self.transform(torch.from_numpy(contrast[None].copy())))[0]
        geometry = Geometry(
            original_size=list(volumes[0].grid_size),
            original_affine=volumes[0].affine.tolist(),
            unit=volumes[0].unit,
            affine=affine.tolist(),
            extent=extent,
            padded_size=size,
            window=ranges[0],
            other_intensity_ranges=ranges[1:],
            reader_version=READER_VERSION,
        )
        return torch.from_numpy(image), geometry

    def is_given(self, name: str) -> bool:
        """Return whether an option was given, so that it doesn't follow a cache or a model."""
        return name in self._given

    def following(self, earlier: Mapping[str, Any]) -> Preprocessing:
        """Return a copy in which each option that wasn't given is the `earlier` one, as `describe` gives them."""
        options: Any = {name: earlier.get(name) for name in ("spacing", "grid", "intensity_range", "pad_to")}
        if self._given.keys() & {"spacing", "grid"}:  # Each of these decides the grid alone.
            options |= {"spacing": None if self.grid == "maisi" else options["spacing"], "grid": None}
        result = copy.copy(self)  # It may be of a subclass.
        Preprocessing.__init__(result, **options | self._given, transform=self.transform, max_voxels=self.max_voxels)
        return result

    def grid_of(self, scan: Scan) -> tuple[list[int], list[float]]:
        """Return the size without padding and the spacing that a scan's image will have, from its headers alone."""
        affine, extent = self._place(self._open(scan)[0])
        return extent, voxel_sizes(affine).tolist()

    def padded_size(self, scan: Scan) -> list[int]:
        """Return the spatial size that a scan's image will have, from its headers alone."""
        return self._padded(self._place(self._open(scan)[0])[1])

    def peak_memory(self, scan: Scan) -> int:
        """Return the bytes to allow for reading a scan: two float32 copies of the larger of source and image."""
        volumes = self._open(scan)
        source = volumes[0].shape
        image = (*self._padded(self._place(volumes[0])[1]), *volumes[0].shape[3:])
        return 2 * 4 * len(volumes) * max(math.prod(source), math.prod(image))

    def describe(self) -> dict[str, Any]:
        """Return every option that changes the image. `intensity_range` and `pad_to` are left out at their defaults."""
        options: dict[str, Any] = {"spacing": self.spacing, "grid": self.grid, "transform": self._steps}
        # A cache compares these, and one from before the two options existed must still match.
        if self.intensity_range:
            options["intensity_range"] = self.intensity_range
        if self.pad_to != MULTIPLE:
            options["pad_to"] = self.pad_to
        return options

    def in_words(self) -> str:
        """Return a sentence about the grid."""
        if self.grid == "maisi":
            return "Scans are resized to multiples of 128."
        steps = "×".join(f"{step:g}" for step in self.spacing or ())
        spacing = f"get a spacing of {steps} mm" if steps else "keep their spacing"
        return f"Scans {spacing}, and their padding goes to multiples of {self.pad_to}."

    def _open(self, scan: Scan) -> list[Volume]:
        contrasts = len(scan.checked_modalities() if scan.modality else scan.paths)
        return open_contrasts(scan.paths, contrasts, self.max_voxels, uneven=self.spacing is not None)

    def _fill(
        self, image: np.ndarray, affine: np.ndarray, volume: Volume, scalers: Sequence[Callable], path: Path
    ) -> list[list[float]]:
        """Fill an unpadded image ``[C, X, Y, Z]`` from one file. Returns each contrast's intensity range."""
        source_affine = in_millimetres(volume.affine, volume.unit)
        resample = self.spacing is not None or self.grid == "maisi"
        if resample:
            source = np.empty((*volume.shape[:3], len(image)), np.float32, order="F")
        else:  # The voxels go straight to their places, through a view of the image that has the file's axes.
            to_source_axes = io_orientation(np.linalg.solve(source_affine, affine))
            source = apply_orientation(np.moveaxis(image, 0, 3), to_source_axes)
        gather(volume.slabs(), source)

        ranges = []
        for index, scale in enumerate(scalers):
            contrast = source[..., index]
            name = f"{path} (channel {index})" if len(image) > 1 else path
            ranges.append(list(scale(contrast, path=name)))
            if self.spacing:
                average_for(contrast, source_affine, affine, volume.slice_positions)
            if resample:
                slabs = regrid_slabs(
                    contrast, source_affine, affine, image.shape[1:], slice_positions=volume.slice_positions
                )
                gather(slabs, image[index])
        return ranges

    def _padded(self, extent: Sequence[int]) -> list[int]:
        return [math.ceil(length / self.pad_to) * self.pad_to for length in extent]

    def _place(self, volume: Volume) -> tuple[np.ndarray, list[int]]:
        """Return the image's affine and extent. Its first voxel shares its outer corner with the source's."""
        affine = in_millimetres(volume.affine, volume.unit)
        orientation = io_orientation(affine)
        affine = affine @ inv_ornt_aff(orientation, volume.grid_size)
        size = np.array(volume.grid_size)[orientation[:, 0].argsort()]
        if self.grid == "maisi":
            extent = np.maximum(np.round(size / _MAISI_MULTIPLE), 1) * _MAISI_MULTIPLE
            step = size / extent
        else:
            step = np.ones(3) if self.spacing is None else self.spacing / voxel_sizes(affine)
            # Headers hold float32, whose error must not decide which way a half is rounded.
            extent = np.maximum(np.floor(size / step + 0.501), 1)
        return affine @ from_matvec(np.diag(step), (step - 1) / 2), [int(length) for length in extent]


def parse_flips(flips: str | Sequence[str] | None) -> list[str]:
    """Return the views of a scan for flips such as ``["x", "xy"]``. The first is the scan as it is, ``""``."""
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
    # NumPy mirrors without a copy, which torch can't.
    axes = tuple(1 + _AXES.index(axis) for axis in flip)
    flipped.numpy()[:, :x, :y, :z] = np.flip(image.numpy()[:, :x, :y, :z], axes)
    orientation = np.array([(index, -1 if axis in flip else 1) for index, axis in enumerate(_AXES)])
    return flipped, replace(geometry, affine=(geometry.affine @ inv_ornt_aff(orientation, geometry.extent)).tolist())


def _is_native(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "native"


def _parse_range(intensity_range: Sequence) -> list[float]:
    """Return the numbers of one pair or of several, in one flat list."""
    try:
        values = np.asarray(intensity_range, dtype=float)
        pairs = values.reshape(-1, 2) if values.ndim == 1 else values.reshape(len(values), 2)
    except (TypeError, ValueError):
        pairs = np.zeros((1, 2))
    if not (pairs.size and np.isfinite(pairs).all() and (pairs[:, 0] < pairs[:, 1]).all()):
        raise ValueError(
            "intensity_range must be two finite numbers, the lower first, or such a pair for each contrast, but it is "
            f"{intensity_range!r}."
        )
    return pairs.ravel().tolist()
