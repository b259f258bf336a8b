"""The autoencoder in the form that MONAI's `verify_net_in_out` and `ckpt_export` need."""

from __future__ import annotations

import logging
import os

import torch

from monai_ext.networks import AutoencoderKL, AutoencoderKlMaisi
from monai_ext.networks.weights.infer_config import IMAGE_CONFIG
from monai_ext.networks.weights.pretrained import SavedAutoencoder
from monai_ext.networks.weights.state_dicts import PLAIN

logger = logging.getLogger(__name__)


class _Reconstructor(AutoencoderKlMaisi):
    # A subclass rather than a wrapper, so that a checkpoint's keys still fit.
    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.reconstruct(x)


class _PlainReconstructor(AutoencoderKL):
    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.reconstruct(x)


def reconstructor(weights: str | os.PathLike | None = None) -> torch.nn.Module:
    """
    The autoencoder with one output and no noise: an image in, the decoding of its μ out.

    Args:
        weights: as `from_pretrained` takes them. Without them it is the published image architecture, untrained.
    """
    if weights is not None:
        saved = SavedAutoencoder.read(weights)
        return saved.build(_PlainReconstructor if saved.class_name == PLAIN else _Reconstructor, {})
    logger.warning("No weights were given, so this network has random ones until a checkpoint is loaded into it.")
    return _Reconstructor(**IMAGE_CONFIG)
