"""A folder of latents."""

from __future__ import annotations

import hashlib
import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from monai_ext.data.cache.entry import CacheSettings, Entry, scale_factor_of
from monai_ext.data.cache.format import dump_entry, dump_settings, load_entry, load_header, load_settings
from monai_ext.data.errors import CacheError, DamageError, ScanError
from monai_ext.data.io.files import split_suffix
from monai_ext.utils.files import PARTIAL, create_atomically, leftovers, write_atomically

SETTINGS_FILE = "cache.json"

_ENTRIES = "entries"
_SUFFIX = ".safetensors"
# Keeps the threads of one process from emptying a cache at the same time. Processes need no lock: see `_discard`.
_REPLACING = threading.Lock()


class LatentCache:
    """
    A folder of latents that were all made with one set of weights and settings. Reading writes nothing, and needs
    neither the sources nor the autoencoder.

    Args:
        folder: what `monai-ext encode` was given as its cache.

    Attributes:
        settings: ``weights`` (their identity), ``preprocessing``, ``precision`` and ``window``.

    Example:
        >>> from monai_ext.data import LatentCache
        >>> cache = LatentCache("cache")
        >>> entry, mu, sigma = cache.read(cache.files()[0])
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not (self.folder / SETTINGS_FILE).is_file():
            if _entry_files(self.folder):
                raise DamageError(f"{self.folder} has lost its {SETTINGS_FILE}. Run `monai-ext encode` to repair it.")
            raise CacheError(f"{self.folder} is not a latent cache. Make one with `monai-ext encode`.")
        self.settings = load_settings(self.folder / SETTINGS_FILE)

    def __len__(self) -> int:
        return len(self.files())

    def files(self) -> list[Path]:
        """Return the file of every entry."""
        return _entry_files(self.folder)

    def entries(self) -> dict[Path, Entry]:
        """
        Return every entry by its file, in the order of their sources.

        Only headers are read; a damaged one raises.
        """
        entries, damaged = read_headers(self)
        if damaged:
            raise next(iter(damaged.values()))
        return entries

    def header(self, file: Path) -> Entry:
        """Return what one of `files` says about its latent."""
        entry, settings = load_header(file)
        self._check_belongs(file, entry, settings)
        return entry

    def read(self, file: Path) -> tuple[Entry, torch.Tensor, torch.Tensor]:
        """Return the entry in one of `files`, with its unscaled μ and σ, ``[C, X, Y, Z]``. All of it is checked."""
        entry, settings, mu, sigma = load_entry(file)
        self._check_belongs(file, entry, settings)
        return entry, mu, sigma

    @property
    def scale_factor(self) -> float:
        """1 / std of μ + σ·ε over all entries whose scans are still listed."""
        return scale_factor_of(entry.moments for entry in self.entries().values() if entry.scan.sections)

    def _check_belongs(self, file: Path, entry: Entry, settings: CacheSettings) -> None:
        if settings != self.settings and not (
            entry.is_from_nvidia and settings.agree_on_nvidias_latents(self.settings)
        ):
            raise DamageError(
                f"{file} doesn't belong in this cache: it was made with "
                f"{'; '.join(settings.differences(self.settings))}. Run `monai-ext encode` again to repair it."
            )


class WritableCache(LatentCache):
    """
    A cache being filled. Any number of processes may write at once, and none locks the others out.

    Attributes:
        replaces: the settings of the latents that the first `write` will discard, if it will.
    """

    replaces: CacheSettings | None = None

    @classmethod
    def claim(cls, folder: str | os.PathLike, settings: CacheSettings, replace: bool = False) -> WritableCache:
        """Open or make a cache for these settings. One with others is refused, unless `replace` is set."""
        folder = Path(folder).expanduser().absolute()
        file = folder / SETTINGS_FILE
        try:
            present = load_settings(file)
        except (FileNotFoundError, DamageError) as error:
            if isinstance(error, DamageError) and not (folder / _ENTRIES).is_dir():
                raise CacheError(f"{file} isn't that of a latent cache. Use another folder, or delete it.") from None
            write = write_atomically if isinstance(error, DamageError) else create_atomically
            write(file, dump_settings(stored_settings(folder) or settings))
            present = load_settings(file)
        # A cache stays empty if its first run fails. The next may follow the advice, such as to give --spacing.
        is_empty = present.weights == settings.weights and not _entry_files(folder)
        # NVIDIA's files don't say whether they were made in windows, so the first scan that is encoded here decides.
        if present != settings and (is_empty or (present.agree_on_nvidias_latents(settings) and _is_imported(folder))):
            write_atomically(file, dump_settings(settings))
            present = settings
        if present != settings and not replace:
            advice = "Use another folder, or --replace to discard its latents."
            if _is_imported(folder):
                advice = (
                    "Its latents were imported. To add to them, give their weights with --grid maisi --window maisi "
                    "and no other setting. Otherwise use another folder."
                )
            raise CacheError(f"The cache {folder} was made with {'; '.join(present.differences(settings))}. {advice}")
        cache = cls(folder)
        cache.settings = settings
        cache.replaces = present if present != settings else None
        return cache

    def file_of(self, source: Path, flip: str = "") -> Path:
        """Return where a view of a scan goes. A path has only this one place, so no scan can be listed twice."""
        name = re.sub(r"[^A-Za-z0-9_-]", "_", split_suffix(source.name)[0])[:64]
        key = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
        return self.folder / _ENTRIES / f"{name}-{key}{'.' if flip else ''}{flip}{_SUFFIX}"

    def views(self) -> dict[Path, dict[str, Path]]:
        """
        Return the files that aren't about to be discarded, by `file_of` their source and then by flip.

        None is read.
        """
        views: dict[Path, dict[str, Path]] = {}
        for file in () if self.replaces else self.files():
            key, _, flip = file.stem.partition(".")
            if set(flip) <= set("xyz"):
                views.setdefault(file.with_name(key + _SUFFIX), {})[flip] = file
        return views

    def write(self, entry: Entry, mu: torch.Tensor, sigma: torch.Tensor) -> None:
        """Add an entry, or replace that of the same view."""
        if not (mu.isfinite().all() and sigma.isfinite().all()):
            raise ScanError(
                f"{entry.scan.path} has NaN or infinite values in its latent, so it isn't stored. "
                "Check the weights, and use --precision float32."
            )
        with _REPLACING:
            present = load_settings(self.folder / SETTINGS_FILE)
            if present == self.replaces:
                for file in self.files():
                    self._discard(file)
                write_atomically(self.folder / SETTINGS_FILE, dump_settings(self.settings))
            elif present != self.settings:
                raise CacheError(f"Another process has replaced the cache {self.folder} with one of other settings.")
        write_atomically(self.file_of(entry.scan.path, entry.flip), dump_entry(entry, self.settings, mu, sigma))

    def withdraw(self, file: Path) -> None:
        """Take an entry out of all sections, and so out of every dataset. Its latent stays."""
        with suppress(DamageError, FileNotFoundError):
            entry, mu, sigma = self.read(file)
            self.write(replace(entry, scan=replace(entry.scan, sections=())), mu, sigma)

    def leftovers(self) -> list[Path]:
        """Return the unfinished files of writers that were killed."""
        return leftovers(self.folder) + leftovers(self.folder / _ENTRIES)

    def _discard(self, file: Path) -> None:
        """Remove an old entry. Another rank may just have put a new one in its place, so look before deleting."""
        aside = file.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
        with suppress(FileNotFoundError):
            os.replace(file, aside)
            with suppress(CacheError):
                self.header(aside)
                os.replace(aside, file)
            aside.unlink()


def read_headers(cache: LatentCache) -> tuple[dict[Path, Entry], dict[Path, DamageError]]:
    """Return the entries as `LatentCache.entries` does, and apart from them each damaged file's error."""
    entries = {}
    damaged = {}
    for file in cache.files():
        try:
            entries[file] = cache.header(file)
        except DamageError as error:
            damaged[file] = error
    return dict(sorted(entries.items(), key=lambda pair: (str(pair[1].scan.path), pair[1].flip))), damaged


def stored_settings(folder: str | os.PathLike) -> CacheSettings | None:
    """
    Return the settings of the cache in a folder, from its entries if ``cache.json`` is lost.

    None if there is no cache.
    """
    folder = Path(folder).expanduser()
    with suppress(FileNotFoundError, DamageError):
        return load_settings(folder / SETTINGS_FILE)
    settings = None
    for entry, settings in _sound_headers(folder):
        if not entry.is_from_nvidia:
            return settings
    return settings


def _is_imported(folder: Path) -> bool:
    """Return whether a cache has entries, and all of them came from NVIDIA's scripts."""
    return {entry.is_from_nvidia for entry, _ in _sound_headers(folder)} == {True}


def _sound_headers(folder: Path) -> Iterator[tuple[Entry, CacheSettings]]:
    for file in _entry_files(folder):
        with suppress(DamageError):
            yield load_header(file)


def _entry_files(folder: Path) -> list[Path]:
    entries = folder / _ENTRIES
    names = os.listdir(entries) if entries.is_dir() else []
    return [entries / name for name in sorted(names) if name.endswith(_SUFFIX) and not name.startswith(".")]
