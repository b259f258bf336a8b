"""Initial weights for short trainings."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from monai_ext.diffusion.model import VECTOR_SCALE
from monai_ext.training.haar_start import start_as_haar_transform, suits_haar_start

_LOG_VARIANCE = -6.0  # σ ≈ 0.05


@torch.no_grad()
def quick_start_autoencoder(autoencoder: Any) -> None:
    """
    Change fresh weights so that an image gets through the network from the first step.

    With PyTorch's own, σ is near 1, which drowns the latent, and a dozen random filters in a row scramble the image.
    A training of a few hundred steps spends nearly all of them undoing that.
    """
    for name, layer in autoencoder.named_modules():
        if not isinstance(layer, nn.Conv3d) or layer.bias is None or ".conv1." in name:
            continue
        if name.startswith("quant_conv_log_sigma"):
            layer.bias.fill_(_LOG_VARIANCE)
        elif ".conv2." in name:  # a residual block starts as the identity
            layer.weight.zero_()
            layer.bias.zero_()
        else:
            _make_pointwise(layer, gain=0.2 if layer.out_channels == 1 else 1.0)  # 0.2 is about a scan's contrast
    if suits_haar_start(autoencoder):
        start_as_haar_transform(autoencoder)
    elif autoencoder.config["norm_eps"] >= 1:
        _start_without_normalising(autoencoder)


def _start_without_normalising(autoencoder: Any) -> None:
    """Norms with a large epsilon leave the signal's scale to the weights, so these must set it."""
    for layer in autoencoder.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.weight.fill_(math.sqrt(layer.eps))
    convolutions = [layer for layer in autoencoder.encoder.modules() if isinstance(layer, nn.Conv3d)]
    convolutions[0].weight.mul_(8.0)  # It brings a scan's contrast to about 1 in each channel.
    for layer in convolutions:
        if layer.stride[0] == 2:  # Each block of 2³ voxels is averaged, instead of being stood for by its last.
            mixing = layer.weight[:, :, 1:2, 1:2, 1:2].clone()
            layer.weight[:, :, 1, 1, 1] = 0
            layer.weight[:, :, :2, :2, :2] += mixing / 8


@torch.no_grad()
def quick_start_denoiser(denoiser: Any) -> None:
    """
    Change the fresh weights of one of MONAI's diffusion U-Nets so that it soon learns to tell the noise from its input.

    With MONAI's own, a few hundred steps teach it only the mean latent.
    """
    _make_pointwise(denoiser.conv_in.conv, gain=8.0)  # strong, so that the embeddings don't drown the input
    denoiser.out[0].weight.mul_(15.0)  # the last convolution starts at 0, and grows by only the learning rate a step
    if denoiser.num_class_embeds:
        denoiser.class_embedding.weight.mul_(3.0)  # as strong as the embedding of a user's condition


@torch.no_grad()
def balance_embeddings(denoiser: Any) -> None:
    """
    Shrink the fresh weights that read the spacing and the body regions, which the denoiser takes times 100.

    With MONAI's own, their shift of each block is many times that of the timestep or the modality, and the norm that
    follows divides those by it.
    """
    for name in ("spacing_layer", "top_region_index_layer", "bottom_region_index_layer"):
        if hasattr(denoiser, name):
            getattr(denoiser, name)[0].weight.div_(VECTOR_SCALE)


@torch.no_grad()
def quick_start_controlnet(controlnet: Any) -> None:
    """
    Change the weights of a new `ControlNetMaisi` so that the label map reaches its blocks from the first step.

    With MONAI's own, the map fades on its way through the embedding, whose last layer starts at 0. The ControlNet's
    output layers stay at 0, so it still has no effect until it is trained.
    """
    for layer in controlnet.controlnet_cond_embedding.modules():
        if isinstance(layer, nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight)
            _make_pointwise(layer, gain=2.0)


def _make_pointwise(layer: nn.Conv3d, gain: float) -> None:
    """Let a convolution mix the channels, and hardly the voxels."""
    centre = layer.kernel_size[0] // 2
    mixing = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), gain)
    layer.weight.mul_(0.1)[:, :, centre, centre, centre] += mixing.to(layer.weight.device)
