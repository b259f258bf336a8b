"""Which files make up a scan, and how to tell that they changed."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
ITK_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
VOXEL_SUFFIXES = (".img", ".img.gz")

_HEADER_SUFFIXES = (".hdr", ".hdr.gz")
# DICOM without a preamble starts with an early element of group 2 or 8, and then a type or a short length.
_BARE_DICOM = re.compile(rb"(\x02\x00[\x00-\x02]\x00|\x08\x00[\x00-\x20]\x00)(UL|OB|UI|CS|DA|TM|[\x00-\x7f]\x00{3})")


def split_suffix(name: str) -> tuple[str, str]:
    """Return a file name without its image suffix, and that suffix in lower case, which is empty if there is none."""
    for suffix in NIFTI_SUFFIXES + ITK_SUFFIXES + VOXEL_SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], suffix
    return name, ""


def is_dicom(path: Path) -> bool:
    """Return whether this is a DICOM file. Scanners often give them no suffix, or ``.img``, so the content decides."""
    suffix = split_suffix(path.name)[1]
    if path.name.startswith(".") or path.name.upper() == "DICOMDIR" or suffix not in ("", ".img"):
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        return False
    if start[128:] == b"DICM":
        return True
    # Raw voxels can start with any bytes, but they have a header beside them.
    is_voxels = path.suffix.lower() in (".raw", ".zraw") or (suffix and sibling(path, _HEADER_SUFFIXES).exists())
    return bool(_BARE_DICOM.match(start)) and not is_voxels


def main_path(path: Path) -> Path:
    """Return the one path that stands for a scan of several files: a series' folder, or the header of a pair."""
    if is_dicom(path) and path.is_file():
        return path.parent
    is_voxels = split_suffix(path.name)[1] in VOXEL_SUFFIXES and not path.is_dir()
    return sibling(path, _HEADER_SUFFIXES) if is_voxels else path


def real_place(path: Path, real_folder: Callable[[Path], str] = os.path.realpath) -> str:
    """
    Return a scan's path without links to folders, which is the same by whichever of them the scan is reached.

    A link to a file isn't followed, since tools such as git-annex keep different scans with equal content as links to
    one file. For many scans, give a `real_folder` that remembers its results.
    """
    return real_folder(path) if os.path.isdir(path) else os.path.join(real_folder(path.parent), path.name)


def sibling(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Return the other half of a ``.hdr``/``.img`` pair, or where it would be."""
    stem = split_suffix(path.name)[0]
    candidates = [path.with_name(stem + spelling) for suffix in suffixes for spelling in (suffix, suffix.upper())]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def parts_of(path: Path) -> list[Path]:
    """Return every file that the scan at `path` is read from. The voxels are in the last one, or in all of a series."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if is_dicom(file))
    suffix = split_suffix(path.name)[1]
    if suffix in _HEADER_SUFFIXES:
        return [path, sibling(path, VOXEL_SUFFIXES)]
    if suffix in (".mhd", ".nhdr"):
        named = re.search(rb"^(?:ElementDataFile\s*=|data ?file:)(.+)$", path.read_bytes(), re.MULTILINE)
        if named and named[1].strip().upper() != b"LOCAL":
            return [path, path.parent / os.fsdecode(named[1].strip())]
    return [path]


def stat_of(paths: Path | Sequence[Path]) -> tuple[int, str]:
    """Return a scan's size in bytes, and a stamp that changes when one of its files is written or replaced."""
    stats = [part.stat() for part in _all_parts(paths)]
    # Copying tools restore the modification time, but not the change time. Files that were unpacked in the same
    # instant share both, and only the inode tells that their folders have swapped names.
    marks = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats]
    return sum(stat.st_size for stat in stats), hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def _all_parts(paths: Path | Sequence[Path]) -> list[Path]:
    return [part for path in ([paths] if isinstance(paths, Path) else paths) for part in parts_of(path)]


@dataclass(frozen=True)
class Content:
    """What a scan's files held when they were read."""

    sha256: str
    size: int
    stamp: str

    @classmethod
    def of(cls, paths: Path | Sequence[Path], known: Content | None = None) -> Content:
        """The content of a scan's path, or of its contrasts' paths. It is `known` if the files are unmodified since."""
        size, stamp = stat_of(paths)
        if known and known.stamp == stamp:
            return known
        digest = hashlib.sha256()
        for part in _all_parts(paths):
            with part.open("rb") as file:
                for chunk in iter(partial(file.read, 1 << 20), b""):
                    digest.update(chunk)
        return cls(digest.hexdigest(), size, stamp)
