"""The operators `torch.ops.monai_ext.*`, which are the only way into the native code.

That code trusts its arguments, so every size, stride and type is checked here. Each operator takes the name of an
instruction set and a number of threads first, and writes its results to tensors that it is given.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from monai_ext.ops.cpu.native.library import DTYPES, Convolution, NormGradient, Source, Target, Volume, Weight, load
from monai_ext.ops.memory import Buffer

_OPERATORS = torch.library.Library("monai_ext", "FRAGMENT")
_THREAD = threading.local()

# A convolution's input. Output o reads `footprint[origin + stride * o + tap]` along each axis, and zeros outside the
# footprint. Before that, the footprint is either upsampled, or multiplied by `scale` and moved by `shift`.
_INPUT = (
    "Tensor footprint, Tensor? scale, Tensor? shift, bool silu, str upsampling, "
    "int[] origin, int[] taps, int stride, bool winograd, bool few_tiles"
)
_NORM = "Tensor mean, Tensor scale, Tensor shift, bool silu"


def scratch() -> Buffer:
    """The scratch memory of this thread's calls. It is reused for as long as anyone holds on to it."""
    buffer = _THREAD.scratch() if hasattr(_THREAD, "scratch") else None
    if buffer is None:
        buffer = Buffer(torch.float32, torch.device("cpu"))
        _THREAD.scratch = weakref.ref(buffer)
    return buffer


def _operator(arguments: str) -> Callable[[Callable[..., int]], Callable[..., None]]:
    """Register a function that returns the native code's status, and replace it with its operator."""

    def register(function: Callable[..., int]) -> Callable[..., None]:
        def run(instructions: str, threads: int, *others: Any) -> None:
            if threads < 1:
                raise ValueError(f"threads must be at least 1, not {threads}.")
            if function(instructions, threads, *others):
                raise MemoryError(f"There isn't enough memory to run monai_ext::{name}.")

        name = function.__name__
        _OPERATORS.define(f"{name}(str instructions, int threads, {arguments}) -> ()")
        _OPERATORS.impl(name, run, "CPU")
        return getattr(torch.ops.monai_ext, name).default

    return register


def _describe(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)} with strides {x.stride()}"


def _volume(name: str, x: Tensor, shape: Sequence[int] | None = None, written: bool = False) -> Volume:
    if x.ndim != 5 or not x.numel() or x.dtype not in DTYPES or (x.shape[1] > 1 and x.stride(1) != 1):
        raise ValueError(f"{name} must be a channels-last 3D volume of 16 or 32-bit floats, not {_describe(x)}.")
    if shape is not None and x.shape != tuple(shape):
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(x.shape)}.")
    if written and any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} is written to, so it can't be expanded, as {_describe(x)} is.")
    sample_stride, _, *strides = (stride * x.itemsize for stride in x.stride())
    return Volume(x.data_ptr(), DTYPES.index(x.dtype), *x.shape[:2], x.shape[2:], sample_stride, tuple(strides))


def _dense(name: str, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
    if x is None:
        return None
    if x.shape != shape or x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"{name} must be contiguous {dtype} of shape {shape}, not {_describe(x)}.")
    return x.data_ptr()


def _upsampling_number(upsampling: str) -> int:
    """As `Upsampling` in volume.h. It raises a ValueError for any other name."""
    return ("", "linear", "nearest").index(upsampling)


def _convolution(
    threads: int,
    target: Target,
    footprint: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    silu: bool,
    upsampling: str,
    origin: Sequence[int],
    taps: Sequence[int],
    stride: int,
    winograd: bool,
    few_tiles: bool,
) -> Convolution:
    volume = _volume("footprint", footprint, (target.volume.samples, *footprint.shape[1:]))
    if (scale is None) != (shift is None) or (silu and scale is None) or (upsampling and scale is not None):
        raise ValueError("A norm needs both scale and shift, SiLU needs a norm, and upsampling allows none.")
    if len(origin) != 3 or max(map(abs, origin)) >= 2**40 or len(taps) != 3 or not {*taps} <= {1, 2, 3}:
        raise ValueError(f"Each of three axes needs an origin and 1 to 3 taps, not {origin} and {taps}.")
    if (
        stride not in ((1,) if upsampling or winograd else (1, 2))
        or (winograd and {*taps} != {3})
        or few_tiles > winograd
    ):
        raise ValueError(f"There is no convolution with {stride=}, {taps=}, {upsampling=} and {winograd=}.")
    factors = _dense("scale", scale, *footprint.shape[:2]), _dense("shift", shift, *footprint.shape[:2])
    source = Source(volume, *factors, silu, _upsampling_number(upsampling))
    return Convolution(source, target, tuple(origin), tuple(taps), stride, winograd, few_tiles, threads)


def _norm(
    threads: int, x: Tensor, grad: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, silu: bool
) -> NormGradient:
    volumes = _volume("x", x), _volume("grad", grad, x.shape, written=True)
    factors = (_dense(*named, *x.shape[:2]) for named in (("mean", mean), ("scale", scale), ("shift", shift)))
    return NormGradient(*volumes, *factors, silu, threads)


def _weight(weight: Tensor, taps: Sequence[int], winograd: bool) -> Weight:
    if weight.ndim != 3 or not weight.numel() or weight.dtype != torch.float32:
        raise ValueError(f"weight must be float32 [outputs, inputs, taps], not {_describe(weight)}.")
    if not (27 if winograd else 1) <= len(taps) <= 27 or not all(0 <= tap < weight.shape[2] for tap in taps):
        raise ValueError(f"The taps {taps} don't suit a weight of shape {tuple(weight.shape)} with {winograd=}.")
    offsets = tuple(tap * weight.stride(2) for tap in taps)
    return Weight(weight.data_ptr(), *weight.shape[:2], len(taps), *weight.stride()[:2], offsets)


@_operator("Tensor weight, int[] taps, bool winograd, Tensor(a!) prepared")
def prepare(instructions: str, threads: int, weight: Tensor, taps: list[int], winograd: bool, prepared: Tensor) -> int:
    """Lay out these taps of a weight `[outputs, inputs, all taps]`, in this order, for `convolve`."""
    library = load(instructions)
    described = _weight(weight, taps, winograd)
    room = _dense("prepared", prepared, library.prepared_floats(weight.shape[1], len(weight), len(taps), winograd))
    return library.prepare(described, winograd, room, threads)


@_operator(
    f"Tensor(a!) out, Tensor(b!)? moments, Tensor prepared, int[] order, Tensor? bias, Tensor? residual, {_INPUT}"
)
def convolve(
    instructions: str,
    threads: int,
    out: Tensor,
    moments: Tensor | None,
    prepared: Tensor,
    order: list[int],
    bias: Tensor | None,
    residual: Tensor | None,
    *source: Any,
) -> int:
    """Write the convolution plus `bias` and `residual` to `out`, and the moments of that to `moments`.

    With `few_tiles`, nothing is prepared: `prepared` and `order` are what `prepare` would be given.
    """
    library = load(instructions)
    box = _volume("out", out, written=True)
    added = Volume() if residual is None else _volume("residual", residual, out.shape)
    call = _convolution(threads, Target(box, added, _dense("bias", bias, box.channels)), *source)
    inputs = call.source.volume.channels
    result = _dense("moments", moments, 3, *out.shape[:2], 1, dtype=torch.float64)
    room = scratch().take(library.convolve_scratch(call))
    if not call.few_tiles:
        floats = library.prepared_floats(inputs, box.channels, math.prod(call.taps), call.winograd)
        return library.convolve(call, _dense("prepared", prepared, floats), room.data_ptr(), result)
    if prepared.shape[:2] != (box.channels, inputs):
        raise ValueError(f"The weight must be from {inputs} to {box.channels} channels, not {_describe(prepared)}.")
    return library.convolve_few_tiles(call, _weight(prepared, order, True), room.data_ptr(), result)


@_operator(f"Tensor(a!) weight, Tensor(b!) bias, Tensor grad, {_INPUT}")
def weight_gradient(instructions: str, threads: int, weight: Tensor, bias: Tensor, grad: Tensor, *source: Any) -> int:
    """Add the gradients of a convolution's weight and bias to `weight` and to `bias`, which is float64."""
    library = load(instructions)
    call = _convolution(threads, Target(_volume("grad", grad)), *source)
    weights = _dense("weight", weight, grad.shape[1], call.source.volume.channels, *call.taps)
    biases = _dense("bias", bias, grad.shape[1], dtype=torch.float64)
    room = scratch().take(library.weight_gradient_scratch(call))
    return library.weight_gradient(call, room.data_ptr(), weights, biases)


@_operator("Tensor(a!) coarse, Tensor fine, int[] origin, str upsampling")
def upsampling_gradient(
    instructions: str, threads: int, coarse: Tensor, fine: Tensor, origin: list[int], upsampling: str
) -> int:
    """Add to `coarse` what it gets from the part of its upsampled gradient that starts at `origin`."""
    target = _volume("coarse", coarse, written=True)
    part = _volume("fine", fine, (*coarse.shape[:2], *fine.shape[2:]))
    axes = zip(origin, part.size, target.size, strict=True)
    if not all(0 <= start <= 2 * whole - length for start, length, whole in axes):
        raise ValueError(f"{tuple(fine.shape)} at {origin} doesn't lie within {tuple(coarse.shape)}, upsampled.")
    return load(instructions).upsampling_gradient(
        part, type(part.size)(*origin), target, _upsampling_number(upsampling), threads
    )


@_operator("Tensor(a!) result, Tensor x")
def moments(instructions: str, threads: int, result: Tensor, x: Tensor) -> int:
    """Write the moments of each channel to `result`."""
    volume = _volume("x", x)
    return load(instructions).moments(
        volume, _dense("result", result, 3, *x.shape[:2], 1, dtype=torch.float64), threads
    )


@_operator(f"Tensor(a!) sums, Tensor x, Tensor grad, {_NORM}")
def norm_sums(instructions: str, threads: int, sums: Tensor, x: Tensor, *others: Any) -> int:
    """Add the results of `Backend.norm_sums_` to `sums`. The gradient stays as it is."""
    call = _norm(threads, x, *others)
    return load(instructions).norm_sums(call, _dense("sums", sums, 2, *x.shape[:2], dtype=torch.float64))


@_operator(f"Tensor offset, Tensor slope, Tensor x, Tensor(a!) grad, {_NORM}")
def norm_backward(instructions: str, threads: int, offset: Tensor, slope: Tensor, x: Tensor, *others: Any) -> int:
    """As `Backend.norm_backward_`."""
    call = _norm(threads, x, *others)
    factors = _dense("offset", offset, *x.shape[:2]), _dense("slope", slope, *x.shape[:2])
    return load(instructions).norm_backward(call, *factors)
