"""
What a model remembers of its data, in types that JSON can hold. It has no path and no name of a scan.

An autoencoder's record has the keys of `preprocessing_record`. A diffusion model's and a ControlNet's have more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.intensity import intensity_rules
from monai_ext.data.transforms.preprocessing import MULTIPLE, Preprocessing

Record = dict[str, Any]
#: A scan's `modality`, its `size` without padding, and its `spacing`.
Grid = dict[str, Any]

#: Spacings that differ by this share or less count as one.
SAME_SPACING = 0.01
_MOST_GRIDS = 256  # of each modality


def preprocessing_record(described: Mapping[str, Any], scans: Iterable[Scan]) -> Record:
    """How scans were prepared, from `Preprocessing.describe`. A modality's range is None if its own rule was used."""
    ranges: dict[str, Any] = {}
    given = described.get("intensity_range")
    for modalities in sorted({tuple(scan.checked_modalities()) for scan in scans}):
        rules = intensity_rules(modalities, given) if given else [None] * len(modalities)
        ranges |= zip(_numbered(modalities), rules, strict=True)
    options = {"spacing": described.get("spacing"), "grid": described.get("grid")}
    return {**options, "pad_to": described.get("pad_to", MULTIPLE), "intensity_ranges": ranges}


def as_recorded(preprocessing: Preprocessing, record: Mapping[str, Any], scans: Iterable[Scan]) -> Preprocessing:
    """The preprocessing for these scans, in which each option that wasn't given is that of a model's record."""
    if not record:
        return preprocessing
    ranges = {None} if preprocessing.is_given("intensity_range") else set(_recorded_ranges(record, scans))
    if len(ranges) > 1:
        known = "; ".join(f"{name} {each or 'by its rule'}" for name, each in record["intensity_ranges"].items())
        raise ValueError(
            f"The autoencoder was trained with intensity ranges ({known}) that don't suit all of these scans alike. "
            "Take each modality in a run of its own, or give --intensity-range."
        )
    return preprocessing.following({**record, "intensity_range": next(iter(ranges), None)})


def as_for_denoiser(preprocessing: Preprocessing, config: Mapping[str, Any]) -> Preprocessing:
    """The preprocessing in which each option that wasn't given is that of a diffusion model, if it has a record."""
    record = config.get("data")
    if not record:
        return preprocessing
    spacing = None if record.get("grid") == "maisi" else record["spacing"] or "native"
    return preprocessing.following(
        {**record, "spacing": spacing, "intensity_range": config["intensity_range"] or "native"}
    )


def _recorded_ranges(record: Mapping[str, Any], scans: Iterable[Scan]) -> Iterable[tuple[float, ...] | None]:
    """Each scan's `intensity_range`. A modality that the record lacks takes that of its kind, such as any CT's."""
    known = record["intensity_ranges"]
    by_kind = {name.partition("_")[0]: pair for name, pair in known.items()}
    for scan in scans:
        with suppress(ScanError):  # It is reported when its turn comes.
            names = scan.checked_modalities()
            usual = (known.get(name, by_kind.get(name.partition("_")[0])) for name in names)
            pairs = list(map(known.get, _numbered(names), usual))
            if all(pairs):
                yield tuple(pairs[0] if pairs.count(pairs[0]) == len(pairs) else np.ravel(pairs).tolist())
            else:
                yield from {None, *(tuple(pair) for pair in pairs if pair)}


def _numbered(modalities: Sequence[str]) -> list[str]:
    """A key for the range of each contrast. One that repeats a modality gets its place as a number."""
    return [f"{name}_{place}" if name in modalities[:place] else name for place, name in enumerate(modalities)]


def grids_record(grids: Sequence[Grid]) -> Record:
    """Some of the scans' grids, by size and with the commonest modality first, and their spacing if they share one."""
    kept = []
    for modality, _ in Counter(sorted(grid["modality"] for grid in grids)).most_common():
        own = sorted((grid["size"], grid["spacing"]) for grid in grids if grid["modality"] == modality)
        chosen = np.linspace(0, len(own) - 1, min(len(own), _MOST_GRIDS)).round().astype(int)
        kept += [{"modality": modality, "size": own[index][0], "spacing": own[index][1]} for index in chosen]
    spacings = np.array([grid["spacing"] for grid in grids])
    is_shared = np.allclose(spacings, spacings[0], rtol=SAME_SPACING)
    return {"grids": kept, "spacing": np.median(spacings, axis=0).tolist() if is_shared else None}


def usual_grid(grids: Sequence[Grid], modality: str | None = None) -> Grid:
    """The real grid that is nearest to the median, among those of this modality or else of the commonest."""
    counts = Counter(grid["modality"] for grid in grids)
    modality = modality if modality in counts else counts.most_common(1)[0][0]  # Of equal counts, the first.
    own = [grid for grid in grids if grid["modality"] == modality]
    logarithms = np.log([[*grid["size"], *grid["spacing"]] for grid in own])
    return own[int(np.abs(logarithms - np.median(logarithms, axis=0)).sum(axis=1).argmin())]
