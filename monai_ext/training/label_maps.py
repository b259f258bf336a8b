"""The label maps of a training: checked before its first step, and stacked for each."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Compose
from torch.nn.functional import interpolate

from monai_ext.data import LatentDataset, LoadAlignedLabeld, Preprocessing, ScanError
from monai_ext.data.datasets.label_check import LabelSummary, check_label_maps
from monai_ext.data.datasets.sampler import parts_of
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import flip_view
from monai_ext.diffusion.controlnet import BITS, check_labels
from monai_ext.training.batches import read_example
from monai_ext.training.task import Item

logger = logging.getLogger(__name__)

# On the autoencoder's scale, what is brighter is no air: -400 HU in CT, and a tenth of the brightest tissue in MR.
_TISSUE_IN_CT = 0.3
_TISSUE_IN_MR = 0.1
_MOST_UNLABELLED_TISSUE = 0.15  # A table and a blanket stay below this.
_SCANS_TO_READ = 4


def check_training_labels(training: Any, validation: Any, is_main: bool) -> list[int]:
    """
    Raise unless all label maps of two datasets can be used. Returns the labels for training, if they can be told.

    Only a `LatentDataset` whose transforms start with `LoadAlignedLabeld` says where its label maps are. It may lie
    inside a `Subset` or a `ConcatDataset`.
    """
    checked = [_check_part(part, indices, is_main) for part, indices in parts_of(training) if indices]
    told = [each for each in checked if each]
    if any(loader.fill_body for loader, _ in told) and not any(found.filled for _, found in told):
        raise ValueError("fill_body finds the body in a CT, but no training scan has one. Leave it off.")
    for part, indices in parts_of(validation):
        _check_part(part, indices, is_main)
    if not all(each and each[1].labels for each in checked):
        return []
    return sorted({label for _, found in told for label in found.labels})


def masks_record(training: Any, decode: Callable | None) -> dict[str, bool]:
    """What a ControlNet remembers: whether bodies were filled, and whether 0 stood for air, if a few scans tell."""
    tissue = unlabelled = 0
    for index in range(0, len(training), math.ceil(len(training) / _SCANS_TO_READ) or 1):
        item = read_example(training, index, 0)[0]
        image = _image_of(item, decode) if isinstance(item.get("label"), torch.Tensor) else None
        if image is not None:
            labels = item["label"][0][tuple(map(slice, image.shape))]
            is_tissue = image > (_TISSUE_IN_CT if is_ct(item["modality"]) else _TISSUE_IN_MR)
            tissue += int(is_tissue.sum())
            unlabelled += int((is_tissue & (labels == 0)).sum())
    loaders = filter(None, (_loader_of(part)[0] for part, _ in parts_of(training)))
    record = {"fill_body": any(loader.fill_body for loader in loaders)}
    return record | ({"zero_is_air": unlabelled < _MOST_UNLABELLED_TISSUE * tissue} if tissue else {})


def _image_of(item: Item, decode: Callable | None) -> torch.Tensor | None:
    """The first contrast of an item without its padding: from its scan, or else decoded."""
    extent = torch.as_tensor(item.get("extent", item["label"].shape[1:])).tolist()
    is_whole = "padded_size" in item and item["padded_size"].tolist() == list(item["label"].shape[1:])
    if is_whole and not item.get("imported") and "sources" not in item:
        with suppress(ScanError, OSError):
            path = Path(item["source"])
            image, geometry = Preprocessing(item["spacing"].tolist(), pad_to=1)(
                Scan(path, path.parent, item["modality"]), strict=False
            )
            return interpolate(flip_view(image, geometry, item["flip"])[0][None], extent)[0, 0]
    decoded = decode(item["image"][None])[0, 0] if decode else None
    if decoded is None or decoded.shape != item["label"].shape[1:]:
        return None
    return decoded[tuple(map(slice, extent))]


def _loader_of(dataset: Any) -> tuple[LoadAlignedLabeld | None, bool]:
    """The transform that loads a dataset's label maps, if that can be told, and whether it is the only one."""
    transforms = Compose(dataset.transform).flatten().transforms if isinstance(dataset, LatentDataset) else ()
    if transforms and isinstance(transforms[0], LoadAlignedLabeld) and "label" in transforms[0].keys:
        return transforms[0], len(transforms) == 1
    return None, False


def _check_part(dataset: Any, indices: Sequence[int], is_main: bool) -> tuple[LoadAlignedLabeld, LabelSummary] | None:
    loader, is_final = _loader_of(dataset)  # Further transforms may renumber the labels.
    if loader is None:
        return None
    found = check_label_maps(dataset.descriptions(indices), loader, 2**BITS - 1 if is_final else None, is_main)
    if found.empty and is_main:
        others = f", and so are {len(found.empty) - 1} others" if len(found.empty) > 1 else ""
        logger.warning("The label map of %s is empty%s. Check that it is the right file.", found.empty[0], others)
    return loader, found if is_final else replace(found, labels=[])


def stacked_masks(batch: list[Item]) -> torch.Tensor:
    """Return the label maps of a batch, `[N, 1, X, Y, Z]` in uint8."""
    masks = []
    for item in batch:
        if not isinstance(item.get("label"), torch.Tensor):
            raise ValueError(f"{item['source']} has no label map. Give the dataset transform=LoadAlignedLabeld().")
        mask = item["label"].as_subclass(torch.Tensor)
        check_labels(mask, f"The label map of {item['source']}")
        masks.append(mask.to(torch.uint8))
    return torch.stack(masks)
