"""MAISI's intensity rules."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.modality import is_ct

__all__ = ["default_window", "scale_intensity"]

logger = logging.getLogger(__name__)

_CT_WINDOW = (-1000.0, 1000.0)
_MR_PERCENTILE = 99.5


def default_window(modality: str) -> tuple[float, float]:
    """The intensities that 0 and 1 stand for where there is no source to ask. MR has no units of its own."""
    return _CT_WINDOW if is_ct(modality) else (0.0, 1000.0)


def scale_intensity(array: np.ndarray, modality: str, path: Path) -> tuple[float, float]:
    """Scale the voxels of the scan at `path` in place. Returns the intensities that became 0 and 1."""
    finite = np.isfinite(array)
    if not finite.any():
        raise ScanError(f"{path} has only NaN or infinite voxels. Convert the original scan again.")
    least, most = float(array.min(where=finite, initial=np.inf)), float(array.max(where=finite, initial=-np.inf))
    if count := array.size - np.count_nonzero(finite):
        logger.warning("%s has %d NaN or infinite voxels. They become background.", path, count)
        array[~finite] = _CT_WINDOW[0] if is_ct(modality) else least

    if is_ct(modality):
        low, high = _CT_WINDOW
        # Air and fat are negative in any CT, and normalised scans span a few units.
        if least >= 0 or most - least < 50:
            logger.warning(
                "%s is listed as CT, but its values, %g to %g, don't look like Hounsfield units.", path, least, most
            )
        array.clip(low, high, out=array)
    else:
        if least == most:
            raise ScanError(f"{path} is constant: every voxel is {least:g}, so this MR has no range to scale by.")
        low, high = least, float(np.percentile(array.ravel(order="K"), _MR_PERCENTILE))
        if high == low:  # Nearly all of it is background.
            high = most
    array -= low
    array /= high - low
    return low, high
