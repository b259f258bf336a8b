"""Label maps that line up with latents."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import locate
from monai_ext.data.io.reading import open_volume
from monai_ext.data.io.volume import MILLIMETRES, in_millimetres
from monai_ext.data.transforms.regrid import regrid, same_voxels

__all__ = ["LoadAlignedLabeld"]


class LoadAlignedLabeld(MapTransform):
    """
    Replace the path of a source's label map, in an item of `LatentDataset`, by that map on the grid of the image that
    was encoded: reoriented, resampled by nearest neighbour, flipped and padded alike. The result is a float32
    `MetaTensor` ``[1, *padded_size]``. A map that is on that grid already, as `cache export` writes it, is taken too.

    Args:
        keys: the fields that hold such paths.
        dataset_dir: the folder that relative paths start from; by default the one that the scans' paths started from.
        allow_missing_keys: pass over items without the field.
    """

    def __init__(
        self,
        keys: KeysCollection = "label",
        dataset_dir: str | os.PathLike | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.dataset_dir = dataset_dir

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        folder = Path(self.dataset_dir or item["dataset_dir"])
        for key in self.key_iterator(item):
            item[key] = _align(locate(os.fspath(item[key]), folder), item)
        return item


def _align(path: Path, item: Mapping[Hashable, Any]) -> MetaTensor:
    volume = open_volume(path)
    source_affine, source_size = np.asarray(item["original_affine"]), item["original_size"].tolist()
    unit = _source_unit(item)
    # Tools that save a label map copy the scan's affine, and often leave its unit behind.
    candidates = (in_millimetres(volume.affine, name) for name in (volume.unit, unit))
    grid = in_millimetres(source_affine, unit)
    affine = next((each for each in candidates if same_voxels(each, volume.shape, grid, source_size)), None)
    if affine is None:
        encoded, size = np.asarray(item["affine"]), item["padded_size"].tolist()
        if same_voxels(own := in_millimetres(volume.affine, volume.unit), volume.shape, encoded, size):
            return MetaTensor(regrid(volume.read(), own, encoded, size, nearest=True)[None], affine=item["affine"])
        raise ScanError(
            f"{path} isn't on the grid of its scan {item['source']}: it has the shape {list(volume.shape)} and the "
            f"affine {volume.affine[:3].round(3).tolist()}, not {source_size} and "
            f"{source_affine[:3].round(3).tolist()}. Resample it onto the scan first."
        )
    # By way of the scan's own grid, so that rounding in the map's header can't tip a choice between two neighbours.
    labels = regrid(volume.read(), affine, grid, source_size, nearest=True)
    x, y, z = extent = item["extent"].tolist()
    aligned = np.zeros((1, *item["padded_size"].tolist()), np.float32)
    aligned[0, :x, :y, :z] = regrid(labels, grid, np.asarray(item["affine"]), extent, nearest=True)
    return MetaTensor(torch.from_numpy(aligned), affine=item["affine"])


def _source_unit(item: Mapping[Hashable, Any]) -> str:
    """The unit of ``original_affine``: that in which the source fills about as much space as the encoded image."""
    image, source = (
        abs(np.linalg.det(np.asarray(item[affine]))) * np.prod(item[size].tolist())
        for affine, size in (("affine", "extent"), ("original_affine", "original_size"))
    )
    return min(MILLIMETRES, key=lambda unit: abs(np.log(source * MILLIMETRES[unit] ** 3 / image)))
