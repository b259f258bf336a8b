"""Listing the samples and the real scans, each with its modality and its label map."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.io.files import split_suffix
from monai_ext.data.io.stray_labels import without_label_maps
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.workflows.sampling.files import find_samples

logger = logging.getLogger(__name__)

#: With fewer scans than this in a set, the figures say more about the choice of scans than about the model.
ENOUGH_SCANS = 10

_MASK = "_mask"
_EARLIER = re.compile(r".*_earlier\d+\.nii\.gz")


def list_sets(
    samples: Inputs, real: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None
) -> tuple[list[Scan], list[Scan], list[Scan]]:
    """Return the samples, the earlier ones that `sample` renamed, and the real scans that are of some sample's kind."""
    inputs = [Path(each).expanduser() for each in ([samples] if isinstance(samples, str | os.PathLike) else samples)]
    # A folder's datalist may not name every sample in it, and yet all of them would be shared.
    listed = _list([*inputs, *(scan for each in inputs for scan, _ in find_samples(each))], modality, None)
    earlier = [scan for scan in listed if _EARLIER.fullmatch(scan.path.name) and record_of(scan.path)]
    sample_scans = [scan for scan in listed if scan not in earlier]
    if not sample_scans:
        raise ValueError(f"{earlier[0].path} is an earlier sample, which isn't counted. Rename it to have it scored.")
    real_scans = without_label_maps(_list(real, modality, dataset_dir))
    named = modalities_of([*sample_scans, *real_scans])
    if not (any(scan.modality for scan in sample_scans) and any(scan.modality for scan in real_scans)):
        if len(named) != 1:
            which = "real scans" if any(scan.modality for scan in sample_scans) else "samples"
            raise ValueError(f"The modality of the {which} is missing. Give it as `--modality ct` or `--modality mr`.")
        logger.info("One of the two sets names no modality, so it is taken to be %s, like the other.", *named)
        sample_scans = [replace(scan, modality=scan.modality or min(named)) for scan in sample_scans]
        real_scans = [replace(scan, modality=scan.modality or min(named)) for scan in real_scans]

    sample_paths = {os.path.realpath(scan.path) for scan in sample_scans}
    for scan in real_scans:
        if os.path.realpath(scan.path) in sample_paths:
            raise ValueError(f"{scan.path} is both a sample and a real scan. Give sets that have no file in common.")
    drawn = modalities_of(sample_scans)
    kinds = kinds_of(sample_scans)
    if not kinds & kinds_of(real_scans):
        for scan in (sample_scans[0], real_scans[0]):
            scan.checked_modalities()
        raise ValueError(
            f"The samples are {', '.join(sorted(drawn))}, but the real scans are "
            f"{', '.join(sorted(modalities_of(real_scans)))}. Only scans of one kind are compared, so give real "
            "scans of the samples' modality, or give them its name in their datalist or with --modality."
        )
    # A scan whose modality is wrong stays, so that it is reported.
    return sample_scans, earlier, [scan for scan in real_scans if kinds_of([scan]) & kinds or not kinds_of([scan])]


def kind_of(modality: str) -> str:
    """Return what a modality shares with those that a copy could be taken for, such as "ct" or "mri"."""
    return "ct" if is_ct(modality) else modality.split("_")[0]


def kinds_of(scans: Sequence[Scan]) -> set[str]:
    """Return the kinds of all contrasts."""
    return set(map(kind_of, modalities_of(scans)))


def kept_real_voxels(sample: Scan) -> bool:
    """Return whether a sample's record says that part of it is a real scan, unchanged."""
    return bool(record_of(sample.path).get("inpaint"))


def modalities_of(scans: Sequence[Scan]) -> set[str]:
    """Return the modalities of all contrasts, passing over scans whose modality is missing or unknown."""
    found: set[str] = set()
    for scan in scans:
        with suppress(ScanError):
            found.update(scan.checked_modalities())
    return found


def labelled_modalities(scans: Sequence[Scan]) -> set[str]:
    """Return the modalities of the scans that have a label map."""
    return modalities_of([scan for scan in scans if label_map_path(scan)])


def _list(inputs: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None) -> list[Scan]:
    """List scans as every job does, but give those that `sample` wrote their modality and their mask."""
    scans = []
    for scan in find_scans(inputs, modality, dataset_dir):
        name = split_suffix(scan.path.name)[0]
        if name.endswith(_MASK) and record_of(scan.path.with_name(name.removesuffix(_MASK) + ".nii")):
            continue
        record = record_of(scan.path)
        if record and not scan.datalist:
            mask = scan.path.with_name(f"{name}{_MASK}.nii.gz")
            scan = replace(scan, modality=record["modality"], fields={"label": str(mask)} if mask.exists() else {})
        scans.append(scan)
    if not scans:
        raise ValueError(f"{inputs} holds only the masks of samples. Give the folder that `sample` wrote.")
    return scans


def record_of(path: Path) -> dict[str, Any]:
    """Return the record that `sample` wrote beside a scan, which is empty if it wrote none."""
    with suppress(OSError, ValueError):
        record = json.loads(path.with_name(split_suffix(path.name)[0] + ".json").read_bytes())
        if isinstance(record, dict) and {"monai_ext", "modality"} <= record.keys():
            return record
    return {}
