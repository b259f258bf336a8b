"""Looking after a latent cache: describing, verifying and pruning it."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache as memoise
from pathlib import Path

from tqdm.auto import tqdm

from monai_ext.data.cache.entry import Entry, scale_factor_of
from monai_ext.data.cache.store import SETTINGS_FILE, LatentCache, WritableCache, survey
from monai_ext.data.errors import CacheError, DamageError
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.files import Content
from monai_ext.workflows.pipeline import attempt, conclude
from monai_ext.workflows.report import Report

__all__ = ["describe_cache", "prune_cache", "verify_cache"]

logger = logging.getLogger(__name__)


def describe_cache(cache_dir: str | os.PathLike) -> str:
    """What a cache holds and how it was made, as lines of text. Only headers are read."""
    cache = LatentCache(cache_dir)
    sound, damaged = survey(cache)
    entries = list(sound.values())
    rows = {
        "cache": cache.folder,
        "entries": f"{len(entries)}, of {len({entry.scan.path for entry in entries})} scans",
        "damaged": damaged and f"{len(damaged)}; run `monai-ext cache verify`",
        "size": f"{sum(file.stat().st_size for file in sound) / 1e6:,.1f} MB",
        "weights": cache.settings.weights,
        "precision": cache.settings.precision,
        **cache.settings.preprocessing,
        "scale factor": entries and f"{scale_factor_of(entry.moments for entry in entries):.6g}",
        "sections": _tally(section for entry in entries for section in entry.scan.sections),
        "modalities": _tally(str(entry.scan.modality) for entry in entries),
        "shapes": _tally("×".join(map(str, entry.shape)) for entry in entries),
        "fields": _tally(field for entry in entries for field in entry.scan.fields),
        "flips": _tally(entry.flip for entry in entries if entry.flip),
        "frozen samples": sum(entry.frozen for entry in entries),
    }
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items() if value)


def verify_cache(cache_dir: str | os.PathLike) -> Report:
    """
    Read every entry and hold it against its checksums. The sources aren't needed.

    Raises:
        FailedInputsError: some files are damaged.
    """
    report = Report()
    try:
        cache = LatentCache(cache_dir)
    except DamageError:
        with attempt(str(Path(cache_dir, SETTINGS_FILE)), report):
            raise
    else:
        for file in tqdm(cache.files(), "Verifying", unit="entry"):
            with attempt(str(file), report):
                cache.read(file)
                report.done[str(file)] = "sound"
    return conclude(report, "Verifying")


def prune_cache(cache_dir: str | os.PathLike, *, dry_run: bool = False, force: bool = False) -> dict[Path, str]:
    """
    Remove damaged and unfinished files, and the entries of scans that are gone, changed or no longer in their datalist.

    Args:
        cache_dir: the cache.
        dry_run: only say what would be removed.
        force: go ahead even if all sources are gone, as they are for a copied cache or an unmounted disk.

    Returns:
        The reason for each file that was, or would be, removed.
    """
    cache = WritableCache(cache_dir)
    reasons = dict.fromkeys(cache.leftovers(), "it is unfinished")
    listed = memoise(_listed)
    sources = set()
    for file in tqdm(cache.files(), "Checking", unit="entry"):
        try:
            entry = cache.read(file)[0]
        except DamageError:
            reasons[file] = "it is damaged"
            continue
        sources.add(entry.scan.path)
        if reason := _staleness(entry, listed):
            reasons[file] = f"{entry.scan.path} {reason}"
    if sources and not (force or dry_run or any(source.exists() for source in sources)):
        raise CacheError(
            f"All sources of {cache.folder} are gone, such as {min(sources)}, so pruning would empty the "
            "cache. If they moved, run `monai-ext encode` on their new place first. Otherwise use --force."
        )
    for file, reason in reasons.items():
        logger.info("%s %s: %s.", "Would remove" if dry_run else "Removing", file.name, reason)
        if not dry_run:
            file.unlink(missing_ok=True)
    logger.info("%s %d files.", "Would remove" if dry_run else "Removed", len(reasons))
    return reasons


def _staleness(entry: Entry, listed: Callable[[Path, Path | None], set[Path] | None]) -> str | None:
    scan = entry.scan
    try:
        if Content.of(scan.path, entry.content).sha256 != entry.content.sha256:
            return "has changed"
    except (FileNotFoundError, NotADirectoryError):
        return "is gone"
    if scan.datalist and (paths := listed(scan.datalist, scan.dataset_dir)) and scan.path not in paths:
        return f"is no longer in {scan.datalist}"
    return None


def _listed(datalist: Path, dataset_dir: Path | None) -> set[Path] | None:
    """The scans in a datalist. One that can't be read any more says nothing about them."""
    with suppress(ValueError, OSError):
        return {scan.path for scan in find_scans(datalist, dataset_dir=dataset_dir)}
    return None


def _tally(values: Iterable[str], most: int = 8) -> str:
    counts = Counter(values)
    return ", ".join([f"{value} ({count})" for value, count in counts.most_common(most)] + ["…"] * (len(counts) > most))
