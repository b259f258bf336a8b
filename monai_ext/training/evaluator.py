"""The engine that measures a trainer's loss on held-out examples."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, Trainer

from monai_ext.networks.acceleration import constant_weights
from monai_ext.training.batches import derive_seed, read_example
from monai_ext.training.handlers import checked_handlers
from monai_ext.training.task import DivergedError, StepOutput

logger = logging.getLogger(__name__)


class LossEvaluator(Evaluator):
    """
    A MONAI evaluator for the trainer that it is given to. Its key metric is `validation_loss`, and lower is better.

    The replicas divide the examples, and all get the mean. Each example gets the same noise in every run, so that
    the losses can be compared.

    Args:
        dataset: the held-out examples, as the trainer's dataset gives them. It may be empty.
        val_handlers: MONAI or ignite handlers to attach, such as `EarlyStopHandler`.

    Example:
        >>> evaluator = LossEvaluator([{"image": torch.rand(1, 8, 8, 8)}])  # for a trainer's argument `evaluator`
        >>> evaluator.state.key_metric_name
        'validation_loss'
    """

    def __init__(self, dataset: Any, val_handlers: Sequence[Any] = ()) -> None:
        super().__init__("cpu", [], decollate=False)
        self.dataset = dataset
        self.handlers = checked_handlers("val_handlers", val_handlers)
        self.state.key_metric_name = "validation_loss"
        self.state.best_metric = math.inf
        self._trainer: Trainer | None = None
        self._losses: dict[int, tuple[str, float]] = {}
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self._losses.clear())
        self.add_event_handler(Events.EPOCH_COMPLETED, self._record)
        self._register_handlers(self.handlers)

    @property
    def trainer(self) -> Any:
        """The trainer whose loss this measures."""
        if self._trainer is None:
            raise ValueError("A LossEvaluator runs only once it has been given to a trainer, as its `evaluator`.")
        return self._trainer

    def set_trainer(self, trainer: Trainer) -> None:
        """The trainer calls this itself."""
        self._trainer = trainer
        layout = self.trainer.runtime.layout
        # Every replica takes the same number of iterations, so that all fire the same events.
        rounds = math.ceil(len(self.dataset) / layout.num_replicas)
        self.data_loader = range(layout.replica, rounds * layout.num_replicas, layout.num_replicas)
        self.state.epoch_length = rounds
        self.state.device = trainer.state.device
        self.logger = trainer.logger

    def measure(self) -> float:
        """Return the validation loss of the present weights, without firing any event. All ranks must call this."""
        self._losses.clear()
        for index in self.data_loader:
            self._iteration(self, index)
        return self._mean_loss()

    @torch.no_grad()
    def _iteration(self, engine: Any, batchdata: Any) -> StepOutput:
        index = batchdata
        if index >= len(self.dataset):
            return StepOutput()
        torch.manual_seed(derive_seed(index))
        items = read_example(self.dataset, index, derive_seed(index))
        with self.trainer.runtime.autocast(), constant_weights():
            loss = fmean(map(self.trainer.recipe.eval().validate, items))
        self._losses[index] = (items[0]["source"], loss)
        return StepOutput(loss=loss)

    def _mean_loss(self) -> float:
        gathered = self.trainer.runtime.layout.collect(self._losses)
        results = {index: result for of_rank in gathered for index, result in of_rank.items()}.values()
        diverged = ", ".join(source for source, loss in results if not math.isfinite(loss))
        if diverged:
            step = self.trainer.state.iteration
            message = f"The validation loss is NaN or infinite after step {step}, on {diverged}."
            if self.trainer.runtime.precision != "float16":
                raise DivergedError(message)
            logger.warning("%s That may be an overflow of float16, so the training goes on.", message)
            return math.inf
        return fmean(loss for _, loss in results)

    def _record(self) -> None:
        loss = self._mean_loss()
        self.state.metrics["validation_loss"] = loss
        if loss < self.state.best_metric:
            self.state.best_metric = loss
            self.state.best_metric_epoch = self.state.epoch
