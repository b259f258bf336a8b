"""How users' own conditions reach the denoiser: as a shift of its time embedding, like the class label."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from monai_ext.diffusion.conditions import Condition, Item, UnseenCategoryError, read_value

#: The denoiser's attribute that holds the `ConditionEmbedding`, and so the prefix of its weights.
EMBEDDING_NAME = "condition_embedding"
#: The key of the conditions' features among the tensors that `DiffusionModel.conditions` returns.
FEATURES = "condition_features"
# The size of the hidden activations. Where the last layer starts at 0, it sets how fast that layer's output can grow.
_GAIN = 4.0


class ConditionEmbedding(nn.Module):
    """
    A small network for each condition, whose outputs are added. It gives 0 for an unknown value.

    Its outputs start larger than the class label's embedding, so that a new denoiser hears them from the first step.
    """

    def __init__(self, declared: Mapping[str, Condition], channels: int) -> None:
        super().__init__()
        self.widths = [declared[name].width for name in sorted(declared)]
        self.branches = nn.ModuleList()
        for width in self.widths:
            first = nn.Linear(width, channels, bias=False)
            last = nn.Linear(channels, channels, bias=False)
            nn.init.normal_(first.weight, std=_GAIN)
            nn.init.normal_(last.weight, std=channels**-0.5)
            self.branches.append(nn.Sequential(first, nn.SiLU(), last))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        parts = features.split(self.widths, dim=1)
        return torch.stack([branch(part) for branch, part in zip(self.branches, parts, strict=True)]).sum(0)


def add_condition_embedding(denoiser: Any, declared: Mapping[str, Condition]) -> None:
    """Give the denoiser the layers for these conditions, so that they are trained and saved with its own."""
    time_embed = getattr(denoiser, "time_embed", None)
    if not (isinstance(time_embed, nn.Sequential) and isinstance(time_embed[-1], nn.Linear)):
        raise ValueError(
            f"conditions are added to the denoiser's `time_embed`, which {type(denoiser).__name__} lacks. "
            "Use one of MONAI's diffusion U-Nets."
        )
    embedding = ConditionEmbedding(declared, time_embed[-1].out_features)
    denoiser.add_module(EMBEDDING_NAME, embedding.to(time_embed[-1].weight.device))


@contextmanager
def conditioned(denoiser: Any, features: torch.Tensor | None) -> Iterator[None]:
    """Within this, the denoiser is conditioned on `features`, for which MONAI's U-Nets have no argument."""
    if features is None:
        yield
        return
    shift = getattr(denoiser, EMBEDDING_NAME)(features)
    with denoiser.time_embed.register_forward_hook(lambda layer, inputs, output: output + shift.to(output.dtype)):
        yield


def condition_features(declared: Mapping[str, Condition], items: Sequence[Item], dropout: float) -> torch.Tensor:
    """Return the input of `ConditionEmbedding` for a batch. Each value becomes unknown with probability `dropout`."""
    columns = []
    for name in sorted(declared):
        features = torch.stack([_features(name, declared[name], item) for item in items])
        if dropout:
            features[torch.rand(len(items)) < dropout] = 0
        columns.append(features)
    return torch.cat(columns, dim=1)


def _features(name: str, condition: Condition, item: Item) -> torch.Tensor:
    try:
        value = read_value(name, condition, item)
    except UnseenCategoryError as error:  # Held-out scans may well have one, such as another hospital.
        warnings.warn(f"{error} It counts as unknown.", stacklevel=2)
        value = None
    return torch.zeros(condition.width) if value is None else condition.features(value)
