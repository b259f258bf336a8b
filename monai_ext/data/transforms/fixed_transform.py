"""Which of a user's transforms may run ahead of the cache, and how to tell when they change."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, RandomizableTrait


def describe_transform(transform: Callable) -> list[str]:
    """
    Return one line for each step, with all its parameters.

    Raises `ValueError` for a step that must not be cached.
    """
    if type(transform) is Compose:
        return [line for step in transform.transforms for line in describe_transform(step)]
    name = getattr(transform, "__name__", type(transform).__name__)
    if isinstance(transform, RandomizableTrait):
        raise ValueError(
            f"{name} is random. Ahead of the cache it would run once, and that one draw would be frozen into every "
            "epoch. Cache flips as views with `flips`, and give other augmentation to `LatentDataset(transform=...)`."
        )
    if type(transform).__module__ != "monai.transforms.intensity.array":
        raise ValueError(
            f"{name} can't run ahead of the cache, which couldn't tell whether it is random, moves voxels or has been "
            "edited. Only MONAI's intensity transforms for arrays can, such as GaussianSmooth."
        )
    return [f"{name}({json.dumps(vars(transform), sort_keys=True, default=_plain)})"]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, type | np.dtype | torch.dtype):
        return str(value)
    if hasattr(value, "__name__"):  # A function, which MONAI's own transforms take from a module that doesn't change.
        if not str(value.__module__).startswith(("monai.", "numpy", "torch")):
            raise ValueError(f"The function {value.__name__} can't run ahead of the cache, which can't see its edits.")
        return value.__name__
    return vars(value)
