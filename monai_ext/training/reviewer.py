"""The handler that validates, draws and saves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from torch.utils.tensorboard import SummaryWriter

from monai_ext.training.batches import derive_seed
from monai_ext.training.checkpoints import save_checkpoint
from monai_ext.training.recipe import Examples
from monai_ext.training.trainer import DivergedError, RecipeTrainer

__all__: list[str] = []


def best_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}_best")


@dataclass
class Reviewer:
    """
    At intervals and at the end: validate, save the latest model and the best, write the checkpoint, draw a picture.

    Args:
        validation: the held-out examples, which may be none. The first is drawn, or else the first for training.
        writer: on the main rank, else None.
    """

    every: int
    training: Examples
    validation: Examples
    folder: Path
    checkpoint: Path
    identity: Mapping[str, Any]
    writer: SummaryWriter | None

    def attach(self, trainer: RecipeTrainer) -> None:
        def is_due(_: RecipeTrainer, step: int) -> bool:
            return step % self.every == 0 or step == trainer.state.epoch_length

        trainer.add_event_handler(Events.ITERATION_COMPLETED(event_filter=is_due), self)

    @torch.no_grad()
    def __call__(self, trainer: RecipeTrainer) -> None:
        step, recipe, layout = trainer.state.iteration, trainer.recipe, trainer.runtime.layout
        recipe.eval()
        if not all(parameter.isfinite().all() for parameter in recipe.parameters()):
            raise DivergedError(f"The weights are NaN or infinite after step {step}.")
        loss = self._validate(trainer) if self.validation else math.inf
        is_best = loss < trainer.state.best_metric
        trainer.state.best_metric = min(loss, trainer.state.best_metric)

        if layout.is_main:
            if is_best:
                recipe.export(best_folder(self.folder))
            recipe.export(self.folder)
            # Last, so that a run killed before this point comes here again.
            save_checkpoint(self.checkpoint, trainer, self.identity)

        if layout.replica == 0:  # all the ranks of a group must call the network
            torch.manual_seed(0)
            item = (self.validation or self.training)[0]
            with trainer.runtime.autocast():
                picture = recipe.draw(item)
            if self.writer:
                self.writer.add_image("picture", np.asarray(picture), step, dataformats="HWC")

    def _validate(self, trainer: RecipeTrainer) -> float:
        step, layout = trainer.state.iteration, trainer.runtime.layout
        mine = {}
        for index in layout.share(range(len(self.validation))):
            torch.manual_seed(derive_seed(index))  # the same noise every time, so that the losses can be compared
            item = self.validation[index]
            with trainer.runtime.autocast():
                mine[index] = (item["source"], trainer.recipe.validate(item))
        results = {index: result for of_rank in layout.collect(mine) for index, result in of_rank.items()}.values()
        if bad := [source for source, loss in results if not math.isfinite(loss)]:
            raise DivergedError(f"The validation loss is NaN or infinite after step {step}, on {', '.join(bad)}.")
        mean = trainer.state.metrics["validation_loss"] = fmean(loss for _, loss in results)
        if self.writer:
            self.writer.add_scalar("validation_loss", mean, step)
        return mean
