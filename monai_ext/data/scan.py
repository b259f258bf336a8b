"""A scan as the user listed it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.data.errors import ScanError
from monai_ext.data.io.files import split_suffix
from monai_ext.data.modality import parse_modality

__all__ = ["Scan", "common_root"]


@dataclass(frozen=True)
class Scan:
    """
    Attributes:
        path: the absolute path of its file, or of the folder of a DICOM series.
        root: the common folder of the inputs among which it was found.
        modality: as the user spelt it, if at all.
        sections: the sections of the datalist that list it. A scan listed in no section is for training.
        fields: the other fields of its datalist entry.
        datalist: the datalist's path, if it came from one.
        dataset_dir: the folder that the datalist's relative paths start from.
    """

    path: Path
    root: Path
    modality: str | None = None
    sections: tuple[str, ...] = ("training",)
    fields: dict[str, Any] = field(default_factory=dict)
    datalist: Path | None = None
    dataset_dir: Path | None = None

    def checked_modality(self) -> str:
        """The modality's name in `MODALITIES`."""
        try:
            return parse_modality(self.modality)
        except ValueError as error:
            raise ScanError(f"{self.path}: {error}") from None

    def name(self, root: Path | None = None) -> str:
        """Its path below `root` without the suffix, such as ``ct/shoulder``: what its outputs are called."""
        return split_suffix(self.path.relative_to(root or self.root).as_posix())[0]


def common_root(scans: Iterable[Scan]) -> Path:
    """The folder that holds the inputs of all these scans, which may have been listed at different times."""
    return Path(os.path.commonpath(list({scan.root for scan in scans})))
