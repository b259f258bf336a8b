"""Notices layers that a user has changed.

A runner reads the weights of norms and convolutions without calling them, so it would miss an adapter, a pruning mask
or a hook.
"""

from __future__ import annotations

from collections.abc import Iterator

from einops.layers.torch import Rearrange
from monai.networks.blocks import Convolution, SABlock
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from monai_ext.networks.blocks import MaisiAttentionBlock, MaisiResample, MaisiResBlock
from monai_ext.networks.layers import MaisiConvolution, MaisiGroupNorm

_BLOCKS = (MaisiResBlock, MaisiAttentionBlock, MaisiResample)
_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTED = (*_CONVS, nn.Linear, nn.GroupNorm, MaisiGroupNorm)
_KNOWN = (*_BLOCKS, *_WEIGHTED, MaisiConvolution, Convolution, SABlock, Rearrange, nn.Identity, nn.Dropout)


def _layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if name != "parametrizations":  # They take effect when the weight is read.
            yield f"{path}.{name}", child
            yield from _layers(child, f"{path}.{name}")


def find_replaced(blocks: nn.ModuleList) -> str | None:
    """The name of a layer whose weights alone no longer say what it computes."""
    for name, layer in _layers(blocks, "blocks"):
        kind = type(layer) if type(layer) in _KNOWN else type_before_parametrizations(layer)
        if kind not in _KNOWN or (kind in _WEIGHTED and layer._forward_pre_hooks and "weight" not in layer._parameters):
            return name
        if kind is nn.Identity and ".attn." not in name and not name.endswith("nin_shortcut"):
            return name
        if isinstance(layer, MaisiConvolution) and isinstance(layer.layer, _CONVS) and not _is_as_built(layer):
            return name
    return None


def _is_as_built(wrapper: MaisiConvolution) -> bool:
    conv = wrapper.layer
    found = [set(values) for values in (conv.kernel_size, conv.stride, conv.padding, conv.dilation)]
    same_geometry = found == [{value} for value in (*wrapper.geometry, 1)]
    return same_geometry and conv.bias is not None and conv.padding_mode == "zeros" and conv.groups == 1


def find_hooked(blocks: nn.ModuleList) -> str | None:
    """The name of a layer with a hook that a runner wouldn't serve. Hooks on whole blocks always work."""
    for name, layer in _layers(blocks, "blocks"):
        hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        if hooked and not isinstance(layer, _BLOCKS):
            return name
    return None
