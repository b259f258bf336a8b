"""The scores as the content of `score.json`, and as the rows of `score.csv`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from monai_ext.workflows.scoring.comparison import Comparison, Figures
from monai_ext.workflows.scoring.distributions import METRICS
from monai_ext.workflows.scoring.segmenter import DICE_KEYS, Use

__all__: list[str] = []


def as_document(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Return each modality's scores, and above them their means and all copies."""
    baselines = [comparison.baseline for comparison in comparisons]
    return {
        **_means([comparison.figures for comparison in comparisons]),
        "baseline": _means(baselines),
        "dice": _mean_dice(comparisons),
        "too_few_scans": any(comparison.has_too_few_scans for comparison in comparisons),
        "copies": sorted({sample.path for comparison in comparisons for sample, _ in comparison.copies()}),
        "modalities": {comparison.modality: _modality_document(comparison) for comparison in comparisons},
    }


def as_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return a row for each sample."""
    rows = []
    for sample, match in zip(comparison.samples, comparison.matches, strict=True):
        medians = {label: value for label, value in sample.medians.items() if label in comparison.labels}
        row = {
            "sample": sample.path,
            "modality": comparison.modality,
            "nearest_real": comparison.real[match.index].path,
            "flip": match.flip_name,
            "distance": match.distance,
            "threshold": comparison.threshold,
            "copy": match.distance < comparison.threshold,
        }
        rows.append(row | {f"median_label_{label}": medians.get(label) for label in comparison.labels})
    return rows


def _means(figures: Sequence[Figures | None]) -> dict[str, float | None]:
    """A mean over only some modalities couldn't be compared with one over all, so it is None if one is missing."""
    known = [each.values for each in figures if each]
    return {name: fmean(values[name] for values in known) if all(figures) else None for name in METRICS}


def _mean_dice(comparisons: Sequence[Comparison]) -> dict[str, float] | None:
    known = [comparison.use.dice for comparison in comparisons if isinstance(comparison.use, Use)]
    return {name: fmean(dice[name] for dice in known) for name in DICE_KEYS} if known else None


def _modality_document(comparison: Comparison) -> dict[str, Any]:
    baseline = comparison.baseline
    return {
        **comparison.figures.values,
        "scans": list(comparison.figures.scans),
        "baseline": {
            **_means([baseline]),
            "scans": list(baseline.scans) if baseline else None,
            "held_out": comparison.has_held_out,
        },
        "fid_at_equal_size": comparison.fid_at_equal_size,
        "too_few_scans": comparison.has_too_few_scans,
        "copy_threshold": comparison.threshold,
        "copies": sorted({sample.path for sample, _ in comparison.copies()}),
        "dice": _mean_dice([comparison]),
        "dice_held_out": comparison.use.held_out if isinstance(comparison.use, Use) else None,
        "labels": {str(label): asdict(score) for label, score in comparison.labels.items()},
    }
