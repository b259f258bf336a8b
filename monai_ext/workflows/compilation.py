"""`torch.compile` for volumes of any size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Compiler:
    """Compiles each method once, for all sizes."""

    def __init__(self) -> None:
        self._compiled: dict[Callable, Callable] = {}

    def run(self, method: Callable, x: Tensor) -> Any:
        if method not in self._compiled:
            self._compiled[method] = torch.compile(method, fullgraph=True)
        x = x.contiguous().detach()
        for axis in range(2, x.ndim):
            torch._dynamo.maybe_mark_dynamic(x, axis)
        return self._compiled[method](x)
