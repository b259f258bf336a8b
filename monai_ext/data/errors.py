"""What can go wrong with a scan or a cache."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibabel.spatialimages import HeaderDataError

__all__ = ["CacheError", "DamageError", "ScanError", "naming"]


class ScanError(ValueError):
    """One scan can't be used. The message names the file and the cause."""


class CacheError(ValueError):
    """A latent cache can't be used as asked."""


class DamageError(CacheError):
    """A file of a latent cache doesn't hold what was written to it."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever the system and the libraries raise about a file into a `ScanError` that names it."""
    try:
        yield
    except ScanError:
        raise
    except FileNotFoundError as error:
        missing = "doesn't exist" if error.filename == str(path) else f"needs {error.filename}, which doesn't exist"
        raise ScanError(f"{path} {missing}.") from error
    except EOFError as error:
        raise ScanError(f"{path} is truncated. Copy or download it again.") from error
    except (OSError, ValueError, RuntimeError, HeaderDataError, zlib.error) as error:
        # ITK puts the place in its own source first, and the cause last.
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        raise ScanError(f"{path} can't be read, and may be truncated or damaged: {cause}") from error
