"""The modalities that MAISI knows, and the ways in which people spell them."""

from __future__ import annotations

import re

__all__ = ["MODALITIES", "is_ct", "parse_modality"]

#: Each modality's class label in NVIDIA's diffusion models.
MODALITIES = {
    "ct": 1,
    "ct_wo_contrast": 2,
    "ct_contrast": 3,
    "mri": 8,
    "mri_t1": 9,
    "mri_t2": 10,
    "mri_flair": 11,
    "mri_pd": 12,
    "mri_dwi": 13,
    "mri_adc": 14,
    "mri_ssfp": 15,
    "mri_mra": 16,
    "mri_t1c": 17,
    "mri_swi": 20,
    "mri_t1_skull_stripped": 29,
    "mri_t2_skull_stripped": 30,
    "mri_flair_skull_stripped": 31,
    "mri_swi_skull_stripped": 32,
    "mri_mra_skull_stripped": 33,
}

_SPELLINGS = {"mr": "mri", "t1w": "t1", "t2w": "t2", "t1ce": "t1c", "t1gd": "t1c"}


def parse_modality(text: str | None) -> str:
    """The name in `MODALITIES` for a spelling such as ``"CT"``, ``"MR"``, ``"MR-T1"`` or ``"FLAIR"``."""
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


def is_ct(modality: str) -> bool:
    """Whether a name in `MODALITIES` takes the intensity rule for CT rather than that for MR."""
    return modality.startswith("ct")
