"""Replaying a network's calls from a CUDA graph, where the GPU would otherwise wait for Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from time import perf_counter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from monai_ext.execution import modes
from monai_ext.utils.torch_compat import has_hooks

# The host is the limit if a call's work on the device ends within this share of the host's time after the host's.
_DEVICE_LAG = 0.5
_TOLERANCE = 1e-4


def replayed(function: Callable[..., Tensor], networks: Iterable[nn.Module]) -> Callable[..., Tensor]:
    """`function`, replayed where that pays. Its arguments are named tensors, and all else must stay as it is.

    Args:
        function: calls the networks without gradients.
        networks: if one has a hook or a wrapper, that must run in every call, so nothing is replayed.
    """
    layers = [layer for network in networks for layer in network.modules()]
    is_watched = modes.unfusable_mode() or any(has_hooks(layer) or "forward" in vars(layer) for layer in layers)
    return function if is_watched else _Replay(function)


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for the whole process, because cuBLAS keeps a work space for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _Replay:
    """The first call warms up. The second is timed, and a replay of a capture on zeros must give its result."""

    has_failed: ClassVar[bool] = False

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._forms: dict[str, tuple] = {}
        self._is_decided = _Replay.has_failed
        self._graph: Any = None
        self._buffers: Any = None
        self._result: Any = None

    def __call__(self, **inputs: Tensor) -> Tensor:
        forms = {name: (x.shape, x.dtype, x.device) for name, x in inputs.items()}
        if forms == self._forms and self._graph is not None:
            return self._replay(inputs)
        if self._is_decided or not all(x.is_cuda for x in inputs.values()):
            return self._function(**inputs)
        if forms == self._forms:
            return self._decide(inputs)
        self._forms = forms
        return self._function(**inputs)

    def _decide(self, inputs: dict[str, Tensor]) -> Tensor:
        self._is_decided = True
        device = next(iter(inputs.values())).device
        torch.cuda.synchronize(device)
        start = perf_counter()
        result = self._function(**inputs)
        launched = perf_counter()
        torch.cuda.synchronize(device)
        if perf_counter() - launched <= _DEVICE_LAG * (launched - start):
            try:
                self._capture(inputs, device)
                found, expected = self._replay(inputs).nan_to_num(), result.nan_to_num()
                if (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                    return result
                failure = "its result differs"
            except RuntimeError as error:
                failure = str(error).partition("\n")[0]
            _Replay.has_failed = True
            message = f"The denoising step can't be replayed from a CUDA graph ({failure}), so sampling is slower."
            warnings.warn(message, stacklevel=2)
        self._graph = self._result = self._buffers = None
        return result

    def _capture(self, inputs: dict[str, Tensor], device: torch.device) -> None:
        self._buffers = {name: torch.zeros_like(x) for name, x in inputs.items()}
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(device)):
            self._graph.capture_begin(capture_error_mode="thread_local")  # Other threads may go on using the GPU.
            try:
                self._result = self._function(**self._buffers)
            finally:
                self._graph.capture_end()

    def _replay(self, inputs: dict[str, Tensor]) -> Tensor:
        for name, x in inputs.items():
            self._buffers[name].copy_(x)
        self._graph.replay()
        return self._result.clone()  # The next replay overwrites it.
