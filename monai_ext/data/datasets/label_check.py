"""Checking every label map of a dataset before a training draws any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from monai_ext.data.errors import ScanError
from monai_ext.data.transforms.body import BODY_LABEL
from monai_ext.data.transforms.labels import LoadAlignedLabeld
from monai_ext.data.transforms.regrid_labels import labels_in
from monai_ext.utils.fields import is_blank

_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class LabelSummary:
    """
    What the label maps of a dataset hold.

    Attributes:
        labels: every label in them as a network gets them, in ascending order.
        empty: the scans whose own label map is 0 everywhere.
        filled: the number of maps in which the body was filled.
    """

    labels: list[int]
    empty: list[str]
    filled: int


def check_label_maps(
    items: Sequence[Mapping[str, Any]], loader: LoadAlignedLabeld, largest: int | None = 255, progress: bool = True
) -> LabelSummary:
    """
    Read the ``label`` of every item, and raise one `ScanError` for all that can't be used.

    Args:
        items: the result of `LatentDataset.descriptions`.
        loader: the transform that the training will use. It remembers the bodies that it finds.
        largest: labels must lie between 0 and this.
        progress: whether to show a progress bar.
    """
    labels: set[int] = set()
    empty = []
    faults = []
    filled = 0
    for item in tqdm(items, "Checking label maps", unit="map", disable=not progress or not items):
        if is_blank(item.get("label")):
            faults.append(f"{item['source']} has no 'label'. Add it to the datalist, and run `monai-ext encode` again.")
            continue
        try:
            present = set(labels_in(loader.load(item, "label", largest)))
        except ScanError as error:
            faults.append(str(error))
            continue
        is_filled = loader.fills(item)
        filled += is_filled
        labels |= present
        if present <= ({0, BODY_LABEL} if is_filled else {0}):
            empty.append(item["source"])
    if faults:
        more = f"\n  There are {len(faults) - _FAULTS_SHOWN} more." if len(faults) > _FAULTS_SHOWN else ""
        shown = "\n  ".join(faults[:_FAULTS_SHOWN])
        raise ScanError(f"{len(faults)} of {len(items)} label maps can't be used:\n  {shown}{more}")
    return LabelSummary(sorted(labels), empty, filled)
