"""Which kernel runs a convolution, and in which precision."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from monai_ext.ops.direct import DirectKernel
from monai_ext.ops.geometry import ConvKind
from monai_ext.ops.narrow import NarrowKernel
from monai_ext.ops.norm import wide
from monai_ext.ops.winograd import WinogradKernel
from monai_ext.utils.hardware import cpu_flags

Kernel = DirectKernel | WinogradKernel

# With fewer output voxels or fewer pairs of channels, the transforms cost more than the saved multiplications.
_WINOGRAD_VOXELS = 16**3
_WINOGRAD_PAIRS = 32**2
_NARROW_CHANNELS = 4
# The instruction sets with which PyTorch rounds the factors of a float32 matrix product, if a setting lets it.
_ROUNDING = {"medium": {"amx_bf16", "bf16"}, "bf16": {"amx_bf16", "bf16"}, "tf32": {"amx_fp16"}}


def arithmetic(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The precision in which to convolve activations that are stored as `dtype`.

    Winograd's transforms need float32, and save more than 16-bit arithmetic does on a CPU without matrix units.
    """
    has_matrix_units = device.type != "cpu" or (dtype == torch.bfloat16 and "amx_bf16" in (cpu_flags() or ()))
    return dtype if has_matrix_units else wide(dtype)


def _rounds_products() -> bool:
    """Whether `torch.set_float32_matmul_precision` is in effect on this CPU. It isn't meant for convolutions."""
    matmul = getattr(torch.backends.mkldnn, "matmul", None)  # Since PyTorch 2.9.
    setting = torch.get_float32_matmul_precision() if matmul is None else matmul.fp32_precision
    return setting in _ROUNDING and bool(_ROUNDING[setting] & (cpu_flags() or set()))


def choose_kernel(
    kind: ConvKind, in_channels: int, out_shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> type[Kernel]:
    """Our own kernels where they have been measured to win, and PyTorch's everywhere else."""
    if device.type != "cpu" or len(out_shape) != 5 or dtype != wide(dtype) or kind not in (ConvKind.SAME, ConvKind.UP):
        return DirectKernel
    if _rounds_products():  # Ours are made of matrix products, and Winograd's would magnify the error.
        return DirectKernel
    if kind is ConvKind.SAME and out_shape[1] <= min(_NARROW_CHANNELS, in_channels // 16):
        return NarrowKernel
    voxels, pairs = out_shape[0] * math.prod(out_shape[2:]), in_channels * out_shape[1]
    wins = voxels >= _WINOGRAD_VOXELS and pairs >= _WINOGRAD_PAIRS and in_channels > _NARROW_CHANNELS
    return WinogradKernel if wins else DirectKernel
