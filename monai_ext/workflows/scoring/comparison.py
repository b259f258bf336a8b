"""The three questions, answered for the samples and the real scans of one modality."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from monai_ext.workflows.scoring.distributions import compare_sets
from monai_ext.workflows.scoring.fingerprints import Match, copy_threshold, nearest
from monai_ext.workflows.scoring.labels import LabelScore, compare_labels
from monai_ext.workflows.scoring.segmenter import Use
from monai_ext.workflows.scoring.summaries import Summary, split_real

__all__: list[str] = []

#: With fewer scans than this in a set, the figures say more about the choice of scans than about the model.
ENOUGH_SCANS = 10


@dataclass(frozen=True)
class Figures:
    """
    How far apart two sets are.

    Attributes:
        values: FID, KID, precision, recall and the KID's p-value, by name.
        scans: how many scans each of the two sets has.
    """

    values: dict[str, float]
    scans: tuple[int, int]

    @classmethod
    def between(cls, first: Sequence[Summary], second: Sequence[Summary]) -> Figures:
        features = (torch.stack([summary.features for summary in summaries]) for summaries in (first, second))
        return cls(compare_sets(*features), (len(first), len(second)))


class Comparison:
    """
    The samples of one modality beside its real scans.

    Attributes:
        figures: for the samples against the real scans that aren't held out.
        baseline: for the held-out scans against those, or else for two halves of the real scans. None for one scan.
        fid_at_equal_size: the baseline's FID for equally many samples and real scans, since fewer scans raise it.
        matches: each sample's nearest real scan, held out or not.
        between_real: each real scan's distance to its nearest other one.
        threshold: the distance below which a sample is a copy.
        labels: the intensities under each label, if both sets have label maps.
        use: what the segmenters reached, or why none was trained.
    """

    def __init__(self, modality: str, samples: Sequence[Summary], real: Sequence[Summary], use: Use | str) -> None:
        self.modality = modality
        self.samples = samples
        self.real = real
        self.use = use

        training, held_out, self.has_held_out = split_real(real, every=2)
        self.figures = Figures.between(samples, training if self.has_held_out else real)
        self.baseline = Figures.between(held_out, training) if held_out else None
        self.fid_at_equal_size: dict[str, float] = {}
        if held_out:
            count = min(len(samples), len(held_out))
            for name, summaries in {"samples": samples, "real": held_out}.items():
                self.fid_at_equal_size[name] = Figures.between(_shuffled(summaries)[:count], training).values["fid"]

        fingerprints = torch.stack([summary.fingerprint for summary in real])
        self.matches = nearest([summary.fingerprint for summary in samples], fingerprints)
        neighbours = nearest(list(fingerprints), fingerprints, skip_self=True) if len(real) > 1 else []
        self.between_real = [match.distance for match in neighbours]
        self.threshold = copy_threshold(self.between_real)

        self.labels: dict[int, LabelScore] = {}
        if any(summary.medians for summary in real):
            self.labels = compare_labels([each.medians for each in samples], [each.medians for each in real])

    @property
    def has_too_few_scans(self) -> bool:
        """Whether one of the two sets is too small for a verdict."""
        return min(self.figures.scans) < ENOUGH_SCANS

    def closest_first(self) -> list[tuple[Summary, Match]]:
        """Return each sample with its match, in the order of their distances."""
        return sorted(zip(self.samples, self.matches, strict=True), key=lambda pair: pair[1].distance)

    def copies(self) -> list[tuple[Summary, Match]]:
        """Return the samples that copy a real scan, each with its match."""
        return [(sample, match) for sample, match in self.closest_first() if match.distance < self.threshold]


def _shuffled(summaries: Sequence[Summary]) -> list[Summary]:
    """Return them in a random but fixed order, because the order of names often follows the site or the patient."""
    return random.Random(0).sample(summaries, len(summaries))
