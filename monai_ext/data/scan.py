"""A scan as the user listed it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.data.errors import ScanError
from monai_ext.data.io.files import split_suffix
from monai_ext.data.modality import parse_modalities
from monai_ext.utils.fields import field_named, is_blank

#: The sections that nothing is learnt from.
HELD_OUT = frozenset({"validation", "test"})


@dataclass(frozen=True)
class Scan:
    """
    One volume, or several contrasts of one patient on one grid.

    Attributes:
        path: the absolute path of its file, or of the folder of a DICOM series. It identifies the scan.
        root: the common folder of the inputs among which it was found.
        modality: as the user spelt it, if at all. Those of several contrasts are separated by commas.
        sections: the sections that it is in. A cached scan that was taken off its datalist has none.
        fields: the other fields of its datalist entry.
        datalist: the datalist's path, if it came from one.
        dataset_dir: the folder that the datalist's relative paths start from.
        other_paths: the further contrasts, if each has a file of its own.
        other_datalists: the further datalists that list it, each with the folder that its paths start from.
    """

    path: Path
    root: Path
    modality: str | None = None
    sections: tuple[str, ...] = ("training",)
    fields: dict[str, Any] = field(default_factory=dict)
    datalist: Path | None = None
    dataset_dir: Path | None = None
    other_paths: tuple[Path, ...] = ()
    other_datalists: tuple[tuple[Path, Path], ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        """The path of each contrast, or the one path that holds them all."""
        return (self.path, *self.other_paths)

    @property
    def patient(self) -> str:
        """What the scans of one person have in common: their field ``patient`` as text. Without it, the scan's path."""
        value = field_named(self.fields, "patient")
        if is_blank(value):
            return str(self.path)
        return str(value).strip().casefold().removesuffix(".0")  # Tables turn whole numbers into floats.

    def checked_modalities(self) -> list[str]:
        """
        Return each contrast's name in `MODALITIES`.

        One modality that is given for several files holds for them all.
        """
        try:
            names = parse_modalities(self.modality)
        except ValueError as error:
            raise ScanError(f"{self.path}: {error}") from None
        if len(names) == 1:
            return names * len(self.paths)
        if self.other_paths and len(names) != len(self.paths):
            raise ScanError(
                f"{self.path} is listed with {len(self.paths)} files, but with {len(names)} modalities "
                f"({self.modality}). Give one modality for each file."
            )
        return names

    def checked_modality(self) -> str:
        """Return the modality's name in `MODALITIES`. For several contrasts, their names are separated by commas."""
        return ", ".join(self.checked_modalities())

    def name(self, root: Path | None = None) -> str:
        """Its path below `root` without the suffix, such as ``ct/shoulder``: what its outputs are called."""
        return self.names(root)[0]

    def names(self, root: Path | None = None) -> list[str]:
        """Return such a name for each of its `paths`."""
        return [split_suffix(path.relative_to(root or self.root).as_posix())[0] for path in self.paths]


def common_root(scans: Iterable[Scan]) -> Path:
    """Return the folder that holds the inputs of all these scans, which may have been listed at different times."""
    return Path(os.path.commonpath(list({scan.root for scan in scans})))


def joined_sections(names: Iterable[str]) -> tuple[str, ...]:
    """Return the sections of a scan that is put in all of these. One that is held out is never for training too."""
    sections = set(names)
    return tuple(sorted(sections - {"training"} if sections & HELD_OUT else sections))


def check_patients(scans: Sequence[Scan]) -> None:
    """Refuse a split that has scans of one patient both in training and in a held-out section."""
    held_out = {scan.patient: scan for scan in scans if HELD_OUT.intersection(scan.sections)}
    for scan in scans:
        other = held_out.get(scan.patient, scan)
        if "training" in scan.sections and other.path != scan.path:
            raise ValueError(
                f"The patient {scan.patient!r} is on both sides of the split: {scan.path} is for training, but "
                f"{other.path} is in {' and '.join(other.sections)}. Put all scans of a patient on one side."
            )
