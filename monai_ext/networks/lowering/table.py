"""For each class of block, its formula as the engine's stages, `conv(silu(norm(x))) + residual`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from monai.networks.blocks import ADN, Convolution, SpatialAttentionBlock, Swish, Upsample
from monai.networks.nets.autoencoderkl import AEKLDownsample, AEKLResBlock, AsymmetricPad
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from monai.networks.nets.diffusion_model_unet import DiffusionUnetDownsample, DiffusionUNetResnetBlock, WrappedUpsample
from torch import nn

from monai_ext.networks.blocks import MaisiAttentionBlock, MaisiResample, MaisiResBlock
from monai_ext.networks.layers import MaisiConvolution
from monai_ext.networks.lowering.builder import Lowering
from monai_ext.networks.lowering.time_embedding import project_time
from monai_ext.networks.lowering.unmodified import class_of, remember
from monai_ext.ops.geometry import DOWN, POINT, SAME, Conv

Describe = Callable[[Lowering], Any]

TABLE: dict[type, Describe] = {}

STRIDED = Conv(3, stride=2, padding=(1, 1))
NEAREST_UP = Conv(3, padding=(1, 1), resampling="nearest")
TRANSPOSED_BY_2 = Conv(2, stride=2, transposed=True)
REPEAT = Conv(0, resampling="nearest")
POOL = Conv(0, resampling="average")

remember(AsymmetricPad)


def lower(name: str, module: nn.Module) -> Lowering:
    """Describe a block as it is now. Hooks and wrappers on the block itself are the caller's to serve."""
    block = Lowering(name, module)
    if block.inspection.module(name, module, TABLE, called=True):
        TABLE[class_of(module)](block)
    return block


def lowers(*classes: type) -> Callable[[Describe], Describe]:
    """Enter a function in the table."""

    def enter(describe: Describe) -> Describe:
        remember(*classes)
        TABLE.update(dict.fromkeys(classes, describe))
        return describe

    return enter


@lowers(Convolution, MaisiConvolution, nn.Conv3d)
def _convolution(block: Lowering) -> None:
    layer = block.layer("conv") or block.module
    block.stage(POINT if set(getattr(layer, "kernel_size", ())) == {1} else SAME, "")


@lowers(SpatialAttentionBlock, MaisiAttentionBlock)
def _attention(block: Lowering) -> None:
    block.attention("attn", norm="norm")


@lowers(AEKLResBlock, MaisiResBlock)
def _residual(block: Lowering) -> None:
    h = block.stage(SAME, "conv1", norm="norm1", silu=True)
    # MAISI's block doesn't call its shortcut unless the channels change.
    has_shortcut = block.is_a("", AEKLResBlock) or block.module.in_channels != block.module.out_channels
    shortcut = _shortcut(block, "nin_shortcut", 0) if has_shortcut else 0
    block.stage(SAME, "conv2", h, norm="norm2", silu=True, residual=shortcut)


@lowers(MaisiResample)
def _maisi_resampling(block: Lowering) -> None:
    block.stage(block.module.kind, "conv")


@lowers(AEKLDownsample)
def _downsampling(block: Lowering) -> None:
    block.stage(DOWN, "conv")
    if block.nodes:
        dims = len(getattr(block.module.conv, "conv", block.module.conv).kernel_size)
        block.expect("pad", AsymmetricPad, pad=DOWN.padding * dims)


@lowers(Upsample, WrappedUpsample)
def _upsampling(block: Lowering) -> None:
    if block.layer("deconv") is not None:
        block.expect("", Upsample, holds=["deconv"])
        block.stage(TRANSPOSED_BY_2, "deconv")
    else:
        block.expect("", Upsample, holds=["upsample_non_trainable", "postconv"])
        _expect_nearest(block, "upsample_non_trainable")
        block.stage(NEAREST_UP, "postconv")


@lowers(DiffusionUnetDownsample)
def _strided_convolution(block: Lowering) -> None:
    block.stage(STRIDED, "op")


@lowers(DiffusionUNetResnetBlock)
def _residual_with_time(block: Lowering) -> None:
    module = block.module
    block.expect("nonlinearity", nn.SiLU, inplace=False)
    if block.layer("upsample") is not None:
        block.expect("upsample", WrappedUpsample, holds=["upsample_non_trainable"])
        _expect_nearest(block, "upsample.upsample_non_trainable")
        h = block.stage(NEAREST_UP, "conv1", norm="norm1", silu=True)
        x = block.resampling(REPEAT, module.channels)
    elif block.layer("downsample") is not None:
        block.expect("downsample", DiffusionUnetDownsample)
        pool = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)[module.spatial_dims - 1]
        block.expect("downsample.op", pool, kernel_size=2, stride=2, padding=0, ceil_mode=False, divisor_override=None)
        h = block.stage(SAME, "conv1", block.resampling(POOL, module.channels, norm="norm1", silu=True))
        x = block.resampling(POOL, module.channels)
    else:
        h = block.stage(SAME, "conv1", norm="norm1", silu=True)
        x = 0

    time = partial(project_time, block.layer("time_emb_proj"))
    skip = _shortcut(block, "skip_connection", x)
    block.stage(SAME, "conv2", h, norm="norm2", silu=True, residual=skip, embedding=time)


@lowers(nn.Sequential)
def _output_layers(block: Lowering) -> None:
    block.expect("", nn.Sequential, holds=["0", "1", "2"])
    block.expect("1", nn.SiLU)
    block.stage(SAME, "2", norm="0", silu=True)


@lowers(ControlNetConditioningEmbedding)
def _condition_embedding(block: Lowering) -> None:
    """Each layer but the last ends with SiLU, which is the next stage's beginning to the engine."""
    h = 0
    for index, path in enumerate(["conv_in", *(f"blocks.{i}" for i in range(len(block.module.blocks)))]):
        block.expect(path, Convolution, holds=["conv", "adn"])
        block.expect(f"{path}.adn", ADN, holds=["A"])
        block.expect(f"{path}.adn.A", Swish, alpha=1.0)
        h = block.stage(STRIDED if index and index % 2 == 0 else SAME, f"{path}.conv", h, silu=index > 0)
    block.stage(SAME, "conv_out", h, silu=True)


def _shortcut(block: Lowering, path: str, source: int) -> int:
    if not block.is_a(path, nn.Identity):
        return block.stage(POINT, path, source)
    block.expect(path, nn.Identity)
    return source


def _expect_nearest(block: Lowering, path: str) -> None:
    block.expect(path, nn.Upsample, mode="nearest", scale_factor=2.0, size=None)
