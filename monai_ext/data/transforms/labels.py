"""Label maps that line up with latents."""

from __future__ import annotations

import os
import zlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from nibabel.orientations import apply_orientation, io_orientation, ornt_transform

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import locate
from monai_ext.data.io.label_maps import LabelMap, read_label_map
from monai_ext.data.io.volume import MILLIMETRES, in_millimetres
from monai_ext.data.modality import is_ct, parse_modalities
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.body import BODY_LABEL, fill_body, read_ct
from monai_ext.data.transforms.regrid_labels import regrid_labels
from monai_ext.utils.arguments import flag
from monai_ext.utils.fields import is_blank

_Item = Mapping[Any, Any]
_REMEMBERED_BYTES = 2**27


class LoadAlignedLabeld(MapTransform):
    """
    Replace the path of a source's label map, in an item of `LatentDataset`, by that map on the grid of the image that
    was encoded: reoriented, resampled without losing a label, flipped and padded alike. The result is a float32
    `MetaTensor` ``[1, *padded_size]``. A map that is on that grid already, as `cache export` writes it, is taken too.

    Args:
        keys: the fields that hold such paths.
        dataset_dir: the folder that relative paths start from; by default the one that the scans' paths started from.
        allow_missing_keys: pass over items without the field.
        fill_body: where the source is a CT, give the unlabelled body the label 200. Each body is found once, and kept
            in compressed form.

    Example:
        >>> from monai_ext.data import LatentDataset, LoadAlignedLabeld
        >>> dataset = LatentDataset("cache", section="training", transform=LoadAlignedLabeld("label"))
        >>> labels = dataset[0]["label"]
    """

    def __init__(
        self,
        keys: KeysCollection = "label",
        dataset_dir: str | os.PathLike | None = None,
        allow_missing_keys: bool = False,
        fill_body: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.dataset_dir = dataset_dir
        self.fill_body = flag("fill_body", fill_body)
        self._bodies: dict[tuple[str, str], bytes] = {}
        self._maps: dict[tuple, np.ndarray] = {}
        self._room = _REMEMBERED_BYTES

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.keys:
            if key in item and is_blank(item[key]):
                del item[key]
        for key in self.key_iterator(item):
            labels = self._remembered(item, key).astype(np.float32, order="C")
            item[key] = MetaTensor(torch.from_numpy(labels[None]), affine=item["affine"])
        return item

    def load(self, item: _Item, key: Hashable, largest: int | None = None) -> np.ndarray:
        """Return one label map of an item as integers ``[*padded_size]``. With `largest`, refuse labels beyond it."""
        label_map = read_label_map(self._path(item, key), largest)
        unit = _source_unit(item)
        source_affine = in_millimetres(np.asarray(item["original_affine"]), unit)
        scan = item.get("source", "")
        try:
            # By way of the scan's own grid, so that rounding in the map's header can't tip a choice between neighbours.
            label_map = label_map.on_grid(source_affine, item["original_size"].tolist(), scan, unit)
        except ScanError:
            encoded = _on_encoded_grid(label_map, item)
            if encoded is None:
                raise
            if self.fills(item):
                raise ScanError(f"fill_body needs {label_map.source} on the grid of {scan}.") from None
            return encoded
        if self.fills(item):
            label_map = replace(label_map, labels=self._filled(label_map, item))
        extent = item["extent"].tolist()
        labels = regrid_labels(label_map.labels, source_affine, np.asarray(item["affine"]), extent)
        return np.pad(labels, [(0, padding) for padding in (item["padded_size"] - item["extent"]).tolist()])

    def fills(self, item: _Item) -> bool:
        """Return whether the body is filled in this item's label maps. An imported latent has no CT to find it in."""
        return self.fill_body and not item.get("imported") and any(map(is_ct, parse_modalities(item["modality"])))

    def _remembered(self, item: _Item, key: Hashable) -> np.ndarray:
        """Reading and resampling a map can take longer than a small network's step."""
        file = self._path(item, key)
        name = (file, file.stat().st_mtime_ns, item.get("source"), str(item["affine"]), str(item["padded_size"]))
        if name in self._maps:
            return self._maps[name]
        labels = self.load(item, key)
        if labels.nbytes <= self._room:
            self._room -= labels.nbytes
            self._maps[name] = labels
        return labels

    def _path(self, item: _Item, key: Hashable) -> Path:
        if not isinstance(item[key], str | os.PathLike):
            raise ScanError(f"The {key} of {item['source']} is {item[key]!r}, but it must be the path of a label map.")
        path = locate(os.fspath(item[key]), Path(self.dataset_dir or item["dataset_dir"]))
        if not path.exists():
            raise ScanError(
                f"{path}, the label map of {item['source']}, doesn't exist. If the label maps have moved, set "
                "dataset_dir."
            )
        return path

    def _filled(self, label_map: LabelMap, item: _Item) -> np.ndarray:
        labels = label_map.labels
        pair = (label_map.source, item["source"])
        if pair not in self._bodies:
            first, *others = map(Path, dict.fromkeys(item.get("sources", [item["source"]])))
            if not first.exists():
                raise ScanError(
                    f"fill_body needs the CT {first}, which doesn't exist. If it has moved, encode it again."
                )
            ct = read_ct(Scan(first, first.parent, item["modality"], other_paths=tuple(others)))
            if ct is None or ct[0].shape != labels.shape:
                raise ScanError(f"{first} has changed since it was encoded. Run `monai-ext encode` again.")
            is_body = fill_body(labels, ct[0], ct[1]) == BODY_LABEL
            self._bodies[pair] = zlib.compress(np.packbits(is_body.ravel("F")).data)
        bits = np.unpackbits(np.frombuffer(zlib.decompress(self._bodies[pair]), np.uint8), count=labels.size)
        return np.where(bits.reshape(labels.shape, order="F"), np.uint8(BODY_LABEL), labels)


def _on_encoded_grid(label_map: LabelMap, item: _Item) -> np.ndarray | None:
    """Return the labels of a map that has the voxels of the encoded image, or None if it has others."""
    affine = np.asarray(item["affine"])
    size = item["padded_size"].tolist()
    # NVIDIA's training takes no more from a map's affine than the directions of its axes.
    turn = ornt_transform(io_orientation(label_map.affine), io_orientation(affine))
    labels = apply_orientation(label_map.labels, turn)
    if list(labels.shape) != size:
        return None
    if item.get("imported"):
        return labels
    with suppress(ScanError):
        return label_map.on_grid(affine, size, item.get("source")).labels
    return None


def _source_unit(item: _Item) -> str:
    """Return the unit of ``original_affine``: that in which the source fills about as much space as the image."""
    image = abs(np.linalg.det(np.asarray(item["affine"]))) * np.prod(item["extent"].tolist())
    source = abs(np.linalg.det(np.asarray(item["original_affine"]))) * np.prod(item["original_size"].tolist())
    return min(MILLIMETRES, key=lambda unit: abs(np.log(source * MILLIMETRES[unit] ** 3 / image)))
