"""Datalists as a spreadsheet saves them: CSV and TSV."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from monai_ext.utils.fields import field_named

logger = logging.getLogger(__name__)

_OWN_COLUMNS = ("image", "modality", "section")
_SEPARATOR = "[\t;,]"
_SPACES = "[ \N{NO-BREAK SPACE}]*"
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "unknown", "-"}
# An identifier such as 007, or one too long for an integer tensor, stays text.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,17})([.,]\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_SCAN_SUFFIX = re.compile(r"\.(nii|hdr|img|mha|mhd|nrrd|nhdr|dcm)\b", re.IGNORECASE)
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

_Row = tuple[int, list[str]]


def separator_in(text: str, key: str) -> str | None:
    """Return the first character that stands beside the column `key` in a line other than a comment, if one does."""
    name = f'{_SPACES}"?{key}"?{_SPACES}'
    followed = f"(?:^|{_SEPARATOR}){name}({_SEPARATOR})"
    for line in text.splitlines():
        match = re.search(followed, line, re.IGNORECASE) or re.search(f"({_SEPARATOR}){name}$", line, re.IGNORECASE)
        if match and not line.startswith("# "):
            return match[1]
    return None


def read_table(text: str, path: Path, key: str) -> list[dict[str, Any]]:
    """Return the rows below the header that has the column `key`, as JSON would give them, without empty cells."""
    header, rows = _split(text, path, key)
    names = [unicodedata.normalize("NFC", " ".join(name.split())) for name in header]
    names = [name.lower() if name.lower() in _OWN_COLUMNS else name for name in names]
    repeated = [name for name, count in Counter(filter(None, names)).items() if count > 1]
    if repeated:
        raise ValueError(f'{path} has two columns named "{repeated[0]}". Rename or remove one.')

    entries: list[dict[str, Any]] = []
    for line, cells in rows:
        if cells == header:  # Tables that were joined repeat their header.
            continue
        if any(cells[len(names) :]):
            raise ValueError(
                f"{path}: line {line} has {len(cells)} cells, but the header has {len(names)}. Put a value that "
                "holds the separator in double quotes."
            )
        # A quote that is never closed takes the following rows into its cell.
        if any("\n" in cell and _SCAN_SUFFIX.search(cell) for cell in cells):
            raise ValueError(f"{path}: a cell that ends in line {line} holds other rows. Close its double quote.")
        entry = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
        if _SUMMARY.fullmatch(field_named(entry, key) or cells[0]):
            logger.info("%s: line %d sums up the others, and is passed over.", path, line)
            continue
        if key == "image" and key not in entry:
            raise ValueError(f'{path}: line {line} has no path in the column "image". Fill it in, or remove the row.')
        entries.append({name: _as_list(cell) for name, cell in entry.items()})
    for name in filter(None, names):
        if name not in _OWN_COLUMNS:
            _convert_column(entries, name, path)
    return entries


def _split(text: str, path: Path, key: str) -> tuple[list[str], list[_Row]]:
    """Return the header and the rows below it. The header is the first row with `key` and more, or else `key` alone."""
    rows = _rows(text, separator_in(text, key) or "\t", path)  # The names in a single column may hold commas.
    names = [[cell.lower() for cell in cells if cell] for _, cells in rows]
    headers = [index for index, each in enumerate(names) if key in each]
    if not headers:
        raise ValueError(
            f'{path} has no column named "{key}". It needs a header such as {key},modality,section, with commas, '
            "semicolons or tabs between the names."
        )
    first = next((index for index in headers if len(names[index]) > 1), headers[0])
    return rows[first][1], rows[first + 1 :]


def _rows(text: str, separator: str, path: Path) -> list[_Row]:
    """Return each row that is neither empty nor a comment, with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"{path} isn't a table, at line {reader.line_num}: {error}. Save it as CSV.") from None
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("# ")]


def _as_list(cell: str) -> Any:
    """Return a cell such as ``[0, 1, 0, 0]`` or ``["t1.nii", "t2.nii"]`` as a list. Any other stays text."""
    try:
        return json.loads(cell) if cell.startswith("[") and cell.count("[") + cell.count("{") <= 32 else cell
    except ValueError:
        return cell


def _convert_column(entries: list[dict[str, Any]], name: str, path: Path) -> None:
    """Turn a column into numbers or booleans if all of its cells are such, so that a batch never mixes types."""
    cells = [entry[name] for entry in entries if name in entry and str(entry[name]).lower() not in _MISSING]
    if cells and all(isinstance(cell, list) for cell in cells):
        for entry in entries:
            if isinstance(entry.get(name), str):
                del entry[name]
    if not cells or not all(isinstance(cell, str) for cell in cells):
        return
    odd = _unreadable_numbers(cells)
    values: dict[str, Any]
    if all(cell.lower() in ("true", "false") for cell in cells):
        values = {cell: cell.lower() == "true" for cell in cells}
    elif odd:
        # A few numbers among names, or identifiers with leading zeros, are meant as text.
        if sum(map(bool, map(_NUMBER.fullmatch, cells))) >= len(cells) / 2 and not odd[0].isdecimal():
            logger.warning(
                '%s: the column "%s" stays text, because %r is no number, or an ambiguous one. If the column should '
                "hold numbers, write them with a decimal point and no other marks.",
                path,
                name,
                odd[0],
            )
        return
    else:
        kind = int if all(cell.lstrip("+-").isdigit() for cell in cells) else float
        values = {cell: kind(cell.replace(",", ".")) for cell in cells}
        if len(set(values.values())) < len(values):  # Codes such as 250.1 and 250.10 would become one.
            values = {cell: cell.replace(",", ".") for cell in cells}
    for entry in entries:
        if entry.get(name) in values:
            entry[name] = values[entry[name]]
        else:
            entry.pop(name, None)


def _unreadable_numbers(cells: list[str]) -> list[str]:
    """Return the cells that are no numbers, or else those in which a comma might separate thousands."""
    words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    if words:
        return words
    commas = [cell for cell in cells if "," in cell]
    return commas if any("." in cell for cell in cells) or all(map(_MAYBE_THOUSANDS.fullmatch, commas)) else []
