"""One step of the optimisers: gradients over several batches and ranks, and the checks for NaN."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean

import torch
from ignite.engine import Engine
from monai.engines.utils import IterationEvents
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_ext.runtime.runtime import Runtime
from monai_ext.training.batches import Batch
from monai_ext.training.task import DivergedError, Float16Error, StepOutput, TrainingTask

logger = logging.getLogger(__name__)

_MOST_OVERFLOWS = 10  # steps in a row


@dataclass
class _BatchResult:
    scans: list[str]
    losses: dict[str, float]


@dataclass(kw_only=True)
class TrainingStep:
    """Updates the weights of a task. `replicated` is the task in `DistributedDataParallel`, if there are ranks."""

    task: TrainingTask
    replicated: DistributedDataParallel | None
    optimizers: Mapping[str, Optimizer]
    scaler: torch.amp.GradScaler
    runtime: Runtime
    overflows: int = 0

    def __call__(self, engine: Engine, batches: Sequence[Batch]) -> StepOutput:
        """Learn from this replica's batches. Returns the losses, averaged over all batches of all ranks."""
        for network in self.task.trained().values():
            if not network.training:  # A GPU would wait for the walk through all layers.
                network.train()
            network.zero_grad()
        own = self._accumulate(engine, batches)
        # Every rank sees every result, so that all stop together, and before the weights change.
        results = [result for of_rank in self.runtime.layout.collect(own) for result in of_rank]
        self._check_finite(results, engine.state.iteration)

        output = StepOutput({name: fmean(each.losses[name] for each in results) for name in results[0].losses})
        output["learning_rate"] = float(self.optimizers[self.task.name].param_groups[0]["lr"])
        engine.state.output = output  # type: ignore[assignment]
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        for optimizer in self.optimizers.values():
            self.scaler.step(optimizer)
        self.scaler.update()
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return output

    def _accumulate(self, engine: Engine, batches: Sequence[Batch]) -> list[_BatchResult]:
        """Add up the batches' gradients."""
        results = []
        for count, (batch, seed) in enumerate(batches, start=1):
            torch.manual_seed(seed)
            with self.replicated.no_sync() if self.replicated and count < len(batches) else nullcontext():
                with self.runtime.autocast():
                    total, losses = (self.replicated or self.task)(batch, engine.state.iteration)
                engine.state.output = losses
                engine.fire_event(IterationEvents.FORWARD_COMPLETED)
                engine.fire_event(IterationEvents.LOSS_COMPLETED)
                self.scaler.scale(total / len(batches)).backward()
            scans = [str(item["source"]) for item in batch]
            results.append(_BatchResult(scans, {name: loss.item() for name, loss in losses.items()}))
        return results

    def _check_finite(self, results: Sequence[_BatchResult], step: int) -> None:
        diverged = [result for result in results if not all(map(math.isfinite, result.losses.values()))]
        self.overflows = self.overflows + 1 if diverged else 0
        if self.scaler.is_enabled():  # It skips a step whose gradients aren't finite, and lowers its scale.
            if diverged:
                self._skip(step, _scans_of(diverged))
        elif diverged:
            raise DivergedError(f"The loss is NaN or infinite at step {step}, on {_scans_of(diverged)}.")
        elif not torch.nn.utils.get_total_norm(self._gradients()).isfinite():
            raise DivergedError(f"The gradients are NaN or infinite at step {step}, on {_scans_of(results)}.")

    def _skip(self, step: int, scans: str) -> None:
        """In float16, a forward pass may overflow now and then."""
        if self.overflows >= _MOST_OVERFLOWS:
            raise Float16Error(f"float16 has overflowed in {self.overflows} steps in a row, up to {step}, on {scans}.")
        if self.runtime.layout.is_main:
            logger.warning("Step %d is skipped, because its loss is NaN or infinite in float16, on %s.", step, scans)
        for gradient in self._gradients():  # An infinite loss can have finite gradients.
            gradient.fill_(math.nan)

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self.task.parameters() if parameter.grad is not None]


def _scans_of(results: Iterable[_BatchResult]) -> str:
    return ", ".join(sorted({scan for result in results for scan in result.scans}))
