"""The residual, attention and resampling blocks.

Each `forward` is the block's formula. It runs for a block that has been edited, and in an exported graph. For a block
that is as it was built, the engine computes the same formula in fused stages: see `monai_ext.networks.lowering.table`.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from monai.networks.blocks import SpatialAttentionBlock
from torch import Tensor, nn

from monai_ext.networks.layers import MaisiConvolution, MaisiGroupNorm
from monai_ext.ops.geometry import DOWN, POINT, SAME, Conv
from monai_ext.ops.stage import resample


@dataclass(frozen=True)
class LayerFactory:
    """The arguments that all layers have in common, and the layers made from them."""

    spatial_dims: int
    norm_num_groups: int
    norm_eps: float
    norm_float16: bool
    include_fc: bool
    use_combined_linear: bool
    use_flash_attention: bool

    def conv(self, in_channels: int, out_channels: int, kind: Conv = SAME, nested: bool = True) -> MaisiConvolution:
        return MaisiConvolution(self.spatial_dims, in_channels, out_channels, kind, nested)

    def norm(self, channels: int) -> MaisiGroupNorm:
        return MaisiGroupNorm(self.norm_num_groups, channels, self.norm_eps, self.norm_float16)


class MaisiResBlock(nn.Module):
    """Twice norm, SiLU and convolution, added to the input."""

    def __init__(self, make: LayerFactory, in_channels: int, out_channels: int, nested: bool = True) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.norm1 = make.norm(in_channels)
        self.conv1 = make.conv(in_channels, out_channels, nested=nested)
        self.norm2 = make.norm(out_channels)
        self.conv2 = make.conv(out_channels, out_channels, nested=nested)
        self.nin_shortcut: nn.Module = (
            nn.Identity() if in_channels == out_channels else make.conv(in_channels, out_channels, POINT)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        h = self.conv2(F.silu(self.norm2(h)))
        return h + (x if self.in_channels == self.out_channels else self.nin_shortcut(x))


class MaisiAttentionBlock(SpatialAttentionBlock):
    """MONAI's single-head attention over all voxels."""

    def __init__(self, make: LayerFactory, channels: int) -> None:
        super().__init__(
            make.spatial_dims,
            channels,
            norm_num_groups=make.norm_num_groups,
            norm_eps=make.norm_eps,
            include_fc=make.include_fc,
            use_combined_linear=make.use_combined_linear,
            use_flash_attention=make.use_flash_attention,
        )


class MaisiResample(nn.Module):
    """Halves or doubles every axis, as `kind` says."""

    def __init__(self, make: LayerFactory, channels: int, kind: Conv) -> None:
        super().__init__()
        self.kind = kind
        self.conv = make.conv(channels, channels, kind)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == DOWN:
            x = F.pad(x, (0, 1) * (x.ndim - 2))
        return self.conv(resample(x, self.kind.resampling))
