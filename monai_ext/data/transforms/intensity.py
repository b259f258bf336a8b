"""The rules by which a scan's intensities become the autoencoder's."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.io.volume import slabs_of
from monai_ext.data.modality import is_ct

logger = logging.getLogger(__name__)

#: A contrast's rule: the two intensities that become 0 and 1, or None to find them in each scan, as MR needs.
Rule = list[float] | None

_CT_RANGE = (-1000.0, 1000.0)
_MR_PERCENTILE = 99.5
# What kind of values a scan holds is judged from about this many of its voxels.
_SAMPLE_SIZE = 2**17
# In a signed scan, the negative values add up to at least this share of the positive ones. Ringing stays far below it.
_SIGNED_SHARE = 0.1


def intensity_rules(
    modalities: Sequence[str], intensity_range: Sequence[float] | None = None, source: object = "Each scan"
) -> list[Rule]:
    """
    Return the rule of each contrast, or raise `ScanError` if one has none.

    Args:
        modalities: a name in `MODALITIES` for each contrast.
        intensity_range: as `Preprocessing` holds it: two numbers for all contrasts, or two for each, in one flat list.
        source: what to call the scan in messages.
    """
    if not intensity_range:
        if "unknown" in modalities:
            raise ScanError(
                f"{source} has the modality 'unknown', which doesn't say how to scale its intensities. Give its "
                "modality, such as ct or mr, or give --intensity-range."
            )
        return [list(_CT_RANGE) if is_ct(modality) else None for modality in modalities]
    pairs: list[Rule] = [list(intensity_range[start : start + 2]) for start in range(0, len(intensity_range), 2)]
    if len(pairs) not in (1, len(modalities)):
        raise ScanError(
            f"{source} is listed as {', '.join(modalities)}, but --intensity-range has {len(pairs)} pairs. Give one "
            "pair for all contrasts, or one for each."
        )
    return pairs * (len(modalities) // len(pairs))


def default_intensity_range(modality: str) -> tuple[float, float]:
    """Return the intensities that 0 and 1 stand for where there is no source to ask. MR has no units of its own."""
    return _CT_RANGE if is_ct(modality) else (0.0, 1000.0)


def scale_intensity(
    array: np.ndarray,
    modality: str,
    path: Path | str,
    intensity_range: Sequence[float] | None = None,
    strict: bool = True,
) -> tuple[float, float]:
    """
    Scale one contrast in place, and return the intensities that became 0 and 1.

    Args:
        array: ``[X, Y, Z]``.
        modality: a name in `MODALITIES`, which chooses the rule.
        path: what to call the scan in messages.
        intensity_range: clip to this range and scale it, in place of the modality's rule.
        strict: refuse values that the rule can't make sense of. Otherwise they are scaled as well as can be.
    """
    # With the axes in this order, each slab is one stretch of memory.
    slabs = list(slabs_of(array.transpose(np.argsort(np.abs(array.strides)))))
    least, most, missing = _finite_range(slabs)
    if missing == array.size:
        if strict:
            raise ScanError(f"{path} has only NaN or infinite voxels. Convert the original scan again.")
        least = most = 0.0
    if strict and not intensity_range and modality.startswith("ct"):
        _check_hounsfield_units(_sample(array, least), least, most, path)
    fixed_range = intensity_range or (_CT_RANGE if is_ct(modality) else None)
    low = fixed_range[0] if fixed_range else _background(slabs, _sample(array, least), least, most)
    if missing:
        logger.warning("%s has %d NaN or infinite voxels. They become background.", path, missing)
        for slab in slabs:
            slab[~np.isfinite(slab)] = low

    if fixed_range:
        high = fixed_range[1]
    elif low < most:
        high = _upper_percentile(slabs, _MR_PERCENTILE)
        if high <= low:  # Nearly all of it is background.
            high = most
    elif strict:
        raise ScanError(f"{path} is constant: every voxel is {low:g}, so it has no range to scale by.")
    else:
        high = low + 1

    if intensity_range and (most <= low or least >= high):
        logger.warning("%s has no value inside the intensity range: its values are %g to %g.", path, least, most)
    for slab in slabs:
        slab.clip(low, high if fixed_range else None, out=slab)
        slab -= low
        slab /= high - low
    return low, high


def _sample(array: np.ndarray, least: float) -> np.ndarray:
    """Return the finite values on a coarser lattice, and the least one."""
    step = math.ceil((array.size / _SAMPLE_SIZE) ** (1 / 3))
    values = array[::step, ::step, ::step]
    return np.append(values[np.isfinite(values)], np.float64(least))


def _background(slabs: Sequence[np.ndarray], sample: np.ndarray, least: float, most: float) -> float:
    """Return the intensity that becomes 0 in MR: the least one that is neither a stray nor a fill value."""
    if least >= 0 or most <= 0:
        return least
    top = float(np.percentile(sample[sample > 0], _MR_PERCENTILE)) if (sample > 0).any() else most
    # A fill value is a round number or lies far off. The background of a z-scored scan is neither.
    is_fill = (least.is_integer() or least < -top) and not (least == -1 and top <= 1)
    values = sample[sample > least] if is_fill else sample
    bounded = values.clip(-top, top)
    if -bounded[bounded < 0].sum() > _SIGNED_SHARE * bounded[bounded > 0].sum():
        bottom = float(np.percentile(values, 100 - _MR_PERCENTILE))
        lowest = bottom - (top - bottom)
    elif np.mean(sample < 0) > 0.01:  # So many stand in for the background, which is 0.
        return 0.0
    else:
        lowest = 0.0
    return min(float(slab.min(where=slab >= lowest, initial=most)) for slab in slabs)


def _check_hounsfield_units(sample: np.ndarray, least: float, most: float, path: Path | str) -> None:
    """Refuse a CT whose values no body gives. One without air or fat, as a crop of an organ or a bone is, passes."""
    bottom, median, top = np.percentile(sample, [0.5, 50, 99.5])
    measured = sample[sample > least]  # The least value may only pad the field of view.
    below, near_1000, above = np.histogram(measured, [575, 875, 1175, 1475])[0]
    has_fat = np.count_nonzero((measured > -1100) & (measured < -50)) > 0.01 * measured.size
    has_air = -1100 < bottom < -900
    if -10 < bottom <= top < 10 or median > 3000:
        found = f"most lie between {bottom:.6g} and {top:.6g}. Check its modality, and that it wasn't rescaled"
    elif not has_fat and near_1000 > max(2 * below, 2 * above, 0.03 * measured.size):
        found = "its soft tissue lies near 1000. If they are offset, subtract the offset, which is mostly 1024"
    elif not has_fat and not has_air and _starts_at_zero(np.where(sample < -1100, 0, sample)):
        found = "they start at 0. If it is MR, PET or cone-beam CT, give that modality"
    else:
        return
    raise ScanError(
        f"{path} is listed as CT, but its values, {least:g} to {most:g}, aren't Hounsfield units: {found}. "
        "Or give --intensity-range with the two values that should become 0 and 1."
    )


def _starts_at_zero(sample: np.ndarray) -> bool:
    """Return whether 0 is the floor of the values, as in MR. In CT it is water, and noise crosses it."""
    least, bottom, top = np.percentile(sample, [0, 0.5, 99.5])
    is_background = (sample == 0) | ((sample == least) & (-0.05 * top < least < 0))
    ringing = np.mean((sample < 0) & ~is_background)
    if is_background.mean() > max(0.03, 2 * ringing) or np.mean(np.abs(sample) < 0.01 * top) > 0.4:
        return bool(bottom > -0.2 * top)
    may_be_crop = sample.size < 25**3 and top < 2000  # A small piece of a CT can end near 0 by chance.
    return bool(0 <= least < 0.05 * top and bottom < 0.15 * top and not may_be_crop)


def _finite_range(slabs: Sequence[np.ndarray]) -> tuple[float, float, int]:
    """Return the least and the greatest finite value, and the number of values that aren't finite."""
    least = math.inf
    most = -math.inf
    missing = 0
    for slab in slabs:
        low = slab.min()
        high = slab.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            finite = slab[np.isfinite(slab)]
            missing += slab.size - finite.size
            low = finite.min(initial=np.inf)
            high = finite.max(initial=-np.inf)
        least = min(least, float(low))
        most = max(most, float(high))
    return least, most, missing


def _upper_percentile(slabs: Sequence[np.ndarray], percent: float) -> float:
    """
    Return what `np.percentile` gives.

    That would copy the volume, while this keeps only the values above the result.
    """
    count = sum(slab.size for slab in slabs)
    below, fraction = divmod((count - 1) * percent / 100, 1)
    kept = count - int(below)
    top = np.empty(0, np.float32)
    for slab in slabs:
        top = np.concatenate([top, slab.T[top[0] < slab.T] if top.size == kept else slab.ravel("K")])
        if top.size >= kept:
            top = np.partition(top, -kept)[-kept:]  # This leaves the least of them first.
    lower, upper = map(float, np.partition(top, 1)[:2])
    return float(np.float32(lower + (upper - lower) * fraction))
