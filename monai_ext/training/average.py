"""A moving average of a network's weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """
    The mean of a network's weights after each step, in which a step counts `decay` times as much as the next.

    The shares of the steps so far add up to 1. So the initial weights have none, however short the run is.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = network
        self.decay = decay
        self.weights = {name: weight.detach().clone() for name, weight in network.named_parameters()}
        self._total = 0.0

    def update(self) -> None:
        """Take in the weights that the network has now."""
        self._total = self.decay * self._total + 1
        blend: Any = get_ema_multi_avg_fn(1 - 1 / self._total)
        blend(list(self.weights.values()), list(self.network.parameters()), None)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "total": self._total}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._total = state["total"]
        for name, weight in self.weights.items():
            weight.copy_(state["weights"][name])


@contextmanager
def using_weights(network: nn.Module, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Give a network these weights, and afterwards its own again."""
    own = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    try:
        network.load_state_dict({**own, **weights})
        yield
    finally:
        network.load_state_dict(own)
