"""The Triton kernels as `torch.library` operators, so that fake tensors and dispatch modes see them.

Each operator writes to tensors that it is given, and returns nothing. Importing this module needs Triton.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from monai_ext.ops.cuda import triton_kernels as kernels
from monai_ext.ops.geometry import ceil_div
from monai_ext.utils.torch_compat import in_dispatch_mode

# A kernel that sums has about this many programs, which is several for each multiprocessor of the largest GPUs.
_SUMMING_PROGRAMS = 1024
_TILES_PER_PROGRAM = 4
_ALIGNMENT = 16
_MOMENTS_BLOCK = 1024
_SUMS_TILE = 4, 256

_library = torch.library.Library("monai_ext", "FRAGMENT")
_binaries: dict[tuple, Any] = {}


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
def compiled(kernel: Callable, aligned: bool) -> Any:
    """The kernel, told not to be compiled again for other values. Only the wide form knows of alignment."""
    parameters = inspect.signature(kernel).parameters
    known = {name for name, p in parameters.items() if name == "channels" or p.annotation is triton.language.tensor}
    known.discard("bias")  # A weight may lie anywhere, and elsewhere in the next pass that plays a tape.
    varying = [name for name in parameters if not name.isupper() and not (aligned and name in known)]
    return triton.jit(kernel, do_not_specialize=varying)


@lru_cache(maxsize=4096)
def summing_programs(shape: torch.Size) -> int:
    """Into how many parts a kernel that sums cuts each channel of each sample."""
    form = WIDE if shape[1] % _ALIGNMENT == 0 else NARROW
    tiles = ceil_div(math.prod(shape[2:]), NARROW.rows)
    others = shape[0] * ceil_div(shape[1], form.columns)
    return max(min(tiles * NARROW.rows // (form.rows * _TILES_PER_PROGRAM), tiles, _SUMMING_PROGRAMS // others), 1)


def _start(kernel: Callable, aligned: bool, grid: tuple[int, int, int], *arguments: Any) -> None:
    """Launch a kernel whose first argument tells the device and the type."""
    first = arguments[0]
    if has_torch_function_unary(first):  # A tape notes the launch as one call.
        return handle_torch_function(_start, (first,), kernel, aligned, grid, *arguments)
    device = first.get_device()
    if first.is_cuda and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _start(kernel, aligned, grid, *arguments)
    # Nothing else decides which binary runs, so Triton need not look through the arguments for it at every launch.
    key = kernel, aligned, first.dtype, device
    known = _binaries.get(key)
    if known is not None:  # As `binary[grid](*arguments)`, less the profiler's hooks, which cost more than the rest.
        run, stream_of, fixed = known
        return run(*grid, stream_of(device), *fixed, *arguments)
    binary = compiled(kernel, aligned)[grid](*arguments, enable_fp_fusion=True)
    if binary is not None and not torch.version.hip:  # For AMD's GPUs, a tensor's size decides too.
        fixed = binary.function, binary.packed_metadata, None, None, None
        _binaries[key] = binary.run, triton.runtime.driver.active.get_current_stream, fixed
    return None


def _launch(
    kernel: Callable,
    volumes: Sequence[Tensor],
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    programs: int | None = None,
) -> None:
    """Run a kernel over the voxels of the last of its `volumes`. Its other `tensors` are float32."""
    batch, channels, nx, ny, nz = volumes[-1].shape
    arguments: list[Any] = []
    low_bits = channels
    previous = None
    for volume in volumes:
        if volume is not previous:
            sn, _, sx, sy, sz = volume.stride()
            previous, passed = volume, (volume, sn // channels, sx // channels, sy // channels, sz // channels)
            low_bits |= volume.data_ptr()
        arguments += passed
    for tensor in tensors[kernel is kernels.finish :]:  # Its first one is the bias.
        low_bits |= tensor.data_ptr()
    rows, columns, aligned = NARROW if low_bits % _ALIGNMENT else WIDE
    grid = programs or ceil_div(nx * ny * nz, rows), ceil_div(channels, columns), batch
    _start(kernel, aligned, grid, *arguments, *tensors, *numbers, nx, ny, nz, channels, rows, columns)


def _operator(*mutated: str) -> Callable[[Callable], Callable]:
    """Register a function that writes to its `mutated` arguments. `custom_op` would cost more than a small launch."""

    def register(function: Callable) -> Callable:
        name = f"triton_{function.__name__}"
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"monai_ext::{name}", lambda *_: None, lib=_library)
        operator = getattr(torch.ops.monai_ext, name).default

        def call(first: Tensor, *others: Any) -> None:
            # The way through the dispatcher costs as much as the launch, so it is taken only if something is watching.
            is_watched = type(first) is not Tensor or in_dispatch_mode()
            (operator if is_watched else function)(first, *others)

        return call

    return register


@_operator("out")
def norm_factors(
    moments: Tensor, weight: Tensor, bias: Tensor, embedding: Tensor | None, groups: int, eps: float, out: Tensor
) -> None:
    _, batch, channels, parts = moments.shape
    tensors = moments, weight, bias, bias if embedding is None else embedding, out
    numbers = int(embedding is not None), groups, channels // groups, parts, float(eps), _MOMENTS_BLOCK
    _start(kernels.norm_factors, False, (batch * groups, 1, 1), *tensors, *numbers)


@_operator("of_weight", "of_bias", "offset", "slope")
def norm_terms(
    sums: Tensor,
    factors: Tensor,
    groups: int,
    voxels: int,
    of_weight: Tensor,
    of_bias: Tensor,
    offset: Tensor,
    slope: Tensor,
) -> None:
    _, batch, channels, parts = sums.shape
    numbers = batch, channels // groups, parts, groups / (channels * voxels), *_SUMS_TILE
    _start(
        kernels.norm_terms, False, (groups, batch + 1, 1), sums, factors, of_weight, of_bias, offset, slope, *numbers
    )


@_operator("out")
def activate(x: Tensor, factors: Tensor | None, silu: bool, pads: list[int], out: Tensor) -> None:
    has_norm = factors is not None
    factors = x.new_empty(1, dtype=torch.float32) if factors is None else factors
    _launch(kernels.activate, [x, out], [factors], [int(has_norm), int(silu), *x.shape[2:], *pads])


@_operator("out")
def upsample(x: Tensor, borders: list[int], far_weight: float, out: Tensor) -> None:
    _launch(kernels.upsample, [x, out], [], [*x.shape[2:], *borders, far_weight])


@_operator("out")
def upsample_backward(grad: Tensor, borders: list[int], far_weight: float, out: Tensor) -> None:
    _launch(kernels.upsample_backward, [grad, out], [], [*grad.shape[2:], *borders, far_weight])


@_operator("out", "moments")
def finish(y: Tensor, bias: Tensor, residual: Tensor | None, out: Tensor, moments: Tensor | None) -> None:
    volumes = [y, y if residual is None else residual, out]
    switches = [int(residual is not None), 1, int(moments is not None)]
    _launch(
        kernels.finish, volumes, [bias, bias if moments is None else moments], switches, summing_programs(out.shape)
    )


@_operator("out")
def measure(x: Tensor, out: Tensor) -> None:
    # With these switches, the kernel touches neither the residual, the result nor the bias.
    _launch(kernels.finish, [x, x, x], [out, out], [0, 0, 1], out.shape[3])


@_operator("out")
def norm_sums(x: Tensor, grad: Tensor, factors: Tensor, silu: bool, out: Tensor) -> None:
    _launch(kernels.norm_sums, [x, grad], [factors, out], [int(silu)], out.shape[3])


@_operator("grad")
def norm_backward(x: Tensor, grad: Tensor, factors: Tensor, silu: bool, offset: Tensor, slope: Tensor) -> None:
    _launch(kernels.norm_backward, [x, grad], [factors, offset, slope], [int(silu)])
