"""Pictures of volumes: one row a volume, and one column for each of three planes through a point in it."""

from __future__ import annotations

import colorsys
import statistics
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from monai_ext.utils.files import MARK, atomic_path

Planes = list[np.ndarray]  # three RGB images with values in [0, 1]
Point = Sequence[float]  # how far along each axis of a volume it lies, from 0 to 1

CENTRE = (0.5, 0.5, 0.5)

# The axes of an RAS volume that run across and up each plane.
_AXES = {"axial": (0, 1), "coronal": (0, 2), "sagittal": (1, 2)}
# The patient's sides at the left and the right edge of a plane, by the axis that runs across it.
_SIDES = {0: "RL", 1: "AP"}
_CELL, _GAP, _LINE, _MARGIN = 256, 8, 24, 18  # in pixels; the margin holds a side's letter
_MARK = "#ffd060"
_COLUMN = _CELL + 2 * _MARGIN + _GAP
_GOLDEN_RATIO = 0.618034  # as a step around the colour circle, it keeps neighbouring labels far apart


def image_planes(image: torch.Tensor | np.ndarray, through: Point = CENTRE) -> Planes:
    """An RAS image `[1, X, Y, Z]` in grey, from black at 0 to white at 1."""
    return [np.repeat(plane, 3, axis=-1) for plane in _cut(image[:1], through)]


def latent_planes(latent: torch.Tensor) -> Planes:
    """A latent `[C, X, Y, Z]` with its first three channels as red, green and blue, each over ±2.5 deviations."""
    channels = latent[[index % len(latent) for index in range(3)]].float()
    deviation, mean = torch.std_mean(channels, dim=(1, 2, 3), keepdim=True, correction=0)
    return _cut(0.5 + (channels - mean) / (5 * deviation.clamp(min=1e-12)))


def label_planes(labels: torch.Tensor | np.ndarray, through: Point = CENTRE) -> Planes:
    """An RAS label map `[1, X, Y, Z]` with black for 0, and a colour for each other label in the three planes."""
    planes = [plane[..., 0] for plane in _cut(labels[:1], through)]
    present = np.unique(np.concatenate([plane.ravel() for plane in planes]))
    colours = [
        colorsys.hsv_to_rgb(rank * _GOLDEN_RATIO % 1, 0.65, float(label > 0)) for rank, label in enumerate(present)
    ]
    return [np.array(colours)[np.searchsorted(present, plane)] for plane in planes]


def error_planes(error: torch.Tensor, limit: float) -> Planes:
    """A difference `[1, X, Y, Z]`, from blue at `-limit` through white to red at `limit`."""
    return [1 - np.concatenate([-plane, abs(plane), plane], axis=-1).clip(0, 1) for plane in _cut(error[:1] / limit)]


def point_inside(region: np.ndarray) -> Point:
    """A point of an RAS `region` `[X, Y, Z]` that isn't empty. Half of the region lies below it."""
    volume_below = np.count_nonzero(region, axis=(0, 1)).cumsum()
    z = np.searchsorted(volume_below, volume_below[-1] / 2)
    x = statistics.median_low(np.nonzero(region[:, :, z])[0])
    y = statistics.median_low(np.flatnonzero(region[x, :, z]))
    return [(index + 0.5) / length for index, length in zip((x, y, z), region.shape, strict=True)]


def draw(
    rows: Mapping[str, Planes], size: Sequence[int], spacing: Sequence[float], outlines: Planes | None = None
) -> Image.Image:
    """
    Lay out captioned rows of planes, and mark the patient's right and left, or front and back, beside each.

    Args:
        rows: the planes of each volume, by caption.
        size: the size in voxels of the box that every volume fills.
        spacing: the size of those voxels, so that all is drawn in true proportion.
        outlines: the `label_planes` of a label map whose outlines are drawn over every row.
    """
    extent = [float(length * step) for length, step in zip(size, spacing, strict=True)]
    pixels = [max(1, round(_CELL * length / max(extent))) for length in extent]
    height = max(pixels[up] for _, up in _AXES.values())
    sheet = Image.new("RGB", (3 * _COLUMN + _GAP, _LINE + len(rows) * (_LINE + height + _GAP)), "#202020")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    centres = [_GAP + column * _COLUMN + _MARGIN + _CELL // 2 for column in range(3)]
    for centre, name in zip(centres, _AXES, strict=True):
        pen.text((centre - pen.textlength(name, font) / 2, 4), name, "#a0a0a0", font)

    for row, (caption, planes) in enumerate(rows.items()):
        top = _LINE + row * (_LINE + height + _GAP)
        pen.text((_GAP, top + 2), _plain(caption), "white", font)
        for column, (centre, (across, up)) in enumerate(zip(centres, _AXES.values(), strict=True)):
            tile = _to_image(planes[column]).resize((pixels[across], pixels[up]), Image.Resampling.BILINEAR)
            if outlines:
                _paste_outlines(tile, outlines[column])
            sheet.paste(tile, (centre - tile.width // 2, top + _LINE + (height - tile.height) // 2))
            for direction, letter in zip((-1, 1), _SIDES[across], strict=True):
                middle = centre + direction * (tile.width + _MARGIN) // 2
                pen.text(
                    (middle - pen.textlength(letter, font) / 2, top + _LINE + height // 2 - 9), letter, _MARK, font
                )
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    """Write a picture, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        header = PngInfo()
        header.add_text("Software", MARK)
        picture.save(partial, pnginfo=header)


def _to_image(plane: np.ndarray) -> Image.Image:
    return Image.fromarray((np.nan_to_num(plane).clip(0, 1) * 255).round().astype(np.uint8))


def _paste_outlines(tile: Image.Image, labels: np.ndarray) -> None:
    """Colour each label's outermost pixels. They are found at the tile's size, so that the lines are thin."""
    colours = _to_image(labels).resize(tile.size, Image.Resampling.NEAREST)
    inner = np.asarray(colours)
    around = np.pad(inner, [(1, 1), (1, 1), (0, 0)], mode="edge")
    neighbours = np.stack([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])
    is_outline = (neighbours != inner).any(axis=(0, -1)) & inner.any(axis=-1)
    tile.paste(colours, mask=Image.fromarray(is_outline))


def _plain(text: str) -> str:
    """Without the signs and accents that Pillow's own font would draw as boxes."""
    return "".join(c for c in unicodedata.normalize("NFKD", text.replace("×", "x")) if not unicodedata.combining(c))


def _cut(volume: torch.Tensor | np.ndarray, through: Point = CENTRE) -> list[np.ndarray]:
    """Three planes as `[height, width, C]`, as radiologists see them: the patient's right or front at the left."""
    x, y, z = (int(share * length) for share, length in zip(through, volume.shape[1:], strict=True))
    planes = [volume[:, :, :, z], volume[:, :, y], volume[:, x]]
    arrays = [plane if isinstance(plane, np.ndarray) else plane.detach().float().cpu().numpy() for plane in planes]
    return [array.T[::-1, ::-1].astype(np.float32) for array in arrays]
