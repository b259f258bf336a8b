"""Writing files whole or not at all, also while other processes write to their folder and delete leftovers there."""

from __future__ import annotations

import errno
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)

#: How the name of an unfinished file starts.
PARTIAL = ".partial-"
#: What the scans and the pictures that this package writes have in their headers.
MARK = "monai-ext"
#: Where a training keeps its checkpoint in the run's folder, by the name of its model.
CHECKPOINT = "checkpoints/{}.pt"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Name `path` in the error for a full disk, where the system's own names no file or only an unfinished one."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and PARTIAL in str(error.filename or PARTIAL):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """
    Yield a hidden path beside `path`, with the same extension, which replaces `path` if the body succeeds.

    After an error, a kill or a power cut, `path` has either its old content or all of the new.
    """
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        with naming_full_disk(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Put `data` at `path`, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Whoever deletes leftovers can't tell a live writer from a killed one, so the live one writes again.
    for _ in range(10):
        with suppress(FileNotFoundError):
            with atomic_path(path) as partial:
                partial.write_bytes(data)
            return
    raise FileNotFoundError(f"{path} can't be written: something keeps deleting its unfinished file.")


def create_atomically(path: Path, data: bytes) -> None:
    """As `write_atomically`, but of several writers the first wins, and the others change nothing."""
    whole = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    write_atomically(whole, data)
    try:
        os.link(whole, path)
    except OSError:  # Either it exists, or this file system has no hard links.
        if not path.exists():
            os.replace(whole, path)
    finally:
        whole.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, refusal: str, seconds: float = 0) -> Iterator[None]:
    """Hold a lock that the system releases after a kill, or raise `refusal` if another process holds it for so long."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if _has_locks(path.parent):
            try:
                stack.enter_context(filelock.FileLock(path, seconds))
            except filelock.Timeout:
                raise OSError(refusal) from None
        else:  # A lock file in its place would outlive a job that is killed, and keep its successor out.
            logger.warning("The file system of %s has no locks. See to it that no other job writes there.", path.parent)
        yield


def _has_locks(folder: Path) -> bool:
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(prefix=PARTIAL, dir=folder) as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def printable(text: str) -> str:
    """Text that can be written as UTF-8, although it may hold a file name that isn't. Its odd bytes are escaped."""
    return text.encode(errors="backslashreplace").decode()


def is_empty_or_missing(folder: Path) -> bool:
    """Whether a folder looks like one on a disk that isn't mounted. Hidden files don't count."""
    try:
        return all(name.startswith(".") for name in os.listdir(folder))
    except OSError:
        return True


def leftovers(folder: Path) -> list[Path]:
    """The unfinished files in a folder. Deleting them is safe at any time."""
    return sorted(folder.glob(f"{PARTIAL}*"))
