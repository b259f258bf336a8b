"""Writing tables that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.utils.files import atomic_path, printable


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a table, whole or not at all. A column that a row lacks is left blank there."""
    columns = dict.fromkeys(column for row in rows for column in row)
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns))
        writer.writeheader()
        writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a name that starts like a formula. After an apostrophe, it stays text.
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)
