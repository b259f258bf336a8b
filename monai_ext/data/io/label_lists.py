"""From the files, folders and datalists that a user names to a list of label maps."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from monai_ext.data.io.datalist import Row, is_datalist, read_rows
from monai_ext.data.io.discovery import Inputs, sections_by_folders, walk
from monai_ext.data.io.files import main_path, split_suffix
from monai_ext.data.io.layout import holds_label_maps, images_by_label_map, section_of_label_maps
from monai_ext.data.scan import HELD_OUT, Scan, joined_sections
from monai_ext.utils.fields import is_blank

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedLabelMap:
    """
    A label map as the user listed it.

    Attributes:
        path: the absolute path of its file.
        root: the folder in which it was found.
        name: its path below the inputs' common folder, without the suffix. No two of a list have the same.
        modality: as its datalist spells it, if at all.
        images: the files of the scan that it belongs to, if that is known.
        given: the files in its entry's field ``given``.
        section: the one that its datalist or its folders name, as they would for a scan.
        fields: the other fields of its entry, without the blank ones.
        dataset_dir: the folder that the entry's relative paths start from.
    """

    path: Path
    root: Path
    name: str = ""
    modality: str | None = None
    images: tuple[Path, ...] = ()
    given: tuple[Path, ...] = ()
    section: str = "training"
    fields: dict[str, Any] = field(default_factory=dict)
    dataset_dir: Path | None = None

    def scan(self, default_modality: str | None = None) -> Scan | None:
        """Return the scan that it belongs to, or None if that isn't known."""
        if not self.images:
            return None
        first, *others = self.images
        return Scan(first, first.parent, self.modality or default_modality, other_paths=tuple(others))


def find_label_maps(
    inputs: Inputs, dataset_dir: str | os.PathLike | None = None, inherit_modality: bool = True
) -> list[ListedLabelMap]:
    """
    List label maps, in the order of their paths. No voxels are read, and a broken map is listed too.

    Args:
        inputs: files, folders and datalists. Of a dataset's folder, only ``labels``, ``labelsTr`` and such count.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
        inherit_modality: give the ``modality`` at a datalist's top level to the entries that name none.
    """
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    base = Path(dataset_dir).expanduser().resolve() if dataset_dir else None
    paths = [Path(name).expanduser().absolute() for name in names]
    folders = [(path if path.is_dir() else path.parent).resolve() for path in paths]
    root = Path(os.path.commonpath(folders or [Path()]))
    found = []
    for path, folder in zip(paths, folders, strict=True):
        if not path.exists():
            raise ValueError(f"{path} doesn't exist.")
        if is_datalist(path):
            found += _from_datalist(folder / path.name, base, inherit_modality)
        else:
            for each in _from_folder(folder) if path.is_dir() else _from_files([folder / path.name], folder):
                sections = joined_sections([each.section, *sections_by_folders(each.path, folder, root)])
                found.append(replace(each, section=sections[0]))
    if not found:
        raise ValueError(
            f"There are no label maps in {', '.join(map(str, names))}. Give a folder of NIfTI, MHA or NRRD files, or a "
            'datalist whose entries have a "label".'
        )
    held_out = {each.path: each.section for each in found if each.section in HELD_OUT}
    return _named([replace(each, section=held_out.get(each.path, each.section)) for each in found])


def _from_folder(folder: Path) -> list[ListedLabelMap]:
    found = list(walk(folder))
    files = [file for file in found if not is_datalist(file)]
    drawn = [
        replace(each, root=folder) for file in filter(is_datalist, found) for each in _from_datalist(file, None, True)
    ]
    parents = {parent for file in files for parent in file.parents}
    label_folders = {parent for parent in parents if parent.is_relative_to(folder) and holds_label_maps(parent)}
    if not label_folders:
        return drawn + _from_files(files, folder)
    label_maps = [file for file in files if not label_folders.isdisjoint(file.parents)]
    # A dataset's root gives the same names as its `labelsTr` or its datalist does.
    return drawn + _from_files(label_maps, Path(os.path.commonpath(list(label_folders))))


def _from_files(files: Sequence[Path], root: Path) -> list[ListedLabelMap]:
    images_in = cache(images_by_label_map)
    section_of = cache(section_of_label_maps)
    return [
        ListedLabelMap(file, root, images=images_in(file.parent).get(file, ()), section=section_of(file.parent))
        for file in map(main_path, files)
    ]


def _from_datalist(path: Path, dataset_dir: Path | None, inherit_modality: bool) -> list[ListedLabelMap]:
    rows = read_rows(path, dataset_dir, "label", inherit_modality)
    # Bare paths are label maps only in a list of nothing else. In the Decathlon's, they are the test scans.
    if not all(row.is_bare for row in rows):
        labelled = [row for row in rows if not row.is_bare and not is_blank(row.fields.get("label"))]
        if labelled and len(labelled) < len(rows):
            logger.warning('%s: %d entries have no "label", and are passed over.', path, len(rows) - len(labelled))
        rows = labelled
    return [_from_row(row) for row in rows]


def _from_row(row: Row) -> ListedLabelMap:
    path, *others = row.take_paths("label")
    if others:
        raise ValueError(f"{row.place} has {len(others) + 1} label maps. Merge them into one, with a number for each.")
    images = row.take_paths("image", required=False)
    given = row.take_paths("given", required=False)
    return ListedLabelMap(
        main_path(path),
        path.parent,
        modality=row.modality,
        images=tuple(map(main_path, images)),
        given=tuple(map(main_path, given)),
        section=row.section,
        fields={key: value for key, value in row.fields.items() if not is_blank(value) and key.lower() != "label"},
        dataset_dir=row.dataset_dir,
    )


def _named(found: Sequence[ListedLabelMap]) -> list[ListedLabelMap]:
    """Name each map, and drop repeats. Where two that differ would have one name, the later one gets a number."""
    root = Path(os.path.commonpath(list({each.root for each in found})))
    by_name: dict[str, dict[str, ListedLabelMap]] = defaultdict(dict)
    for each in sorted(found, key=lambda each: str(each.path)):
        name = split_suffix(each.path.relative_to(root).as_posix())[0]
        named = replace(each, root=root, name=name)
        # Names that differ only in case are one file on macOS and Windows.
        by_name[name.casefold()].setdefault(repr(named), named)
    result = []
    for first, *others in (same.values() for same in by_name.values()):
        result.append(first)
        number = 1
        for each in others:
            number += 1
            while f"{each.name}-{number}".casefold() in by_name:
                number += 1
            result.append(replace(each, name=f"{each.name}-{number}"))
    return result
