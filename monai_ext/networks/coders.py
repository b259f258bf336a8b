"""The architecture of MAISI's encoder and decoder (Guo et al., 2025)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from monai_ext.networks.blocks import MaisiAttentionBlock, MaisiResample, MaisiResBlock, Parts
from monai_ext.networks.layers import norm_conv
from monai_ext.ops.geometry import ConvKind
from monai_ext.parallel.runner import Runner

if TYPE_CHECKING:
    from monai_ext.networks.execution import Execution


class Level(NamedTuple):
    """The blocks at one resolution."""

    channels: int
    res_blocks: int
    attention: bool


def _levels(parts: Parts, levels: Sequence[Level], resample: ConvKind) -> tuple[list[nn.Module], int]:
    """Residual blocks level by level, with resampling between the levels; and the channels that come out."""
    blocks: list[nn.Module] = []
    channels = levels[0].channels
    for index, level in enumerate(levels):
        if index:
            blocks.append(MaisiResample(parts, channels, resample))
        for _ in range(level.res_blocks):
            blocks.append(MaisiResBlock(parts, channels, level.channels))
            channels = level.channels
            if level.attention:
                blocks.append(MaisiAttentionBlock(parts, channels))
    return blocks, channels


def _non_local(parts: Parts, channels: int) -> list[nn.Module]:
    return [
        MaisiResBlock(parts, channels, channels, nested=False),
        MaisiAttentionBlock(parts, channels),
        MaisiResBlock(parts, channels, channels, nested=False),
    ]


class Coder(nn.Module):
    """A chain of blocks that ends in a norm and a convolution.

    Attributes:
        in_channels: of its input.
        latent_channels: of the latent at one of its ends.
        grain: the input planes along an axis for each plane of the latent.
        growth: an upper bound on the elements of any activation, for each voxel of the latent.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        execution: Execution,
        in_channels: int,
        latent_channels: int,
        grain: int,
        growth: int,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.execution = execution
        self.in_channels, self.latent_channels, self.grain, self.growth = in_channels, latent_channels, grain, growth

    def forward(self, x: Tensor) -> Tensor:
        return self.execution.run(self, x)

    def chain(self, x: Tensor, runner: Runner | None, call: Callable[..., Tensor]) -> Tensor:
        """Run the blocks, each through `call(block, x, runner)`."""
        *body, norm, conv = self.blocks
        for block in body:
            x = call(block, x, runner)
        return norm_conv(norm, conv, x, runner, final=True)  # type: ignore[arg-type]


def _growth(parts: Parts, levels: Sequence[Level], image_channels: int) -> int:
    # A level's channels also appear one level finer, between the upsampling and the next block.
    channels = [image_channels, *(level.channels for level in levels)]
    return max(max(channels[i : i + 3]) << parts.spatial_dims * (len(levels) - 1 - i) for i in range(len(levels)))


class MaisiEncoder(Coder):
    """Image to latent features."""

    def __init__(
        self,
        parts: Parts,
        levels: Sequence[Level],
        in_channels: int,
        latent_channels: int,
        non_local: bool,
        execution: Execution,
    ) -> None:
        first = parts.conv(in_channels, levels[0].channels)
        blocks, channels = _levels(parts, levels, ConvKind.DOWN)
        if non_local:
            blocks += _non_local(parts, channels)
        blocks = [first, *blocks, parts.norm(channels), parts.conv(channels, latent_channels)]
        grain = 2 ** (len(levels) - 1)
        super().__init__(blocks, execution, in_channels, latent_channels, grain, _growth(parts, levels, in_channels))


class MaisiDecoder(Coder):
    """Latent to image: the encoder's levels in reverse."""

    def __init__(
        self,
        parts: Parts,
        levels: Sequence[Level],
        latent_channels: int,
        out_channels: int,
        non_local: bool,
        transposed: bool,
        execution: Execution,
    ) -> None:
        first: list[nn.Module] = [parts.conv(latent_channels, levels[-1].channels)]
        if non_local:
            first += _non_local(parts, levels[-1].channels)
        blocks, channels = _levels(parts, levels[::-1], ConvKind.TRANSPOSED if transposed else ConvKind.UP)
        blocks = [*first, *blocks, parts.norm(channels), parts.conv(channels, out_channels)]
        super().__init__(blocks, execution, latent_channels, latent_channels, 1, _growth(parts, levels, out_channels))
