"""Recognising layers that are as they were built.

The engine reads a layer's weights without calling the layer, so it would miss an adapter, a pruning mask or a hook.
Nothing here looks for particular edits: a layer is unmodified only if all that decides its result is as expected.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from einops.layers.torch import Rearrange
from monai.networks.blocks import ADN, Convolution, SABlock, Swish
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from monai_ext.networks.layers import MaisiConvolution, MaisiGroupNorm
from monai_ext.networks.mixins import plain_class
from monai_ext.ops.geometry import Conv
from monai_ext.utils.torch_compat import children, forward_pre_hooks, has_hooks, is_compiled, own_parameters

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WRAPPERS = (MaisiConvolution, Convolution)
_NORMS = (MaisiGroupNorm, nn.GroupNorm)
_METHODS: dict[type, list[tuple[str, Any]]] = {}


def remember(*classes: type) -> None:
    """Note the methods through which a call of each class goes, so that a later patch of the class is noticed."""
    for cls in classes:
        _METHODS[cls] = [(name, getattr(cls, name)) for name in ("forward", "_conv_forward") if hasattr(cls, name)]


remember(*_CONVS, *_TRANSPOSED, *_WRAPPERS, *_NORMS, ADN, Swish, SABlock, Rearrange)
remember(nn.Linear, nn.Identity, nn.Dropout, nn.SiLU, nn.Upsample, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)


def class_of(layer: Any) -> type:
    """The layer's class without our mixins, and without parametrisations. Those take effect when a weight is read."""
    if type(layer) in _METHODS:
        return type(layer)
    cls = plain_class(layer)
    return cls if cls in _METHODS or not isinstance(layer, nn.Module) else type_before_parametrizations(layer)


def methods_of(layer: nn.Module) -> list[tuple[type, str, Any]]:
    """The class, the name and the original of each method that `remember` has noted for this layer."""
    return [(class_of(layer), name, original) for name, original in _METHODS.get(class_of(layer), ())]


def has_own_forward(cls: Any) -> bool:
    """Whether nobody has patched the class's `forward`."""
    return ("forward", cls.forward) in _METHODS[cls]


def is_plain(layer: Any, cls: type) -> bool:
    """Whether calling this layer does what `cls` was written to do with its own weights, and nothing else."""
    if plain_class(layer) is not cls or has_hooks(layer) or "forward" in layer.__dict__ or not has_own_forward(cls):
        return False
    return all(map(_is_ordinary, [weight for weight in own_parameters(layer).values() if weight is not None]))


class Inspection:
    """Looks at the layers of one block. Each method says whether a layer is unmodified.

    Attributes:
        edit: says which layer was found edited, and how.
        hook: says which layer has a hook.
    """

    def __init__(self) -> None:
        self.edit: str | None = None
        self.hook: str | None = None

    def module(self, name: str, layer: Any, classes: Collection[type], *, called: bool = False) -> bool:
        """Check the class and its methods. If the engine has the layer `called`, hooks and wrappers are served."""
        cls = class_of(layer)
        if cls not in classes:
            return self.found(f"{name} has been replaced by a {cls.__name__}")
        for method, original in _METHODS[cls]:
            if getattr(cls, method) is not original or (not called and method in layer.__dict__):
                return self.found(f"{name} has had its {method} method replaced")
        if called and is_compiled(layer):
            return self.found(f"{name} has been compiled on its own")
        if not called and self.hook is None and has_hooks(layer):
            self.hook = f"{name} has a hook"
        return True

    def norm(self, name: str, layer: Any, channels: int) -> bool:
        if not self.module(name, layer, _NORMS):
            return False
        if not layer.affine and isinstance(layer, MaisiGroupNorm):
            return self.found(f"{name} has no weights")
        return self._weights(name, layer, (channels,), channels)

    def convolution(self, name: str, layer: Any, conv: Conv, block: nn.Module) -> Any:
        """PyTorch's layer inside any wrappers, or None if one is modified. The `block` has been checked already."""
        while class_of(layer) in _WRAPPERS:
            if layer is not block and not self.module(name, layer, _WRAPPERS):
                return None
            inner = children(layer)
            if list(inner) != ["conv"]:
                self.found(f"{name} has had a module added or removed")
                return None
            name, layer = f"{name}.conv", inner["conv"]
        if not self.module(name, layer, _TRANSPOSED if conv.transposed else _CONVS):
            return None
        dims = len(layer.kernel_size)
        before, after = conv.padding
        extra = before - after if conv.transposed else 0
        expected = (conv.kernel,) * dims, (conv.stride,) * dims, (before,) * dims, (1,) * dims, (extra,) * dims
        found = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding
        if found != expected or layer.padding_mode != "zeros" or layer.groups != 1:
            self.found(f"{name} has been replaced by a convolution of another shape")
            return None
        inputs = layer.in_channels
        outputs = layer.out_channels
        channels = (inputs, outputs) if conv.transposed else (outputs, inputs)
        return layer if self._weights(name, layer, (*channels, *layer.kernel_size), outputs) else None

    def attention(self, name: str, attn: Any) -> bool:
        if not self.module(name, attn, [SABlock]):
            return False
        layers = children(attn)
        dropouts = ["drop_output", "drop_weights"]
        linears = ["qkv"] if attn.use_combined_linear else ["to_q", "to_k", "to_v"]
        linears += ["out_proj"] if attn.include_fc else []
        for keys, cls in (
            (dropouts, nn.Dropout),
            (["input_rearrange", "out_rearrange"], Rearrange),
            (linears, nn.Linear),
        ):
            for key in keys:
                if not self.module(f"{name}.{key}", layers.get(key), [cls]):
                    return False
        extras = attn.causal or attn.save_attn or attn.attention_dtype or attn.rel_positional_embedding is not None
        if extras or attn.num_heads != 1 or attn.dropout_rate or any(layers[key].p for key in dropouts):
            return self.found(f"{name} has been replaced or given other options")
        for key in linears:
            outputs = attn.inner_dim * (3 if key == "qkv" else 1)
            if not self._weights(f"{name}.{key}", layers[key], (outputs, attn.inner_dim), outputs):
                return False
        return True

    def found(self, edit: str) -> bool:
        """Note an edit, unless an earlier one has been noted."""
        self.edit = self.edit or edit
        return False

    def _weights(self, name: str, layer: nn.Module, shape: tuple[int, ...], outputs: int) -> bool:
        parameters = own_parameters(layer)
        for key, expected in (("weight", shape), ("bias", (outputs,))):
            if key in parameters:
                tensor = parameters[key]
            elif key in children(layer).get("parametrizations", ()):
                continue
            elif forward_pre_hooks(layer):  # Pruning makes the weight a plain attribute that a hook computes.
                return self.found(f"{name} has been replaced or pruned")
            else:  # So does DataParallel, but its replicas have no hook.
                tensor = getattr(layer, key, None)
            if tensor is None:
                return self.found(f"{name} has no {key}")
            if tensor.shape != expected or not _is_ordinary(tensor):
                return self.found(f"{name} has had its {key} replaced by one of another shape or kind")
        return True


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are what a layer computes with. A quantised or distributed tensor is made of other tensors."""
    is_composed = type(tensor) is not nn.Parameter and hasattr(type(tensor), "__tensor_flatten__")
    return tensor.dtype.is_floating_point and not is_composed
