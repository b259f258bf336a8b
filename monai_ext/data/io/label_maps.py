"""Reading a label map as whole numbers, and placing it on the grid of its scan."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from monai_ext.data.errors import ChannelError, ScanError
from monai_ext.data.io.files import main_path, split_suffix
from monai_ext.data.io.reading import open_volume
from monai_ext.data.io.volume import MILLIMETRES, in_millimetres
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.regrid_labels import labels_in, regrid_labels

# How far from a whole number the rounding of floats, or an earlier passage through scaled 16-bit integers, leaves one.
_TOLERANCE = 0.01
# Items hold labels as float32, in which larger whole numbers aren't exact.
_LARGEST_EXACT = 2**24
_HOW_TO_MERGE = (
    "but a label map is one 3D volume with a number for each structure. Merge them first: start from zeros, and set "
    "`merged[mask > 0] = number` for each structure's mask."
)


@dataclass(frozen=True)
class LabelMap:
    """
    A volume with a whole number for each structure.

    Attributes:
        source: what to call it in messages.
        labels: an integer array ``[X, Y, Z]``.
        affine: where its voxels are, in mm.
        unit: the unit of length in its file's header.
    """

    source: str
    labels: np.ndarray
    affine: np.ndarray
    unit: str = "mm"

    def present(self) -> list[int]:
        """Return the labels that it holds, in ascending order."""
        return labels_in(self.labels)

    def on_grid(self, affine: np.ndarray, shape: Sequence[int], scan: object, unit: str = "mm") -> LabelMap:
        """
        Return the map on a scan's grid. Its axes may be in another order, and if it is cropped, it is padded with 0.

        Args:
            affine: where the scan's voxels are, in mm.
            shape: the scan's size.
            scan: what to call the scan in the `ScanError` for a map whose voxels aren't the scan's.
            unit: the unit of length in the scan's header.
        """
        # Tools that save a label map copy the scan's affine, and often leave its unit behind.
        in_scan_unit = in_millimetres(self.affine, unit)
        in_scan_unit[:3] /= MILLIMETRES[self.unit]
        for own_affine in (self.affine, in_scan_unit):
            mapping = np.linalg.solve(affine, own_affine)
            box = _box_in_grid(mapping, self.labels.shape, shape)
            if box:
                labels = np.zeros(shape, self.labels.dtype, order="F")
                labels[box] = apply_orientation(self.labels, io_orientation(mapping))
                return replace(self, labels=labels, affine=affine, unit=unit)
        raise ScanError(
            f"{self.source} isn't on the grid of its scan {scan}: it has the shape {list(self.labels.shape)} and the "
            f"affine {self.affine[:3].round(3).tolist()}, not {list(shape)} and {affine[:3].round(3).tolist()}. "
            "Resample it onto the scan first, by nearest neighbour."
        )

    def on_image(self, geometry: Geometry, scan: object) -> np.ndarray:
        """Return the labels ``[*extent]`` on the grid of a scan's preprocessed image, without its padding."""
        labels = self.on_grid(geometry.source_affine, geometry.original_size, scan, geometry.unit).labels
        return regrid_labels(labels, geometry.source_affine, np.array(geometry.affine), geometry.extent)


def read_label_map(path: str | os.PathLike, largest: int | None = None) -> LabelMap:
    """
    Read a label map, or raise `ScanError`. Values that are whole numbers but for the file's storage are rounded.

    Args:
        path: its file, in any format that scans may have.
        largest: if it is given, labels must lie between 0 and this.
    """
    path = main_path(Path(path).expanduser().absolute())
    masks = sorted(file.name for file in path.iterdir() if split_suffix(file.name)[1]) if path.is_dir() else []
    if masks:
        raise ScanError(f"{path} is a folder of files such as {masks[0]}, {_HOW_TO_MERGE}")
    try:
        volume = open_volume(path)
    except ChannelError as error:
        raise ScanError(f"{path} has {error.count} layers or channels, {_HOW_TO_MERGE}") from None
    volume.check()
    slabs = [whole_labels(slab, path, largest, volume.value_step) for slab in volume.slabs()]
    return LabelMap(str(path), np.concatenate(slabs, axis=2), in_millimetres(volume.affine, volume.unit), volume.unit)


def whole_labels(values: np.ndarray, source: object, largest: int | None = None, step: float = 0.0) -> np.ndarray:
    """
    Return values as labels, in the smallest integer type that holds them, or raise `ScanError`.

    Args:
        values: an array of any shape.
        source: what to call it in messages.
        largest: if it is given, labels must lie between 0 and this.
        step: the distance between the values that its file can store, if that has a slope.
    """
    if values.dtype.kind == "f":
        values = _rounded(values, source, step)
    lowest, highest = (-_LARGEST_EXACT, _LARGEST_EXACT) if largest is None else (0, largest)
    extremes = [int(values.max()), int(values.min())]
    for value in extremes:
        if not lowest <= value <= highest:
            raise ScanError(
                f"{source} has the value {value}, but labels must be whole numbers from {lowest} to {highest}. "
                "Renumber the labels, and check that this is a label map and not a scan."
            )
    return values.astype(np.result_type(*map(np.min_scalar_type, extremes)))


def _rounded(values: np.ndarray, source: object, step: float) -> np.ndarray:
    rounded = np.rint(values)
    with np.errstate(invalid="ignore"):
        inexact = np.unique(values[~(np.abs(values - rounded) <= _TOLERANCE)])
        errors = np.abs(inexact - np.rint(inexact))
    # A slope stores each label as the one nearest value. With a step of 1 or more, that no longer tells the label.
    is_nearest = step < 1 and (errors <= step / 2 + _TOLERANCE).all()
    if inexact.size and not (is_nearest and np.diff(np.rint(inexact)).all()):
        raise ScanError(
            f"{source} has the value {inexact[errors.argmax()]:.7g}, but labels must be whole numbers. Resample label "
            "maps only by nearest neighbour, and save them as integers."
        )
    return rounded


def _box_in_grid(mapping: np.ndarray, shape: Sequence[int], grid_shape: Sequence[int]) -> tuple[slice, ...] | None:
    """Return the box of a grid onto whose voxels `mapping` puts a volume's, to a tenth of one, if there is one."""
    exact = np.round(mapping[:3])
    steps = exact[:, :3]
    drift = np.abs(mapping[:3] - exact) @ [*shape, 1]
    if not np.array_equal(steps @ steps.T, np.eye(3)) or drift.max() >= 0.1:
        return None
    corners = [exact[:, 3], exact @ [*np.subtract(shape, 1), 1]]
    starts = np.min(corners, axis=0).astype(int)
    stops = np.max(corners, axis=0).astype(int) + 1
    if (starts < 0).any() or (stops > grid_shape).any():
        return None
    return tuple(map(slice, starts, stops))
