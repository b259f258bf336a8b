"""The stage that the network is made of, `conv(silu(norm(x))) + residual`, and its reference in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.ops.geometry import ConvKind


class Stage(NamedTuple):
    """What a stage computes. Every part but the convolution may be left out.

    Attributes:
        kind: which convolution. Only `SAME` and `POINT` can have a norm before them.
        in_channels: the channels of the input.
        out_channels: the channels of the result.
        groups: the number of the norm's groups, or 0 for no norm.
        eps: what the norm adds to the variance.
        silu: whether SiLU follows the norm.
    """

    kind: ConvKind
    in_channels: int
    out_channels: int
    groups: int = 0
    eps: float = 0.0
    silu: bool = False

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], self.out_channels, *[self.kind.output_length(length) for length in shape[2:]]

    def weight_elements(self, spatial_dims: int) -> int:
        return self.in_channels * self.out_channels * (1 if self.kind is ConvKind.POINT else 3**spatial_dims)


class Weights(NamedTuple):
    """The parameters of a stage, as its layers hold them."""

    weight: Tensor
    bias: Tensor
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None


def upsample(x: Tensor) -> Tensor:
    """Double every spatial axis by linear interpolation."""
    return F.interpolate(x, scale_factor=2.0, mode=("linear", "bilinear", "trilinear")[x.ndim - 3])


def pad(x: Tensor, amounts: Sequence[tuple[int, int]]) -> Tensor:
    """Add zeros before and after each spatial axis, or crop it where the amount is negative."""
    flat = [amount for pair in reversed(amounts) for amount in pair]
    return F.pad(x, flat) if any(flat) else x


def reference(stage: Stage, x: Tensor, weights: Weights, residual: Tensor | None = None) -> Tensor:
    """The stage on a whole volume, in the type of `x`. Every back end must agree with this.

    Autograd can differentiate it any number of times.
    """
    weight, bias, norm_weight, norm_bias = (None if part is None else part.to(x.dtype) for part in weights)
    assert weight is not None
    if stage.groups:
        x = torch.group_norm(x.contiguous(), stage.groups, norm_weight, norm_bias, stage.eps)
    if stage.silu:
        x = F.silu(x)
    zeros, ones, twos = ([value] * (x.ndim - 2) for value in range(3))
    if stage.kind is ConvKind.TRANSPOSED:
        out = torch.convolution(x, weight, bias, twos, ones, ones, True, ones, 1)
    else:
        x = pad(upsample(x) if stage.kind is ConvKind.UP else x, [stage.kind.halo] * (x.ndim - 2))
        out = torch.convolution(
            x, weight, bias, twos if stage.kind is ConvKind.DOWN else ones, zeros, ones, False, zeros, 1
        )
    return out if residual is None else out + residual
