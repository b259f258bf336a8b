"""The classes that `accelerate` mixes into the blocks of a diffusion network, and into the layers inside them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange
from monai.data import MetaTensor
from monai.networks.blocks import Convolution, SABlock
from torch import Tensor, nn

from monai_ext.execution import modes
from monai_ext.execution.joining import ToBeJoined
from monai_ext.execution.single_block import run_block
from monai_ext.execution.slabs import run_in_slabs
from monai_ext.networks.arguments import without_metadata
from monai_ext.networks.lowering.builder import weight_and_bias
from monai_ext.networks.lowering.memo import Lowered, lower_if_unmodified
from monai_ext.networks.lowering.unmodified import has_own_forward, is_plain
from monai_ext.networks.mixins import Mixin
from monai_ext.ops.stage import Weights
from monai_ext.utils.torch_compat import children, has_hooks

CPU_PLAIN_WORK = 1 << 19
"""Below this many voxels times pairs of channels, a block has been measured to be faster on a CPU as plain modules."""

_JOINED = dict.fromkeys(("to_q", "to_k", "to_v"), nn.Linear) | dict.fromkeys(
    ("input_rearrange", "out_rearrange"), Rearrange
)

any_layout: ContextVar[bool] = ContextVar("any_layout", default=False)
"""Whether a block may leave its output channels-last. Otherwise it is contiguous, as MONAI's blocks leave it."""


class AcceleratedBlock(Mixin):
    """Runs on the engine if its layers are unmodified at the time of the call, and as the modules that it is if not."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        block = self._lower_for(*args, *kwargs.values()) if args else None
        if block is None:
            return self._forward_as_modules(*args, **kwargs)
        x, *others = map(without_metadata, (*args, *kwargs.values()))
        out = self._forward_fused(block, x, [read(*others) for read in block.readers])
        if torch.compiler.is_compiling() or not any_layout.get():
            out = out.contiguous()
        return out if x is args[0] else MetaTensor(out).copy_meta_from(args[0])

    def _lower_for(self, x: Any, *others: Any) -> Lowered | None:
        """This block as stages, unless it must run as modules."""
        if not isinstance(x, Tensor) or not (x.is_cpu or x.is_cuda) or modes.capturing() or modes.unfusable_mode():
            return None
        if torch.compiler.is_compiling() and modes.needs_grad(x, [*self.parameters(), *others]):
            return None
        if any(isinstance(other, Tensor) and other.shape[0] > x.shape[0] for other in others):
            return None  # The input is broadcast to a larger batch.
        block = lower_if_unmodified(self) if x.numel() else None
        return None if block is None or _is_tiny(block, x) else block

    def _forward_fused(self, block: Lowered, x: Tensor, weights: list[Weights]) -> Tensor:
        return run_block(self, block.nodes, weights, x)

    def _forward_as_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], Tensor):
            return super().forward(*args, **kwargs)
        if isinstance(self, Convolution):
            return _convolve_safely(super().forward, args[0])
        return super().forward(args[0].contiguous(), *args[1:], **kwargs)


class AcceleratedEmbedding(AcceleratedBlock):
    """A ControlNet's embedding of its condition, which has the image's size. Having no norm, it is exact in slabs."""

    def embed(self, source: Tensor, prepare: Callable[[Tensor], Tensor]) -> Tensor:
        """`self(prepare(source))`, for a `prepare` that works voxel by voxel. It is given one slab at a time."""
        block = self._lower_for(source)
        if block is None or has_hooks(self) or "forward" in self.__dict__:
            return self(prepare(source))
        return self._forward_fused(block, source, [read() for read in block.readers], prepare)

    def _forward_fused(
        self, block: Lowered, x: Tensor, weights: list[Weights], prepare: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        compute = partial(run_block, self, block.nodes, weights)
        if torch.compiler.is_compiling():
            return compute(prepare(x))
        return run_in_slabs(lambda slab: compute(prepare(slab)), block.nodes, weights, x)


class AcceleratedProjection(AcceleratedBlock):
    """A 1×1×1 convolution at a ControlNet's end. Only in float32 on a CPU is the engine faster than PyTorch there."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if _gains_on_a_cpu(x) else super(AcceleratedBlock, self).forward(x)


class JoinedSkips(Mixin):
    """Mixed into the levels of a U-Net's way up, which concatenate each skip connection to their input."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        skips = kwargs.get("res_hidden_states_list")
        if skips and not torch.compiler.is_compiling() and any_layout.get() and all(map(_gains_on_a_cpu, skips)):
            kwargs["res_hidden_states_list"] = [skip.as_subclass(ToBeJoined) for skip in skips]
        return super().forward(*args, **kwargs)


class ContiguousInput(Mixin):
    """Mixed into attention and transformer blocks, which stay modules: their norms are small, and cost less that way.

    On a CPU, GroupNorm loses the variance of a channels-last input whose mean is large.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x.contiguous(), *args, **kwargs)


class SafeConvolution(Mixin):
    """Mixed into the convolutions inside a block, for when that runs as modules."""

    def forward(self, x: Tensor) -> Tensor:
        return _convolve_safely(super().forward, x)


class FlashAttention(Mixin):
    """Mixed into MONAI's attention layers, which then never form their whole matrix unless it is asked for."""

    @property
    def use_flash_attention(self) -> bool:
        dropout = children(self)["drop_weights"]  # The fused kernel doesn't call it.
        is_modified = type(dropout) is not nn.Dropout or has_hooks(dropout) or "forward" in vars(dropout)
        return not (
            is_modified or self.save_attn or self.rel_positional_embedding is not None or modes.unfusable_mode()
        )

    @use_flash_attention.setter
    def use_flash_attention(self, value: bool) -> None:
        """The result is the same either way."""

    @property
    def dropout_rate(self) -> float:  # MONAI hands this to PyTorch's kernel in evaluation mode too.
        dropout = children(self)["drop_weights"]
        return dropout.p if dropout.training else 0.0


class JoinedProjections(FlashAttention):
    """Mixed into self-attention, which then makes its query, key and value with one product instead of three."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        layers = children(self)
        weights = self._projections() if attn_mask is None and self.attention_dtype is None else None
        if weights is None:
            return super().forward(x, attn_mask)
        joined = F.linear(x, *map(torch.cat, zip(*weights, strict=True)))
        query, key, value = joined.view(*x.shape[:2], 3, self.num_heads, -1).permute(2, 0, 3, 1, 4).unbind()
        x = F.scaled_dot_product_attention(query, key, value, None, self.dropout_rate, self.causal, scale=self.scale)
        x = x.transpose(1, 2).flatten(2)
        return layers["drop_output"](layers["out_proj"](x) if self.include_fc else x)

    def _projections(self) -> list[tuple[Tensor, Tensor]] | None:
        """The three weights with their biases, unless a layer that would be left out must be called."""
        if torch.compiler.is_compiling() or modes.capturing() or not self.use_flash_attention:
            return None
        layers = children(self)
        if not (has_own_forward(SABlock) and all(is_plain(layers.get(name), cls) for name, cls in _JOINED.items())):
            return None
        weights = [weight_and_bias(layers[name]) for name in ("to_q", "to_k", "to_v")]
        return None if any(bias is None for _, bias in weights) else weights


class DirectRearrange(Mixin):
    """Mixed into the layers that split and join attention's heads. einops works the shapes out anew at every call."""

    pattern: str
    axes_lengths: dict[str, int]

    def forward(self, x: Tensor) -> Tensor:
        if self.pattern == "b h (l d) -> b l h d" and "l" in self.axes_lengths:
            return x.unflatten(2, (self.axes_lengths["l"], -1)).transpose(1, 2)
        if self.pattern == "b l h d -> b h (l d)":
            return x.transpose(1, 2).flatten(2)
        return super().forward(x)


def _gains_on_a_cpu(x: Tensor) -> bool:
    """Whether the engine should take over even what is one operator to PyTorch."""
    is_plain_float = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32
    return is_plain_float and not (modes.capturing() or modes.unfusable_mode())


def _is_tiny(block: Lowered, x: Tensor) -> bool:
    """Whether a CPU is faster with the modules. In 16 bits they are slow at any size, and oneDNN has faults."""
    if not x.is_cpu or x.dtype.itemsize < 4 or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return x.numel() // x.shape[1] * block.channel_pairs < CPU_PLAIN_WORK


def _convolve_safely(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """cuDNN 9.8 to 9.14 gets large contiguous 3D convolutions wrong in 16 bits. In channels-last they are right."""
    if not (x.is_cuda and x.ndim == 5) or modes.capturing():
        return forward(x)
    return forward(x.to(memory_format=torch.channels_last_3d)).contiguous()
