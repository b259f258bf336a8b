"""Describing a latent cache, and checking it for damage. Neither needs the sources, and neither writes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from monai_ext.data.cache.entry import scale_factor_of
from monai_ext.data.cache.store import SETTINGS_FILE, LatentCache, read_headers
from monai_ext.data.errors import DamageError
from monai_ext.workflows.batch.pipeline import Job, Reserve, failing, run_jobs
from monai_ext.workflows.batch.report import Report


def describe_cache(cache_dir: str | os.PathLike) -> str:
    """Return what a cache holds and how it was made, as lines of text. Only headers are read."""
    cache = LatentCache(cache_dir)
    sound, damaged = read_headers(cache)
    entries = list(sound.values())
    in_use = [entry.moments for entry in entries if entry.scan.sections]
    rows = {
        "cache": cache.folder,
        "entries": f"{len(entries)}, of {len({entry.scan.path for entry in entries})} scans",
        "damaged": damaged and f"{len(damaged)}; run `monai-ext cache verify`",
        "size": f"{sum(file.stat().st_size for file in sound) / 1e6:,.1f} MB",
        "weights": cache.settings.weights,
        "precision": cache.settings.precision,
        "window": cache.settings.window,
        **{name.replace("_", " "): value for name, value in cache.settings.preprocessing.items()},
        "scale factor": in_use and f"{scale_factor_of(in_use):.6g}",
        "sections": _tally(section for entry in entries for section in entry.scan.sections or ["off its datalist"]),
        "modalities": _tally("+".join(entry.scan.checked_modalities()) for entry in entries),
        "shapes": _tally("×".join(map(str, entry.shape)) for entry in entries),
        "fields": _tally(field for entry in entries for field in entry.scan.fields),
        "flips": _tally(entry.flip for entry in entries if entry.flip),
        "frozen samples": sum(entry.frozen for entry in entries),
    }
    return "\n".join(f"{name:<14} {value}" for name, value in rows.items() if value)


def verify_cache(cache_dir: str | os.PathLike) -> Report:
    """
    Read every entry and compare it with its checksums. The sources aren't needed.

    Raises:
        FailedInputsError: some files are damaged.
    """
    try:
        cache = LatentCache(cache_dir)
    except DamageError as error:
        return run_jobs("Verifying", {str(Path(cache_dir, SETTINGS_FILE)): failing(error)})
    return run_jobs("Verifying", {str(file): partial(_verify, cache, file) for file in cache.files()})


def _verify(cache: LatentCache, file: Path, _: Reserve) -> Job:
    cache.read(file)
    return Job([], lambda _: "sound")


def _tally(values: Iterable[str], most: int = 8) -> str:
    counts = Counter(values)
    return ", ".join([f"{value} ({count})" for value, count in counts.most_common(most)] + ["…"] * (len(counts) > most))
