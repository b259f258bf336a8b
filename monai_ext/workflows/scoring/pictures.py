"""A picture for each question that one can help with."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from monai_ext.data.modality import is_ct
from monai_ext.utils.files import printable
from monai_ext.utils.pictures import Planes, draw, save_picture
from monai_ext.workflows.scoring.comparison import Comparison
from monai_ext.workflows.scoring.slices import cut_slices
from monai_ext.workflows.scoring.summaries import Summary, read_image

_ANSWERS = {True: "A COPY", False: "no copy", None: "not checked"}
_ROWS = 4
_LONGEST_NAME = 50
# These are pixels of the labels' chart.
_LINE = 24
_LEFT = 90
_WIDTH = 600


def save_pictures(comparison: Comparison, field_of_view: Sequence[float], folder: Path) -> None:
    """Draw one modality's pictures. The few scans that they show are read again."""

    def planes(summary: Summary, flip: tuple[int, ...] = ()) -> Planes:
        image, geometry = read_image(summary.scan)
        contrast = image[summary.channel].clamp_(0, 1).flip(flip)
        slices = cut_slices(contrast, geometry.spacing, field_of_view, count=1)
        return list(slices[:, 0, :, :, None].expand(-1, -1, -1, 3).numpy())

    def examples(kind: str, summaries: Sequence[Summary]) -> dict[str, Planes]:
        spread = summaries[:: max(len(summaries) // _ROWS, 1)][:_ROWS]
        return {f"{kind} {number}: {_name(summary)}": planes(summary) for number, summary in enumerate(spread, 1)}

    real = comparison.real or comparison.search.real
    picture = _side_by_side(examples("sample", comparison.samples), examples("real", real))
    save_picture(picture, folder / f"{comparison.modality}_examples.png")

    left = {}
    right = {}
    for number, (sample, finding) in enumerate(comparison.closest_first()[:_ROWS], 1):
        match = finding.match
        flipped = f", shown flipped along {match.flip_name}" if match.flip else ""
        answer = "A COPY, by its record" if finding.test == "record" else _ANSWERS[finding.is_copy]
        left[f"sample {number}: {_name(sample)}{flipped}"] = planes(sample, match.flip)
        right[f"nearest real {number}: {_name(finding.real)}, at {match.distance:.3f}: {answer}"] = planes(finding.real)
    save_picture(_side_by_side(left, right), folder / f"{comparison.modality}_closest.png")

    chart = folder / f"{comparison.modality}_labels.png"
    if comparison.labels:
        save_picture(_label_chart(comparison), chart)
    else:
        chart.unlink(missing_ok=True)  # It would be that of an earlier run.


def _name(summary: Summary) -> str:
    name = printable(summary.scan.name())
    return name if len(name) <= _LONGEST_NAME else "..." + name[-_LONGEST_NAME:]


def _side_by_side(*columns: dict[str, Planes]) -> Image.Image:
    sheets = [draw(rows, size=(1, 1, 1), spacing=(1, 1, 1)) for rows in columns]
    width = sheets[0].width
    picture = Image.new("RGB", (width * len(sheets), max(sheet.height for sheet in sheets)), "#202020")
    for index, sheet in enumerate(sheets):
        picture.paste(sheet, (index * width, 0))
    return picture


def _label_chart(comparison: Comparison) -> Image.Image:
    """Draw a line for each label, with a bar for the real scans' range and a tick for each sample."""
    values = [value for summary in (*comparison.samples, *comparison.real) for value in summary.medians.values()]
    least = min(values)
    span = max(max(values) - least, 1)

    def place(value: float) -> float:
        return _LEFT + _WIDTH * (value - least) / span

    picture = Image.new("RGB", (_LEFT + _WIDTH + 240, _LINE * (len(comparison.labels) + 3)), "#202020")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(15)
    unit = "in HU" if is_ct(comparison.modality) else "with the 99.5th percentile at 1000"
    pen.text((8, 4), f"Median intensity {unit}: the real scans' range in blue, each sample in yellow", "white", font)
    for quarter in range(5):
        value = least + span * quarter / 4
        pen.line((place(value), 2 * _LINE, place(value), picture.height), "#404040")
        pen.text((place(value), 1.5 * _LINE), f"{value:.0f}", "#a0a0a0", font, anchor="mm")
    for row, (label, score) in enumerate(comparison.labels.items()):
        middle = (row + 2.75) * _LINE
        pen.text((8, middle), f"label {label}", "white", font, anchor="lm")
        note = "in no real scan"
        if score.real_range:
            low, high = score.real_range
            pen.rectangle((place(low) - 2, middle - 9, place(high) + 2, middle + 9), "#3a78c0")
            note = f"real {low:.0f} to {high:.0f}"
        for summary in comparison.samples:
            if label in summary.medians:
                across = place(summary.medians[label])
                pen.line((across, middle - 5, across, middle + 5), "#ffd060", width=2)
        colour = "#ff7060" if score.is_outside else "white"
        pen.text((_LEFT + _WIDTH + 20, middle), f"{score.median:.0f}; {note}", colour, font, anchor="lm")
    return picture
