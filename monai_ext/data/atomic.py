"""Writing a file so that nobody ever sees half of it."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress
from pathlib import Path

__all__ = ["leftovers", "write_atomically"]

_SUFFIX = ".partial"


def write_atomically(path: Path, data: bytes, overwrite: bool = True) -> None:
    """Put `data` at `path`, whole or not at all. Without `overwrite`, the first of several writers wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{_SUFFIX}")
    try:
        while True:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # Whoever sweeps up leftovers can't tell a live writer from a killed one, so the live one writes again.
            with suppress(FileNotFoundError):
                return os.replace(partial, path) if overwrite else _create(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def leftovers(folder: Path) -> list[Path]:
    """The unfinished files in a folder. Deleting them is safe at any time."""
    return sorted(folder.glob(f".*{_SUFFIX}"))


def _create(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:  # Either it exists, or this file system has no hard links.
        if not path.exists():
            os.replace(partial, path)
