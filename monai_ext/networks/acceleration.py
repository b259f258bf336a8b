"""Putting the engine under MONAI's diffusion U-Nets and ControlNets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from einops.layers.torch import Rearrange
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.blocks import Convolution, CrossAttentionBlock, SABlock, SpatialAttentionBlock
from monai.networks.nets import ControlNet, DiffusionModelUNet
from monai.networks.nets import diffusion_model_unet as unet
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from torch import Tensor, nn

from monai_ext.execution.single_block import constant_weights
from monai_ext.networks.accelerated_blocks import (
    AcceleratedBlock,
    AcceleratedEmbedding,
    AcceleratedProjection,
    ContiguousInput,
    DirectRearrange,
    FlashAttention,
    JoinedProjections,
    JoinedSkips,
    SafeConvolution,
    any_layout,
)
from monai_ext.networks.lowering.time_embedding import JoinedTime, joined_time
from monai_ext.networks.mixins import Mixin, add_mixin, mixins_of, plain_class
from monai_ext.networks.sequence import PlannedSequence
from monai_ext.utils.torch_compat import children, has_hooks

__all__ = ["accelerate", "constant_weights", "embed_in_slabs"]

Network = TypeVar("Network", bound=nn.Module)

_NETWORKS = (DiffusionModelUNetMaisi, DiffusionModelUNet, ControlNetMaisi, ControlNet)
_FORWARDS = [cls.forward for cls in _NETWORKS]
_BLOCKS: dict[type, type[Mixin]] = {
    unet.DiffusionUNetResnetBlock: AcceleratedBlock,
    unet.DiffusionUnetDownsample: AcceleratedBlock,
    unet.WrappedUpsample: AcceleratedBlock,
    SpatialAttentionBlock: ContiguousInput,
    ControlNetConditioningEmbedding: AcceleratedEmbedding,
    unet.SpatialTransformer: ContiguousInput,
}
_LAYERS: dict[type, type[Mixin]] = {
    Convolution: SafeConvolution,
    SABlock: JoinedProjections,
    CrossAttentionBlock: FlashAttention,
    Rearrange: DirectRearrange,
}
# The parts of a network that volumes go through, and the classes among them that take any layout.
_PARTS = ("conv_in", "controlnet_cond_embedding", "down_blocks", "middle_block", "up_blocks", "out")
_PARTS_OF_CONTROLNETS = ("controlnet_down_blocks", "controlnet_mid_block")
_UP_BLOCKS = (unet.UpBlock, unet.AttnUpBlock, unet.CrossAttnUpBlock)
_INDIFFERENT = {
    *(unet.DownBlock, unet.AttnDownBlock, unet.CrossAttnDownBlock, unet.AttnMidBlock, unet.CrossAttnMidBlock),
    *_UP_BLOCKS,
    *(nn.ModuleList, nn.Identity, Convolution, nn.Conv2d, nn.Conv3d),
}


def accelerate(network: Network) -> Network:
    """Put the engine under the blocks of MONAI's diffusion U-Nets and ControlNets, wherever `network` contains them.

    The results, the gradients and `state_dict()` stay as they were. A block with an edited layer, or with a hook on a
    layer inside it, runs as the modules that it is.

    Args:
        network: MONAI's `DiffusionModelUNetMaisi`, `DiffusionModelUNet`, `ControlNetMaisi` or `ControlNet`, or a
            module that contains any of them or of their blocks.

    Returns:
        `network`, which is changed in place.

    Raises:
        ValueError: if it has no such block.

    Example:
        >>> from monai.networks.nets import DiffusionModelUNet
        >>> denoiser = accelerate(DiffusionModelUNet(3, 4, 4, 1, (32, 32), (False, True)))
        >>> denoiser(torch.randn(1, 4, 8, 8, 8), torch.tensor([500])).shape
        torch.Size([1, 4, 8, 8, 8])
    """
    if not _has_known_block(network):
        raise ValueError(
            f"{type(network).__name__} has no block that the engine knows. Give accelerate one of MONAI's "
            f"{', '.join(cls.__name__ for cls in _NETWORKS)}, or a module that contains one. For an autoencoder, use "
            "the class of its name in monai_ext.networks, which needs no such call."
        )
    _accelerate(network)
    return network


def _has_known_block(network: nn.Module) -> bool:
    if not isinstance(network, nn.Module) or isinstance(network, PlannedSequence):
        return False
    is_fused = _BLOCKS.get(plain_class(network)) in (AcceleratedBlock, AcceleratedEmbedding)
    return is_fused or any(map(_has_known_block, network.children()))


def embed_in_slabs(embedding: nn.Module, source: Tensor, prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """`embedding(prepare(source))` for a ControlNet's `controlnet_cond_embedding`. If accelerated, in slabs."""
    return (
        embedding.embed(source, prepare) if isinstance(embedding, AcceleratedEmbedding) else embedding(prepare(source))
    )


class AcceleratedNetwork(Mixin):
    """Mixed into a U-Net or a ControlNet. Volumes stay channels-last between blocks if nothing else sees them."""

    _keeps_signature = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        parts = map(children(self).get, (*_PARTS, *_PARTS_OF_CONTROLNETS))
        is_monais = getattr(super().forward, "__func__", None) in _FORWARDS
        blocks: list[nn.Module] = []
        is_unseen = is_monais and all(_takes_any_layout(part, blocks) for part in parts)
        # A checkpointed block runs again on its own, and must then do as it did before.
        layers = [children(block).get("time_emb_proj") for block in blocks if mixins_of(block) == (AcceleratedBlock,)]
        tokens = any_layout.set(is_unseen), joined_time.set(JoinedTime(layers) if is_unseen else None)
        try:
            out = super().forward(*args, **kwargs)
        finally:
            any_layout.reset(tokens[0])
            joined_time.reset(tokens[1])
        return out.contiguous() if isinstance(out, Tensor) else out


def _takes_any_layout(module: nn.Module | None, blocks: list[nn.Module]) -> bool:
    """It adds the blocks that it finds to the list."""
    if module is None:
        return True
    if has_hooks(module) or "forward" in module.__dict__:
        return False
    if isinstance(module, (AcceleratedBlock, ContiguousInput)):
        blocks.append(module)
        return plain_class(module) is not type(module)
    return plain_class(module) in _INDIFFERENT and all(
        _takes_any_layout(each, blocks) for each in children(module).values()
    )


def _accelerate(module: nn.Module) -> None:
    if isinstance(module, PlannedSequence):
        return
    if plain_class(module) in _BLOCKS:
        _accelerate_block(module, _BLOCKS[plain_class(module)])
        return
    if plain_class(module) in _UP_BLOCKS:
        add_mixin(module, JoinedSkips)
    if isinstance(module, _NETWORKS):
        add_mixin(module, AcceleratedNetwork)
        for name, cls in (("conv_in", Convolution), ("out", nn.Sequential)):
            if plain_class(children(module).get(name)) is cls:
                _accelerate_block(children(module)[name], AcceleratedBlock)
        for part in filter(None, map(children(module).get, _PARTS_OF_CONTROLNETS)):
            for layer in part if isinstance(part, nn.ModuleList) else [part]:
                if plain_class(layer) in (Convolution, nn.Conv3d):
                    add_mixin(layer, AcceleratedProjection)
    for child in module.children():
        _accelerate(child)


def _accelerate_block(block: nn.Module, mixin: type[Mixin]) -> None:
    add_mixin(block, mixin)
    for layer in block.modules():
        if layer is not block and plain_class(layer) in _LAYERS:
            add_mixin(layer, _LAYERS[plain_class(layer)])
