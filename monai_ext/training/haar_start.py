"""Initial weights with which an autoencoder keeps the mean and the slopes of each block of 2³ voxels."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import nn

_GREY = 0.4  # about the mean of a scaled scan
_CONTRAST = 4.0  # It brings a scan's deviation to about 1.
# Scans have far less power in the slopes than in the mean. This makes up for about half of that, so that a denoiser
# attends to detail too.
_GAIN_OF_DETAIL = 2.0


def suits_haar_start(autoencoder: Any) -> bool:
    """Whether the network has the form of the preset `laptop_autoencoder`."""
    config = autoencoder.config
    channels = set(config.get("num_channels", ()))
    return (
        config.get("use_convtranspose", False)
        and config["norm_eps"] >= 1
        and (autoencoder.downsampling, config["norm_num_groups"], config["in_channels"], len(channels)) == (2, 1, 1, 1)
        and config["latent_channels"] < min(*channels, 9)
    )


@torch.no_grad()
def start_as_haar_transform(autoencoder: Any) -> None:
    """
    Set the layers outside the residual blocks, which must start as the identity.

    A norm takes away the mean over its channels, so a spare channel holds minus the sum of the others.
    """
    first, halve, last = _layers(autoencoder.encoder)
    expand, double, output = _layers(autoencoder.decoder)
    for layer in (first, halve, last, expand, double, output):
        layer.weight.mul_(0.02)  # Unused channels stay alive, so that they can learn.
        layer.bias.zero_()
    for norm in (each for each in autoencoder.modules() if isinstance(each, nn.GroupNorm)):
        norm.weight.fill_(math.sqrt(norm.eps))
    for [layer] in map(_layers, (autoencoder.quant_conv_mu, autoencoder.post_quant_conv)):
        nn.init.dirac_(layer.weight)
        layer.bias.zero_()

    count = autoencoder.latent_channels
    orders = torch.tensor(sorted(itertools.product(range(2), repeat=3), key=sum)[:count])
    signs = torch.einsum("nx,ny,nz->nxyz", *torch.tensor([[1.0, 1.0], [1.0, -1.0]])[orders.T])
    gains = _GAIN_OF_DETAIL ** orders.sum(dim=1).view(-1, 1, 1, 1)
    first.weight[0, 0, 1, 1, 1] = _CONTRAST
    first.bias[0] = -_CONTRAST * _GREY
    halve.weight[:count, 0, :2, :2, :2] = signs * gains / 8
    halve.weight[count] = -halve.weight[:count].sum(dim=0)
    last.weight[:, :count, 1, 1, 1] = torch.eye(count)

    # A transposed convolution's weight has its input channels first, and its taps 1 and 2 write a voxel's own block.
    expand.weight[:count, :, 1, 1, 1] = torch.eye(count)
    double.weight[:count, 0, 1:, 1:, 1:] = signs / gains
    double.weight[:, 1] = -double.weight[:, 0]
    output.weight[0, 0, 1, 1, 1] = 1 / _CONTRAST
    output.bias.fill_(_GREY)


def _layers(network: nn.Module) -> list[Any]:
    """The convolutions outside the residual blocks, in order."""
    layers = (layer for name, layer in network.named_modules() if ".conv1" not in name and ".conv2" not in name)
    return [layer for layer in layers if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)]
