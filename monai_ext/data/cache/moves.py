"""
Recognising scans that have moved, so that they keep their entries.

A scan has moved if its bytes are at a new path and its old file is gone. A folder has moved, or was copied, if one of
its scans is unchanged at the same place in another folder, and none is left behind. It takes its edited scans along.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from monai_ext.data.cache.entry import Entry
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.errors import CacheError, DamageError
from monai_ext.data.io.files import Content, real_place, stat_of
from monai_ext.data.scan import Scan


def follow_moves(cache: WritableCache, scans: Sequence[Scan]) -> list[Scan]:
    """Hand the entries of moved scans to their new paths. Returns the cached scans that aren't among `scans`."""
    views = cache.views()
    places = {cache.file_of(scan.path): scan for scan in scans}
    unlisted: dict[Path, Entry] = {}
    for place in sorted(views.keys() - places.keys()):
        with suppress(DamageError, FileNotFoundError):
            unlisted[place] = cache.header(views[place][min(views[place])])

    new = {scan.path: scan for place, scan in places.items() if "" not in views.get(place, ())}
    twins = _twins(new, unlisted)
    moves = {path: place for path, place in twins.items() if _has_left(unlisted[place].scan.path, path)}
    in_use = {folder for scan in scans if scan.path not in new for folder in scan.path.parents}
    folders = [pair for pair in _folders_of(twins, unlisted) if pair[0] not in in_use]
    left = {place: entry.scan.path for place, entry in unlisted.items()}
    for place in moves.values():
        del left[place]
    moves |= _with_their_folders(folders, left, new.keys() - moves.keys(), twins, cache.folder.resolve())
    # After a kill the next run must come to the same conclusions. So the unchanged scans, which are the evidence for
    # the changed ones, move last, and so does each scan's unflipped view, which says that the scan is known.
    moved_lists: dict[Path | None, dict[str, Any]] = {}
    for path in sorted(moves, key=twins.__contains__):
        datalist = unlisted.pop(moves[path]).scan.datalist
        if datalist and new[path].datalist and not datalist.exists():
            moved_lists[datalist] = {"datalist": new[path].datalist, "dataset_dir": new[path].dataset_dir}
        for flip, file in sorted(views[moves[path]].items(), reverse=True):
            with suppress(FileNotFoundError):  # Another writer was faster.
                os.replace(file, cache.file_of(path, flip))
    # A datalist that moved with its scans still decides about those that it has dropped.
    return [replace(entry.scan, **moved_lists.get(entry.scan.datalist, {})) for entry in unlisted.values()]


def _twins(new: Mapping[Path, Scan], unlisted: Mapping[Path, Entry]) -> dict[Path, Path]:
    """Match each new path with an entry of the same file, or of the same bytes and the most similar path."""
    by_file = {real_place(entry.scan.path): place for place, entry in unlisted.items()}
    by_bytes = defaultdict(list)
    for place, entry in unlisted.items():
        by_bytes[entry.content.sha256].append(place)
    sizes = {entry.content.size for entry in unlisted.values()}

    twins = {}
    for path, scan in new.items() if unlisted else ():
        with suppress(OSError):  # It is reported when its turn comes.
            if real_place(path) in by_file:
                twins[path] = by_file.pop(real_place(path))
            elif stat_of(scan.paths)[0] in sizes and (candidates := by_bytes[Content.of(scan.paths).sha256]):
                olds = {place: unlisted[place].scan.path for place in candidates}
                ranks = {place: (_shared_ending(old, path), not old.exists()) for place, old in olds.items()}
                twins[path] = max(ranks, key=ranks.__getitem__)
                candidates.remove(twins[path])
    return twins


def _has_left(old: Path, new: Path) -> bool:
    return not os.path.exists(old) or real_place(old) == real_place(new)


def _folders_of(twins: Mapping[Path, Path], unlisted: Mapping[Path, Entry]) -> list[tuple[Path, Path]]:
    """Return the old and the new folders below which a scan has the same place, outer ones first."""
    pairs = ((unlisted[place].scan.path, new) for new, place in twins.items())
    return sorted({(old.parents[n], new.parents[n]) for old, new in pairs for n in range(_shared_ending(old, new))})


def _with_their_folders(
    folders: list[tuple[Path, Path]], left: dict[Path, Path], new: set[Path], twins: Container[Path], cache_dir: Path
) -> dict[Path, Path]:
    """Match new paths with the entries that are `left`, whose old paths that gives, where a whole folder has moved."""
    places_in = defaultdict(list)
    for place, old in left.items():
        for folder in old.parents:
            places_in[folder].append(place)
    found: dict[Path, Path] = {}
    for old_folder, new_folder in folders:
        olds = {new_folder / left[p].relative_to(old_folder): p for p in places_in[old_folder] if p in left}
        copied = {path for path, place in olds.items() if os.path.exists(left[place])}
        if not all(map(os.path.exists, copied)):
            continue
        edited = sorted(path for path in copied & new if path not in twins)
        if edited and not cache_dir.is_relative_to(new_folder):  # A cache that was copied along is the copy's.
            raise CacheError(
                f"{new_folder} looks like a copy of the cached {old_folder}, but {edited[0]} differs. If it takes that "
                "folder's place, rename the old one first. To keep both, give both as inputs."
            )
        for path in olds.keys() & new:
            found[path] = olds[path]
            del left[olds[path]]
            new.remove(path)
    return found


def _shared_ending(old: Path, new: Path) -> int:
    """Return how many parts two paths have in common at their ends."""
    pairs = zip(reversed(old.parts), reversed(new.parts[1:]), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
