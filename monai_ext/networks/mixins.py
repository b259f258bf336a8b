"""Changing how a module runs from outside, by mixing a class into its own.

A wrapping module would change the names of the weights, and a replaced `forward` would tie copies to the original.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import nn


class Mixin(nn.Module):
    """A class that `add_mixin` takes. Of several on one module, the highest `_priority` is called first."""

    _priority: ClassVar[int] = 0
    _keeps_signature: ClassVar[bool] = False
    """Whether users call the module themselves, so that its `forward` must keep its signature."""


def plain_class(module: Any) -> type:
    """The module's class without what `add_mixin` has added. A later subclass is a class of its own."""
    return vars(type(module)).get("plain_class", type(module))


def add_mixin(module: nn.Module, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed(plain_class(module), *sorted([*mixins_of(module), mixin], key=lambda m: -m._priority))


def remove_mixin(module: nn.Module, mixin: type[Mixin]) -> None:
    module.__class__ = _mixed(plain_class(module), *(other for other in mixins_of(module) if other is not mixin))


def blank(cls: type, *mixins: Any) -> object:
    """An instance without any state, for pickle to fill. Pickles name this function."""
    return object.__new__(_mixed(cls, *mixins))


def mixins_of(module: nn.Module) -> tuple[Any, ...]:
    return vars(type(module)).get("added_mixins", ())


def keep_signature(cls: type, original: Callable) -> None:
    """Give a class a `forward` that calls the inherited one, with the signature that tracing and export look for."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return super(cls, self).forward(*args, **kwargs)  # type: ignore[arg-type]

    vars(forward)["__signature__"] = inspect.signature(original)
    cls.forward = forward  # type: ignore[attr-defined]


@cache
def _mixed(cls: Any, *mixins: Any) -> type:
    def reduce(self: nn.Module, protocol: Any) -> tuple:  # Pickle can't look up a class that was made at run time.
        return blank, (cls, *mixins), self.__getstate__()

    if not mixins:
        return cls
    members = {"plain_class": cls, "added_mixins": mixins, "__reduce_ex__": reduce, "__module__": cls.__module__}
    mixed = type(cls.__name__, (*mixins, cls), members)
    if any(mixin._keeps_signature for mixin in mixins):
        keep_signature(mixed, cls.forward)
    return mixed
