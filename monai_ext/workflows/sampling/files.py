"""A sample's files: writing them without losing one that was drawn before, and finding them again."""

from __future__ import annotations

import itertools
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.io.nifti import write_nifti
from monai_ext.data.io.reading import open_volume
from monai_ext.utils.files import PARTIAL, write_atomically
from monai_ext.utils.pictures import save_picture
from monai_ext.workflows.batch.output_folder import prepare_output, refuse_others, write_again_if_cleared
from monai_ext.workflows.sampling.inputs import SampleInputs
from monai_ext.workflows.sampling.picture import sample_picture
from monai_ext.workflows.sampling.records import ORIGINS, upgraded

logger = logging.getLogger(__name__)

SCAN = ".nii.gz"
_MASK = "_mask.nii.gz"
_RECORD = ".json"
_PICTURE = ".png"
# The scan is last, so that it is only ever found with the other files in place.
_ENDINGS = (_RECORD, _MASK, _PICTURE, SCAN)
_ROUNDING = 1e-4


def find_samples(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each scan that `sample` wrote in a folder or below it, with its record, in the order of their paths."""
    for scan in sorted(folder.rglob(f"*{SCAN}")):
        if any(part.startswith(PARTIAL) for part in scan.relative_to(folder).parts):
            continue
        record = _record_of(scan)
        if record:
            yield scan, upgraded(record)


def _record_of(scan: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        record = json.loads(_beside(scan, _RECORD).read_bytes())
        if isinstance(record, dict) and "monai_ext" in record:
            return record
    return None


def mask_path(scan: Path) -> Path:
    """Where a sample's mask is, if it has one."""
    return _beside(scan, _MASK)


def prepare_samples(folder: Path, scans: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Refuse to write these scans if one of their files is an input, or is the user's. Prepares the folder."""
    taken = [_beside(scan, ending) for scan in scans for ending in _ENDINGS if _beside(scan, ending).is_file()]
    sources = {path.resolve() for path in inputs}
    for file in taken:
        if file.resolve() in sources:
            raise ValueError(f"The output {file} would take the place of that input. Choose another output folder.")
    # Records of version 1 stand for their files, which have no mark.
    unmarked = [scan for scan in scans if (_record_of(scan) or {}).get("format_version") == 1]
    refuse_others(sorted(set(taken) - {_beside(scan, ending) for scan in unmarked for ending in _ENDINGS}))
    prepare_output(folder, scans)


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
        description = f"sample: {ORIGINS[record['origin']]}"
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
    """Whether the old file holds another scan than the new one. A batch of another size may round differently."""
    if not (old.exists() and new.exists()):
        return old.exists()
    with suppress(ScanError):
        before, after = open_volume(old), open_volume(new)
        if before.shape == after.shape and np.array_equal(before.affine, after.affine):
            voxels = after.read()
            return bool(np.abs(before.read() - voxels).max() > _ROUNDING * np.abs(voxels).max())
    return True


def _set_aside(scan: Path) -> None:
    """Rename a sample's files. If that was interrupted, the rest of them join those that were renamed."""
    endings = [ending for ending in _ENDINGS if _beside(scan, ending).exists()]
    candidates = (_beside(scan, f"_earlier{number}{SCAN}") for number in itertools.count(1))
    free = next(each for each in candidates if not any(_beside(each, ending).exists() for ending in (*endings, SCAN)))
    for ending in endings:
        _beside(scan, ending).replace(_beside(free, ending))
    logger.info("The earlier %s is different, and is now %s.", scan.name, free.name)
