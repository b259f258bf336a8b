"""From the files, folders and datalists that a user names to a list of scans."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_ext.data.io.datalist import DATALIST_SUFFIXES, read_datalist
from monai_ext.data.io.files import VOXEL_SUFFIXES, is_dicom, sibling, split_suffix
from monai_ext.data.modality import parse_modality
from monai_ext.data.scan import Scan, common_root

__all__ = ["Inputs", "find_scans"]

Inputs = str | os.PathLike | Sequence[str | os.PathLike]


def find_scans(inputs: Inputs, modality: str | None = None, dataset_dir: str | os.PathLike | None = None) -> list[Scan]:
    """
    List each scan once, in the order of their paths. No scan is read, so one that is broken is listed too.

    Args:
        inputs: files, folders (searched at any depth) and datalists.
        modality: for every scan whose datalist entry names none.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
    """
    if modality:
        parse_modality(modality)
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    base = Path(dataset_dir).expanduser().resolve() if dataset_dir else None
    scans: dict[Path, Scan] = {}
    found = [scan for name in names for scan in _expand(Path(name).expanduser(), modality, base)]
    if not found:
        raise ValueError(
            f"There are no scans in {', '.join(map(str, names)) or 'the inputs'}. "
            "NIfTI, MHA and NRRD files and DICOM series are looked for."
        )
    root = common_root(found)
    for scan in found:
        scan = replace(scan, path=_main_path(scan.path))
        scans[scan.path] = _merge(scans[scan.path], scan) if scan.path in scans else scan
    if root in scans:  # A DICOM series is named after its folder.
        root = root.parent
    ordered = (scans[path] for path in sorted(scans, key=str))
    return [replace(scan, root=root, modality=scan.modality or modality) for scan in ordered]


def _expand(path: Path, modality: str | None, dataset_dir: Path | None) -> list[Scan]:
    if path.is_dir():
        folder = path.resolve()
        return [Scan(file, folder) for file in _walk(folder, frozenset())]
    # A link keeps its own name: what it points to may be a nameless blob.
    path = path.parent.resolve() / path.name
    is_datalist = path.suffix.lower() in DATALIST_SUFFIXES
    if not path.exists() and (is_datalist or not split_suffix(path.name)[1]):
        raise ValueError(f"{path} doesn't exist.")
    return read_datalist(path, dataset_dir, not modality) if is_datalist else [Scan(path, path.parent)]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    is_series = False
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            if path.name != "lost+found":
                yield from _walk(path, above | {real})
        elif split_suffix(path.name)[1]:
            yield path
        elif not is_series and is_dicom(path):
            is_series = True
            yield folder


def _main_path(path: Path) -> Path:
    """The one path that stands for a scan of several files."""
    if split_suffix(path.name)[1] in VOXEL_SUFFIXES:
        return sibling(path, (".hdr", ".hdr.gz"))
    return path.parent if is_dicom(path) and path.is_file() else path


def _merge(first: Scan, second: Scan) -> Scan:
    """One scan that was listed twice, say in two sections."""
    if not (first.datalist and second.datalist):
        return second if second.datalist else first
    for key in first.fields.keys() & second.fields.keys():
        if first.fields[key] != second.fields[key]:
            raise ValueError(
                f"{second.datalist} lists {second.path} again, with {key} {second.fields[key]!r} instead of "
                f"{first.fields[key]!r}. A scan has one set of fields: keep one of the two entries."
            )
    if first.modality and second.modality and first.checked_modality() != second.checked_modality():
        raise ValueError(f"{second.datalist} lists {second.path} both as {first.modality} and as {second.modality}.")
    return replace(
        first,
        modality=first.modality or second.modality,
        sections=tuple(sorted({*first.sections, *second.sections})),
        fields=first.fields | second.fields,
    )
