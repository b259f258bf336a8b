"""Initial weights for short trainings of the autoencoder."""

from __future__ import annotations

import torch
from torch import nn

__all__: list[str] = []

_LOG_VARIANCE = -6.0  # σ ≈ 0.05


@torch.no_grad()
def prepare_quick_start(autoencoder: nn.Module) -> None:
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
        else:  # any other convolution mixes the channels, and hardly the voxels
            gain = 0.2 if layer.out_channels == 1 else 1.0  # about the contrast of a scan
            centre = layer.kernel_size[0] // 2
            mixing = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), gain)
            layer.weight.mul_(0.1)[:, :, centre, centre, centre] += mixing
