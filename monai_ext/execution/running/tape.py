"""Deciding once what some stages do, and from then on only doing it.

On small volumes a GPU waits for Python, and most of Python's time goes into working out which operators to call. That
comes out the same for the same shapes. So the calls are noted on a *tape*, which later passes play with their tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import getitem, itemgetter
from types import NoneType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_ext.execution.running.boxes import GraphRunner
from monai_ext.utils.torch_compat import in_dispatch_mode

Work = Callable[[list[Any], Sequence[Any]], Sequence[Any]]
"""Takes some volumes, which it may remove from their list to free them, and some weights. Any of them may be None."""


def run_taped(
    runner: GraphRunner, key: Hashable, work: Work, volumes: list[Any], weights: Sequence[Any]
) -> Sequence[Any]:
    """`work(volumes, weights)`, whose calls may depend only on the runner, the key and the volumes' layout."""
    if runner.tapes is None or in_dispatch_mode():
        return work(volumes, weights)
    layouts = [None if x is None else (type(x), x.dtype, x.shape, x.stride(), x.data_ptr() % 16) for x in volumes]
    label = key, tuple(layouts)
    if label in runner.tapes:
        return (runner.tapes[label] or work)(volumes, weights)
    # One tensor may be in two places now, where a later pass has two.
    volumes[:], weights = ([None if x is None else x.detach() for x in each] for each in (volumes, weights))
    with _Tape(volumes, weights) as tape:
        results = work(volumes, weights)
    runner.tapes[label] = tape.finish(results)
    return results


def _with_keywords(function: Callable, names: Sequence[str], *arguments: Any) -> Any:
    """Call a function whose last arguments go by these names."""
    return function(*arguments[: -len(names)], **dict(zip(names, arguments[-len(names) :], strict=True)))


class _Tape(TorchFunctionMode):
    """Notes each call that makes or changes a tensor. Arguments and results are numbers in a list of *slots*."""

    def __init__(self, volumes: Sequence[Any], weights: Sequence[Any]) -> None:
        self._slots: list[Any] = []  # Constants are there from the start.
        self._calls: list[tuple[Callable, Callable, int]] = []
        self._tensors: dict[int, tuple[int, weakref.ref]] = {}
        self._is_valid = True
        for tensor in (*volumes, *weights):
            self._slot_for(tensor)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        parts = result if isinstance(result, tuple) else ()
        if result is None or any(isinstance(part, Tensor) for part in (result, *parts)):
            if any(isinstance(value, Tensor) for value in kwargs.values()):
                func, args = partial(_with_keywords, func, list(kwargs)), (*args, *kwargs.values())
            elif kwargs:
                func = partial(func, **kwargs)
            whole = self._note(func, list(map(self._find, args)), result)
            for index, part in enumerate(parts):
                self._note(getitem, [whole, self._find(index)], part)
            if parts:
                self._clear(whole)
        return result

    def finish(self, results: Sequence[Any]) -> Work | None:
        """What plays the tape, unless a tensor has come from somewhere else."""
        self._results = list(map(self._find, results))
        self._tensors.clear()
        return self._play if self._is_valid else None

    def _play(self, volumes: list[Any], weights: Sequence[Any]) -> list[Any]:
        slots = self._slots.copy()
        slots[: len(volumes) + len(weights)] = *volumes, *weights
        volumes.clear()
        for function, read, slot in self._calls:
            slots[slot] = function(*read(slots))
        return [slots[slot] for slot in self._results]

    def _note(self, function: Callable, reads: list[int], result: Any) -> int:
        read = itemgetter(*reads) if len(reads) > 1 else itemgetter(slice(reads[0], reads[0] + 1))
        self._calls.append((function, read, self._slot_for(result)))
        return self._calls[-1][2]

    def _slot_for(self, result: Any) -> int:
        """A new slot, which is cleared where the tensor died in the noted pass. So both have the same peak."""
        key = id(result)
        if key in self._tensors:
            return self._tensors[key][0]
        self._slots.append(None)
        if isinstance(result, Tensor):
            self._tensors[key] = (
                len(self._slots) - 1,
                weakref.ref(result, lambda _: self._clear(self._tensors.pop(key)[0])),
            )
        return len(self._slots) - 1

    def _clear(self, slot: int) -> None:
        self._calls.append((NoneType, itemgetter(slice(0)), slot))

    def _find(self, value: Any) -> int:
        if id(value) in self._tensors:
            return self._tensors[id(value)][0]
        parts = value if isinstance(value, list | tuple) else [value]
        self._is_valid &= not any(isinstance(part, Tensor) for part in parts)
        self._slots.append(value)
        return len(self._slots) - 1
