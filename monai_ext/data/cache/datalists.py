"""Whether the datalists that a cache's scans came from still list them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from monai_ext.data.cache.nvidia import embedding_path
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.files import real_place
from monai_ext.data.scan import Scan
from monai_ext.utils.files import is_empty_or_missing

#: A datalist, and the folder that its relative paths start from.
Listing = tuple[Path, Path]


def listings_of(scan: Scan) -> list[Listing]:
    """Return all the datalists that a scan is known to be in."""
    first = [(scan.datalist, scan.dataset_dir or scan.datalist.parent)] if scan.datalist else []
    return [*first, *scan.other_datalists]


class Datalists:
    """Answers from the datalists as they are now. Each is read once, when it is first asked about."""

    def __init__(self) -> None:
        self._place = partial(real_place, real_folder=cache(os.path.realpath))
        self._read = cache(self._places_in)

    def lists(self, listing: Listing, scan: Scan) -> bool | None:
        """Return whether a datalist has a scan, or None if the datalist can't be read."""
        places = self._read(*listing)
        return None if places is None else self._place(scan.path) in places

    def sections(self, listing: Listing, scan: Scan) -> tuple[str, ...]:
        """Return the sections in which a datalist has a scan."""
        return (self._read(*listing) or {}).get(self._place(scan.path), ())

    def have_dropped(self, scan: Scan, others: Iterable[Listing] = (), force: bool = False) -> bool:
        """
        Return whether a scan was taken out of one of its datalists, and is in none of the rest and none of `others`.

        A datalist that can't be read may well list it, unless it was deleted. Without `force`, one counts as deleted
        only if other files are still in its folder.
        """
        answers = {listing: self.lists(listing, scan) for listing in listings_of(scan)}
        if False not in answers.values() or True in answers.values():
            return False
        unreadable = [file for (file, _), answer in answers.items() if answer is None]
        if any(os.path.lexists(file) or (not force and is_empty_or_missing(file.parent)) for file in unreadable):
            return False
        return not any(self.lists(listing, scan) for listing in others)

    def _places_in(self, datalist: Path, dataset_dir: Path) -> dict[str, tuple[str, ...]] | None:
        try:
            scans = find_scans(datalist, dataset_dir=dataset_dir)
        except (ValueError, OSError):
            return None
        # For `cache import`, a datalist may name the scan in place of its latent's file.
        return {self._place(path): scan.sections for scan in scans for path in (scan.path, embedding_path(scan.path))}
