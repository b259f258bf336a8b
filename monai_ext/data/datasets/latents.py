"""Latents for training a diffusion model: from a cache, or encoded on the fly."""

from __future__ import annotations

import logging
import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from monai.data import Dataset
from monai.transforms import apply_transform

from monai_ext.data.cache.entry import Entry, Moments, scale_factor_of
from monai_ext.data.cache.store import LatentCache
from monai_ext.data.errors import CacheError, ScanError
from monai_ext.data.io.datalist import held_out_section, section_name
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.io.label_lists import ListedLabelMap
from monai_ext.data.io.stray_labels import without_label_maps
from monai_ext.data.scan import HELD_OUT, Scan, common_root
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing, flip_view, parse_flips
from monai_ext.utils.arguments import integer
from monai_ext.utils.fields import blank_like, is_blank

logger = logging.getLogger(__name__)

_GEOMETRY_FIELDS = {
    "spacing": torch.float32,
    "affine": torch.float64,
    "extent": torch.int64,
    "padded_size": torch.int64,
    "original_size": torch.int64,
    "original_affine": torch.float64,
}
OWN_FIELDS = {"image", *_GEOMETRY_FIELDS, "modality", "id", "source", "sources", "dataset_dir", "flip", "imported"}


class _View(NamedTuple):
    """The little that is kept of an item between reads. There may be a million, and each worker has a copy."""

    source: str
    flip: str
    sections: tuple[str, ...]
    fields: tuple[str, ...]
    contrasts: int

    @classmethod
    def of(cls, scan: Scan, flip: str) -> _View:
        fields = tuple(name for name, value in datalist_fields(scan).items() if not is_blank(value))
        return cls(str(scan.path), flip, scan.sections, fields, len(scan.checked_modalities()))


class _Columns:
    """The datalist fields of a dataset. A batch needs the same keys in all items, so blanks stand for missing ones."""

    def __init__(self) -> None:
        self._examples: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()
        self._scans = 0

    def add(self, scan: Scan) -> None:
        self._scans += 1
        for name, value in datalist_fields(scan).items():
            if is_blank(self._examples.get(name)):
                self._examples[name] = value
            self._counts[name] += not is_blank(value)

    def fill(self, item: dict[str, Any]) -> None:
        for name, example in self._examples.items():
            value = item.get(name)
            if value is None or (is_blank(value) and type(value) is not type(example)):
                item[name] = blank_like(example)
            elif type(value) is int and self._counts[name] < self._scans:
                item[name] = float(value)  # An integer before a NaN would be collated as float32, and lose digits.


class _Latents(Dataset):
    """Makes the items, so that their fields can't depend on where the latents come from."""

    def __init__(
        self,
        views: Sequence[_View],
        columns: _Columns,
        root: str | os.PathLike,
        sample: bool,
        scale: bool | float,
        section: str | None,
        transform: Callable | None,
    ) -> None:
        if not isinstance(scale, bool) and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise ValueError(f"scale must be True, False or a positive scale factor, but it is {scale!r}.")
        self.sections = sorted({name for view in views for name in view.sections})
        section = section and section_name(section)
        if section and section not in self.sections:
            raise ValueError(f"No scan is in the section {section!r}. The sections are: {', '.join(self.sections)}.")
        chosen = [index for index, view in enumerate(views) if not section or section in view.sections]
        if section == "training":  # An old cache may have a scan on both sides, or even all of them.
            chosen = [index for index in chosen if HELD_OUT.isdisjoint(views[index].sections)] or chosen
        super().__init__(chosen, transform)
        self.sample = sample
        self.contrasts = [views[view].contrasts for view in self.data]
        self._scale = scale
        self._views = views
        self._columns = columns
        self._root = root

    @abstractmethod
    def _latent(self, view: int) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
        """Return the description, μ and σ of one of the views. The tensors are the caller's to change."""

    @abstractmethod
    def _moments(self) -> Iterable[Moments]:
        """Return the statistics of the latents of all views and all sections."""

    @cached_property
    def scale_factor(self) -> float:
        """What every latent is multiplied by. It is the same for all sections."""
        if isinstance(self._scale, bool):
            return scale_factor_of(self._moments()) if self._scale else 1.0
        return float(self._scale)

    def require(self, *fields: str) -> None:
        """Raise `ValueError` now, rather than at some step of training, unless every item has these fields."""
        views = [self._views[view] for view in self.data]
        for field in sorted(set(fields) - OWN_FIELDS):
            lacking = [view.source for view in views if field not in view.fields]
            if lacking:
                raise ValueError(
                    f"The field {field!r} is needed, but {len(lacking)} of {len(views)} items lack it, such as "
                    f"{lacking[0]}. Add it to the datalist; `monai-ext encode` then updates a cache without encoding."
                )

    def _transform(self, index: int) -> Any:
        view = self.data[index]
        source, flip = self._views[view][:2]
        description, latent, sigma = self._latent(view)
        if self.sample:
            # torch's own generator is the one that data loaders seed anew for every worker and epoch.
            latent.addcmul_(sigma, torch.randn(latent.shape))
        item = {
            "image": latent.mul_(self.scale_factor),
            "id": Path(source).relative_to(self._root).as_posix() + (f":flip-{flip}" if flip else ""),
            "flip": flip,
            **description,
        }
        self._columns.fill(item)
        return apply_transform(self.transform, item) if self.transform else item


class LatentDataset(_Latents):
    """
    The latents of a cache, as dictionaries. ``item["image"]`` is ``(μ + σ·ε) · scale_factor``, ``[C, X, Y, Z]``.

    If a scan's contrasts were encoded one by one, their latents follow one another along the channels.

    Args:
        cache_dir: the cache.
        sample: draw a fresh ε on every read, from torch's generator. Otherwise ε is 0.
        scale: true for 1 / std over the whole cache, false for 1, or the scale factor itself.
        section: only the scans in this section of the datalist, such as ``"training"`` or ``"validation"``.
        transform: applied to each item.

    Attributes:
        cache: the `LatentCache`.
        sections: the names of all sections in the cache.
        shapes: the spatial shape of each item's latent.
        contrasts: the number of contrasts of each item's scan.

    Example:
        >>> from monai_ext.data import LatentDataset
        >>> dataset = LatentDataset("cache", section="training")
        >>> latent = dataset[0]["image"]
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike | LatentCache,
        sample: bool = True,
        scale: bool | float = True,
        section: str | None = None,
        transform: Callable | None = None,
    ) -> None:
        self.cache = cache_dir if isinstance(cache_dir, LatentCache) else LatentCache(cache_dir)
        rows = []
        roots = set()
        columns = _Columns()
        not_held_out = []
        for file in self.cache.files():
            entry = self.cache.header(file)
            if not entry.scan.sections:  # It was taken off its datalist.
                continue
            rows.append(
                (_View.of(entry.scan, entry.flip), str(file), tuple(entry.shape[1:]), entry.frozen, entry.moments)
            )
            roots.add(entry.scan.root)
            columns.add(entry.scan)
            if entry.scan.sections == ("training",) and held_out_section(entry.scan.fields):
                not_held_out.append(entry.scan.path)
        if not_held_out and section and section_name(section) == "training":
            logger.warning(
                "%d latents are cached for training, although their `split` or `section` holds them out, such as that "
                "of %s. To obey that field, run `monai-ext encode` again, which encodes nothing anew.",
                len(not_held_out),
                not_held_out[0],
            )
        if not rows:
            raise CacheError(f"The cache {self.cache.folder} is empty. Fill it with `monai-ext encode`.")
        views, self._files, shapes, frozen, self._all_moments = zip(*sorted(rows), strict=True)
        super().__init__(views, columns, os.path.commonpath(list(roots)), sample, scale, section, transform)
        self.shapes = [shapes[view] for view in self.data]
        self._shared_fields = {"imported": False} if any(frozen) else {}
        count = sum(frozen[view] for view in self.data)
        if sample and count:
            logger.warning("%d latents in %s are imported samples, whose noise is frozen.", count, self.cache.folder)

    def descriptions(self, indices: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """
        Return one item for each scan, without its latent. Only headers are read, and `transform` isn't applied.

        Args:
            indices: the items whose scans are wanted; by default all.
        """
        views = self.data if indices is None else [self.data[index] for index in indices]
        files = {self._views[view].source: self._files[view] for view in reversed(views)}
        return [describe_entry(self.cache.header(Path(files[source]))) for source in sorted(files)]

    def _latent(self, view: int) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
        entry, mu, sigma = self.cache.read(Path(self._files[view]))
        return self._shared_fields | describe_entry(entry), mu, sigma

    def _moments(self) -> Iterable[Moments]:
        return self._all_moments


class OnTheFlyDataset(_Latents):
    """
    The items that `LatentDataset` would give after encoding these inputs, but encoded on every read.

    Args:
        inputs: files, folders and datalists.
        encode: from images ``[1, C, X, Y, Z]`` to μ and σ, such as ``functools.partial(runtime.encode, vae)``.
        modality: for every scan whose datalist entry names none.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
        preprocessing: by default ``Preprocessing()``.
        flips: further views of each scan, such as ``["x"]``.
        downsampling: how many times smaller a latent is than its image, along each axis.
        sample: draw a fresh ε on every read, from torch's generator. Otherwise ε is 0.
        scale: true for 1 / std over all latents, which encodes every scan once now; false for 1; or the factor itself.
        section: only the scans in this section of the datalist, such as ``"training"`` or ``"validation"``.
        transform: applied to each item.
        in_channels: how many contrasts `encode` takes together. With 1, it gets each contrast alone. By default, the
            number of the autoencoder that `encode` is a method or a partial function of, or else 1.

    Example:
        >>> from monai_ext.data import OnTheFlyDataset
        >>> from monai_ext.networks import AutoencoderKlMaisi
        >>> vae = AutoencoderKlMaisi.from_pretrained("maisi-v1")
        >>> dataset = OnTheFlyDataset("scans", vae.encode, modality="ct", scale=False)
        >>> latent = dataset[0]["image"]
    """

    def __init__(
        self,
        inputs: Inputs,
        encode: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        *,
        modality: str | None = None,
        dataset_dir: str | os.PathLike | None = None,
        preprocessing: Preprocessing | None = None,
        flips: Sequence[str] = (),
        downsampling: int = 4,
        sample: bool = True,
        scale: bool | float = True,
        section: str | None = None,
        transform: Callable | None = None,
        in_channels: int | None = None,
    ) -> None:
        scans = without_label_maps(find_scans(inputs, modality, dataset_dir))
        self._scans = {str(scan.path): scan for scan in scans}
        views = [_View.of(scan, flip) for scan in scans for flip in parse_flips(flips)]
        columns = _Columns()
        for scan in scans:
            columns.add(scan)
        super().__init__(views, columns, common_root(scans), sample, scale, section, transform)
        self._encode = encode
        self._in_channels = integer("in_channels", _in_channels_of(encode) if in_channels is None else in_channels)
        self._preprocessing = preprocessing or Preprocessing()
        for scan in scans:
            check_contrasts(scan, self._in_channels)
        sizes = [self._preprocessing.padded_size(self._scans[self._views[view].source]) for view in self.data]
        self.shapes = [tuple(length // downsampling for length in size) for size in sizes]
        _ = self.scale_factor  # Once, rather than in every worker of every epoch.

    def _latent(self, view: int) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
        scan = self._scans[self._views[view].source]
        image, geometry = flip_view(*self._preprocessing(scan), self._views[view].flip)
        with torch.no_grad():
            latents = [self._encode(contrasts[None]) for contrasts in image.split(self._in_channels)]
        mu, sigma = (torch.cat(parts, dim=1)[0].float().cpu() for parts in zip(*latents, strict=True))
        if not (mu.isfinite().all() and sigma.isfinite().all()):
            raise ScanError(f"{scan.path} has NaN or infinite values in its latent. Check the weights and precision.")
        return _describe(scan, geometry), mu, sigma

    def _moments(self) -> Iterable[Moments]:
        return (Moments.of(*self._latent(view)[1:]) for view in range(len(self._views)))


def describe_entry(entry: Entry) -> dict[str, Any]:
    """Return the fields of an item that come from the header of a cache's entry."""
    description = _describe(entry.scan, entry.geometry) | {"spacing": torch.tensor(entry.spacing)}
    return description | {"imported": True} if entry.frozen else description


def _describe(scan: Scan, geometry: Geometry) -> dict[str, Any]:
    description = {
        **{name: torch.tensor(getattr(geometry, name), dtype=dtype) for name, dtype in _GEOMETRY_FIELDS.items()},
        "modality": scan.checked_modality(),
        "source": str(scan.path),
        "dataset_dir": str(scan.dataset_dir or ""),
        **deepcopy(datalist_fields(scan)),
    }
    contrasts = len(scan.checked_modalities())
    if contrasts > 1:
        description["sources"] = [str(path) for path in scan.paths] * (contrasts // len(scan.paths))
    return description


def check_contrasts(scan: Scan, in_channels: int) -> None:
    """Refuse a scan that an autoencoder with this many input channels can take neither whole nor by contrast."""
    count = len(scan.checked_modalities())
    if in_channels not in (1, count):
        raise ScanError(
            f"{scan.path} is listed with {count} contrast{'s' * (count > 1)}, but the autoencoder takes {in_channels} "
            f"together. Give each scan {in_channels} files, or one 4D file with {in_channels} modalities."
        )


def _in_channels_of(encode: Callable) -> int:
    owners = [getattr(encode, "__self__", None), *getattr(encode, "args", ())]
    configs = [getattr(owner, "config", {}) for owner in owners if isinstance(owner, torch.nn.Module)]
    return configs[0].get("in_channels", 1) if configs else 1


def datalist_fields(entry: Scan | ListedLabelMap) -> dict[str, Any]:
    """Return the fields of a datalist's entry, under the names that they have in items and as conditions."""
    return {f"datalist_{key}" if key in OWN_FIELDS else key: value for key, value in entry.fields.items()}
