"""Users' own conditions: datalist fields that are numbers, categories or embeddings."""

from __future__ import annotations

import json
import math
import os
import reprlib
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from monai_ext.utils.fields import field_named, is_blank, plain_text

Item = Mapping[str, Any]

# How tables say that a value is missing. "None" isn't among them, because it is a usual category.
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "unknown")
_LONGEST_EMBEDDING = 65_536


@dataclass
class Condition(ABC):
    """
    What the training scans showed of one field. It is saved with the model.

    Attributes:
        knows_unknown: whether the denoiser was ever trained without a value.
    """

    kind: ClassVar[str]
    knows_unknown: bool = field(default=False, kw_only=True)

    @staticmethod
    @abstractmethod
    def parse(value: Any, folder: Path) -> Any:
        """Convert a value from the form in which it was typed. A relative path starts from `folder`."""

    @classmethod
    @abstractmethod
    def fit(cls, values: Iterable[Any]) -> Condition:
        """Describe parsed values, of which there is at least one."""

    @abstractmethod
    def merged(self, other: Any) -> Condition:
        """Return this condition after further training on the values of `other`. Known values keep their features."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features."""

    @abstractmethod
    def features(self, value: Any) -> torch.Tensor:
        """Turn a value into the denoiser's input: a vector with a length of about 1. All zeros stand for unknown."""

    def checked(self, value: Any) -> Any:
        """Return a parsed value as the model spells it, or raise if the model can't take it."""
        return value


@dataclass
class Number(Condition):
    """A quantity, such as an age."""

    kind = "number"
    mean: float
    deviation: float
    least: float
    greatest: float

    @staticmethod
    def parse(value: Any, folder: Path) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError("it must be a number, such as 70 or 1.5, without a unit or a comma")
        return number

    @classmethod
    def fit(cls, values: Iterable[float]) -> Number:
        numbers = list(values)
        return cls(statistics.fmean(numbers), statistics.pstdev(numbers) or 1.0, min(numbers), max(numbers))

    def merged(self, other: Number) -> Number:
        return replace(self, least=min(self.least, other.least), greatest=max(self.greatest, other.greatest))

    @property
    def width(self) -> int:
        return 2

    def features(self, value: float) -> torch.Tensor:
        return torch.tensor([1.0, (value - self.mean) / self.deviation])  # The 1 tells the mean from unknown.


@dataclass
class Category(Condition):
    """One of several names, such as a diagnosis. Case and Unicode form don't count, and 1 is the same as "1.0"."""

    kind = "category"
    categories: list[str]

    @staticmethod
    def parse(value: Any, folder: Path) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError("it must be one word or one number")
        text = plain_text(str(value))
        whole = text.removesuffix(".0")
        return whole if whole.removeprefix("-").isdigit() else text

    @classmethod
    def fit(cls, values: Iterable[str]) -> Category:
        return cls([]).merged(cls(sorted(set(values))))

    def merged(self, other: Category) -> Category:
        spellings: dict[str, str] = {}
        for category in other.categories:
            spellings.setdefault(_folded(category), category)
        for category in self.categories:
            spellings.pop(_folded(category), None)
        return replace(self, categories=[*self.categories, *spellings.values()])

    @property
    def width(self) -> int:
        return len(self.categories)

    def features(self, value: str) -> torch.Tensor:
        return torch.tensor([category == value for category in self.categories], dtype=torch.float32)

    def checked(self, value: str) -> str:
        for category in self.categories:
            if _folded(category) == _folded(value):
                return category
        raise UnseenCategoryError(f"the model knows only {', '.join(self.categories)}")


@dataclass
class Embedding(Condition):
    """A vector that the user computed, such as that of a report. `deviation` is the usual distance from `mean`."""

    kind = "embedding"
    mean: list[float]
    deviation: float

    @staticmethod
    def parse(value: Any, folder: Path) -> list[float]:
        try:
            if isinstance(value, str) and value.lstrip().startswith("["):
                value = json.loads(value)
            elif isinstance(value, str | os.PathLike):
                file = folder / Path(os.fspath(value).strip().replace("\\", "/")).expanduser()
                value = np.load(file, mmap_mode="r")  # Nothing is read before its size is known.
            size = np.size(value)
            vector = np.atleast_1d(np.asarray(value if size <= _LONGEST_EMBEDDING else 0, np.float64).squeeze())
        except OSError as error:
            raise ValueError(f"{error.filename} can't be read: {error.strerror}") from None
        except (TypeError, ValueError, EOFError, RecursionError):
            raise ValueError("it must be a list of numbers, or a .npy file that holds one") from None
        if size > _LONGEST_EMBEDDING:
            raise ValueError(f"it may have at most {_LONGEST_EMBEDDING:,} numbers, and has {size:,}. Pool them first")
        if vector.ndim != 1 or not vector.size:
            raise ValueError(f"it must be one vector, and has the shape {list(vector.shape)}")
        if not np.isfinite(vector).all():
            raise ValueError("it holds NaN or infinite values")
        return list(vector.tolist())

    @classmethod
    def fit(cls, values: Iterable[list[float]]) -> Embedding:
        # A running mean, because the embeddings of a large dataset needn't fit in memory together.
        vectors = map(np.array, values)
        mean = next(vectors)
        count = 1
        squares = 0.0
        for vector in vectors:
            count += 1
            offset = vector - mean
            mean += offset / count
            squares += float(offset @ (vector - mean))
        return cls(mean.tolist(), math.sqrt(squares / count) or 1.0)

    def merged(self, other: Embedding) -> Embedding:
        return replace(self)

    @property
    def width(self) -> int:
        return 1 + len(self.mean)

    def features(self, value: list[float]) -> torch.Tensor:
        standardised = (np.array(value) - self.mean) / self.deviation
        return torch.tensor([1.0, *standardised.tolist()])

    def checked(self, value: list[float]) -> list[float]:
        if len(value) != len(self.mean):
            raise ValueError(f"it must have {len(self.mean)} numbers, as the others do, and has {len(value)}")
        return value


class UnseenCategoryError(ValueError):
    """A category that no training scan had."""


KINDS: dict[str, type[Condition]] = {"number": Number, "category": Category, "embedding": Embedding}


def fit_conditions(
    kinds: Mapping[str, str] | None, items: Sequence[Item], known: Mapping[str, Condition] | None = None
) -> dict[str, Condition]:
    """
    Describe the conditions that a model learns from training scans.

    Args:
        kinds: the kind of each field, such as `{"age": "number"}`.
        items: the fields of each training scan.
        known: the conditions of a model that is fine-tuned. They stay, whether `kinds` names them or not.
    """
    known = known or {}
    result = {}
    for name, kind in _check_kinds(kinds, known).items():
        present = [item for item in items if not is_missing(field_named(item, name))]
        if present:
            # The first value sets the length that the others must have.
            first = known.get(name) or kind.fit([_parse(name, kind, present[0])])
            fitted = kind.fit(_parse(name, kind, item, first if kind is Embedding else None) for item in present)
            result[name] = known[name].merged(fitted) if name in known else fitted
        elif name in known:
            result[name] = replace(known[name])
        else:
            fields = sorted({key for item in items for key in item} - {"source", "dataset_dir"})
            raise ValueError(
                f"conditions names {name!r}, but no training scan has a value for it. Their fields are: "
                f"{', '.join(fields) or 'none'}. `monai-ext encode` adds a datalist's new fields to a cache."
            )
        result[name].knows_unknown |= len(present) < len(items)
    return result


def read_values(declared: Mapping[str, Condition], values: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a checked value for each declared condition, in types that JSON can hold. None stands for unknown."""
    values = {} if values is None else values
    if not isinstance(values, Mapping):
        raise ValueError(f"conditions is {values!r}, but it must give values by name, such as {{'age': 70}}.")
    for name in values:
        if field_named(declared, name) is None:
            known = ", ".join(f"{each} ({condition.kind})" for each, condition in declared.items())
            advice = f"Its conditions are: {known}." if declared else "It was trained without `conditions`."
            raise ValueError(f"The model has no condition {name!r}. {advice}")
    return {name: read_value(name, condition, values) for name, condition in declared.items()}


def read_value(name: str, condition: Condition, item: Item) -> Any:
    """Return an item's checked value of one condition, or None if it is unknown."""
    return None if is_missing(field_named(item, name)) else _parse(name, type(condition), item, condition)


def value_warnings(declared: Mapping[str, Condition], values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each of the results of `read_values` that the model wasn't trained for."""
    for name, condition in declared.items():
        value = values[name]
        if value is None and not condition.knows_unknown:
            yield (
                f"{name} is unknown, but the model never learnt to do without it, so the scans may be poor. "
                f"Set {name}, or train with label_dropout."
            )
        elif value is not None and isinstance(condition, Number) and not condition.least <= value <= condition.greatest:
            yield (
                f"{name} is {value:g}, outside the range of the training scans, {condition.least:g} to "
                f"{condition.greatest:g}. The scans may be poor."
            )


def is_missing(value: Any) -> bool:
    """Whether a datalist's value says that it isn't known."""
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _MISSING)


def kinds_of(declared: Mapping[str, Condition]) -> dict[str, str]:
    """Return the conditions as they were declared."""
    return {name: condition.kind for name, condition in declared.items()}


def describe_conditions(declared: Mapping[str, Condition]) -> dict[str, Any]:
    """Return the conditions in types that JSON can hold."""
    return {name: {"kind": condition.kind, **asdict(condition)} for name, condition in declared.items()}


def restore_conditions(described: Any, source: object) -> dict[str, Condition]:
    """Undo `describe_conditions`. `source` names the file in errors."""
    try:
        return {
            name: KINDS[each["kind"]](**{key: value for key, value in each.items() if key != "kind"})
            for name, each in described.items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"The conditions in {source} are damaged: {error!r}.") from None


def _folded(category: str) -> str:
    return plain_text(category).casefold()


def _check_kinds(kinds: Mapping[str, str] | None, known: Mapping[str, Condition]) -> dict[str, type[Condition]]:
    if not isinstance(kinds, Mapping | None):
        raise ValueError(f"conditions is {kinds!r}, but it must give each field's kind, such as {{age: number}}.")
    result = {name: type(condition) for name, condition in known.items()}
    for name, text in (kinds or {}).items():
        kind = KINDS.get(str(text).strip().lower())
        if kind is None:
            raise ValueError(f"The condition {name} has the kind {text!r}, but the kinds are: {', '.join(KINDS)}.")
        if result.setdefault(name, kind) is not kind:
            raise ValueError(
                f"The condition {name} is declared as {text}, but the model learnt it as {known[name].kind}."
            )
    return result


def _parse(name: str, kind: type[Condition], item: Item, condition: Condition | None = None) -> Any:
    """Parse an item's value, and check it against `condition`. An error names the value and its scan."""
    typed = field_named(item, name)
    plain = typed.tolist() if isinstance(typed, torch.Tensor | np.ndarray | np.generic) else typed
    try:
        value = kind.parse(plain, Path(item.get("dataset_dir") or ""))
        return value if condition is None else condition.checked(value)
    except ValueError as error:
        shown = repr(os.fspath(plain)) if isinstance(plain, os.PathLike | str) else reprlib.repr(plain)
        scan = f" for {item['source']}" if "source" in item else ""
        raise type(error)(f"The condition {name} is {shown}{scan}, but {error}.") from None
