"""The Triton kernels as `torch.library` operators, so that `torch.compile`, fake tensors and profilers see them.

Each operator writes to tensors that it is given, and returns nothing. Importing this module needs Triton.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from monai_ext.ops.cuda import triton_kernels as kernels
from monai_ext.ops.geometry import ceil_div

# A kernel that sums has about this many programs, which is several for each multiprocessor of the largest GPUs.
_SUMMING_PROGRAMS = 1024
_TILES_PER_PROGRAM = 4
_ALIGNMENT = 16

_library = torch.library.Library("monai_ext", "FRAGMENT")


class Form(NamedTuple):
    """One of the two forms in which each kernel is compiled: the size of its tiles, and whether its loads are wide."""

    rows: int
    columns: int
    aligned: bool


WIDE = Form(32, 64, aligned=True)
"""For multiples of 16 channels, which it moves 128 bits at a time."""
NARROW = Form(128, 4, aligned=False)
"""For any number of channels, such as the image's and the latent's."""


@cache
def compiled(kernel: Callable, form: Form) -> Any:
    """The kernel, told not to be compiled again for other values. Only the wide form knows of alignment."""
    parameters = inspect.signature(kernel).parameters
    aligned = {name for name, p in parameters.items() if name == "channels" or p.annotation is triton.language.tensor}
    varying = [name for name in parameters if not name.isupper() and not (form.aligned and name in aligned)]
    return triton.jit(kernel, do_not_specialize=varying)


def summing_programs(x: Tensor) -> int:
    """Into how many parts a kernel that sums cuts each channel of each sample."""
    form = WIDE if x.shape[1] % _ALIGNMENT == 0 else NARROW
    tiles, others = ceil_div(math.prod(x.shape[2:]), NARROW.rows), len(x) * ceil_div(x.shape[1], form.columns)
    return max(min(tiles * NARROW.rows // (form.rows * _TILES_PER_PROGRAM), tiles, _SUMMING_PROGRAMS // others), 1)


def _launch(
    kernel: Callable, volumes: Sequence[Tensor], others: Sequence[Tensor | int], programs: int | None = None
) -> None:
    """Run a kernel over the voxels of the last of its `volumes`."""
    batch, channels, *lengths = volumes[-1].shape
    tensors = [*volumes, *(other for other in others if isinstance(other, Tensor))]
    aligned = channels % _ALIGNMENT == 0 and all(tensor.data_ptr() % _ALIGNMENT == 0 for tensor in tensors)
    form, device = WIDE if aligned else NARROW, volumes[0].device
    arguments = [value for x in volumes for value in (x, *(x.stride(dim) // channels for dim in (0, 2, 3, 4)))]
    grid = programs or ceil_div(math.prod(lengths), form.rows), ceil_div(channels, form.columns), batch
    options = {"ROWS": form.rows, "COLUMNS": form.columns, "enable_fp_fusion": True}
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        compiled(kernel, form)[grid](*arguments, *others, *lengths, channels, **options)


def _operator(*mutated: str) -> Callable[[Callable], Callable]:
    """Register a function that writes to its `mutated` arguments. `custom_op` would cost more than a small launch."""

    def register(function: Callable) -> Callable:
        name = f"triton_{function.__name__}"
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"monai_ext::{name}", lambda *_: None, lib=_library)
        return getattr(torch.ops.monai_ext, name).default

    return register


@_operator("out")
def activate(x: Tensor, scale: Tensor | None, shift: Tensor | None, silu: bool, pads: list[int], out: Tensor) -> None:
    factors = [x.new_empty(1, dtype=torch.float32)] * 2 if scale is None or shift is None else [scale, shift]
    _launch(kernels.activate, [x, out], [*factors, int(scale is not None), int(silu), *x.shape[2:], *pads])


@_operator("out")
def upsample(x: Tensor, borders: list[int], out: Tensor) -> None:
    _launch(kernels.upsample, [x, out], [*x.shape[2:], *borders])


@_operator("out")
def upsample_backward(grad: Tensor, borders: list[int], out: Tensor) -> None:
    _launch(kernels.upsample_backward, [grad, out], [*grad.shape[2:], *borders])


@_operator("out", "moments")
def finish(y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, moments: Tensor) -> None:
    volumes = [y, y if residual is None else residual, out]
    _launch(kernels.finish, volumes, [bias, moments, int(residual is not None), 1], moments.shape[3])


@_operator("out")
def measure(x: Tensor, out: Tensor) -> None:
    # With both switches off, the kernel touches neither the residual, the result nor the bias.
    _launch(kernels.finish, [x, x, x], [out, out, 0, 0], out.shape[3])


@_operator("out")
def norm_sums(x: Tensor, grad: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, silu: bool, out: Tensor) -> None:
    _launch(kernels.norm_sums, [x, grad], [mean, scale, shift, out, int(silu)], out.shape[3])


@_operator("grad")
def norm_backward(
    x: Tensor, grad: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, offset: Tensor, slope: Tensor, silu: bool
) -> None:
    _launch(kernels.norm_backward, [x, grad], [mean, scale, shift, offset, slope, int(silu)])
