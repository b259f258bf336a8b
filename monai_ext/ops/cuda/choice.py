"""What a GPU can run: Triton's kernels, and bfloat16."""

from __future__ import annotations

import warnings
from functools import cache

import torch

from monai_ext.ops.cuda.check import find_disagreement
from monai_ext.ops.cuda.convolution import GpuBackend
from monai_ext.ops.cuda.eager import EagerBackend
from monai_ext.utils.torch_compat import in_fake_mode


def choose_gpu_backend(dtype: torch.dtype, device: torch.device, spatial_dims: int) -> tuple[GpuBackend, str]:
    """The back end with Triton's kernels if they work here, otherwise the eager one; and the reason."""
    if device.type != "cuda" or dtype == torch.float64 or spatial_dims != 3:
        return EagerBackend(dtype, device), "Triton's kernels are for 3D volumes in 16 or 32 bits on CUDA"
    cls, reason = _import_triton()
    if cls is None:
        return EagerBackend(dtype, device), reason
    fused = cls(dtype, device)
    if in_fake_mode():  # Fake tensors have no values to check.
        return fused, reason
    failure = find_failure(fused)
    return (
        (EagerBackend(dtype, device), failure) if failure else (fused, f"{reason}, and its kernels passed their check")
    )


def supports_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 may be used. On older GPUs, its convolutions take a fallback that no memory budget covers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8


@cache
def _import_triton() -> tuple[type[GpuBackend] | None, str]:
    try:
        import triton

        from monai_ext.ops.cuda.fused import TritonBackend
    except ImportError as error:
        return None, f"Triton can't be imported ({error})"
    except Exception as error:  # A version of Triton that doesn't understand the kernels.
        return None, _warn(f"Triton's kernels can't be loaded ({error!r})")
    return TritonBackend, f"Triton {triton.__version__} is installed"


@cache
def find_failure(backend: GpuBackend) -> str | None:
    """Build and check every kernel, once for each device and type."""
    try:
        name = find_disagreement(backend)
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernels, so they are checked again next time.
    except Exception as error:  # Triton raises all kinds: for a missing C compiler, an old driver or an old GPU.
        return _warn(f"Triton's kernels can't be built or run on {backend.device} ({error!r})")
    return None if name is None else _warn(f"Triton's kernel {name} gives wrong results on {backend.device}")


def _warn(failure: str) -> str:
    message = f"{failure}, so PyTorch's operators are used. They are slower. MONAI_EXT_KERNELS=0 silences this."
    warnings.warn(message, stacklevel=2)
    return failure
