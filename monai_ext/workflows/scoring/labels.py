"""Whether samples have the intensities under each label that real scans have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class LabelScore:
    """
    One label's intensities in both sets. Each scan that has the label gives one value: its median under the label.

    Attributes:
        median: the median of the samples' values.
        real_range: the least and the greatest of the real scans' values, or None if none of them has the label.
        samples: how many samples have the label.
        samples_within: how many of their values lie within the real range.
        real: how many real scans have the label.
    """

    median: float
    real_range: list[float] | None
    samples: int
    samples_within: int
    real: int

    @property
    def is_outside(self) -> bool:
        """Whether real scans have the label, and the samples' median lies outside their range."""
        return self.real_range is not None and not self.real_range[0] <= self.median <= self.real_range[1]


def median_by_label(image: Tensor, labels: np.ndarray, intensity_range: tuple[float, float]) -> dict[int, float]:
    """Return the median of a scaled image under each label but 0, in units in which 0 and 1 are `intensity_range`."""
    labelled = labels != 0
    order = labels[labelled].argsort(kind="stable")
    values = image.numpy()[labelled][order]
    present, starts = np.unique(labels[labelled][order], return_index=True)
    low, high = intensity_range
    groups = zip(present.tolist(), np.split(values, starts)[1:], strict=True)
    return {label: round(low + (high - low) * float(np.median(group)), 2) for label, group in groups}


def compare_labels(
    samples: Sequence[Mapping[int, float]], real: Sequence[Mapping[int, float]]
) -> dict[int, LabelScore]:
    """Score each label of the samples, from each scan's medians by label."""
    scores = {}
    for label in sorted({label for medians in samples for label in medians}):
        drawn = [medians[label] for medians in samples if label in medians]
        known = [medians[label] for medians in real if label in medians]
        real_range = [min(known), max(known)] if known else None
        within = sum(real_range[0] <= value <= real_range[1] for value in drawn) if real_range else 0
        scores[label] = LabelScore(median(drawn), real_range, len(drawn), within, len(known))
    return scores
