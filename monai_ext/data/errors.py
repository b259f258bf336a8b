"""What can go wrong with a scan or a cache."""

from __future__ import annotations

__all__ = ["CacheError", "DamageError", "ScanError"]


class ScanError(ValueError):
    """One scan can't be used. The message names the file and the cause."""


class CacheError(ValueError):
    """A latent cache can't be used as asked."""


class DamageError(CacheError):
    """A file of a latent cache doesn't hold what was written to it."""
