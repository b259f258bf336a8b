"""Every use of PyTorch's private names, so that a new release of PyTorch has one place to break."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.autograd import forward_ad
from torch.nn.modules import module as global_state


def children(module: nn.Module) -> Mapping[str, Any]:
    """The submodules by name. This is many times faster than reading them as attributes."""
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """The parameters that are registered on the module itself, by name."""
    return module._parameters


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def has_global_forward_hooks() -> bool:
    return bool(global_state._global_forward_hooks or global_state._global_forward_pre_hooks)


def has_global_backward_hooks() -> bool:
    return bool(global_state._global_backward_hooks or global_state._global_backward_pre_hooks)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or one of their like is running."""
    return torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` is watching the operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_fake_mode() -> bool:
    """Whether tensors have shapes but no values just now."""
    return in_dispatch_mode() and active_fake_mode() is not None


def is_batched(grad: Tensor) -> bool:
    """Whether this is many gradients in one, as `is_grads_batched` and `vmap` make them."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_functorch_wrapped_tensor(grad)


def take_saved_tensors(ctx: Any) -> list[Any]:
    """An autograd function's saved tensors. Unless the graph is retained, only this list holds them from now on."""
    tensors = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return tensors


def without_autocast() -> Any:
    """A context like `torch.autocast(..., enabled=False)`, for all devices and at a tenth of its cost."""
    return torch._C._DisableAutocast()


def onednn_has_bfloat16() -> bool:
    """Whether oneDNN convolves in bfloat16 on this processor. With AVX2 alone it doesn't."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def mark_dynamic(x: Tensor, dim: int) -> None:
    """Ask `torch.compile` not to specialise on the length of this dimension."""
    torch._dynamo.maybe_mark_dynamic(x, dim)


def inductor_cache_folders() -> tuple[str, str]:
    """The folder in which `torch.compile` keeps its files now, and the one that it takes by default."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir  # This is slow to import.

    return os.path.abspath(cache_dir()), os.path.abspath(default_cache_dir())


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def shut_down_workers(batches: Any) -> None:
    """End the worker processes of an iterator over a `DataLoader`."""
    batches._shutdown_workers()


def without_subclasses() -> Any:
    """A context in which operators treat a subclass of `Tensor` as a plain one."""
    return torch._C.DisableTorchFunctionSubclass()
