"""The training loop and its options."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.handlers import TensorBoardStatsHandler
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from monai_ext.parallel import Layout
from monai_ext.training.batches import Batches
from monai_ext.training.checkpoints import checkpoint_path, load_checkpoint
from monai_ext.training.recipe import Examples, Recipe
from monai_ext.training.reviewer import Reviewer, best_folder
from monai_ext.training.trainer import DivergedError, RecipeTrainer
from monai_ext.utils.arguments import check_amount, integer
from monai_ext.utils.files import leftovers
from monai_ext.workflows.runtime import Runtime

__all__ = ["TrainingLoop"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    """
    The options that both trainings share.

    Args:
        max_steps: the optimiser step at which to stop, counted from the very start even in a resumed run.
        learning_rate: after the warm-up.
        warmup_steps: over which the learning rate rises linearly.
        lr_schedule: gives a step's factor on the learning rate, if that is not to stay constant.
        optimizer: called with the parameters and `lr`.
        batch_size: examples in each forward pass of each replica.
        accumulation_steps: batches whose gradients are averaged for one step.
        checkpoint_every: steps between validations, checkpoints and pictures: by default 1000, or a quarter of a
            shorter run.
        num_workers: processes that load batches.
        seed: of the initial weights, the order of the examples, the augmentation and the noise.
        handlers: MONAI or ignite handlers to attach to the engine, whose output is a dict of the step's losses.
    """

    max_steps: int
    learning_rate: float
    warmup_steps: int = 0
    lr_schedule: Callable[[int], float] | None = None
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    batch_size: int = 1
    accumulation_steps: int = 1
    checkpoint_every: int | None = None
    num_workers: int = 0
    seed: int = 0
    handlers: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name in ("max_steps", "batch_size", "accumulation_steps"):
            integer(name, getattr(self, name), minimum=1)
        for name in ("warmup_steps", "num_workers", "seed"):
            integer(name, getattr(self, name), minimum=0)
        if self.checkpoint_every is not None:
            integer("checkpoint_every", self.checkpoint_every)
        check_amount("learning_rate", self.learning_rate)

    def _rate(self, step: int) -> float:
        factor = self.lr_schedule(step) if self.lr_schedule else 1.0
        return self.learning_rate * factor * min(1.0, step / max(1, self.warmup_steps))


def fit(
    recipe: Recipe, training: Examples, validation: Examples, output_dir: Path, loop: TrainingLoop, runtime: Runtime
) -> Path:
    """Train, from the checkpoint in `output_dir` if there is one, and return the model's folder."""
    folder, checkpoint = output_dir / recipe.name, checkpoint_path(output_dir, recipe.name)
    is_main = runtime.layout.is_main
    optimizers = {
        name: loop.optimizer(network.parameters(), lr=loop.learning_rate)
        for name, network in recipe.to(runtime.device).trained().items()
    }
    identity = {**recipe.identity(), "seed": loop.seed, "optimizer": type(optimizers[recipe.name]).__name__}
    trainer = RecipeTrainer(recipe, optimizers, loop._rate, loop.max_steps, runtime)
    trainer.state.best_metric = math.inf

    if checkpoint.exists():
        load_checkpoint(checkpoint, trainer, identity)
        logger.info("Resuming from %s, after step %d. Delete it to start afresh.", checkpoint, trainer.state.iteration)
    done = trainer.state.iteration
    if len(set(runtime.layout.collect(done))) > 1:
        raise RuntimeError(f"The ranks don't all see the same {checkpoint}. Put output_dir on a shared disk.")
    if done >= loop.max_steps:
        logger.warning("%s has had %d steps already. Raise max_steps to train it further.", folder, done)
        if is_main:
            recipe.export(folder)
        runtime.layout.collect(None)
        return folder

    trainer.data_loader = _steps(Batches(training, loop.batch_size, loop.seed), done, loop, runtime.layout)
    with ExitStack() as stack:
        writer = None
        if is_main:
            _sweep(checkpoint, folder)
            # purge_step hides what a killed run logged after its last checkpoint.
            writer = stack.enter_context(SummaryWriter(output_dir / "tensorboard" / recipe.name, purge_step=done + 1))
            TensorBoardStatsHandler(writer, epoch_log=False, output_transform=dict).attach(trainer)
        every = loop.checkpoint_every or min(1000, math.ceil(loop.max_steps / 4))
        Reviewer(every, training, validation, folder, checkpoint, identity, writer).attach(trainer)
        bar = tqdm(desc=recipe.name, total=loop.max_steps, initial=done, unit="step", disable=not is_main)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, _advance, stack.enter_context(bar))
        for handler in loop.handlers:
            handler.attach(trainer)
        try:
            trainer.run()
        except DivergedError as error:
            kept = f"The last good checkpoint is {checkpoint}." if checkpoint.exists() else "Nothing was saved yet."
            raise DivergedError(f"{error} {kept} Check the scans, or lower learning_rate.") from None
    runtime.layout.collect(None)  # no rank goes on before the model is there
    if is_main:
        logger.info("The model is in %s", folder)
    return folder


def _sweep(checkpoint: Path, folder: Path) -> None:
    """Delete what a killed run left half written. The other training may be writing its checkpoint right now."""
    halves = [file for file in leftovers(checkpoint.parent) if file.name.endswith(checkpoint.name)]
    for file in (*halves, *leftovers(folder), *leftovers(best_folder(folder))):
        file.unlink(missing_ok=True)


def _steps(batches: Batches, done: int, loop: TrainingLoop, layout: Layout) -> Iterator[list]:
    """This replica's batches for each step that remains."""
    per_step = loop.accumulation_steps * layout.num_replicas
    numbers = range(done * per_step + layout.replica, loop.max_steps * per_step, layout.num_replicas)
    loader = iter(DataLoader(batches, batch_size=None, sampler=numbers, num_workers=loop.num_workers, collate_fn=tuple))
    for _ in range(done, loop.max_steps):
        yield [next(loader) for _ in range(loop.accumulation_steps)]


def _advance(trainer: RecipeTrainer, bar: tqdm) -> None:
    figures = {"loss": trainer.state.output["loss"], **trainer.state.metrics}
    bar.set_postfix(figures, refresh=False)
    bar.update()
