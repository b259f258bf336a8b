"""Checks for the values that people pass as arguments or type into configs. Each returns the value in plain types."""

from __future__ import annotations

import math
import re
from typing import Any


def plain(value: Any) -> Any:
    """Python's own numbers and lists in place of NumPy's or PyTorch's."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def integer(name: str, value: Any, minimum: int | None = 1, maximum: int | None = None) -> int:
    """The value, if it is a whole number within the bounds."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int) or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} is {value!r}, but it must be an integer{bound}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} is {value}, but it must be at most {maximum}.")
    return value


def flag(name: str, value: Any) -> bool:
    """The value, if it is true or false."""
    if value not in (True, False):  # The text "false" would count as true.
        raise ValueError(f"{name} is {value!r}, but it must be True or False.")
    return bool(value)


def amount(name: str, value: Any) -> float:
    """The value, if it is a finite number of at least 0."""
    value = plain(value)
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        is_exponent = isinstance(value, str) and re.fullmatch(r"\d+e-?\d+", value)
        hint = " YAML reads 1e-4 as text: write 1.0e-4." if is_exponent else ""
        raise ValueError(f"{name} is {value!r}, but it must be a number of at least 0.{hint}")
    return value


def per_axis(name: str, value: Any, kind: type[int] | type[float]) -> list:
    """A positive number for each of the three axes, from three or from one for all."""
    value = plain(value)
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, 3) or not all(isinstance(each, int | kind) and 0 < each < math.inf for each in values):
        what = "whole number" if kind is int else "number"
        raise ValueError(f"{name} must be a positive {what}, or a list of three, but is {value!r}.")
    return [kind(each) for each in values] * (3 // len(values))


def probability(name: str, value: Any) -> float:
    """The value, if it is a number from 0 to 1."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} is {value!r}, but it must be a probability from 0 to 1.")
    return float(value)
