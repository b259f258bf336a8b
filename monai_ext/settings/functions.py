"""Giving a job's Python function an argument for each of its settings."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, TypeVar

from monai_ext.settings.declaration import REQUIRED, Setting, Settings

Result = TypeVar("Result")
Decorator = Callable[[Callable[..., Result]], Callable[..., Result]]


def job(settings_class: type[Settings], *positional: str) -> Decorator:
    """
    Decorate `function(settings, **others)`, so that its callers give the settings as arguments of their own.

    Args:
        settings_class: the class of `settings`.
        positional: the settings that come first, in this order. All other arguments need their keywords.
    """
    declared = settings_class.declared()

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        others = list(inspect.signature(function).parameters.values())[1:]
        first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in positional]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            arguments = inspect.signature(call).bind(*args, **kwargs).arguments
            settings = settings_class(**{name: arguments.pop(name) for name in declared.keys() & arguments.keys()})
            return function(settings, **arguments)

        return _describe(call, [*first, *others], declared.values())

    return decorate


def documents(settings_class: type[Settings]) -> Decorator:
    """Decorate `function(..., **settings)`, so that its signature and its docstring list those settings."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        own = list(inspect.signature(function).parameters.values())[:-1]
        return _describe(function, own, settings_class.keys().values())

    return decorate


def _describe(function: Any, own: list[Parameter], settings: Iterable[Setting]) -> Any:
    parameters = {parameter.name: parameter for parameter in own}
    lines = []
    for each in settings:
        default = Parameter.empty if each.default is REQUIRED else each.default
        parameters.setdefault(each.name, Parameter(each.name, Parameter.KEYWORD_ONLY, default=default))
        lines.append(f"{each.name}: {each.description}.")
    function.__signature__ = inspect.signature(function).replace(parameters=list(parameters.values()))
    function.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:\n" + textwrap.indent("\n".join(lines), "    ")
    return function
