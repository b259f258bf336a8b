"""Datalists: the Decathlon's, NVIDIA's, tables, and plain lists in JSON or text."""

from __future__ import annotations

import codecs
import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, ValuesView
from functools import partial
from pathlib import Path
from typing import Any

from monai_ext.data.io.files import split_suffix
from monai_ext.data.io.tables import has_header, read_table
from monai_ext.data.modality import join_modalities
from monai_ext.data.scan import Scan

__all__ = ["DATALIST_SUFFIXES", "locate", "read_datalist", "section_name"]

logger = logging.getLogger(__name__)

DATALIST_SUFFIXES = (".json", ".csv", ".tsv", ".txt")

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


def read_datalist(path: Path, dataset_dir: Path | None = None, inherit_modality: bool = True) -> list[Scan]:
    """
    List the scans of a datalist, in its order.

    Args:
        path: the datalist.
        dataset_dir: the folder that relative paths start from; by default the datalist's.
        inherit_modality: give the ``modality`` at the datalist's top level to the entries that name none.
    """
    text, suffix, folder = _read_text(path), path.suffix.lower(), dataset_dir or path.parent
    document: Any = None
    if suffix == ".json" or (suffix == ".txt" and text.lstrip().startswith(("{", '["', "[{", "[\n", "[\r"))):
        document = _parse_json(text, path)
        sections = _sections(document, path)
    elif suffix == ".txt" and not has_header(text):
        lines = (line.strip() for line in text.splitlines())
        sections = _sections([line.strip("\"'") for line in lines if line and not line.startswith("#")], path)
    else:
        sections = ((section_name(str(row.pop("section", "training"))), [row]) for row in read_table(text, path))
    inherits = inherit_modality and isinstance(document, dict)
    modality = join_modalities(_take(dict(document), "modality")) if inherits else None
    scans = []
    for section, items in sections:
        for number, item in enumerate(items, 1):
            fields = dict(item) if isinstance(item, dict) else {"image": item}
            image = _take(fields, "image")
            names = image if isinstance(image, list) else [image]
            if not names or not all(isinstance(name, str) and name.strip() for name in names):
                raise ValueError(
                    f'{path}: entry {number} of "{section}" must be a path, or have a path or a list of paths as its '
                    f'"image", but it is {json.dumps(item, ensure_ascii=False)}.'
                )
            first, *others = files = [locate(name, folder) for name in names]
            root = Path(os.path.commonpath([file.parent for file in files]))
            own_modality = join_modalities(_take(fields, "modality"))
            scans.append(Scan(first, root, own_modality or modality, (section,), fields, path, folder, tuple(others)))
    if not scans:
        raise ValueError(
            f'{path} lists no scans. A datalist looks like {{"training": [{{"image": "a.nii.gz"}}]}}, or is a table '
            'with a path in each row of its column "image".'
        )
    return scans


def section_name(text: str) -> str:
    """One name for the usual spellings of a section: ``"Val"`` is ``"validation"``."""
    return _SECTIONS.get(text.strip().lower(), text)


def locate(text: str, folder: Path) -> Path:
    """The file that a datalist in `folder` means by `text`, which may have been typed on another system."""
    tidy = os.path.expanduser(text.strip().replace("\\", "/"))
    spellings = (text, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))
    for spelling in spellings:
        if os.path.exists(folder / spelling):
            return Path(os.path.normpath(folder / spelling))
    return Path(os.path.normpath(folder / tidy))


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
    if len(result := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'{path} has the key "{key}" twice in one object, so one would be lost. Merge the two.')
    return result


def _sections(document: Any, path: Path) -> Iterator[tuple[str, list]]:
    if isinstance(document, list):
        yield "training", document
    elif isinstance(document, dict):
        for key, items in document.items():
            name = section_name(key)
            if name in _SECTIONS and items:
                yield name, items if isinstance(items, list) else [items]
            elif isinstance(items, list) and any(isinstance(i, dict) and _take(dict(i), "image") for i in items):
                yield name, items
            elif isinstance(items, list) and any(isinstance(i, str) and split_suffix(i)[1] for i in items):
                logger.warning(
                    '%s: the files under "%s" are passed over, since they may be label maps. If they are scans, '
                    'write each as {"image": PATH}.',
                    path,
                    key,
                )


def _take(fields: dict, name: str) -> Any:
    """Remove and return a field, however its key is capitalised."""
    return next((fields.pop(key) for key in list(fields) if key.strip().lower() == name), None)
