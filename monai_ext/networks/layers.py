"""The convolution and norm wrappers.

Every layer and block takes a `runner` beside its input. Without one it runs as ordinary PyTorch modules, which is the
plain twin that everything else is tested against. With one, it hands its weights over, and the runner sees to boxes,
slabs, ranks and the memory budget.
"""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from monai.networks.blocks import Convolution
from torch import Tensor, nn

from monai_ext.ops.direct import pad, pads_wrongly, upsample
from monai_ext.ops.geometry import ConvKind
from monai_ext.ops.norm import wide
from monai_ext.parallel.runner import Runner
from monai_ext.parallel.stage import Operands, Stage


class MaisiConvolution(nn.Module):
    """A convolution, with the padding or upsampling that goes before it.

    Args:
        spatial_dims: the number of spatial axes.
        in_channels: of the input.
        out_channels: of the output.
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

    @property
    def parameters_in_use(self) -> tuple[Tensor, Tensor]:
        return self.layer.weight, self.layer.bias

    def forward(self, x: Tensor, runner: Runner | None = None) -> Tensor:
        if runner is not None:
            return runner.stage(Stage(self.kind), Operands(x, *self.parameters_in_use))
        if self.kind is ConvKind.DOWN:
            x = F.pad(x, (0, 1) * (x.ndim - 2))
        elif self.kind is ConvKind.UP:
            x = upsample(x)
        if self.kind in (ConvKind.SAME, ConvKind.UP) and torch.is_grad_enabled() and pads_wrongly(x):
            return self.conv(pad(x, [(0, 1), (0, 0), (0, 0)]))[:, :, :-1]
        return self.conv(x)

    def add_to(self, h: Tensor, x: Tensor, runner: Runner | None) -> Tensor:
        """`h + self(x)`. It may overwrite `h`."""
        if runner is None:
            return h + self(x)
        return runner.stage(Stage(self.kind, spare="residual"), Operands(x, *self.parameters_in_use, residual=h))


class MaisiGroupNorm(nn.GroupNorm):
    """GroupNorm whose statistics are at least float32.

    Args:
        num_groups: the number of groups.
        num_channels: the number of channels.
        eps: added to the variance.
        norm_float16: whether a float16 input gives a float16 output under autocast. It is float32 otherwise.
    """

    def __init__(self, num_groups: int, num_channels: int, eps: float, norm_float16: bool = False) -> None:
        super().__init__(num_groups, num_channels, eps)
        self.norm_float16 = norm_float16

    def forward(self, input: Tensor) -> Tensor:
        dtype = wide(input.dtype)
        # PyTorch's channels-last kernel loses the variance when the mean is large, hence `contiguous`.
        x = input.to(dtype).contiguous()
        x = torch.group_norm(x, self.num_groups, self.weight.to(dtype), self.bias.to(dtype), self.eps)
        return x.half() if self.norm_float16 and input.dtype == torch.float16 else x.to(self.weight.dtype)


def norm_conv(
    norm: MaisiGroupNorm,
    conv: MaisiConvolution,
    x: Tensor,
    runner: Runner | None,
    *,
    residual: Tensor | None = None,
    spare: Literal["x"] | None = None,
    final: bool = False,
) -> Tensor:
    """`conv(silu(norm(x))) + residual`, which a runner does in one sweep.

    Args:
        norm: the norm.
        conv: the convolution.
        x: `[N, C, ...]`.
        runner: what to run it with.
        residual: added to the result.
        spare: `"x"` if the result may overwrite the input.
        final: whether this is the last step of the encoder or the decoder. That one has no SiLU.
    """
    if runner is None:
        h = conv(norm(x) if final else F.silu(norm(x)))
        return h if residual is None else residual + h
    stage = Stage(conv.kind, norm.num_groups, norm.eps, silu=not final, spare=spare, final=final)
    return runner.stage(stage, Operands(x, *conv.parameters_in_use, norm.weight, norm.bias, residual))
