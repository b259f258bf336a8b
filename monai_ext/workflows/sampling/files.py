"""A sample's files: writing them without losing one that was drawn before, and finding them again."""

from __future__ import annotations

import filecmp
import itertools
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.io.nifti import write_nifti
from monai_ext.utils.files import PARTIAL, write_atomically
from monai_ext.utils.pictures import save_picture
from monai_ext.workflows.batch.output_folder import write_again_if_cleared
from monai_ext.workflows.sampling.inputs import SampleInputs
from monai_ext.workflows.sampling.picture import sample_picture
from monai_ext.workflows.sampling.records import ORIGINS, upgraded

__all__: list[str] = []

logger = logging.getLogger(__name__)

SCAN = ".nii.gz"
_MASK = "_mask.nii.gz"
_RECORD = ".json"
_PICTURE = ".png"
# The scan is last, so that it is only ever found with the other files in place.
_ENDINGS = (_RECORD, _MASK, _PICTURE, SCAN)


def find_samples(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each scan that `sample` wrote in a folder or below it, with its record, in the order of their paths."""
    for scan in sorted(folder.rglob(f"*{SCAN}")):
        if any(part.startswith(PARTIAL) for part in scan.relative_to(folder).parts):
            continue
        try:
            record = json.loads(_beside(scan, _RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            continue
        if isinstance(record, dict) and "monai_ext" in record:
            yield scan, upgraded(record)


def mask_path(scan: Path) -> Path:
    """Where a sample's mask is, if it has one."""
    return _beside(scan, _MASK)


def write_sample(path: Path, scan: np.ndarray, inputs: SampleInputs, record: Mapping[str, Any]) -> None:
    """Write a scan `[C, X, Y, Z]`, its picture, its record and its mask. A different sample there is renamed first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_again_if_cleared(partial(_write, path, scan, inputs, record))


def _write(path: Path, scan: np.ndarray, inputs: SampleInputs, record: Mapping[str, Any]) -> None:
    # Everything is written aside first, so that a full disk changes nothing.
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as temporary:
        new = Path(temporary, path.name)
        # In the source's own unit, because some viewers ignore units.
        affine = np.array(inputs.geometry.original_affine)
        unit = inputs.geometry.unit
        description = f"monai-ext sample: {ORIGINS[record['origin']]}"
        write_nifti(new, scan[0] if len(scan) == 1 else np.moveaxis(scan, 0, -1), affine, unit, description)
        if inputs.mask:
            write_nifti(mask_path(new), inputs.mask.labels, affine, unit)
        write_atomically(_beside(new, _RECORD), (json.dumps(record, indent=2) + "\n").encode())
        save_picture(sample_picture(scan, inputs), _beside(new, _PICTURE))

        endings = [ending for ending in _ENDINGS if ending != _MASK or inputs.mask]
        if not all(_beside(new, ending).exists() for ending in endings):
            raise FileNotFoundError(f"{path} can't be written: something keeps deleting its unfinished files.")
        if _would_be_lost(path, new) or _would_be_lost(mask_path(path), mask_path(new)):
            _set_aside(path)
        for ending in endings:
            _beside(new, ending).replace(_beside(path, ending))


def _beside(scan: Path, ending: str) -> Path:
    return scan.with_name(scan.name.removesuffix(SCAN) + ending)


def _would_be_lost(old: Path, new: Path) -> bool:
    filecmp.clear_cache()  # It goes by names, sizes and times.
    return old.exists() and not (new.exists() and filecmp.cmp(old, new, shallow=False))


def _set_aside(scan: Path) -> None:
    """Rename a sample's files. If that was interrupted, the rest of them join those that were renamed."""
    endings = [ending for ending in _ENDINGS if _beside(scan, ending).exists()]
    candidates = (_beside(scan, f"_earlier{number}{SCAN}") for number in itertools.count(1))
    free = next(each for each in candidates if not any(_beside(each, ending).exists() for ending in (*endings, SCAN)))
    for ending in endings:
        _beside(scan, ending).replace(_beside(free, ending))
    logger.info("The earlier %s is different, and is now %s.", scan.name, free.name)
