"""Gradient checkpointing, block by block, for MONAI's generative networks."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiResBlock
from monai.networks.blocks import SpatialAttentionBlock
from monai.networks.nets.autoencoderkl import AEKLResBlock
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock, DiffusionUNetTransformerBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_ext.ops.memory import trim_heap

__all__ = ["disable_gradient_checkpointing", "enable_gradient_checkpointing"]

Network = TypeVar("Network", bound=nn.Module)

_BLOCKS = (AEKLResBlock, DiffusionUNetResnetBlock, DiffusionUNetTransformerBlock, MaisiResBlock, SpatialAttentionBlock)
_LARGE_INPUT_BYTES = 1 << 20


def enable_gradient_checkpointing(network: Network) -> Network:
    """
    Make each residual, attention and transformer block keep only its inputs, and run again in the backward pass.

    Outputs, gradients and `state_dict()` stay as they were. The network is changed in place, and returned.

    Args:
        network: MONAI's `DiffusionModelUNetMaisi`, `DiffusionModelUNet`, `ControlNetMaisi` or `AutoencoderKL`, our
            `AutoencoderKlMaisi`, or a module that contains any of them.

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
        elif not isinstance(part, _Checkpointed):
            part.__class__ = _checkpointed(part.__class__)
    return network


def disable_gradient_checkpointing(network: Network) -> Network:
    """Undo `enable_gradient_checkpointing`, in place, and return the network."""
    for part in _parts(network):
        if _has_switch(part):
            part.disable_gradient_checkpointing()
        elif isinstance(part, _Checkpointed):
            part.__class__ = part.plain_class  # type: ignore[assignment]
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


class _Checkpointed(nn.Module):
    """
    Mixed into a block's class.

    A wrapping module would change the block's name, and a replaced `forward` would tie copies to the original.
    """

    plain_class: type[nn.Module]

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

    def __reduce_ex__(self, protocol: Any) -> tuple:
        # Pickle can't look up a class that was made at run time.
        return _blank, (self.plain_class,), self.__getstate__()


@functools.cache
def _checkpointed(cls: type) -> type:
    return type(f"Checkpointed{cls.__name__}", (_Checkpointed, cls), {"plain_class": cls})


def _blank(cls: type) -> object:
    return object.__new__(_checkpointed(cls))
