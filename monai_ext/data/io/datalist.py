"""Datalists: the Decathlon's, NVIDIA's, tables, and plain lists in JSON or text."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from monai_ext.data.io.files import split_suffix
from monai_ext.data.io.tables import read_table, separator_in
from monai_ext.data.modality import join_modalities
from monai_ext.data.scan import HELD_OUT, Scan
from monai_ext.utils.fields import field_named, is_blank

logger = logging.getLogger(__name__)

_SUFFIXES = (".json", ".csv", ".tsv", ".txt")

# Copying and saving a field recurse through it, and Python allows only so many levels.
_MAX_DEPTH = 100

_SECTIONS = {
    "training": "training",
    "train": "training",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
    "testing": "test",
}
_FOLD_NUMBER = re.compile(r"[-+]?[\d.,]+")


@dataclass(frozen=True)
class Row:
    """
    One entry of a datalist, whatever its format.

    Attributes:
        place: where it is, for messages.
        section: the section that it belongs to.
        fields: its fields, but for the modality.
        modality: as it is spelt.
        dataset_dir: the folder that its relative paths start from.
        is_bare: whether the entry was only a path.
    """

    place: str
    section: str
    fields: dict[str, Any]
    modality: str | None
    dataset_dir: Path
    is_bare: bool

    def take_paths(self, key: str, required: bool = True) -> list[Path]:
        """Remove a field that holds a path or a list of paths, and return the files that they stand for."""
        value = _take(self.fields, key)
        if not required and is_blank(value):
            return []
        names = value if isinstance(value, list) else [value]
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            entry = json.dumps(self.fields if value is None else {key: value} | self.fields, ensure_ascii=False)
            raise ValueError(
                f'{self.place} must be a path, or have a path or a list of paths as its "{key}", but it is {entry}.'
            )
        return [locate(name, self.dataset_dir) for name in names]


def is_datalist(path: Path) -> bool:
    """Return whether a path has the suffix of a datalist, and is no folder."""
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read_datalist(path: Path, dataset_dir: Path | None = None, inherit_modality: bool = True) -> list[Scan]:
    """
    List the scans of a datalist, in its order.

    Args:
        path: the datalist.
        dataset_dir: the folder that relative paths start from; by default the datalist's.
        inherit_modality: give the ``modality`` at the datalist's top level to the entries that name none.
    """
    scans = []
    for row in read_rows(path, dataset_dir, "image", inherit_modality):
        files = row.take_paths("image")
        root = Path(os.path.commonpath([file.parent for file in files]))
        first, *others = files
        scans.append(Scan(first, root, row.modality, (row.section,), row.fields, path, row.dataset_dir, tuple(others)))
    if not scans:
        raise ValueError(
            f'{path} lists no scans. A datalist looks like {{"training": [{{"image": "a.nii.gz"}}]}}, or is a table '
            'with a path in each row of its column "image". For a dataset in nnU-Net\'s layout, name its folder.'
        )
    return scans


def read_rows(path: Path, dataset_dir: Path | None, key: str, inherit_modality: bool) -> list[Row]:
    """Return the entries of a datalist, in its order. `key` is the field that a bare path stands for."""
    text = _read_text(path)
    suffix = path.suffix.lower()
    document: Any = None
    if suffix == ".json" or (suffix == ".txt" and text.lstrip().startswith(("{", '["', "[{", "[\n", "[\r"))):
        document = _parse_json(text, path)
        sections = _sections(document, path, key)
    elif suffix == ".txt" and not separator_in(text, key):
        lines = (line.strip() for line in text.splitlines())
        sections = _sections([line.strip("\"'") for line in lines if line and not line.startswith("#")], path, key)
    else:
        sections = _sections(read_table(text, path, key), path, key)
    shared_modality = field_named(document, "modality") if inherit_modality and isinstance(document, dict) else None

    rows = []
    overruled = 0
    for listed_in, entries in sections:
        for number, entry in enumerate(entries, 1):
            fields = dict(entry) if isinstance(entry, dict) else {key: entry}
            section = next(_own_sections(fields), listed_in)
            if document is None:  # A table's column "section" is no field.
                section = section_name(str(fields.pop("section", section)))
            held_out_in = listed_in if listed_in != "training" else held_out_section(fields)
            if section == "training" and held_out_in:
                section = held_out_in
                overruled += 1
            if "label" not in fields and field_named(fields, "label") is not None:
                fields["label"] = field_named(fields, "label")
            modality = join_modalities(_take(fields, "modality")) or join_modalities(shared_modality)
            place = f'{path}: entry {number} of "{listed_in}"'
            rows.append(Row(place, section, fields, modality, dataset_dir or path.parent, not isinstance(entry, dict)))
    if overruled:
        logger.warning(
            "%s: %d entries say that they are for training, but are also put in another section. They stay held out.",
            path,
            overruled,
        )
    _warn_of_unknown_sections(rows, path)
    return rows


def section_name(text: str) -> str:
    """Return one name for the usual spellings of a section: ``"Val"`` is ``"validation"``."""
    return _SECTIONS.get(text.strip().lower(), text)


def sections_among(names: Iterable[str]) -> list[str]:
    """Return the sections that some of these names, such as those of folders, are spellings of."""
    return [name for name in map(section_name, names) if name in _SECTIONS]


def datalist_of_samples(folder: Path) -> Path | None:
    """Return the datalist that `sample` wrote in a folder, if it wrote one."""
    path = folder / "datalist.json"
    with suppress(OSError, ValueError, RecursionError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and "monai_ext" in document:
            return path
    return None


def locate(text: str, folder: Path) -> Path:
    """Return the file that a datalist in `folder` means by `text`, which may have been typed on another system."""
    tidy = os.path.expanduser(text.strip().replace("\\", "/"))
    spellings = (text, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))
    for spelling in spellings:
        if os.path.exists(folder / spelling):
            return Path(os.path.normpath(folder / spelling))
    return Path(os.path.normpath(folder / tidy))


def label_map_path(scan: Scan) -> Path | None:
    """Return the file that a scan's ``label`` names. A label may also be something else, such as a diagnosis."""
    label = scan.fields.get("label")
    if isinstance(label, str) and split_suffix(label.strip())[1]:
        return locate(label, scan.dataset_dir or scan.root)
    return None


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f'{path} isn\'t UTF-8 text (byte {error.start}). Save it as UTF-8, which spreadsheets call "CSV UTF-8".'
        ) from None


def _parse_json(text: str, path: Path) -> Any:
    too_deep = f"{path} nests lists or objects more than {_MAX_DEPTH} deep, which no datalist does. Check the file."
    try:
        document = json.loads(text, object_pairs_hook=partial(_without_repeated_keys, path))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} isn't valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. JSON needs double "
            "quotes and doubled backslashes, and allows no comments and no comma after the last item."
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    level = [document]
    for _ in range(_MAX_DEPTH + 1):
        containers = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for container in containers if isinstance(container, list | ValuesView) for child in container]
    if level:
        raise ValueError(too_deep)
    return document


def _without_repeated_keys(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'{path} has the key "{key}" twice in one object, so one would be lost. Merge the two.')
    return result


def _sections(document: Any, path: Path, key: str) -> Iterator[tuple[str, list]]:
    if isinstance(document, list):
        yield "training", document
    elif isinstance(document, dict):
        for typed, items in document.items():
            name = section_name(typed)
            if name in _SECTIONS and items:
                yield name, items if isinstance(items, list) else [items]
            elif isinstance(items, list) and any(isinstance(i, dict) and field_named(i, key) for i in items):
                yield name, items
            elif isinstance(items, list) and any(isinstance(i, str) and split_suffix(i)[1] for i in items):
                logger.warning(
                    '%s: the files under "%s" are passed over, since they may be label maps. If they are scans, '
                    'write each as {"image": PATH}.',
                    path,
                    typed,
                )


def held_out_section(fields: dict[str, Any]) -> str | None:
    """Return ``"validation"`` or ``"test"`` if an entry's ``section`` or ``split`` says so."""
    return next((name for name in _own_sections(fields) if name in HELD_OUT), None)


def _own_sections(fields: dict[str, Any]) -> Iterator[str]:
    """Yield the sections that an entry's ``section`` and ``split`` name. A number is a fold, and names none."""
    for value in (field_named(fields, "section"), field_named(fields, "split")):
        if isinstance(value, str) and value.strip() and not _FOLD_NUMBER.fullmatch(value.strip()):
            yield section_name(value.strip())


def _warn_of_unknown_sections(rows: list[Row], path: Path) -> None:
    for name, count in Counter(row.section for row in rows if row.section not in _SECTIONS).items():
        similar = get_close_matches(name.lower(), _SECTIONS, n=1)
        logger.warning(
            '%s: the section "%s" is unknown, so trainings will neither learn from its %d entries nor validate on '
            "them. %s",
            path,
            name,
            count,
            f'Did you mean "{_SECTIONS[similar[0]]}"?'
            if similar
            else "The known ones are training, validation and test.",
        )


def _take(fields: dict, name: str) -> Any:
    """Remove and return a field, however its key is capitalised."""
    return next((fields.pop(key) for key in list(fields) if key.strip().lower() == name), None)
