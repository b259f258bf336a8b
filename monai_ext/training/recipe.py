"""What the training loop needs to know about the thing it trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import nn

__all__: list[str] = []

Item = dict[str, Any]  # one example; `source` names its scan


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


class Recipe(nn.Module, ABC):
    """Networks together with their losses, as one module, so that one `DistributedDataParallel` covers them all."""

    name: str  # of the model's folder

    @abstractmethod
    def trained(self) -> dict[str, nn.Module]:
        """The networks that learn, by name. Each gets its own optimiser."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The settings that must be the same for a run to be resumed."""

    @abstractmethod
    def forward(self, batch: list[Item], step: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The sum to differentiate, and the figures to log, among them `loss`. Steps count from 1."""

    @abstractmethod
    def validate(self, item: Item) -> float:
        """The loss on a held-out example."""

    @abstractmethod
    def draw(self, item: Item) -> Image.Image:
        """A picture of how far the training has come."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Save the model for use."""
