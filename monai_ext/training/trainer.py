"""The engine: one iteration is one step of the optimisers."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from monai.engines import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_ext.training.recipe import Item, Recipe
from monai_ext.workflows.runtime import Runtime

__all__: list[str] = []


class DivergedError(ValueError):
    """Training has come to NaN or infinity."""


class RecipeTrainer(Trainer):
    """
    A MONAI engine that trains a `Recipe`. `state.output` holds the step's figures, averaged over batches and ranks.

    Args:
        learning_rate: gives that of a step.
    """

    def __init__(
        self,
        recipe: Recipe,
        optimizers: dict[str, Optimizer],
        learning_rate: Callable[[int], float],
        max_steps: int,
        runtime: Runtime,
    ) -> None:
        super().__init__(runtime.device, max_epochs=1, data_loader=[], epoch_length=max_steps, decollate=False)
        self.logger.setLevel(logging.CRITICAL)  # ignite speaks of epochs, and logs every error twice before raising it
        self.recipe, self.optimizers, self.learning_rate, self.runtime = recipe, optimizers, learning_rate, runtime
        self.loss_scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "float16")
        self.replicated = DistributedDataParallel(recipe) if dist.is_initialized() else None

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, float]:
        step, rate = self.state.iteration, self.learning_rate(self.state.iteration)
        for network in self.recipe.trained().values():
            network.train()
            network.zero_grad()
        reports = self._accumulate(batchdata, step)

        # Every rank sees every report, so that all stop together, and before the weights change.
        reports = [report for of_rank in self.runtime.layout.collect(reports) for report in of_rank]
        if bad := [scans for scans, figures in reports if not all(map(math.isfinite, figures.values()))]:
            raise DivergedError(f"The loss is NaN or infinite at step {step}, on {_name(bad)}.")
        # In float16 an overflow is routine: the scaler skips the step and lowers its scale.
        if not self.loss_scaler.is_enabled() and not self._gradients_are_finite():
            scans = _name(scans for scans, _ in reports)
            raise DivergedError(f"The gradients are NaN or infinite at step {step}, on {scans}.")

        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = rate
            self.loss_scaler.step(optimizer)
        self.loss_scaler.update()
        means = {name: fmean(figures[name] for _, figures in reports) for name in reports[0][1]}
        return {**means, "learning_rate": rate}

    def _accumulate(self, batches: list[tuple[list[Item], int]], step: int) -> list[tuple[list[str], dict[str, float]]]:
        """Add up the batches' gradients, and report the scans and figures of each."""
        reports = []
        for count, (batch, seed) in enumerate(batches, start=1):
            torch.manual_seed(seed)
            with self.replicated.no_sync() if self.replicated and count < len(batches) else nullcontext():
                with self.runtime.autocast():
                    total, figures = (self.replicated or self.recipe)(batch, step)
                self.loss_scaler.scale(total / len(batches)).backward()
            reports.append(([item["source"] for item in batch], {name: x.item() for name, x in figures.items()}))
        return reports

    def _gradients_are_finite(self) -> bool:
        gradients = [parameter.grad for parameter in self.recipe.parameters() if parameter.grad is not None]
        return bool(torch.nn.utils.get_total_norm(gradients, math.inf).isfinite())


def _name(batches: Iterable[list[str]]) -> str:
    return ", ".join(sorted({scan for batch in batches for scan in batch}))
