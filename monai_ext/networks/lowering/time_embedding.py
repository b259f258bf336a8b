"""Projecting the time embedding for all blocks of a U-Net at once. A product for each would keep a GPU waiting."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_ext.networks.lowering.builder import weight_and_bias
from monai_ext.networks.lowering.unmodified import is_plain


class JoinedTime:
    """Those of these layers that are plain, for one call of their network. The first block that asks serves all."""

    def __init__(self, layers: Iterable[nn.Module | None]) -> None:
        self._layers = [
            layer for layer in layers if is_plain(layer, nn.Linear) and weight_and_bias(layer)[1] is not None
        ]
        self._embedding: Tensor | None = None
        self._results: dict[nn.Module | None, Tensor] = {}

    def result_of(self, layer: nn.Module, embedding: Tensor) -> Tensor | None:
        if embedding.is_cpu and embedding.requires_grad and not torch.is_autocast_enabled("cpu"):
            return None  # A CPU gains nothing, and gradients keep the same bits with and without checkpointing.
        if self._embedding is None and layer in self._layers:
            weights, biases = zip(*map(weight_and_bias, self._layers), strict=True)
            joined = F.linear(F.silu(embedding), torch.cat(weights), torch.cat(biases)).to(biases[0].dtype)
            parts = joined.split([bias.shape[0] for bias in biases], -1)
            self._embedding, self._results = embedding, dict(zip(self._layers, parts, strict=True))
        return self._results.get(layer) if embedding is self._embedding else None


joined_time: ContextVar[JoinedTime | None] = ContextVar("joined_time", default=None)


def project_time(layer: nn.Module, embedding: Tensor) -> Tensor:
    """`layer(silu(embedding))`."""
    joined = None if torch.compiler.is_compiling() else joined_time.get()
    result = None if joined is None else joined.result_of(layer, embedding)
    return layer(F.silu(embedding)) if result is None else result
