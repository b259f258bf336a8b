"""How far samples are from real scans, beside how far real scans are from each other and from blurred ones."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from monai_ext.workflows.scoring.distributions import compare_sets
from monai_ext.workflows.scoring.inputs import ENOUGH_SCANS
from monai_ext.workflows.scoring.summaries import Summary, split_real

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Figures:
    """
    How far apart two sets are.

    Attributes:
        values: those of `compare_sets`, by name.
        scans: how many scans each of the two sets has.
    """

    values: dict[str, float]
    scans: tuple[int, int]

    @classmethod
    def between(cls, first: Sequence[Summary], second: Sequence[Summary]) -> Figures:
        features = [torch.stack([summary.features for summary in summaries]) for summaries in (first, second)]
        patients = [each.scan.patient for each in first], [each.scan.patient for each in second]
        return cls(compare_sets(features[0], features[1], patients), (len(first), len(second)))


class Realism:
    """
    The figures of one modality. `blur` gives the summary that a real scan would have if it were blurred.

    Attributes:
        figures: for the samples against the real scans that aren't held out.
        baseline: for the held-out scans against those, or else for two halves of the real scans. None for one patient.
        blurred: the baseline with some of its first set blurred, if there are enough scans for a verdict.
        fid_at_equal_size: the baseline's FID for equally many samples and real scans, since fewer scans raise it.
    """

    def __init__(self, samples: Sequence[Summary], real: Sequence[Summary], blur: Callable[[Summary], Summary]) -> None:
        training, held_out, self.has_held_out = split_real(real, every=2)
        self.figures = Figures.between(samples, training if self.has_held_out else real)
        self.baseline = Figures.between(held_out, training) if held_out else None
        self.fid_at_equal_size: dict[str, float] = {}
        self.blurred = None
        if held_out:
            count = min(len(samples), len(held_out))
            for name, summaries in {"samples": samples, "real": held_out}.items():
                self.fid_at_equal_size[name] = Figures.between(_some(summaries, count), training).values["fid"]
            if min(self.figures.scans) >= ENOUGH_SCANS:
                self.blurred = Figures.between([blur(each) for each in _some(held_out, ENOUGH_SCANS)], training)

    @property
    def grade(self) -> str | None:
        """The size of the difference, if there are enough scans to tell: "none", "slight", "clear" or "large"."""
        if self.blurred is None:
            return None
        values = self.figures.values
        if values["p_value"] >= _SIGNIFICANCE:
            return "none"
        if values["kid"] < min(values["scatter"], self.blurred.values["kid"] / 2):
            return "slight"
        return "large" if values["kid"] > max(values["scatter"], self.blurred.values["kid"]) else "clear"


def _some(summaries: Sequence[Summary], count: int) -> list[Summary]:
    """Return a random but fixed choice, because the order of names often follows the site or the patient."""
    return random.Random(0).sample(summaries, len(summaries))[:count]
