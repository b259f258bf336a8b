"""Recognising scans that have moved, so that they keep their entries."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from monai_ext.data.cache.entry import Entry
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.errors import DamageError
from monai_ext.data.io.files import Content, stat_of
from monai_ext.data.scan import Scan

__all__ = ["follow_moves"]


def follow_moves(cache: WritableCache, scans: Sequence[Scan]) -> list[Entry]:
    """Hand the entries of moved scans to their new paths. Returns one entry for each cached scan that isn't listed."""
    views = cache.views()
    places = {cache.file_of(scan.path): scan.path for scan in scans}
    strays: dict[Path, Entry] = {}
    for place in sorted(views.keys() - places.keys()):
        with suppress(DamageError, FileNotFoundError):
            strays[place] = cache.header(views[place][min(views[place])])

    # After a kill the next run must come to the same conclusions. So the unchanged scans, which are the evidence for
    # the changed ones, move last, and so does each scan's unflipped view, which says that the scan is known.
    new = [path for place, path in places.items() if "" not in views.get(place, ())]
    unchanged = _without_lookalikes(_by_content(new, strays), strays)
    changed = _by_folder([path for path in new if path not in unchanged], strays, unchanged)
    for path, place in (changed | unchanged).items():
        del strays[place]
        for flip, file in sorted(views[place].items(), reverse=True):
            with suppress(FileNotFoundError):  # Another writer was faster.
                os.replace(file, cache.file_of(path, flip))
    return list(strays.values())


def _by_content(new: Sequence[Path], strays: Mapping[Path, Entry]) -> dict[Path, Path]:
    """A file with an entry's content may be that entry's scan if it has the same name, or the old file is gone."""
    by_digest = defaultdict(list)
    hints = set()
    for place, entry in strays.items():
        name = entry.scan.path.name if os.path.exists(entry.scan.path) else None
        by_digest[entry.content.sha256].append((place, name))
        hints.add((entry.content.size, name))

    moves = {}
    for path in new if strays else ():
        with suppress(OSError):  # Reported when its turn comes.
            size = stat_of(path)[0]
            if (size, None) in hints or (size, path.name) in hints:
                twins = by_digest[Content.of(path).sha256]
                if candidates := [twin for twin in twins if twin[1] in (None, path.name)]:
                    best = max(candidates, key=lambda twin: _shared_ending(strays[twin[0]].scan.path, path))
                    twins.remove(best)
                    moves[path] = best[0]
    return moves


def _without_lookalikes(moves: Mapping[Path, Path], strays: Mapping[Path, Entry]) -> dict[Path, Path]:
    """While the old file exists, only a copy of its whole folder replaces it: one of the same name, or more twins."""
    folders = _moved_folders(moves, strays)
    return {
        path: place
        for path, place in moves.items()
        if not os.path.exists(old := strays[place].scan.path)
        or _shared_ending(old, path) > 1
        or folders[old.parent, path.parent] > 1
    }


def _by_folder(new: Sequence[Path], strays: Mapping[Path, Entry], moves: Mapping[Path, Path]) -> dict[Path, Path]:
    """A scan that changed while its folder moved is known by its place among those that didn't change."""
    folders = _moved_folders(moves, strays)
    taken = set(moves.values())
    left = {entry.scan.path: place for place, entry in strays.items() if place not in taken}
    found: dict[Path, Path] = {}
    for (old_folder, new_folder), unchanged in folders.most_common():
        olds = {
            path: old
            for path in new
            if path.is_relative_to(new_folder) and (old := old_folder / path.relative_to(new_folder)) in left
        }
        # Two folders that still stand side by side and have only a few files in common are two datasets.
        if unchanged > len(olds) or not old_folder.exists():
            found |= {path: left.pop(old) for path, old in olds.items() if path not in found}
    return found


def _shared_ending(old: Path, new: Path) -> int:
    pairs = zip(reversed(old.parts), reversed(new.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _moved_folders(moves: Mapping[Path, Path], strays: Mapping[Path, Entry]) -> Counter[tuple[Path, Path]]:
    """The folders that moved, before and after, each with the number of files that kept their place in it."""
    pairs = ((strays[place].scan.path, path) for path, place in moves.items())
    return Counter(
        (old.parents[shared - 1], new.parents[shared - 1])
        for old, new in pairs
        if old != new and (shared := _shared_ending(old, new))
    )
