"""When a trainer writes its checkpoint and its models."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch

from monai_ext.networks.weights.folder import read_model
from monai_ext.training.average import using_weights
from monai_ext.training.checkpoints import write_checkpoint
from monai_ext.training.run_folder import RunFolder
from monai_ext.training.task import DivergedError


class Progress(Enum):
    """How much of the present step is on disk."""

    UNSAVED = auto()
    AWAITING_VALIDATION = auto()  # The checkpoint is written, and says that a validation is still to come.
    SAVED = auto()
    STOPPED = auto()  # It is saved, and the run ends without its last validation.


class Checkpointing:
    """Writes the checkpoint and the latest model of a `ResumableTrainer`. All ranks call each method."""

    def __init__(self, trainer: Any, folder: RunFolder) -> None:
        self.progress = Progress.SAVED
        self._trainer = trainer
        self._folder = folder

    def before_validation(self) -> None:
        """A validation may fail or run out of memory, and the steps before it must not be lost with it."""
        trainer = self._trainer
        is_last = trainer.state.iteration == trainer.settings.max_steps or trainer.should_terminate
        if self.progress is Progress.UNSAVED and (self.is_due() or is_last):
            self._write(validating_at=trainer.last_event_name.name)
            self.progress = Progress.AWAITING_VALIDATION

    def is_due(self) -> bool:
        """Whether the present step is one of those that get a checkpoint."""
        return self._trainer.state.iteration % self._trainer.checkpoint_every == 0

    def save(self) -> bool:
        """Save the present step. Returns False if that was done already."""
        if self.progress in (Progress.SAVED, Progress.STOPPED):
            return False
        self._write(validating_at=None)
        self.progress = Progress.SAVED
        return True

    def export_latest(self) -> None:
        """Write the latest model, unless its folder has that of the present step."""
        trainer = self._trainer
        if self.progress is Progress.UNSAVED or not self._folder.latest.is_after(trainer.state.iteration):
            with trainer.averaged():
                self._folder.latest.save(trainer.recipe.model_to_save, trainer.state.iteration)

    def _write(self, validating_at: str | None) -> None:
        """`validating_at` names the event whose validation is to come."""
        trainer = self._trainer
        if not all(parameter.isfinite().all() for parameter in trainer.recipe.parameters()):
            raise DivergedError(f"The weights are NaN or infinite after step {trainer.state.iteration}.")
        if trainer.runtime.layout.is_main:
            # The checkpoint comes first, so that a model without one is known to be of another run.
            write_checkpoint(self._folder.checkpoint, {**trainer.checkpoint(), "validating_at": validating_at})
            self.export_latest()
            if trainer.state.best_metric == math.inf:
                self._folder.best.remove()


class BestModel:
    """
    Keeps the model of a `ResumableTrainer` that has the lowest validation loss.

    Attributes:
        validated_step: the latest step that was considered.
    """

    def __init__(self, trainer: Any, folder: RunFolder) -> None:
        self.validated_step = 0
        self._trainer = trainer
        self._folder = folder

    def measure_again(self) -> None:
        """Validate the best model so far, because the scans or the loss may not be those that chose it."""
        trainer = self._trainer
        state = trainer.state
        if not self._folder.best.exists():
            state.best_metric = math.inf
        elif len(trainer.evaluator.dataset) and state.best_metric < math.inf:
            weights = read_model(self._folder.best.path)[0]
            if _shapes(weights) == _shapes(trainer.network.state_dict()):
                with using_weights(trainer.network, weights):
                    state.best_metric = trainer.evaluator.measure()
        trainer.evaluator.state.best_metric = state.best_metric

    def after_validation(self) -> None:
        trainer = self._trainer
        state = trainer.state
        loss = state.metrics["validation_loss"] = trainer.evaluator.state.metrics["validation_loss"]
        self.validated_step = state.iteration
        # A tie is the same model, saved by a run that was killed before it could record the step.
        is_best = math.isfinite(loss) and loss <= state.best_metric
        self._folder.log_validation(loss, state.iteration, is_best)
        if is_best:
            state.best_metric = loss
            if trainer.runtime.layout.is_main:
                self._folder.best.save(trainer.recipe.model_to_save, state.iteration)


def _shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
