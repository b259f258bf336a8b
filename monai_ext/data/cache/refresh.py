"""What has to be done so that a cache is right about one scan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from monai_ext.data.cache.entry import Entry, Moments
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.errors import DamageError, ScanError, naming
from monai_ext.data.io.files import Content, stat_of
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan, common_root
from monai_ext.data.transforms.geometry import Geometry

__all__ = ["Refresh"]


class Refresh:
    """
    Compares a scan with its entries. Those that are still valid get the scan's new path and fields at once.

    Args:
        cache: where the entries are.
        scan: as it is listed now.
        flips: the views that it should have.

    Attributes:
        missing: the views that have to be encoded, each with the reason.
        updated: what was corrected in the others.
    """

    def __init__(self, cache: WritableCache, scan: Scan, flips: Iterable[str]) -> None:
        self.cache = cache
        self.missing: dict[str, str] = {}
        self.updated: set[str] = set()
        self._stale: list[Path] = []

        modality = scan.checked_modality()
        entries = self._read_entries(scan.path, flips)
        known = next(iter(entries.values()), None)
        with naming(scan.path):
            self.content = Content.of(scan.path, known.content if known and known.scan.path == scan.path else None)
        self.scan = _merged(replace(scan, modality=modality), known.scan if known else None)

        for flip, entry in entries.items():
            if entry.content.sha256 != self.content.sha256:
                self._retire(flip, "its content changed")
            elif is_ct(entry.scan.checked_modality()) != is_ct(modality):
                self._retire(flip, f"its modality changed from {entry.scan.modality} to {modality}")
            elif (entry.scan, entry.content) != (self.scan, self.content):
                self._update(flip)

    def check_untouched(self) -> None:
        """After reading the scan: raise unless what was read is the content that its entries will record."""
        if stat_of(self.scan.path)[1] != self.content.stamp:
            raise ScanError(f"{self.scan.path} changed while it was being read. Run the command again.")

    def store(self, views: Mapping[str, tuple[Geometry, torch.Tensor, torch.Tensor]], frozen: bool = False) -> None:
        """Write the geometry, μ and σ of the missing views."""
        # The first is replaced in one step and the others go beforehand, so old and new never stand side by side.
        for file in self._stale[1:]:
            file.unlink(missing_ok=True)
        for flip in sorted(views, key=lambda flip: self.cache.file_of(self.scan.path, flip) not in self._stale[:1]):
            geometry, mu, sigma = views[flip]
            entry = Entry(self.scan, self.content, flip, geometry, list(mu.shape), Moments.of(mu, sigma), frozen)
            self.cache.write(entry, mu, sigma)
            self._stale.clear()

    def abandon(self) -> None:
        """The scan couldn't be encoded again. Latents of what it no longer holds must not be trained on."""
        for file in self._stale:
            file.unlink(missing_ok=True)

    def _read_entries(self, source: Path, flips: Iterable[str]) -> dict[str, Entry]:
        entries = {}
        for flip in sorted(flips):
            try:
                entries[flip] = self.cache.read(self.cache.file_of(source, flip))[0]
            except FileNotFoundError:
                self.missing[flip] = "new"
            except DamageError:
                self.missing[flip] = "its entry was damaged"
        return entries

    def _retire(self, flip: str, reason: str) -> None:
        self.missing[flip] = reason
        self._stale.append(self.cache.file_of(self.scan.path, flip))

    def _update(self, flip: str) -> None:
        entry, mu, sigma = self.cache.read(self.cache.file_of(self.scan.path, flip))
        if entry.content.sha256 == self.content.sha256:  # Or another writer has just stored something newer.
            self.cache.write(replace(entry, scan=self.scan, content=self.content), mu, sigma)
        names = ("path", "modality", "sections", "fields")
        self.updated |= {name for name in names if getattr(entry.scan, name) != getattr(self.scan, name)}


def _merged(scan: Scan, before: Scan | None) -> Scan:
    """Naming a scan again by itself, or by its folder, takes away neither its datalist's fields nor its root."""
    if before and before.path == scan.path:
        scan = replace(scan, root=common_root([scan, before]))
    if before and before.datalist and not scan.datalist:
        scan = replace(before, path=scan.path, root=scan.root, modality=scan.modality)
    return scan
