"""The convolution and norm wrappers. Their nesting gives the weights the keys that they have in MONAI's network."""

from __future__ import annotations

from typing import Any

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn

from monai_ext.execution.blocks import fusable
from monai_ext.ops.cpu.direct import pads_wrongly
from monai_ext.ops.geometry import ConvKind
from monai_ext.ops.norm import wide
from monai_ext.ops.stage import pad


class MaisiConvolution(nn.Module):
    """A convolution. Its `kind` tells the engine which halo it needs from the rest of the volume.

    Args:
        spatial_dims: the number of spatial axes.
        in_channels: the channels of the input.
        out_channels: the channels of the output.
        kind: which of the network's convolutions this is.
        nested: whether the weight's key is `conv.conv.weight` or `conv.weight`. MONAI's network has both.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        kind: ConvKind = ConvKind.SAME,
        nested: bool = True,
    ) -> None:
        super().__init__()
        self.kind = kind
        size = 1 if kind is ConvKind.POINT else 3
        stride = 2 if kind in (ConvKind.DOWN, ConvKind.TRANSPOSED) else 1
        padding = 0 if kind in (ConvKind.POINT, ConvKind.DOWN) else 1
        self.geometry = size, stride, padding
        conv = Convolution(
            spatial_dims,
            in_channels,
            out_channels,
            strides=stride,
            kernel_size=size,
            padding=padding,
            is_transposed=kind is ConvKind.TRANSPOSED,
            conv_only=True,
        )
        self.conv: Any = conv if nested else conv.conv

    @property
    def layer(self) -> Any:
        """PyTorch's convolution inside the wrappers."""
        return getattr(self.conv, "conv", self.conv)

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        if self.kind in (ConvKind.SAME, ConvKind.UP) and torch.is_grad_enabled() and pads_wrongly(x):
            return self.conv(pad(x, [(0, 1), (0, 0), (0, 0)]))[:, :, :-1]
        return self.conv(x)


class MaisiGroupNorm(nn.GroupNorm):
    """GroupNorm whose statistics are at least float32.

    Args:
        num_groups: the number of groups.
        num_channels: the number of channels.
        eps: what is added to the variance.
        norm_float16: whether a float16 input gives a float16 output under autocast. It is float32 otherwise.
    """

    def __init__(self, num_groups: int, num_channels: int, eps: float, norm_float16: bool = False) -> None:
        super().__init__(num_groups, num_channels, eps)
        self.norm_float16 = norm_float16

    def forward(self, input: Tensor) -> Tensor:
        dtype = wide(input.dtype)
        weight, bias = [w.to(dtype) if self.affine and w is not None else None for w in (self.weight, self.bias)]
        # PyTorch's channels-last kernel loses the variance when the mean is large, hence `contiguous`.
        x = torch.group_norm(input.to(dtype).contiguous(), self.num_groups, weight, bias, self.eps)
        if self.norm_float16 and input.dtype == torch.float16:
            return x.half()
        return x.to(input.dtype if self.weight is None else self.weight.dtype)
