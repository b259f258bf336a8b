"""The kinds of value that a setting can have: how each is typed as a flag, and what it must be."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai_ext.utils.arguments import amount, flag, integer, per_axis, plain, probability

Check = Callable[[str, Any], Any]
Read = Callable[[Sequence[str]], Any]


def unchecked(name: str, value: Any) -> Any:
    """For a value that only the object which takes it can judge."""
    return value


def _number(word: str) -> int | float | str:
    """A word that is no number stays text, so that the setting's own check names it."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return word


def _word(words: Sequence[str]) -> str:
    return words[0]


def numbers(words: Sequence[str]) -> Any:
    """One number, or a list of several."""
    return _number(words[0]) if len(words) == 1 else [_number(word) for word in words]


@dataclass(frozen=True)
class Kind:
    """
    A kind of value.

    Attributes:
        metavar: what stands for the value in `--help`. Without one, there is no flag.
        check: takes the setting's name and a value. It returns the value in its usual form, or raises `ValueError`.
        read: turns the words after the flag into the value.
        nargs: how many words follow the flag, as in `argparse`.
        repeats: whether the words of several uses of the flag add up.
    """

    metavar: str | None
    check: Check = unchecked
    read: Read = _word
    nargs: int | str = 1
    repeats: bool = False


def whole(minimum: int | None, maximum: int | None = None) -> Kind:
    """An integer within these bounds."""
    return Kind("N", partial(integer, minimum=minimum, maximum=maximum), numbers)


def choice(*names: str) -> Kind:
    """One of these names."""

    def check(name: str, value: Any) -> str:
        if value not in names:
            raise ValueError(f"{name} is {value!r}, but it must be one of {', '.join(names)}.")
        return str(value)

    return Kind("|".join(names), check)


def path(metavar: str) -> Kind:
    """A file, a folder or the name of a published model."""

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike) or value == "":
            raise ValueError(f"{name} is {value!r}, but it must be a path.")
        return value

    return Kind(metavar, check)


def named_values(metavar: str, example: str) -> Kind:
    """A dictionary, typed as words such as `example`. Its values stay text."""

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError(f"{name} is {value!r}, but it must map names to values: {{{example.replace('=', ': ')}}}.")
        return value

    def read(words: Sequence[str]) -> dict[str, str]:
        named = {}
        for word in words:
            name, equals, value = (part.strip() for part in word.partition("="))
            if not (name and equals and value):
                raise ValueError(f"{word!r} must be a name and its value without spaces: {example}")
            if name in named:
                raise ValueError(f"{name} is set twice")
            named[name] = value
        return named

    return Kind(metavar, check, read, "+", repeats=True)


def _switch(words: Sequence[str]) -> Any:
    return {"true": True, "false": False}.get(words[0].lower(), words[0])


def _labels(name: str, value: Any, minimum: int) -> list[int]:
    labels = plain(value)
    labels = labels if isinstance(labels, list | tuple | set | range) else [labels]
    return sorted({integer(name, label, minimum, maximum=255) for label in labels})


def _schedule(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(
            f'{name} is {value!r}, but it must be a function of the step, such as "$lambda step: 0.5 ** (step / '
            "20000)\". For a scheduler of PyTorch's, list an LrScheduleHandler."
        )
    return value


SWITCH = Kind("true|false", flag, _switch, nargs=0)
COUNT = whole(1)
NATURAL = whole(0)
SEED = whole(0, 2**64 - 1)
AMOUNT = Kind("X", amount, numbers)
PROBABILITY = Kind("P", probability, numbers)
VOXELS = Kind("N", partial(per_axis, kind=int), numbers, "+")
MILLIMETRES = Kind("MM", partial(per_axis, kind=float), numbers, "+")
LABELS = Kind("N", partial(_labels, minimum=0), numbers, "*")
#: Labels other than the background's.
LESIONS = Kind("N", partial(_labels, minimum=1), numbers, "*")
SAMPLER = choice("euler", "multistep")
FOLDER = path("DIR")
MODEL = path("MODEL")
MODALITY = Kind("M")
#: Scans, folders and datalists.
INPUTS = Kind("INPUT", read=list, nargs="+", repeats=True)
#: The only kind whose flag is an expression, as in a config.
SCHEDULE = Kind("EXPRESSION", _schedule)
#: A Python object, or a block of a config.
OBJECT = Kind(None)
