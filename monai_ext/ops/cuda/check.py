"""The check that a GPU back end's kernels agree with their plain twins on this device, before they are trusted."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from monai_ext.ops.cuda.convolution import GpuBackend, upsampled_shape
from monai_ext.ops.cuda.eager import EagerBackend
from monai_ext.ops.geometry import SAME, UP, interior
from monai_ext.ops.norm import merge_moments
from monai_ext.ops.stage import Stage, Weights

# One count of channels for each form in which the kernels are compiled. Neither fills its last tile.
CHANNELS = (80, 6)
_BORDERS = ((1, 0), (0, 1), (1, 1))


def find_disagreement(backend: GpuBackend) -> str | None:
    """The name of an operator whose result on a tiny input differs from PyTorch's in float32, if there is one."""
    twin = EagerBackend(torch.float32, backend.device)
    tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)
    with torch.no_grad(), torch.autocast(backend.device.type, enabled=False):
        for channels in CHANNELS:
            results = (operator_results(each, backend.dtype, channels) for each in (backend, twin))
            for (name, actual), (_, expected) in zip(*results, strict=True):
                if not (actual.float() - expected).abs().max() <= tolerance * expected.abs().max():  # NaN fails too.
                    return name
    return None


def operator_results(backend: GpuBackend, rounded_to: torch.dtype, channels: int) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)  # The caller's random state is left alone.

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(rounded_to).float().to(backend.device)

    def volume(*lengths: int) -> Tensor:
        """A view into a larger volume, as footprints are."""
        whole = backend.empty((2, channels, *(length + 1 for length in lengths)))
        return interior(whole.copy_(draw(*whole.shape)), ((1, 0),) * 3)

    x = volume(2, 3, 7)
    grad = volume(2, 3, 7)
    residual = volume(2, 3, 7)
    stage = Stage(SAME, channels, channels, 2, 0.1, silu=True)
    weights = Weights(None, None, draw(channels), draw(channels), draw(2, channels))
    norm = backend.norm(stage, weights, draw(3, 2, channels, 30).abs() + 1)

    yield from (("norm_factors", factor) for factor in norm.factors)
    yield "activate", backend.activate(x, _BORDERS, norm)
    yield "pad", backend.activate(x, _BORDERS, None)
    yield "upsample", backend.upsample(x, _BORDERS, UP.far_weight)
    fine = volume(*upsampled_shape(x.shape, _BORDERS)[2:])
    yield "upsample_backward", backend.upsample_backward(fine, _BORDERS, UP.far_weight, x.shape)
    moments = backend.finish(volume(2, 3, 7), draw(channels), residual, residual, measure=True)
    yield "finish", residual
    for name, parts in (("finish", moments), ("moments", backend.moments(x))):
        assert parts is not None
        yield from ((name, moment.float()) for moment in merge_moments(parts, 3))
    yield "norm_sums", backend.norm_sums_(x, grad, norm)
    backend.norm_backward_(x, grad, norm, draw(2, channels), draw(2, channels))
    yield "norm_backward", grad
    grad = volume(2, 3, 7).copy_(x)
    x.mul_(8)  # A fault in the slope shows only if x is large, and the gradient follows it.
    for of_norm in backend.norm_backward_whole_(x, grad, norm, stage.groups):
        assert of_norm is not None
        yield "norm_terms", of_norm
    yield "norm_terms", grad
