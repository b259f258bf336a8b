"""Preprocessed scans on disk, from which a patch is read without the rest of its scan."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from monai_ext import __version__
from monai_ext.data.io.files import parts_of
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import READER_VERSION
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.utils.files import atomic_path, leftovers

logger = logging.getLogger(__name__)

# This much of the disk is left for checkpoints and for other programs.
_RESERVE_BYTES = 20 * 10**9
_ABANDONED_AFTER_SECONDS = 3600


class ScanStore:
    """
    Preprocesses a scan once, and afterwards maps the result from a file.

    The file's name is a digest of all that its content depends on, so an outdated file is never found.

    Args:
        preprocessing: what makes a scan's image.
        folder: where the files go. With None, the scan is preprocessed every time.
    """

    def __init__(self, preprocessing: Preprocessing, folder: str | os.PathLike | None) -> None:
        self.preprocessing = preprocessing
        # A subclass may do things that `describe` doesn't tell.
        self.folder = Path(folder).expanduser() if folder and type(preprocessing) is Preprocessing else None
        self._has_warned = False
        for file in leftovers(self.folder) if self.folder else ():
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    file.unlink()

    def __call__(self, scan: Scan) -> dict[str, Any]:
        """The scan's `image` and `spacing`. Changing the image doesn't change the file."""
        if self.folder is None:
            return self.preprocess(scan)
        # The name comes first: if the scan changes while it is read, that name never comes up again.
        settings = _digest([list(map(str, scan.paths)), scan.checked_modalities(), self.preprocessing.describe()])
        path = self.folder / f"{settings}-{_digest([__version__, READER_VERSION, _file_states(scan)])}.pt"
        with suppress(OSError, RuntimeError):  # The file is missing or cut short.
            return torch.load(path, mmap=True, weights_only=True)
        item = self.preprocess(scan)
        try:
            for outdated in self.folder.glob(f"{settings}-*.pt"):
                if outdated != path:
                    outdated.unlink(missing_ok=True)
            _write(path, item)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Not all scans can be kept in %s (%s), so the rest are read for every patch, which is slow. "
                    "Set preprocessed_dir to a folder on a larger disk.",
                    self.folder,
                    error,
                )
        return item

    def preprocess(self, scan: Scan) -> dict[str, Any]:
        """As a call, but without the files."""
        image, geometry = self.preprocessing(scan)
        return {"image": image, "spacing": [float(step) for step in geometry.spacing]}


def _write(path: Path, item: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(path.parent)
    if disk.free - item["image"].nbytes < min(_RESERVE_BYTES, disk.total // 10):
        raise OSError("the disk is nearly full")
    with atomic_path(path) as partial:
        torch.save(item, partial)


def _file_states(scan: Scan) -> list[Any]:
    """Changes whenever one of the scan's files is written or replaced. Nothing can set a file's change time back."""
    # Telling which files of a folder belong to its DICOM series would take longer than reading the patch.
    files = [file for path in scan.paths for file in (sorted(path.iterdir()) if path.is_dir() else parts_of(path))]
    stats = [(file.name, file.stat()) for file in files if file.exists()]
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
