"""The scores in plain words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.workflows.scoring.comparison import Comparison
from monai_ext.workflows.scoring.distributions import METRICS
from monai_ext.workflows.scoring.inputs import ENOUGH_SCANS
from monai_ext.workflows.scoring.realism import Figures

_GRADES = {
    "none": "As far as these scans can show: they differ by no more than chance",
    "slight": "Nearly: they differ by less than real scans scatter, and by far less than blurred ones do",
    "clear": "No: they differ from the real scans clearly",
    "large": "No: they differ from the real scans by more than those scatter, and by more than blurred ones do",
}
_MOST_LINES = 10
# Shares of the real scans' own Dice. On the hippocampus, another patient's masks reach about 0.7.
_FOLLOWS = 0.9
_FOLLOWS_LOOSELY = 0.8
_LEAST_DICE = 0.5
_UNLEARNT = "This was not checked: the segmenter hasn't learnt the real scans. Give it more --segmenter-steps."


def verdict(comparison: Comparison) -> str:
    """Return the answers to the four questions for one modality."""
    lines = [f"{comparison.modality}: {len(comparison.samples)} generated and {len(comparison.real)} real"]
    for answer in (_use, _masks, _realism, _copying):
        headline, *details = answer(comparison)
        lines += ["", headline, *(f"  {line}" for line in details)]
    return "\n".join(lines) + "\n"


def left_out(document: Mapping[str, Any], earlier: Sequence[Scan]) -> Iterator[str]:
    """Yield what the verdicts of `score.json`'s content don't cover."""
    if earlier:
        yield f"Renamed earlier samples ({len(earlier)}), such as {earlier[0].path}, aren't counted. Don't share them."
    unknown = document["not_checked"]
    if unknown:
        yield f"Some files ({len(unknown)}) were not checked for copies, such as {unknown[0]}. score.json lists them."
    if document["failed"]:
        yield "A copy of a real scan that couldn't be used would not be found."


def _realism(comparison: Comparison) -> Iterator[str]:
    question = "Do they look real?"
    realism = comparison.realism
    if not realism:
        yield f"{question} This was not checked: no real scan is {comparison.modality}."
        return
    values = realism.figures.values
    if realism.grade:
        yield f"{question} {_GRADES[realism.grade]} (p = {values['p_value']:.3f})."
    else:
        yield f"{question} There are too few scans to tell: each set needs at least {ENOUGH_SCANS}."
    yield f"{'':26}{'FID':>10}{'KID':>10}{'precision':>10}{'recall':>10}   scans"
    yield _row("samples against real", realism.figures)
    if realism.baseline:
        yield _row("held-out against real" if realism.has_held_out else "real against real", realism.baseline)
        if realism.blurred:
            yield _row("blurred against real", realism.blurred)
            yield f"On the KID's scale, the real scans scatter by {values['scatter']:.2f}."
        fid = realism.fid_at_equal_size
        yield f"At equal numbers of scans, the FID is {fid['samples']:.1f} for samples and {fid['real']:.1f} for real."
    else:
        yield "One patient gives no figures for real against real."
    yield "Lower FID and KID are better. Low precision means unreal samples, and low recall too little variety."


def _row(title: str, figures: Figures) -> str:
    cells = "".join(f"{figures.values[name]:10.{1 if name == 'fid' else 2}f}" for name in METRICS)
    return f"{title:26}{cells}   {figures.scans[0]} and {figures.scans[1]}"


def _copying(comparison: Comparison) -> Iterator[str]:
    search = comparison.search
    findings = comparison.closest_first()
    copies = [(sample, finding) for sample, finding in findings if finding.is_copy]
    checked = [finding for _, finding in findings if finding.is_copy is not None]
    if copies:
        answer = f"Yes: {len(copies)} of {len(findings)}."
    elif len(checked) == len(findings):
        answer = "No copy was found."
    else:
        answer = f"This was not checked for {len(findings) - len(checked)} of {len(findings)}: they hold too little."
    yield f"Do they copy a patient? {answer}"
    for sample, finding in copies[:_MOST_LINES]:
        if finding.test == "record":
            yield f"{sample.path} kept a real scan's voxels, as its record says."
        else:
            flipped = f", flipped along {finding.match.flip_name}" if finding.match.flip else ""
            yield f"{sample.path} copies {finding.real.path}{flipped} (distance {finding.match.distance:.3f})."
    if len(copies) > _MOST_LINES:
        yield "The table lists the others."
    if checked and not copies:
        closest = checked[0]
        yield f"The closest is at a distance of {closest.match.distance:.3f} by the {closest.test} test."
    for test, threshold in search.thresholds.items():
        typical = (
            f", and patients are typically {median(each[test] for each in search.between_real):.3f} apart"
            if search.measured_thresholds
            else ""
        )
        yield f"By the {test} test, a distance below {threshold:.3f} is a copy{typical}."
    if not search.measured_thresholds:
        yield f"These are fixed thresholds, since it takes {ENOUGH_SCANS} different real scans to set them."
    if any(each[test] < search.thresholds[test] for each in search.between_real for test in each):
        yield "By the same rule, some real scans copy each other. If they are one person's, give them a `patient`."
    if checked:
        yield f"The search covered {len(search.real)} real scans. Finding no copy of one is no proof of privacy."


def _use(comparison: Comparison) -> Iterator[str]:
    question = "Can a segmenter learn from them?"
    use = comparison.use
    if isinstance(use, str):
        yield f"{question} This was not checked: {use}."
        return
    real = use.dice["trained_on_real"]
    drawn = use.dice["trained_on_samples"]
    if real < _LEAST_DICE:
        yield f"{question} {_UNLEARNT}"
    else:
        yield f"{question} It reaches {drawn / real:.2f} of the Dice that it reaches with real scans."
    yield f"On {use.tested_on} other real scans, its Dice is {drawn:.3f} from samples and {real:.3f} from real scans."
    if not use.held_out:
        yield "No labelled scan was held out, so these were set aside now. The generator may have seen them."
    yield "The ratio flatters: masks that are paired with the wrong scans can reach 0.9."


def _masks(comparison: Comparison) -> Iterator[str]:
    question = "Do they follow their masks?"
    if isinstance(comparison.use, str):
        yield f"{question} This was not checked: {comparison.use}."
    else:
        real = comparison.use.dice["trained_on_real"]
        drawn = comparison.use.dice["samples_to_masks"]
        answer = "Yes." if drawn >= _FOLLOWS * real else "Loosely." if drawn >= _FOLLOWS_LOOSELY * real else "No."
        yield f"{question} {_UNLEARNT if real < _LEAST_DICE else answer}"
        yield f"The real scans' segmenter has a Dice of {drawn:.3f} on the samples, and of {real:.3f} on real scans."

    shared = {label: score for label, score in comparison.labels.items() if score.real_range}
    if shared:
        yield "The samples' median intensities, beside the real scans' range:"
    unit = " HU" if is_ct(comparison.modality) else ""
    for label in sorted(shared, key=lambda label: not shared[label].is_outside)[:_MOST_LINES]:
        score = shared[label]
        low, high = score.real_range or []
        side = "outside" if score.is_outside else "within"
        yield (
            f"label {label}: {score.median:.0f}{unit}, {side} {low:.0f} to {high:.0f}. "
            f"Samples within that range: {score.samples_within} of {score.samples}."
        )
    if len(shared) > _MOST_LINES:
        yield "score.json has the other labels."
