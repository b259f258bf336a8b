"""Running one block's stages on their own, for networks whose own `forward` leads from block to block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from monai_ext.execution import modes
from monai_ext.execution.compiled import run_compiled
from monai_ext.execution.graph import Node
from monai_ext.execution.running.boxes import GraphRunner, runner_for
from monai_ext.execution.running.stagewise import run_stagewise
from monai_ext.ops.backend import Kernel
from monai_ext.ops.memory import reusing_pages
from monai_ext.ops.select import choose_backend
from monai_ext.ops.stage import Weights
from monai_ext.utils.hardware import free_memory

# The rest of the memory that is free when a pass starts is for its activations.
_MEMORY_FOR_WEIGHTS = 0.25


class _KeptKernels:
    """The prepared weights of blocks, for as many of them as there is room."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[nn.Module, GraphRunner], list[Kernel | None] | None] = {}
        self._room: dict[torch.device, float] = {}

    def get(self, module: nn.Module, runner: GraphRunner, weights: Sequence[Weights]) -> list[Kernel | None] | None:
        if (module, runner) not in self._kernels:
            self._kernels[module, runner] = self._prepare(runner, weights)
        return self._kernels[module, runner]

    def _prepare(self, runner: GraphRunner, weights: Sequence[Weights]) -> list[Kernel | None] | None:
        device = runner.backend.device
        if device not in self._room:
            self._room[device] = _MEMORY_FOR_WEIGHTS * (free_memory(device) or 0)
        size = sum(map(runner.kernel_bytes, runner.steps))
        if size > self._room[device]:
            return None
        self._room[device] -= size
        return [runner.kernel(i, own) if i in runner.steps else None for i, own in enumerate(weights, 1)]


_kept: ContextVar[_KeptKernels | None] = ContextVar("kept", default=None)


@contextmanager
def constant_weights() -> Iterator[None]:
    """Within this context no weight may change. Calls without gradients then prepare each block's weights only once."""
    token = _kept.set(_KeptKernels())
    try:
        yield
    finally:
        _kept.reset(token)


def _for_batch(weights: Weights, batch: int) -> Weights:
    """One embedding may serve the whole batch."""
    assert weights.embedding is not None and weights.norm_weight is not None
    shape = batch, weights.norm_weight.shape[0]
    return weights if weights.embedding.shape == shape else weights._replace(embedding=weights.embedding.expand(shape))


def run_block(module: nn.Module, nodes: tuple[Node, ...], weights: Sequence[Weights], x: Tensor) -> Tensor:
    """The output of a module that has these nodes and weights, in any layout."""
    weight = next(own.weight for own in weights if own.weight is not None)
    dtype = modes.precision(weight)
    if x.dtype != dtype or x.device != weight.device:
        modes.check_type(x, weight)
    if x.ndim != weight.ndim:
        raise ValueError(f"The input has the shape {tuple(x.shape)}, but it needs {weight.ndim} dimensions.")
    weights = [own if own.embedding is None else _for_batch(own, x.shape[0]) for own in weights]
    if torch.compiler.is_compiling():
        return run_compiled(nodes, weights, x, dtype, slabs=1, planned=False)
    runner = runner_for(nodes, x.shape, choose_backend(dtype, x.device, x.ndim - 2).backend, 1, False)
    with reusing_pages():
        return _run(module, runner, weights, x)


def _run(module: nn.Module, runner: GraphRunner, weights: Sequence[Weights], x: Tensor) -> Tensor:
    if modes.needs_grad(x, (tensor for own in weights for tensor in own if tensor is not None)):
        return run_stagewise(runner, weights, x, with_gradients=True)
    kept = _kept.get()
    kernels = None if kept is None else kept.get(module, runner, weights)
    if kernels is not None and runner.tapes is not None:  # A tape takes the prepared weights as its inputs.
        weights = [
            Weights(getattr(kernel, "weight", None), *own[1:]) for kernel, own in zip(kernels, weights, strict=True)
        ]
        kernels = None
    return run_stagewise(runner, weights, x, with_gradients=False, kernels=kernels)
