"""Scans in ``images`` beside label maps in ``labels`` or ``masks``, also as the Decathlon and nnU-Net name them."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from monai_ext.data.io.files import main_path, split_suffix
from monai_ext.data.modality import parse_modalities
from monai_ext.data.scan import Scan

logger = logging.getLogger(__name__)

_SECTIONS = {"": "training", "tr": "training", "va": "validation", "val": "validation", "ts": "test"}
_IMAGES = re.compile(f"images?({'|'.join(_SECTIONS)})", re.IGNORECASE)
_LABELS = re.compile(f"(?:label|mask)s?({'|'.join(_SECTIONS)})", re.IGNORECASE)
_CONTRAST = re.compile(r"(.+)_(\d{4})")


def holds_label_maps(folder: Path) -> bool:
    """Return whether this is a folder such as ``labelsTr``, or such as ``labels`` with ``images`` beside it."""
    return _layout_folder(folder, _LABELS, _IMAGES) == folder


def section_of_label_maps(folder: Path) -> str:
    """Return the section that a folder such as ``labelsTs`` names, for its own label maps and those below it."""
    labels = _layout_folder(folder, _LABELS, _IMAGES)
    return _SECTIONS[_ending(labels) if labels else ""]


def apply_layout(scans: Sequence[Scan], modality: str | None) -> list[Scan]:
    """
    Give the scans in such folders their section, label map and contrasts, and drop the label maps from among them.

    Scans from a datalist stay as they are listed. So do label maps whose images aren't among the scans.
    """
    by_folder = defaultdict(list)
    for scan in scans:
        by_folder[scan.path.parent].append(scan)
    label_folders = _label_folders(scans)
    result = []
    for folder, members in by_folder.items():
        result += [scan for scan in members if scan.datalist]
        unlisted = [scan for scan in members if not scan.datalist]
        if label_folders.isdisjoint([folder, *folder.parents]):
            images = _layout_folder(folder, _IMAGES, _LABELS)
            result += _describe_images(images, folder, unlisted, modality) if images else unlisted
    return result


def parts_of_other_scans(candidates: Iterable[Scan], scans: Sequence[Scan]) -> list[Scan]:
    """Return the candidates that came from no datalist, and are by the layout a label map or a contrast of `scans`."""
    label_folders = _label_folders(scans)
    contrasts = {path for scan in scans for path in scan.other_paths if _layout_folder(path.parent, _IMAGES, _LABELS)}
    unlisted = (scan for scan in candidates if not scan.datalist)
    return [scan for scan in unlisted if scan.path in contrasts or not label_folders.isdisjoint(scan.path.parents)]


def images_by_label_map(folder: Path) -> dict[Path, tuple[Path, ...]]:
    """Return the files of each label map's scan, if a folder is one such as ``labelsTr``, or lies in one."""
    labels = _layout_folder(folder, _LABELS, _IMAGES)
    if not labels:
        return {}
    label_maps = _files_in([folder])
    images = _files_in(partner / folder.relative_to(labels) for partner in _partners(labels, _IMAGES))
    cases = _cases(images.values(), label_maps).items()
    return {label_map: tuple(files) for case, files in cases if (label_map := _of_case(case, label_maps))}


def _describe_images(images: Path, folder: Path, scans: Sequence[Scan], modality: str | None) -> list[Scan]:
    """Describe the scans of one folder, which is the layout's folder `images` or lies in it."""
    by_path = {scan.path: scan for scan in scans}
    label_maps = _files_in(partner / folder.relative_to(images) for partner in _partners(images, _LABELS))
    section = _SECTIONS[_ending(images)]
    contrasts = len(parse_modalities(modality)) if modality else 1
    cases = _cases(by_path, label_maps)
    if modality and contrasts == 1 and len(cases) < len(by_path):
        logger.warning(
            "%s has several files for one case, but there is one modality, so each is a scan of its own. If they are "
            "its contrasts, give a modality for each, such as --modality t1,t2.",
            folder,
        )
    result = []
    for case, files in cases.items():
        label_map = _of_case(case, label_maps)
        fields = {"label": label_map.relative_to(images.parent).as_posix()} if label_map else {}
        scan = replace(by_path[files[0]], sections=(section,), fields=fields, dataset_dir=images.parent)
        if contrasts > 1 and case != _stem(files[0]):
            # The files are named by their number, so that a missing one is reported and no other takes its place.
            count = max(contrasts, int(_stem(files[-1])[-4:]) + 1)
            suffix = files[0].name[len(_stem(files[0])) :]
            first, *others = (folder / f"{case}_{number:04d}{suffix}" for number in range(count))
            result.append(replace(scan, path=first, other_paths=tuple(others)))
        else:
            result += [replace(scan, path=file) for file in files]
    return result


def _cases(images: Iterable[Path], label_maps: dict[str, Path]) -> dict[str, list[Path]]:
    """Group images by their case. Four digits may also number the cases, and then the label maps have them too."""
    stems = {image: _stem(image) for image in sorted(images)}
    is_numbered = any(stem.endswith("_0000") for stem in stems.values())
    has_contrasts = is_numbered and label_maps.keys().isdisjoint(map(str.casefold, stems.values()))
    cases = defaultdict(list)
    for image, stem in stems.items():
        match = _CONTRAST.fullmatch(stem) if has_contrasts else None
        cases[match[1] if match else stem].append(image)
    return cases


def _of_case(case: str, label_maps: dict[str, Path]) -> Path | None:
    return label_maps.get(case) or label_maps.get(case.casefold())


def _label_folders(scans: Iterable[Scan]) -> set[Path]:
    folders = {_layout_folder(folder, _IMAGES, _LABELS) for folder in {scan.path.parent for scan in scans}}
    return {partner for images in folders if images for partner in _partners(images, _LABELS)}


def _layout_folder(folder: Path, kind: re.Pattern, other_kind: re.Pattern) -> Path | None:
    """Return the nearest folder of a kind, from this one upwards, that has an ending such as ``Tr`` or a partner."""
    named = (each for each in (folder, *folder.parents) if kind.fullmatch(each.name))
    return next((each for each in named if _ending(each) or _partners(each, other_kind)), None)


def _ending(folder: Path) -> str:
    match = _IMAGES.fullmatch(folder.name) or _LABELS.fullmatch(folder.name)
    return match[1].lower() if match else ""


def _partners(folder: Path, kind: re.Pattern) -> list[Path]:
    """Return the folders of a kind that stand beside this one and have its ending: ``labelsTr`` for ``imagesTr``."""
    siblings = sorted(folder.parent.glob("*"), key=lambda each: each.name.casefold())
    return [each for each in siblings if kind.fullmatch(each.name) and _ending(each) == _ending(folder)]


def _files_in(folders: Iterable[Path]) -> dict[str, Path]:
    """Return the image files by their names without the suffix, as typed and in lower case. Earlier folders win."""
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*")) if split_suffix(file.name)[1]]
    by_name = {_stem(file): main_path(file) for file in reversed(files)}
    return {name.casefold(): file for name, file in by_name.items()} | by_name


def _stem(path: Path) -> str:
    return split_suffix(path.name)[0]
