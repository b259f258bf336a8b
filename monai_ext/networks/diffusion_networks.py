"""The drop-ins for MONAI's `DiffusionModelUNetMaisi` and `ControlNetMaisi`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from monai.apps.generation.maisi.networks import controlnet_maisi, diffusion_model_unet_maisi
from torch import nn

from monai_ext.networks.acceleration import AcceleratedNetwork, accelerate
from monai_ext.networks.mixins import keep_signature


def _accelerating(init: Callable[..., None]) -> Callable[..., None]:
    """MONAI's constructor with its signature, followed by `accelerate`."""

    @wraps(init)
    def build(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(init).bind(self, *args, **kwargs).arguments
        # MONAI refuses this option without a GPU. An accelerated network uses flash attention everywhere.
        init(**(arguments | {"use_flash_attention": False}))
        accelerate(self)

    return build


class DiffusionModelUNetMaisi(AcceleratedNetwork, diffusion_model_unet_maisi.DiffusionModelUNetMaisi):
    """MAISI's denoiser on the engine, with the arguments, weights and results of MONAI's class, which it extends.

    Example:
        >>> import torch
        >>> denoiser = DiffusionModelUNetMaisi(3, 4, 4, 1, (32, 32), (False, True), use_flash_attention=True)
        >>> denoiser(torch.randn(1, 4, 8, 8, 8), timesteps=torch.tensor([500])).shape
        torch.Size([1, 4, 8, 8, 8])
    """

    __init__ = _accelerating(diffusion_model_unet_maisi.DiffusionModelUNetMaisi.__init__)


class ControlNetMaisi(AcceleratedNetwork, controlnet_maisi.ControlNetMaisi):
    """MAISI's ControlNet on the engine, with the arguments, weights and results of MONAI's class, which it extends.

    Example:
        >>> import torch
        >>> controlnet = ControlNetMaisi(3, 4, 1, (32, 32), (False, False), conditioning_embedding_num_channels=(8, 8))
        >>> down, middle = controlnet(torch.randn(1, 4, 4, 4, 4), torch.tensor([500]), torch.rand(1, 1, 8, 8, 8))
        >>> middle.shape
        torch.Size([1, 32, 2, 2, 2])
    """

    __init__ = _accelerating(controlnet_maisi.ControlNetMaisi.__init__)


keep_signature(DiffusionModelUNetMaisi, diffusion_model_unet_maisi.DiffusionModelUNetMaisi.forward)
keep_signature(ControlNetMaisi, controlnet_maisi.ControlNetMaisi.forward)
