"""The modalities that scans can have, and the ways in which people spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from monai_ext.utils.modalities import MODALITIES

_SPELLINGS = {"mr": "mri", "pt": "pet", "t1w": "t1", "t2w": "t2", "t1ce": "t1c", "t1gd": "t1c"}


def parse_modality(text: str | None) -> str:
    """Return the name in `MODALITIES` for a spelling such as ``"CT"``, ``"MR"``, ``"MR-T1"`` or ``"FLAIR"``."""
    if not text:
        raise ValueError(
            "the modality is missing. Give it as `--modality ct` or `--modality mr`, or in the datalist's entry."
        )
    words = re.split(r"[\s_-]+", str(text).strip().lower())
    name = "_".join(_SPELLINGS.get(word, word) for word in words)
    for candidate in (name, f"mri_{name}"):
        if candidate in MODALITIES:
            return candidate
    raise ValueError(f"the modality {text!r} is unknown. Use one of: {', '.join(MODALITIES)}.")


def parse_modalities(text: str | None) -> list[str]:
    """Return the names for a comma-separated list of spellings, such as ``"T1w, FLAIR"``."""
    return [parse_modality(part.strip()) for part in (join_modalities(text) or "").split(",")]


def join_modalities(value: Any) -> str | None:
    """Return comma-separated text for a modality, a list of them, or the Decathlon's ``{"0": "T2", "1": "ADC"}``."""
    if isinstance(value, Mapping):
        # The keys are the channels' numbers, in any order. Comparing their lengths first puts "10" after "9".
        value = [value[key] for key in sorted(value, key=lambda key: (len(str(key)), str(key)))]
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return None if value is None else str(value)


def is_ct(modality: str) -> bool:
    """Return whether a name in `MODALITIES` takes the intensity rule for CT rather than that for MR."""
    return modality.startswith(("ct", "cbct"))
