"""Checks for the values that people pass as arguments or type into configs."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

__all__: list[str] = []


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """The value, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or (minimum is not None and int(value) < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} is {value!r}, but it must be an integer{bound}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """The value, if it is true or false."""
    if value not in (True, False):  # The text "false" would count as true.
        raise ValueError(f"{name} is {value!r}, but it must be True or False.")
    return bool(value)


def check_amount(name: str, value: object) -> None:
    """Raise unless the value is a finite number of at least 0."""
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        hint = " YAML reads 1e-4 as text: write 1.0e-4." if isinstance(value, str) else ""
        raise ValueError(f"{name} is {value!r}, but it must be a number of at least 0.{hint}")


def per_axis(name: str, value: Any, kind: type[int] | type[float]) -> list:
    """A positive number for each of the three axes, from a list of three or from one for all."""
    values = list(value) if isinstance(value, list | tuple) else [value] * 3
    if len(values) != 3 or not all(isinstance(each, int | kind) and 0 < each < math.inf for each in values):
        what = "whole number" if kind is int else "number"
        raise ValueError(f"{name} must be a positive {what}, or a list of three, but is {value!r}.")
    return [kind(each) for each in values]


def probability(name: str, value: Any) -> float:
    """The value, if it is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} is {value!r}, but it must be a probability from 0 to 1.")
    return float(value)
