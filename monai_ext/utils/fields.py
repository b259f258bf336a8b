"""Names and missing values of datalist fields, which both the datasets and the diffusion model must recognise."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping
from typing import Any


def plain_text(text: str) -> str:
    """Return text in one Unicode form, with one ordinary space for each run of any kind of spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def field_named(fields: Mapping[str, Any], name: str) -> Any:
    """Return the value of a field, or None. Its name may be in another letter case or Unicode form."""
    if name in fields:
        return fields[name]
    wanted = plain_text(name).casefold()
    return next((value for key, value in fields.items() if plain_text(key).casefold() == wanted), None)


def blank_like(value: Any) -> Any:
    """Return a missing value that can be collated with this one: empty text for text, and NaN for a number."""
    if isinstance(value, dict):
        return {key: blank_like(each) for key, each in value.items()}
    if isinstance(value, list):
        return [blank_like(each) for each in value]
    return "" if isinstance(value, str) else math.nan


def is_blank(value: Any) -> bool:
    """Return whether a value is missing: None, empty text, NaN, or a container that holds nothing else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(is_blank, value))
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
