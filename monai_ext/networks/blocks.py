"""The residual, attention and resampling blocks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from monai.networks.blocks import SpatialAttentionBlock
from torch import Tensor, nn

from monai_ext.networks.layers import MaisiConvolution, MaisiGroupNorm, norm_conv
from monai_ext.ops.geometry import ConvKind
from monai_ext.parallel.runner import Runner
from monai_ext.parallel.stage import Operands, Stage


@dataclass(frozen=True)
class Parts:
    """The arguments that all layers have in common, and the layers made from them."""

    spatial_dims: int
    norm_num_groups: int
    norm_eps: float
    norm_float16: bool
    include_fc: bool
    use_combined_linear: bool
    use_flash_attention: bool

    def conv(
        self, in_channels: int, out_channels: int, kind: ConvKind = ConvKind.SAME, nested: bool = True
    ) -> MaisiConvolution:
        return MaisiConvolution(self.spatial_dims, in_channels, out_channels, kind, nested)

    def norm(self, channels: int) -> MaisiGroupNorm:
        return MaisiGroupNorm(self.norm_num_groups, channels, self.norm_eps, self.norm_float16)


class MaisiResBlock(nn.Module):
    """Twice norm, SiLU and convolution, added to the input."""

    def __init__(self, parts: Parts, in_channels: int, out_channels: int, nested: bool = True) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.norm1 = parts.norm(in_channels)
        self.conv1 = parts.conv(in_channels, out_channels, nested=nested)
        self.norm2 = parts.norm(out_channels)
        self.conv2 = parts.conv(out_channels, out_channels, nested=nested)
        self.nin_shortcut: MaisiConvolution | nn.Identity = (
            nn.Identity() if in_channels == out_channels else parts.conv(in_channels, out_channels, ConvKind.POINT)
        )

    def forward(self, x: Tensor, runner: Runner | None = None) -> Tensor:
        h = norm_conv(self.norm1, self.conv1, x, runner)
        if isinstance(self.nin_shortcut, nn.Identity):
            return norm_conv(self.norm2, self.conv2, h, runner, residual=x, spare="x")
        h = norm_conv(self.norm2, self.conv2, h, runner, spare="x")
        return self.nin_shortcut.add_to(h, x, runner)


class MaisiAttentionBlock(SpatialAttentionBlock):
    """MONAI's single-head attention over all voxels. To a runner, its projections are 1×1×1 convolutions."""

    def __init__(self, parts: Parts, channels: int) -> None:
        super().__init__(
            parts.spatial_dims,
            channels,
            norm_num_groups=parts.norm_num_groups,
            norm_eps=parts.norm_eps,
            include_fc=parts.include_fc,
            use_combined_linear=parts.use_combined_linear,
            use_flash_attention=parts.use_flash_attention,
        )

    def forward(self, x: Tensor, runner: Runner | None = None) -> Tensor:
        if runner is None:
            return super().forward(x)
        attn, norm = self.attn, self.norm
        projections = [attn.qkv] if attn.use_combined_linear else [attn.to_q, attn.to_k, attn.to_v]
        stage = Stage(ConvKind.POINT, norm.num_groups, norm.eps)
        h = runner.stage(stage, Operands(x, *self._as_conv(projections), norm.weight, norm.bias))
        if not attn.include_fc:
            return runner.attend(h, attn.scale, residual=x)
        h = runner.attend(h, attn.scale)
        return runner.stage(Stage(ConvKind.POINT), Operands(h, *self._as_conv([attn.out_proj]), residual=x))

    def _as_conv(self, layers: list) -> tuple[Tensor, Tensor]:
        weight = torch.cat([layer.weight for layer in layers])
        return weight.view(*weight.shape, *[1] * self.spatial_dims), torch.cat([layer.bias for layer in layers])


class MaisiResample(nn.Module):
    """Halves or doubles every axis."""

    def __init__(self, parts: Parts, channels: int, kind: ConvKind) -> None:
        super().__init__()
        self.conv = parts.conv(channels, channels, kind)

    def forward(self, x: Tensor, runner: Runner | None = None) -> Tensor:
        return self.conv(x, runner)
