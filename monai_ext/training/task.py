"""What a trainer needs to know about the networks that it trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from PIL import Image
from torch import nn

Item = dict[str, Any]  # One example. `source` names its scan.


class DivergedError(ValueError):
    """Training has come to NaN or infinity."""

    advice = "Check the scans, or lower learning_rate."


class Float16Error(DivergedError):
    """Forward passes keep overflowing in float16."""

    advice = "Go on with precision set to bfloat16 or float32, which have a wider range."


class StepOutput(dict[str, float]):
    """An engine's output: the losses by name."""

    def __missing__(self, key: object) -> StepOutput:
        if key == 0:  # By default, MONAI's handlers log `output[0]`.
            return self
        raise KeyError(key)


class TrainingTask(nn.Module, ABC):
    """
    Networks together with their losses, as one module, so that one `DistributedDataParallel` covers them all.

    Each trainer makes its own, and has it as its attribute `recipe`.
    """

    name: str  # It names the model's folder, its checkpoint and its TensorBoard run.
    settings: Any  # The trainer sets them.

    @property
    def model_to_save(self) -> Any:
        """What the run is for. It has a `config` and `save_pretrained`."""
        return self.trained()[self.name]

    @abstractmethod
    def trained(self) -> dict[str, nn.Module]:
        """The networks that learn, by name. Each has its own optimiser."""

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
