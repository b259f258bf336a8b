"""Telling whether a sample copies a real scan, by two tests whose thresholds come from the real scans."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from monai_ext.data.errors import ScanError
from monai_ext.ops.memory import trim_heap
from monai_ext.workflows.scoring.alignment import AlignedSearch, Thumbnails
from monai_ext.workflows.scoring.fingerprints import Match, fingerprint, nearest
from monai_ext.workflows.scoring.inputs import ENOUGH_SCANS, kept_real_voxels
from monai_ext.workflows.scoring.summaries import Summary

#: The tests, with the distances below which they find a copy if the real scans are too few to set those.
FIXED_THRESHOLDS = {"aligned": 0.3, "fingerprint": 0.1}

# Real scans that are closer than this are one scan twice, so they say nothing about how far apart patients are.
_DUPLICATE = {"aligned": 0.1, "fingerprint": 0.02}
# A threshold is this share of the distance within which a tenth of the real scans have another patient's.
_SHARE = 0.6
_MOST_MEASURED = 40


@dataclass(frozen=True)
class Finding:
    """
    What the search found for one sample.

    Attributes:
        is_copy: None if that was not checked, because too little of the sample is left to align.
        test: the test that came nearest to finding a copy, or "record" if only the sample's record shows one.
        real: the real scan that is nearest by that test.
        match: how the sample matches it.
        threshold: the distance below which that match is a copy.
    """

    is_copy: bool | None
    test: str
    real: Summary
    match: Match
    threshold: float


class CopySearch:
    """
    Keeps a little of each real scan of one kind, such as all CT, and then checks samples against them.

    Attributes:
        real: the real scans.
        findings: for each sample that was checked.
    """

    def __init__(self, lengths: Sequence[float], spacing: Sequence[float]) -> None:
        self.real: list[Summary] = []
        self.findings: dict[Summary, Finding] = {}
        self._thumbnail = Thumbnails(lengths, spacing)
        self._thumbnails: list[Tensor] = []
        self._fingerprints: list[Tensor] = []

    def add(self, real: Summary, image: Tensor) -> None:
        """Take in a real scan. All of them must come before the first sample."""
        if image.min() == image.max():
            raise ScanError("it is empty: all of it is background, or has one value.")
        self._thumbnails.append(self._thumbnail(image, real.geometry.spacing))
        self._fingerprints.append(fingerprint(image))
        self.real.append(real)

    def check(self, sample: Summary, image: Tensor) -> None:
        """Add a sample's finding."""
        matches = self._matches(self._thumbnail(image, sample.geometry.spacing), fingerprint(image))
        is_recorded = kept_real_voxels(sample.scan)
        test = min(matches, key=lambda test: matches[test].distance / self.thresholds[test])
        match = matches[test]
        is_close = match.distance < self.thresholds[test]
        is_copy = is_close or is_recorded or (False if "aligned" in matches else None)
        evidence = "record" if is_recorded and not is_close else test
        self.findings[sample] = Finding(is_copy, evidence, self.real[match.index], match, self.thresholds[test])

    def close(self) -> None:
        """Free the thumbnails, after the last sample."""
        self._thumbnails.clear()
        trim_heap()

    @cached_property
    def between_real(self) -> list[dict[str, float]]:
        """For some real scans, each test's distance to the nearest scan of another patient."""
        if len(self.real) < ENOUGH_SCANS:
            return []
        chosen = random.Random(0).sample(range(len(self.real)), min(len(self.real), _MOST_MEASURED))
        distances = []
        for index in tqdm(chosen, "Thresholds for copies", unit="scan"):
            own = [
                number for number, other in enumerate(self.real) if other.scan.patient == self.real[index].scan.patient
            ]
            matches = self._matches(self._thumbnails[index], self._fingerprints[index], skip=own)
            if "aligned" in matches:
                distances.append({test: match.distance for test, match in matches.items()})
        return distances

    @cached_property
    def measured_thresholds(self) -> dict[str, float] | None:
        """Each test's threshold by the real scans' own distances, if there are enough of those."""
        distinct = [each for each in self.between_real if all(each[test] > _DUPLICATE[test] for test in each)]
        if len(distinct) < ENOUGH_SCANS:
            return None
        return {test: _SHARE * float(np.quantile([each[test] for each in distinct], 0.1)) for test in FIXED_THRESHOLDS}

    @property
    def thresholds(self) -> dict[str, float]:
        """For each test, the distance below which a sample is a copy."""
        return self.measured_thresholds or FIXED_THRESHOLDS

    @cached_property
    def _aligned(self) -> AlignedSearch:
        return AlignedSearch(self._thumbnails)

    def _matches(self, thumbnail: Tensor, own_fingerprint: Tensor, skip: Collection[int] = ()) -> dict[str, Match]:
        if len(skip) == len(self.real):
            return {}
        trim_heap()
        aligned = self._aligned(thumbnail, skip)
        coarse = nearest(own_fingerprint, torch.stack(self._fingerprints), skip)
        return {"aligned": aligned, "fingerprint": coarse} if aligned else {"fingerprint": coarse}
