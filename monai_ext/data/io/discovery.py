"""From the files, folders and datalists that a user names to a list of scans."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from monai_ext.data.io.datalist import datalist_of_samples, is_datalist, read_datalist, sections_among
from monai_ext.data.io.dicom_files import may_be_slice
from monai_ext.data.io.files import is_dicom, main_path, real_place, split_suffix
from monai_ext.data.io.layout import apply_layout
from monai_ext.data.modality import join_modalities, parse_modalities
from monai_ext.data.scan import HELD_OUT, Scan, check_patients, common_root, joined_sections
from monai_ext.utils.files import CHECKPOINT

logger = logging.getLogger(__name__)

Inputs = str | os.PathLike | Sequence[str | os.PathLike]


def find_scans(inputs: Inputs, modality: str | None = None, dataset_dir: str | os.PathLike | None = None) -> list[Scan]:
    """
    List each scan once, in the order of their paths. No voxels are read, and a broken scan is listed too.

    Args:
        inputs: files, folders (searched at any depth) and datalists. `apply_layout` pairs scans and label maps, and
            folders such as ``val`` below an input name their scans' section.
        modality: for every scan whose datalist entry names none. Several, for contrasts, are separated by commas.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
    """
    modality = join_modalities(modality)
    if modality:
        parse_modalities(modality)
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    base = Path(dataset_dir).expanduser().resolve() if dataset_dir else None
    found = [scan for name in names for scan in _expand(Path(name).expanduser(), modality, base)]
    if not found:
        raise ValueError(
            f"There are no scans in {', '.join(map(str, names)) or 'the inputs'}. "
            "NIfTI, MHA and NRRD files and DICOM series are looked for."
        )
    root = common_root(found)
    found = [replace(s, path=main_path(s.path), other_paths=tuple(map(main_path, s.other_paths))) for s in found]
    found = apply_layout(found, modality)
    found = [s if s.datalist else _put_in(sections_by_folders(s.path, s.root, root), s) for s in found]
    if any(root in scan.paths for scan in found):  # A DICOM series is named after its folder.
        root = root.parent
    ordered = sorted(_each_once(found), key=lambda scan: str(scan.path))
    check_patients(ordered)
    return [replace(scan, root=root, modality=scan.modality or modality) for scan in ordered]


def _expand(path: Path, modality: str | None, dataset_dir: Path | None) -> list[Scan]:
    if path.is_dir():
        folder = path.resolve()
        scans = []
        for file in walk(folder):
            if is_datalist(file):
                named = sections_among(file.relative_to(folder).parts)
                scans += [_put_in(named, replace(scan, root=folder)) for scan in read_datalist(file)]
            else:
                scans.append(Scan(file, folder))
        return scans
    # A link keeps its own name: what it points to may be named after its hash.
    path = path.parent.resolve() / path.name
    if not path.exists() and (is_datalist(path) or not split_suffix(path.name)[1]):
        raise ValueError(f"{path} doesn't exist.")
    return read_datalist(path, dataset_dir, not modality) if is_datalist(path) else [Scan(path, path.parent)]


def sections_by_folders(path: Path, folder: Path, root: Path) -> list[str]:
    """
    Return the sections that the folders between a file and its input `folder` name. `root` holds all inputs.

    The name of one input among several counts too, so that ``data/train data/test`` means the same as ``data``.
    """
    return sections_among(path.relative_to(root if folder == root else folder.parent).parts)


def _put_in(sections: list[str], scan: Scan) -> Scan:
    return replace(scan, sections=joined_sections([*scan.sections, *sections]))


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """
    Yield the image files and the folders of DICOM series below a folder, which lies in the folders `above`.

    For a folder that `sample` wrote, its datalist is yielded instead. Inside a training's folder it is left out,
    or a run that lies among its scans would learn from its own samples, and be scored against them.
    """
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    datalist = datalist_of_samples(folder)
    if datalist:
        if any((parent / CHECKPOINT.format("diffusion")).is_file() for parent in above):
            logger.info("Leaving out %s, the samples of a training. Name that folder itself to use them.", folder)
        else:
            yield datalist
        return
    is_series = False
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            if path.name != "lost+found":
                yield from walk(path, above | {real})
        elif split_suffix(path.name)[1] and not is_dicom(path):
            yield path
        elif not is_series and is_dicom(path) and may_be_slice(path):
            is_series = True
            yield folder


def _each_once(found: list[Scan]) -> list[Scan]:
    """Merge the scans that were found more than once, by the same path or through links."""
    real_folder = cache(os.path.realpath)
    places = [real_place(scan.path, real_folder) for scan in found]
    # A link to a file counts as a scan of its own, unless that file was found too.
    known = set(places)
    targets = [os.path.realpath(place) if os.path.islink(place) else place for place in places]
    places = [target if target in known else place for place, target in zip(places, targets, strict=True)]
    scans: dict[str, Scan] = {}
    # The path without links comes first, and gives the scan its name.
    for place, scan in sorted(zip(places, found, strict=True), key=lambda pair: pair[0] != str(pair[1].path)):
        scans[place] = _merge(scans[place], scan) if place in scans else scan
    listed = [place for place, scan in zip(places, found, strict=True) if scan.datalist and "training" in scan.sections]
    overruled = sorted({place for place in listed if "training" not in scans[place].sections})
    if overruled:
        logger.warning(
            "%d scans are listed for training, but are also in a held-out section, such as %s. They are held out.",
            len(overruled),
            overruled[0],
        )
    return list(scans.values())


def _merge(first: Scan, second: Scan) -> Scan:
    """Merge two listings of one scan, such as those in two sections."""
    sections = joined_sections([*first.sections, *second.sections])
    if not (first.datalist and second.datalist):
        kept = second if second.datalist else first
        return replace(kept, sections=sections) if HELD_OUT.intersection(sections) else kept
    if [*map(os.path.realpath, first.other_paths)] != [*map(os.path.realpath, second.other_paths)]:
        raise ValueError(
            f"{second.datalist} lists {second.path} again, with other contrasts. A scan is known by its first file: "
            "keep one of the two entries, or start them with different files."
        )
    for key in first.fields.keys() & second.fields.keys():
        if first.fields[key] != second.fields[key]:
            raise ValueError(
                f"{second.datalist} lists {second.path} again, with {key} {second.fields[key]!r} instead of "
                f"{first.fields[key]!r}. A scan has one set of fields: keep one of the two entries."
            )
    if first.modality and second.modality and first.checked_modality() != second.checked_modality():
        raise ValueError(f"{second.datalist} lists {second.path} both as {first.modality} and as {second.modality}.")
    lists = [*first.other_datalists, (second.datalist, second.dataset_dir or second.datalist.parent)]
    return replace(
        first,
        other_datalists=tuple(pair for pair in dict.fromkeys(lists) if pair != (first.datalist, first.dataset_dir)),
        modality=first.modality or second.modality,
        sections=sections,
        fields=first.fields | second.fields,
    )
