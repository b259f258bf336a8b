"""The scores in plain words."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from monai_ext.data.modality import is_ct
from monai_ext.workflows.scoring.comparison import ENOUGH_SCANS, Comparison, Figures
from monai_ext.workflows.scoring.distributions import METRICS

__all__: list[str] = []

_SIGNIFICANCE = 0.05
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


def _realism(comparison: Comparison) -> Iterator[str]:
    p_value = comparison.figures.values["p_value"]
    if comparison.has_too_few_scans:
        answer = f"There are too few scans to tell: each set needs at least {ENOUGH_SCANS}."
    elif p_value < _SIGNIFICANCE:
        answer = f"No: they differ from the real scans by more than chance (p = {p_value:.3f})."
    else:
        answer = f"As far as these scans can show: they differ by no more than chance (p = {p_value:.2f})."
    yield f"Do they look real? {answer}"
    yield f"{'':26}{'FID':>10}{'KID':>10}{'precision':>10}{'recall':>10}   scans"
    yield _row("samples against real", comparison.figures)
    if comparison.baseline:
        yield _row("held-out against real" if comparison.has_held_out else "real against real", comparison.baseline)
        fid = comparison.fid_at_equal_size
        yield f"At equal numbers of scans, the FID is {fid['samples']:.1f} for samples and {fid['real']:.1f} for real."
    else:
        yield "One real scan gives no figures for real against real."
    yield "Lower FID and KID are better. Low precision means unreal samples, and low recall too little variety."


def _row(title: str, figures: Figures) -> str:
    cells = "".join(f"{figures.values[name]:10.{1 if name == 'fid' else 2}f}" for name in METRICS)
    return f"{title:26}{cells}   {figures.scans[0]} and {figures.scans[1]}"


def _copying(comparison: Comparison) -> Iterator[str]:
    copies = comparison.copies()
    answer = f"Yes: {len(copies)} of {len(comparison.samples)}." if copies else "No copy was found."
    yield f"Do they copy a patient? {answer}"
    for sample, match in copies[:_MOST_LINES]:
        flipped = f", flipped along {match.flip_name}" if match.flip else ""
        yield f"{sample.path} copies {comparison.real[match.index].path}{flipped} (distance {match.distance:.3f})."
    if len(copies) > _MOST_LINES:
        yield "The table lists the others."
    closest = min(match.distance for match in comparison.matches)
    yield f"The closest sample is at a distance of {closest:.3f}, and one below {comparison.threshold:.3f} is a copy."
    if comparison.between_real:
        yield f"A real scan's nearest other one is typically at {median(comparison.between_real):.3f}."
    duplicates = sum(distance < comparison.threshold for distance in comparison.between_real)
    if duplicates:
        yield f"By the same rule, {duplicates} real scans copy each other. They may be of one patient."
    if len(comparison.real) < ENOUGH_SCANS:
        yield "With so few real scans, the threshold is rough. Look at the picture of the closest pairs."
    if not copies:
        yield "Finding no copy is no proof of privacy."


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
