"""Which files make up a scan, and how to tell that they changed."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

__all__ = ["Content", "is_dicom", "parts_of", "split_suffix", "stat_of"]

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
ITK_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
VOXEL_SUFFIXES = (".img", ".img.gz")


def split_suffix(name: str) -> tuple[str, str]:
    """A file name without its image suffix, and that suffix in lower case, which is empty if there is none."""
    for suffix in NIFTI_SUFFIXES + ITK_SUFFIXES + VOXEL_SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], suffix
    return name, ""


def is_dicom(path: Path) -> bool:
    """Whether this is a slice of a DICOM series. Scanners often give them no suffix."""
    if path.name.startswith(".") or path.name.upper() == "DICOMDIR" or split_suffix(path.name)[1]:
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def sibling(path: Path, suffixes: tuple[str, ...]) -> Path:
    """The other half of a ``.hdr``/``.img`` pair, or where it would be."""
    stem = split_suffix(path.name)[0]
    candidates = [path.with_name(stem + spelling) for suffix in suffixes for spelling in (suffix, suffix.upper())]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def parts_of(path: Path) -> list[Path]:
    """Every file that the scan at `path` is read from. The voxels are in the last one, or in all of a series."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if is_dicom(file))
    suffix = split_suffix(path.name)[1]
    if suffix in (".hdr", ".hdr.gz"):
        return [path, sibling(path, VOXEL_SUFFIXES)]
    if suffix in (".mhd", ".nhdr"):
        named = re.search(r"^(?:ElementDataFile\s*=|data ?file:)(.+)$", path.read_text(errors="replace"), re.MULTILINE)
        if named and named[1].strip().upper() != "LOCAL":
            return [path, path.parent / named[1].strip()]
    return [path]


def stat_of(path: Path) -> tuple[int, str]:
    """A scan's size in bytes, and a stamp that changes whenever one of its files is written. Reads no voxels."""
    stats = [part.stat() for part in parts_of(path)]
    # Copying tools restore the modification time, but nothing can restore the change time.
    times = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return sum(stat.st_size for stat in stats), hashlib.sha256(repr(times).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Content:
    """What a scan's files held when they were read."""

    sha256: str
    size: int
    stamp: str

    @classmethod
    def of(cls, path: Path, known: Content | None = None) -> Content:
        """The content at `path`. It is `known`, without any reading, if the files are untouched since then."""
        size, stamp = stat_of(path)
        if known and known.stamp == stamp:
            return known
        digest = hashlib.sha256()
        for part in parts_of(path):
            with part.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        return cls(digest.hexdigest(), size, stamp)
