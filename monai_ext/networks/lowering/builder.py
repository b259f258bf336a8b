"""What the table's functions describe a block with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monai_ext.execution.graph import Attention, Node
from monai_ext.networks.lowering.unmodified import Inspection, class_of
from monai_ext.ops.geometry import POINT, Conv
from monai_ext.ops.stage import Stage, Weights
from monai_ext.utils.torch_compat import children, own_parameters


class Lowering:
    """Collects the nodes of one block, and checks that the layers which they replace are unmodified.

    Layers are named by their dotted paths in the block, and `""` is the block itself. The methods that add a node
    return the number of its result, for later nodes to read. The block's input has the number 0.

    Attributes:
        module: the block.
        inspection: what has been found. After an edit, the nodes mean nothing.
        nodes: those added so far.
        readers: for each node, a function from the block's arguments after the first to the node's weights.
    """

    def __init__(self, name: str, module: Any) -> None:
        self.module = module
        self.inspection = Inspection()
        self.nodes: list[Node] = []
        self._name = name
        self.readers: list[Callable[..., Weights]] = []

    def layer(self, path: str) -> Any:
        """The layer at this path, or None."""
        layer = self.module
        for key in path.split(".") if path else ():
            layer = children(layer).get(key)
            if layer is None:
                break
        return layer

    def is_a(self, path: str, cls: type) -> bool:
        return class_of(self.layer(path)) is cls

    def expect(self, path: str, cls: type, holds: Sequence[str] | None = None, **attributes: Any) -> None:
        """Check a layer without weights: its class, the names of the layers that it `holds`, and some attributes."""
        name = self._name_of(path)
        layer = self.layer(path)
        if path and not self.inspection.module(name, layer, [cls]):
            return
        if holds is not None and list(children(layer)) != list(holds):
            self.inspection.found(f"{name} has had a module added or removed")
        for key, value in attributes.items():
            actual = getattr(layer, key)
            is_per_axis = isinstance(actual, tuple) and all(each == value for each in actual)
            if not is_per_axis and actual != value:
                self.inspection.found(f"{name} has had its {key} changed")

    def stage(
        self,
        conv: Conv,
        path: str,
        source: int = 0,
        *,
        norm: str | None = None,
        silu: bool = False,
        residual: int | None = None,
        embedding: Callable[..., Tensor] | None = None,
    ) -> int:
        """Add `conv(silu(norm(source + embedding))) + residual`.

        Args:
            conv: the convolution's geometry.
            path: the convolution's layer, or a wrapper of it.
            source: the stage's input.
            norm: the GroupNorm's layer, if there is one.
            silu: whether SiLU comes before the convolution.
            residual: what is added to the result, if anything.
            embedding: makes `[N, C]` from the block's arguments after the first.
        """
        layer = self.inspection.convolution(self._name_of(path), self.layer(path), conv, self.module)
        if layer is None:
            return 0
        stage, norm_layer = self._stage(conv, layer.in_channels, layer.out_channels, norm, silu)
        return self._add(Node(stage, source, residual), partial(_read_stage, layer, norm_layer, embedding))

    def resampling(
        self, conv: Conv, channels: int, source: int = 0, *, norm: str | None = None, silu: bool = False
    ) -> int:
        """Add a stage that has no convolution."""
        stage, norm_layer = self._stage(conv, channels, channels, norm, silu)
        return self._add(Node(stage, source), partial(_read_stage, None, norm_layer, None))

    def attention(self, path: str, *, norm: str) -> int:
        """Add `x + attention(norm(x))` for MONAI's `SABlock`. Its linear layers become 1×1×1 convolutions."""
        attn = self.layer(path)
        if not self.inspection.attention(self._name_of(path), attn):
            return 0
        layers = children(attn)
        channels = attn.inner_dim
        dims = self.module.spatial_dims
        stage, norm_layer = self._stage(POINT, channels, 3 * channels, norm, False)
        projections = [layers[key] for key in (["qkv"] if attn.use_combined_linear else ["to_q", "to_k", "to_v"])]
        qkv = self._add(Node(stage, 0), partial(_read_linears, projections, norm_layer, dims))
        attention = Attention(channels, attn.scale)
        if not attn.include_fc:
            return self._add(Node(attention, qkv, residual=0), Weights)
        attended = self._add(Node(attention, qkv), Weights)
        projection = Node(Stage(POINT, channels, channels), attended, residual=0)
        return self._add(projection, partial(_read_linears, [layers["out_proj"]], None, dims))

    def weights(self) -> list[Weights]:
        """Read each node's weights as they are now, for a block that takes nothing but its input."""
        return [read() for read in self.readers]

    def _name_of(self, path: str) -> str:
        return f"{self._name}.{path}" if path else self._name

    def _stage(self, conv: Conv, inputs: int, outputs: int, norm: str | None, silu: bool) -> tuple[Stage, Any]:
        if norm is not None:
            layer = self.layer(norm)
            if self.inspection.norm(self._name_of(norm), layer, inputs):
                return Stage(conv, inputs, outputs, layer.num_groups, layer.eps, silu), layer
        return Stage(conv, inputs, outputs, silu=silu), None

    def _add(self, node: Node, reader: Callable[..., Weights]) -> int:
        self.nodes.append(node)
        self.readers.append(reader)
        return len(self.nodes)


def weight_and_bias(layer: nn.Module | None) -> tuple[Any, Any]:
    """As the layer's attributes, which are slower to read."""
    if layer is None:
        return None, None
    parameters = own_parameters(layer)
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def _read_stage(conv: Any, norm: Any, embedding: Callable[..., Tensor] | None, *arguments: Any) -> Weights:
    return Weights(*weight_and_bias(conv), *weight_and_bias(norm), embedding and embedding(*arguments))


def _read_linears(layers: list[Any], norm: Any, dims: int) -> Weights:
    weights, biases = zip(*map(weight_and_bias, layers), strict=True)
    weight, bias = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in (weights, biases))
    return Weights(weight.view(*weight.shape, *[1] * dims), bias, *weight_and_bias(norm))
