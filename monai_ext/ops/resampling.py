"""The stages that have no convolution. They only move memory, so PyTorch's operators serve every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from monai_ext.ops.backend import Backend, Kernel
from monai_ext.ops.cuda.convolution import GpuBackend
from monai_ext.ops.geometry import Borders
from monai_ext.ops.norm import Norm
from monai_ext.ops.stage import Stage, Weights


def make_kernel(backend: Backend, stage: Stage, weights: Weights, shape: Sequence[int]) -> Kernel:
    """Prepare any stage whose whole result has this `shape`."""
    if weights.weight is None or weights.bias is None:
        return ResamplingKernel(backend, stage)
    return backend.kernel(stage, weights.weight, weights.bias, shape)


def _in_pairs(fine: Tensor) -> Tensor:
    """A view with each spatial axis split into its pairs of planes."""
    return fine.view(*fine.shape[:2], *[part for length in fine.shape[2:] for part in (length // 2, 2)])


def _repeat(coarse: Tensor, out: Tensor) -> None:
    """Write each plane twice, along every axis."""
    _in_pairs(out).copy_(coarse.view(*coarse.shape[:2], *[part for length in coarse.shape[2:] for part in (length, 1)]))


def _halve(fine: Tensor, average: bool, out: Tensor, backend: Backend) -> None:
    """Add up or average each pair of planes, along every axis."""
    if isinstance(backend, GpuBackend):
        (torch.mean if average else torch.sum)(_in_pairs(fine), list(range(3, 2 * out.ndim - 2, 2)), out=out)
        return
    join: Callable[..., Tensor] = partial(torch.lerp, weight=0.5) if average else torch.add
    for dim in range(2, fine.ndim):  # On a CPU that is twenty times as fast as one reduction, or pooling.
        even, odd = fine.unflatten(dim, (-1, 2)).unbind(dim + 1)
        fine = join(even, odd, out=out if dim == out.ndim - 1 else backend.empty(even.shape))


class ResamplingKernel(Kernel):
    """Doubles every axis by repeating its planes, or halves it by averaging them."""

    def __init__(self, backend: Backend, stage: Stage) -> None:
        self._backend = backend
        self._doubles = stage.conv.doubles

    def forward(
        self,
        footprint: Tensor,
        borders: Borders,
        norm: Norm | None,
        residual: Tensor | None,
        out: Tensor,
        measure: bool,
    ) -> Tensor | None:
        x = footprint if norm is None else self._backend.activate(footprint, borders, norm)
        result = out if residual is None else self._backend.empty(out.shape)
        if self._doubles:
            _repeat(x, result)
        else:
            _halve(x, True, result, self._backend)
        if residual is not None:
            torch.add(result, residual, out=out)
        return self._backend.moments(out) if measure else None

    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int], into: Tensor | None) -> Tensor:
        result = self._backend.empty(shape)
        if self._doubles:
            _halve(grad, False, result, self._backend)
        else:
            _repeat(grad / 2 ** len(borders), result)
        return result if into is None else into.add_(result)

    def backward_weights(self, footprint: Tensor, borders: Borders, norm: Norm | None, grad: Tensor) -> None:
        raise TypeError("A stage without a convolution has no weight.")

    def weight_gradients(self) -> tuple[Tensor, Tensor]:
        raise TypeError("A stage without a convolution has no weight.")
