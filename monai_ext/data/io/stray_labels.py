"""Recognising label maps that lie among the scans, by their voxels."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.io.label_maps import whole_labels
from monai_ext.data.io.reading import open_volume
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.regrid_labels import labels_in

logger = logging.getLogger(__name__)

_LARGEST = 255
_FEW = 32
# An 8-bit scan has as many values as a map of many organs, but most of its voxels differ from one of their neighbours.
_EVEN_SHARE = 0.5


def without_label_maps(scans: Sequence[Scan]) -> list[Scan]:
    """Return the scans that aren't label maps, and name the others. Raises `ValueError` if none is left."""
    with ThreadPoolExecutor(4) as pool:
        kept = [scan for scan, is_map in zip(scans, pool.map(is_label_map, scans), strict=True) if not is_map]
    if not kept:
        raise only_label_maps(scans)
    return kept


def only_label_maps(scans: Sequence[Scan]) -> ValueError:
    """Return the error for inputs that have no scan among them."""
    return ValueError(f"There are only label maps among the inputs, such as {scans[0].path}. Name their scans.")


def is_label_map(scan: Scan) -> bool:
    """
    Return whether a scan is really a label map, and if so, warn that it is passed over.

    A label map holds whole numbers from 0 to 255: a few, or more that form even regions. Reading stops at the first
    slab that holds anything else. A file that can't be read counts as a scan, and is reported when its turn comes.
    """
    labels: set[int] = set()
    labelled = 0
    even = 0
    with suppress(ScanError):
        volume = open_volume(scan.path, warn=False)
        volume.check()
        for values in volume.slabs():
            slab = whole_labels(values, scan.path, _LARGEST, volume.value_step)
            labels.update(labels_in(slab))
            inner = slab[1:, 1:]
            labelled += int(np.count_nonzero(inner))
            even += int(np.count_nonzero((inner != 0) & (inner == slab[:-1, 1:]) & (inner == slab[1:, :-1])))
        if len(labels) > 1 and (len(labels) <= _FEW or even > _EVEN_SHARE * labelled) and not scan.other_paths:
            logger.warning(
                "%s is a label map, with %d whole numbers up to %d, so it is passed over. To use it, make it the "
                '"label" of its scan in a datalist.',
                scan.path,
                len(labels),
                max(labels),
            )
            return True
    return False
