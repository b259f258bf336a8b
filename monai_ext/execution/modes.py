"""The modes that PyTorch may be in when a pass starts: autocast, autograd, tracing and global hooks."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module


def autocasts(weight: Tensor) -> bool:
    """Whether autocast would convert this weight."""
    return not weight.is_meta and weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type)


def precision(weight: Tensor) -> torch.dtype:
    """The type of the result of a convolution with this weight."""
    return torch.get_autocast_dtype(weight.device.type) if autocasts(weight) else weight.dtype


def needs_grad(x: Tensor, weights: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(weight.requires_grad for weight in weights))


@torch.compiler.assume_constant_result  # Traced by the compiler of torch 2.8, the call would always say yes.
def _exporting() -> bool:
    return torch.compiler.is_exporting()


def capturing() -> bool:
    """Whether the network is being traced, exported or transformed by `torch.func`. All need the plain modules."""
    if torch.compiler.is_compiling():
        return _exporting()
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def unfusable_mode() -> str | None:
    """Says why every layer must be called as a module just now, if that is so."""
    if module._global_forward_hooks or module._global_forward_pre_hooks:
        return "A global hook (register_module_forward_hook or register_module_forward_pre_hook) is on every layer"
    if module._global_backward_hooks or module._global_backward_pre_hooks:
        return "A global hook (register_module_full_backward_hook or its like) is on every layer"
    if forward_ad._current_level >= 0:
        return "Forward-mode automatic differentiation (torch.autograd.forward_ad) is on"
    return None
