"""The settings that all trainings share, as one object."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from monai_ext.settings.training import LoopSettings


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    """
    Some settings of `train`, `train_diffusion` and `train_controlnet`. One that is None has the training's default.

    Example:
        >>> loop = TrainingLoop(max_steps=400, learning_rate=1e-3, lr_schedule=lambda step: 1 - step / 400)
        >>> loop.lr_schedule(100)
        0.75
    """

    max_steps: int | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    lr_schedule: Callable[[int], float] | None = None
    optimizer: Callable[..., Any] | None = None
    batch_size: int | None = None
    accumulation_steps: int | None = None
    checkpoint_every: int | None = None
    num_workers: int | None = None
    seed: int | None = None
    handlers: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        LoopSettings(**{name: value for name, value in vars(self).items() if value is not None})
