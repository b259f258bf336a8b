"""The exit status after an error: 2 if a job was refused before it did anything, and 1 if it failed part-way."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A fact about the process, as its exit status is. The errors themselves stay as Python's callers expect them.
_has_begun = threading.Event()


def reset_status() -> None:
    """Call this before each command, because one process may run several."""
    _has_begun.clear()


@contextmanager
def changing_files() -> Iterator[None]:
    """Surround the part of a job that changes things. From its start on, an error means status 1."""
    _has_begun.set()
    yield


def exit_status() -> int:
    """The status for an error that ends the job now."""
    return 1 if _has_begun.is_set() else 2
