"""The scores as the content of `score.json`, and as the rows of `score.csv`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from monai_ext.data.scan import Scan
from monai_ext.workflows.scoring.comparison import Comparison
from monai_ext.workflows.scoring.distributions import METRICS
from monai_ext.workflows.scoring.inputs import kept_real_voxels, modalities_of
from monai_ext.workflows.scoring.realism import Figures, Realism
from monai_ext.workflows.scoring.segmenter import DICE_KEYS, Use


def as_document(comparisons: Sequence[Comparison], listed: Sequence[Scan]) -> dict[str, Any]:
    """Return each modality's scores, and above them their means and all copies. `listed` has every sample's scan."""
    realisms = [comparison.realism for comparison in comparisons]
    checked = Counter(sample.scan.path for comparison in comparisons for sample in comparison.samples)
    missed = [scan for scan in listed if checked[scan.path] < max(len(modalities_of([scan])), 1)]
    copies = {path for comparison in comparisons for path in comparison.paths_found(True)}
    copies |= {str(scan.path) for scan in missed if kept_real_voxels(scan)}
    unknown = {path for comparison in comparisons for path in comparison.paths_found(None)}
    return {
        "dice": _mean_dice(comparisons),
        **_means([each.figures if each else None for each in realisms]),
        "baseline": _means([each.baseline if each else None for each in realisms]),
        "too_few_scans": not all(each and each.grade for each in realisms),
        "copies": sorted(copies),
        "not_checked": sorted((unknown | {str(scan.path) for scan in missed}) - copies),
        "modalities": {comparison.modality: _modality_document(comparison) for comparison in comparisons},
    }


def as_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return a row for each sample."""
    rows = []
    for sample in comparison.samples:
        finding = comparison.search.findings[sample]
        medians = {label: value for label, value in sample.medians.items() if label in comparison.labels}
        row = {
            "sample": sample.path,
            "modality": comparison.modality,
            "nearest_real": finding.real.path,
            "flip": finding.match.flip_name,
            "test": finding.test,
            "distance": finding.match.distance,
            "threshold": finding.threshold,
            "copy": "not checked" if finding.is_copy is None else finding.is_copy,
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
    realism = comparison.realism
    return {
        "dice": _mean_dice([comparison]),
        "dice_held_out": comparison.use.held_out if isinstance(comparison.use, Use) else None,
        **(_realism_document(realism) if realism else _means([None])),
        "difference": realism.grade if realism else None,
        "too_few_scans": not (realism and realism.grade),
        "copy_threshold": comparison.search.thresholds["fingerprint"],
        "aligned_copy_threshold": comparison.search.thresholds["aligned"],
        "fixed_thresholds": comparison.search.measured_thresholds is None,
        "copies": comparison.paths_found(True),
        "labels": {str(label): asdict(score) for label, score in comparison.labels.items()},
    }


def _realism_document(realism: Realism) -> dict[str, Any]:
    baseline = realism.baseline
    return {
        **realism.figures.values,
        "scans": list(realism.figures.scans),
        "baseline": {
            **_means([baseline]),
            "scans": list(baseline.scans) if baseline else None,
            "held_out": realism.has_held_out,
        },
        "kid_of_blurred": realism.blurred.values["kid"] if realism.blurred else None,
        "fid_at_equal_size": realism.fid_at_equal_size,
    }
