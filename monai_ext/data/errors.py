"""What can go wrong with a scan or a cache."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nibabel.spatialimages import HeaderDataError


class ScanError(ValueError):
    """
    One scan can't be used. The message names the file and the cause.

    Example:
        >>> from monai_ext.data import LoadScan, ScanError
        >>> try:
        ...     image = LoadScan("ct")("missing.nii.gz")
        ... except ScanError as error:
        ...     print("missing.nii.gz" in str(error))
        True
    """


class MissingLibraryError(ScanError):
    """A scan's format needs an optional library that isn't installed."""


class ChannelError(ScanError):
    """A file holds `count` values for each voxel, where one is needed."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class CacheError(ValueError):
    """
    A latent cache can't be used as asked.

    Example:
        >>> from monai_ext.data import CacheError, LatentCache
        >>> try:
        ...     cache = LatentCache("scans")
        ... except CacheError as error:
        ...     print(error)
        /.../scans is not a latent cache. Make one with `monai-ext encode`.
    """


class DamageError(CacheError):
    """A file of a latent cache doesn't hold what was written to it."""


def too_few_voxels(path: Path, shape: Sequence[int]) -> ScanError:
    """Return the error for a file that holds fewer voxels than its header claims."""
    return ScanError(
        f"{path} is truncated, or its header is wrong: it claims {'×'.join(map(str, shape))} voxels, which is more "
        "than the file holds. Copy or convert it again."
    )


@contextmanager
def naming(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn what the system and the libraries raise about a file, and `also`, into a `ScanError` that names it."""
    kinds: tuple[type[Exception], ...] = (OSError, ValueError, RuntimeError, HeaderDataError, zlib.error, *also)
    try:
        yield
    except ScanError:
        raise
    except FileNotFoundError as error:
        missing = "doesn't exist" if error.filename == str(path) else f"needs {error.filename}, which doesn't exist"
        raise ScanError(f"{path} {missing}.") from error
    except EOFError as error:
        raise ScanError(f"{path} is truncated. Copy or download it again.") from error
    except kinds as error:
        # ITK puts the place in its own source first, and the cause last.
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        if getattr(error, "errno", None):
            raise ScanError(f"{path} can't be read: {cause}") from error
        raise ScanError(
            f"{path} can't be read, and may be truncated or damaged: {cause.rstrip('.')}. Copy or convert it again."
        ) from error
