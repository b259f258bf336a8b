"""Bringing the entries of one scan up to date."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from monai_ext.data.cache.datalists import Datalists, listings_of
from monai_ext.data.cache.entry import Entry, Moments
from monai_ext.data.cache.migration import is_outdated
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.errors import DamageError, ScanError, naming
from monai_ext.data.io.files import Content, parts_of, stat_of
from monai_ext.data.io.stray_labels import is_label_map
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import HELD_OUT, Scan, common_root, joined_sections
from monai_ext.data.transforms.geometry import READER_VERSION, Geometry

logger = logging.getLogger(__name__)


class EntryUpdate:
    """
    Compares a scan with its entries, and stores the ones that have to be made again.

    Making one finds the entries whose source has changed. `compare` finds the rest of what is missing, and `store`
    writes it. If anything fails in between, `discard_stale` must be called, as `discarding_on_failure` does.

    Args:
        cache: where the entries are.
        scan: as it is listed now.
        flips: the views that it should have.

    Attributes:
        missing: the views that have to be encoded, each with the reason.
        updated: what `compare` corrected in the others.
    """

    def __init__(self, cache: WritableCache, scan: Scan, flips: Iterable[str]) -> None:
        self.cache = cache
        self.scan = scan
        self.missing: dict[str, str] = {}
        self.updated: set[str] = set()
        self._stale: list[Path] = []
        self._valid = self._read_entries(flips)
        self._before = next(iter(self._valid.values()), None)
        with self.discarding_on_failure(), naming(scan.path):
            self.content = self._read_content()
        for flip, entry in list(self._valid.items()):
            if entry.content.sha256 != self.content.sha256:
                same_number = len(entry.scan.paths) == len(scan.paths)
                self._mark_stale(flip, "its content changed" if same_number else "its contrasts changed")

    def compare(self, scan: Scan, datalists: Datalists) -> None:
        """Compare the remaining entries with the scan's listing. Valid ones get its new path and fields at once."""
        scan = replace(scan, modality=scan.checked_modality())
        self.scan = _merged(scan, self._before.scan, datalists) if self._before else scan
        outdated = cache(self._is_outdated)
        for flip, entry in list(self._valid.items()):
            is_old = entry.geometry.reader_version != READER_VERSION
            if len(entry.scan.checked_modalities()) != len(scan.checked_modalities()):
                # The same bytes hold as many contrasts as before. Reading will refuse the scan, and the entry is right.
                del self._valid[flip]
                self.missing[flip] = "it is listed with another number of modalities"
            elif any(map(_changes_rule, entry.scan.checked_modalities(), scan.checked_modalities())):
                self._mark_stale(flip, f"its modality changed from {entry.scan.modality} to {scan.modality}")
            elif outdated():
                self._mark_stale(flip, "an earlier release misread it")
            elif entry.scan != self.scan or entry.content != self.content or is_old:
                self._rewrite_header(flip)

    def passes_over(self) -> bool:
        """Return whether the scan is a label map, and if so, remove its entries. One of this release vouches for it."""
        versions = [entry.geometry.reader_version for entry in self._valid.values()]
        if READER_VERSION in versions or not is_label_map(self.scan):
            return False
        for flip in [*self._valid, *self.missing]:
            self._file(flip).unlink(missing_ok=True)
        return True

    def check_unmodified(self) -> None:
        """After reading the scan: raise unless what was read is the content that its entries will record."""
        if stat_of(self.scan.paths)[1] != self.content.stamp:
            for flip in list(self._valid):
                self._mark_stale(flip, "its content changed")
            raise ScanError(f"{self.scan.path} changed while it was being read. Run the command again.")

    def store(self, views: Mapping[str, tuple[Geometry, torch.Tensor, torch.Tensor]], frozen: bool = False) -> None:
        """Write the geometry, μ and σ of the missing views."""
        # The first is replaced in one step and the others go beforehand, so old and new never stand side by side.
        for file in self._stale[1:]:
            file.unlink(missing_ok=True)
        for flip in sorted(views, key=lambda flip: self._file(flip) not in self._stale[:1]):
            geometry, mu, sigma = views[flip]
            entry = Entry(self.scan, self.content, flip, geometry, list(mu.shape), Moments.of(mu, sigma), frozen)
            self.cache.write(entry, mu, sigma)
            self._stale.clear()

    def discard_stale(self) -> None:
        """Remove the entries of what the scan no longer holds, after it couldn't be encoded again."""
        for file in self._stale:
            file.unlink(missing_ok=True)

    @contextmanager
    def discarding_on_failure(self) -> Iterator[None]:
        """Call `discard_stale` if the body raises."""
        try:
            yield
        except Exception:
            self.discard_stale()
            raise

    def _is_outdated(self) -> bool:
        oldest = min(self._valid.values(), key=lambda entry: entry.geometry.reader_version)
        return is_outdated(replace(oldest, scan=self.scan), self.cache.settings)

    def _file(self, flip: str) -> Path:
        return self.cache.file_of(self.scan.path, flip)

    def _read_entries(self, flips: Iterable[str]) -> dict[str, Entry]:
        entries = {}
        for flip in sorted(flips):
            try:
                entries[flip] = self.cache.read(self._file(flip))[0]
            except FileNotFoundError:
                self.missing[flip] = "new"
            except DamageError:
                self.missing[flip] = "new" if self.cache.replaces else "its entry was damaged"
        return entries

    def _read_content(self) -> Content:
        """A scan that is absent keeps its entries, since its disk may only be unmounted."""
        paths = self.scan.paths
        before = self._before
        known = before.content if before and before.scan.paths == paths else None
        try:
            content = Content.of(paths, known)
        except FileNotFoundError:
            raise
        except Exception:
            # Its bytes can't be compared, so its sizes and times decide.
            stamps = (stat_of(paths)[1], _stamp_of_format_1(paths[0]))
            for flip in [flip for flip, entry in self._valid.items() if entry.content.stamp not in stamps]:
                self._mark_stale(flip, "its files were written to")
            raise
        empty = [] if content is known else [path for path in paths if not parts_of(path)]
        if empty:
            raise ScanError(f"{empty[0]} is a folder without DICOM files.")
        return content

    def _mark_stale(self, flip: str, reason: str) -> None:
        del self._valid[flip]
        self.missing[flip] = reason
        self._stale.append(self._file(flip))

    def _rewrite_header(self, flip: str) -> None:
        entry, mu, sigma = self.cache.read(self._file(flip))
        if entry.content.sha256 == self.content.sha256:  # Or another writer has just stored something newer.
            geometry = replace(entry.geometry, reader_version=READER_VERSION)
            self.cache.write(replace(entry, scan=self.scan, content=self.content, geometry=geometry), mu, sigma)
        names = {"path": "paths", "modality": "modality", "sections": "sections", "fields": "fields"}
        self.updated |= {word for word, name in names.items() if getattr(entry.scan, name) != getattr(self.scan, name)}


def _changes_rule(before: str, now: str) -> bool:
    """Return whether a contrast is scaled by another rule, or must now be in Hounsfield units."""
    return is_ct(before) != is_ct(now) or (before == "cbct" and now != "cbct")


def _merged(scan: Scan, before: Scan, datalists: Datalists) -> Scan:
    """
    Return a scan as it is listed now, with what its entry knew besides.

    Naming it again by itself or by its folder takes away neither its datalist's fields nor its root. It stays in each
    earlier datalist that hasn't dropped it, and held out if one of those says so.
    """
    stayed = before.path == scan.path
    if stayed:
        scan = replace(scan, root=common_root([scan, before]))
    # A datalist that can't be read is assumed to list the scan still, unless the scan has moved away from it.
    keeping = (True, None) if stayed else (True,)
    now = listings_of(scan)
    earlier = [each for each in listings_of(before) if each not in now and datalists.lists(each, scan) in keeping]
    # A folder's layout gives a section and a label too. That counts unless a datalist has said more.
    if before.dataset_dir and not scan.datalist and (before.datalist or not scan.dataset_dir):
        datalist = before.datalist if (before.datalist, before.dataset_dir) in earlier else None
        scan = replace(scan, fields=before.fields, datalist=datalist, dataset_dir=before.dataset_dir)
    if not now and (stayed or before.datalist) and before.sections and scan.sections == ("training",):
        scan = replace(scan, sections=joined_sections(before.sections))
    for listing in earlier:
        held_out = HELD_OUT.intersection(datalists.sections(listing, scan))
        if held_out and "training" in scan.sections:
            logger.warning("%s stays held out, for as long as %s holds it out.", scan.path, listing[0])
            scan = replace(scan, sections=joined_sections([*scan.sections, *held_out]))
    return replace(scan, other_datalists=tuple(sorted({*now, *earlier} - {(scan.datalist, scan.dataset_dir)})))


def _stamp_of_format_1(path: Path) -> str:
    """Return the stamp that entries of format version 1 hold, which left the inodes out."""
    times = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, parts_of(path))]
    return hashlib.sha256(repr(times).encode()).hexdigest()[:16]
