"""Loading the native libraries, and the structures that their functions take."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, Structure, c_int64, c_void_p
from functools import cache

import torch

from monai_ext.ops.cpu.native import build

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The types in which volumes can be stored. A volume's `format` is its place here."""

_Triple = c_int64 * 3
_FIRST_PROCESS = os.getpid()


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# Each of these mirrors the structure of the same name in the headers, where its fields are explained.
class Volume(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_each(c_int64, "format samples channels"),
        ("size", _Triple),
        ("sample_stride", c_int64),
        ("stride", _Triple),
    )


class Source(Structure):
    _fields_ = (("volume", Volume), *_each(c_void_p, "scale shift"), *_each(c_int64, "has_silu upsampling"))


class Target(Structure):
    _fields_ = (*_each(Volume, "volume residual"), ("bias", c_void_p))


class Convolution(Structure):
    _fields_ = (
        ("source", Source),
        ("target", Target),
        *_each(_Triple, "origin taps"),
        *_each(c_int64, "stride winograd few_tiles threads"),
    )


class Weight(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_each(c_int64, "outputs inputs taps output_stride input_stride"),
        ("tap_offsets", c_int64 * 27),
    )


class NormGradient(Structure):
    _fields_ = (*_each(Volume, "x grad"), *_each(c_void_p, "mean scale shift"), *_each(c_int64, "has_silu threads"))


_FUNCTIONS: dict[str, list[type]] = {
    "processor_level": [],
    "use_openmp_in": [c_int64],
    "prepared_floats": [c_int64] * 4,
    "prepare": [POINTER(Weight), c_int64, c_void_p, c_int64],
    "convolve_scratch": [POINTER(Convolution)],
    "convolve": [POINTER(Convolution), c_void_p, c_void_p, c_void_p],
    "convolve_few_tiles": [POINTER(Convolution), POINTER(Weight), c_void_p, c_void_p],
    "weight_gradient_scratch": [POINTER(Convolution)],
    "weight_gradient": [POINTER(Convolution), c_void_p, c_void_p, c_void_p],
    "upsampling_gradient": [POINTER(Volume), _Triple, POINTER(Volume), c_int64, c_int64],
    "moments": [POINTER(Volume), c_void_p, c_int64],
    "norm_sums": [POINTER(NormGradient), c_void_p],
    "norm_backward": [POINTER(NormGradient), c_void_p, c_void_p],
}


@cache
def load(instructions: str) -> ctypes.CDLL:
    """The library for one instruction set. Its functions release the GIL.

    Raises:
        OSError: it can't be used here. The message says why, and what to do.
    """
    names = list(build.INSTRUCTION_SETS)
    if names.index(instructions) > 0 and names.index(instructions) > load("portable").processor_level():
        raise OSError(f"this processor has no {instructions.upper()} instructions")
    path = build.FOLDER / build.library_name(instructions)
    if not path.exists():
        state = "was built from other sources" if any(build.FOLDER.glob(f"{instructions}.*.so")) else "wasn't built"
        raise OSError(f"the native code {state}; install GCC or Clang with C++, and then this package again")
    library = ctypes.CDLL(str(path))
    for name, arguments in _FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = c_int64
    library.use_openmp_in(_FIRST_PROCESS)
    return library


@cache
def problem(instructions: str) -> str | None:
    """Why this instruction set can't be used here, or None if it can."""
    try:
        load(instructions)
    except OSError as error:
        return str(error)
    return None


def usable() -> list[str]:
    """The instruction sets that are built and that this processor has, slowest first."""
    return [name for name in build.INSTRUCTION_SETS if problem(name) is None]
