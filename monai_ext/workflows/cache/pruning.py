"""Removing the entries of a latent cache that are no longer valid."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from tqdm.auto import tqdm

from monai_ext.data.cache.datalists import Datalists, Listing, listings_of
from monai_ext.data.cache.entry import CacheSettings, Entry
from monai_ext.data.cache.migration import is_outdated
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.errors import CacheError, DamageError, ScanError
from monai_ext.data.io.files import Content, real_place, split_suffix
from monai_ext.data.scan import Scan
from monai_ext.settings.batch import PruneSettings
from monai_ext.settings.functions import job
from monai_ext.utils.files import is_empty_or_missing
from monai_ext.utils.status import changing_files

logger = logging.getLogger(__name__)


@job(PruneSettings, "cache_dir")
def prune_cache(settings: PruneSettings) -> dict[Path, str]:
    """
    Remove damaged and unfinished files, and the entries of scans that are gone, changed or in none of their datalists.

    A scan whose own folder is empty or missing may only be on a disk that isn't mounted, so its entries are kept.

    Returns:
        The reason for each file that was, or would be, removed.
    """
    cache = WritableCache(settings.cache_dir)
    reasons = dict.fromkeys(cache.leftovers(), "it is unfinished")
    entries = {}
    for file in tqdm(cache.files(), "Reading", unit="entry"):
        try:
            entries[file] = cache.read(file)[0]
        except DamageError:
            reasons[file] = "it is damaged"
    sources = {entry.scan.path for entry in entries.values()}
    if sources and not (settings.force or settings.dry_run or any(map(os.path.exists, sources))):
        raise CacheError(
            f"All sources of {cache.folder} are gone, such as {min(sources)}, so pruning would empty the "
            "cache. If they moved, run `monai-ext encode` on their new place first. Otherwise use --force."
        )
    if not settings.force:
        entries = _without_unreachable(entries)

    datalists = Datalists()
    known = {listing for entry in entries.values() for listing in listings_of(entry.scan)}
    for file, entry in tqdm(entries.items(), "Checking sources", unit="entry"):
        try:
            reason = _why_invalid(entry, cache.settings, datalists, known, settings.force)
            if reason:
                reasons[file] = f"{entry.scan.path} {reason}"
        except (OSError, ScanError) as error:
            logger.warning("Keeping %s, because its source can't be checked: %s", file.name, error)
    reasons |= _duplicates({file: entry for file, entry in entries.items() if file not in reasons})

    with changing_files():
        for file, reason in reasons.items():
            logger.info("%s %s: %s.", "Would remove" if settings.dry_run else "Removing", file.name, reason)
            if not settings.dry_run:
                file.unlink(missing_ok=True)
    logger.info("Files %s: %d.", "to remove" if settings.dry_run else "removed", len(reasons))
    return reasons


def _without_unreachable(entries: dict[Path, Entry]) -> dict[Path, Entry]:
    """Leave out the entries of scans whose own folder is empty or missing, and say so."""
    is_empty = lru_cache(maxsize=None)(is_empty_or_missing)
    kept = {file: folder for file, entry in entries.items() for folder in _folders(entry.scan) if is_empty(folder)}
    if kept:
        logger.warning(
            "Keeping %d entries of scans whose folder is empty or missing, such as %s. If its disk isn't mounted, "
            "mount it. If the scans are gone for good, use --force.",
            len(kept),
            min(kept.values()),
        )
    return {file: entry for file, entry in entries.items() if file not in kept}


def _folders(scan: Scan) -> list[Path]:
    """Return the folders that hold a scan's files, after following links. A DICOM series is a folder itself."""
    targets = ((Path(os.path.realpath(path)), split_suffix(path.name)[1]) for path in scan.paths)
    return [target.parent if suffix else target for target, suffix in targets]


def _duplicates(entries: dict[Path, Entry]) -> dict[Path, str]:
    """Find scans that are cached again through a link to their folder. The entry with a datalist's fields stays."""
    places = {file: real_place(entry.scan.path) for file, entry in entries.items()}
    kept: dict[tuple[str, str], Path] = {}
    reasons = {}
    for file in sorted(entries, key=lambda f: (not entries[f].scan.datalist, places[f] != str(entries[f].scan.path))):
        path = entries[file].scan.path
        first = kept.setdefault((places[file], entries[file].flip), path)
        if first != path:
            reasons[file] = f"{path} is also cached as {first}"
    return reasons


def _why_invalid(
    entry: Entry, made_with: CacheSettings, datalists: Datalists, known: Iterable[Listing], force: bool
) -> str | None:
    scan = entry.scan
    try:
        if Content.of(scan.paths, entry.content).sha256 != entry.content.sha256:
            return "has changed"
    except (FileNotFoundError, NotADirectoryError):
        return "is gone"
    # All the cache's datalists are asked, because an entry of format version 1 recorded only one of its own.
    if datalists.have_dropped(scan, known, force):
        return f"is no longer in {' or '.join(str(file) for file, _ in listings_of(scan))}"
    return "was misread by an earlier release" if is_outdated(entry, made_with) else None
