"""Which back end runs a pass, and why."""

from __future__ import annotations

from typing import NamedTuple

import torch

from monai_ext.ops.backend import Backend
from monai_ext.ops.cpu.pytorch import TorchBackend


class Choice(NamedTuple):
    """A back end, and the reason for it in words that `monai-ext doctor` can print."""

    backend: Backend
    reason: str


def choose_backend(dtype: torch.dtype, device: torch.device, spatial_dims: int) -> Choice:
    """The fastest back end that works for activations of this type on this device."""
    return Choice(TorchBackend(dtype, device), "")
