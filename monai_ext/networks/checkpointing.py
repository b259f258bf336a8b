"""Gradient checkpointing, block by block, for MONAI's generative networks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiResBlock
from monai.networks.blocks import SpatialAttentionBlock
from monai.networks.nets.autoencoderkl import AEKLResBlock
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock, DiffusionUNetTransformerBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_ext.networks.mixins import Mixin, add_mixin, remove_mixin
from monai_ext.ops.memory import trim_heap

Network = TypeVar("Network", bound=nn.Module)

_BLOCKS = (AEKLResBlock, DiffusionUNetResnetBlock, DiffusionUNetTransformerBlock, MaisiResBlock, SpatialAttentionBlock)
_LARGE_INPUT_BYTES = 1 << 20


def enable_gradient_checkpointing(network: Network) -> Network:
    """
    Make each residual, attention and transformer block keep only its inputs, and run again in the backward pass.

    Outputs, gradients and `state_dict()` stay as they were. The network is changed in place, and returned.

    Args:
        network: MONAI's `DiffusionModelUNetMaisi`, `DiffusionModelUNet`, `ControlNetMaisi` or `AutoencoderKL`, our
            classes of those names or `AutoencoderKlMaisi`, or a module that contains any of them.

    Raises:
        ValueError: if the network has no such block.
    """
    parts = list(_parts(network))
    if not parts:
        raise ValueError(
            f"{type(network).__name__} has nothing to checkpoint: none of its modules is a "
            f"{', '.join(block.__name__ for block in _BLOCKS)}. Use torch.utils.checkpoint in its forward method."
        )
    for part in parts:
        if _has_switch(part):
            part.enable_gradient_checkpointing()
        else:
            add_mixin(part, _Checkpointed)
    return network


def disable_gradient_checkpointing(network: Network) -> Network:
    """Undo `enable_gradient_checkpointing`, in place, and return the network."""
    for part in _parts(network):
        if _has_switch(part):
            part.disable_gradient_checkpointing()
        else:
            remove_mixin(part, _Checkpointed)
    return network


def _has_switch(module: nn.Module) -> bool:
    return hasattr(type(module), "enable_gradient_checkpointing")


def _parts(module: nn.Module) -> Iterator[Any]:
    """The outermost modules that are blocks, or that see to their own checkpointing."""
    if isinstance(module, _BLOCKS) or _has_switch(module):
        yield module
    else:
        for child in module.children():
            yield from _parts(child)


class _Checkpointed(Mixin):
    """Mixed into a block's class."""

    _priority = 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        # The reentrant form would drop the gradients of a block whose inputs need none, as in adapter training.
        return checkpoint(self._forward_on_a_trim_heap, *args, use_reentrant=False, **kwargs)

    def _forward_on_a_trim_heap(self, *args: Any, **kwargs: Any) -> Any:
        # On a CPU, what the blocks before this one freed lies in holes between tensors that live on, and would count
        # towards the peak.
        x = args[0] if args and not torch.compiler.is_compiling() else None
        if isinstance(x, torch.Tensor) and x.is_cpu and x.nbytes >= _LARGE_INPUT_BYTES:
            trim_heap()
        return super().forward(*args, **kwargs)
