"""The engine that the three trainers share: it validates, saves, resumes, and stops when it is told to."""

from __future__ import annotations

import logging
import math
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai.engines import Evaluator, Trainer
from monai.handlers import EarlyStopHandler, LrScheduleHandler, ValidationHandler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_ext.networks.weights.runs import TITLES
from monai_ext.networks.weights.state_dicts import load_strictly
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.training import TrainerSettings
from monai_ext.training.average import WeightAverage, using_weights
from monai_ext.training.batches import Batch, ResumableLoader, derive_seed, load_batches, read_example
from monai_ext.training.checkpointing import BestModel, Checkpointing, Progress
from monai_ext.training.checkpoints import check_identity, check_start, read_checkpoint
from monai_ext.training.estimate import describe_training
from monai_ext.training.evaluator import LossEvaluator
from monai_ext.training.handlers import checked_handlers, has_state, load_states, save_states
from monai_ext.training.rates import LearningRates, check_optimizer
from monai_ext.training.run_folder import RunFolder
from monai_ext.training.step import TrainingStep
from monai_ext.training.task import DivergedError, StepOutput, TrainingTask
from monai_ext.utils.arguments import integer
from monai_ext.utils.status import changing_files

logger = logging.getLogger(__name__)
# Handlers log through their engine's logger, and so does ignite's engine.py, which reports each error twice.
logger.addFilter(lambda record: record.module != "engine")


class ResumableTrainer(Trainer):
    """
    The base of `AutoencoderTrainer`, `DiffusionTrainer` and `ControlNetTrainer`.

    An iteration is one step of the optimisers, and `state.iteration` counts from the very start even in a resumed run.
    `state.output` is a dict of the step's losses, averaged over its batches and ranks, and of its `learning_rate`.
    `FORWARD_COMPLETED` and `LOSS_COMPLETED` fire for each batch, and `BACKWARD_COMPLETED` and `MODEL_COMPLETED` once a
    step, before and after the weights change.

    Args:
        recipe: the networks with their losses. The subclass makes it.
        optimizers: an optimiser for each network that the recipe trains.
        train_data_loader: gives the batches. A run resumes exactly only with a `ResumableLoader`.
        output_dir: gets the models, the checkpoint and the TensorBoard log. A checkpoint there is resumed.
        runtime: a `monai_ext.workflows.Runtime`, which gives the device, the precision and the processes.
        epoch_length: the number of steps in an epoch, for handlers. By default it is one pass over the data.
        plan: the config's `plan`, which the checkpoint keeps for a resumed run.
        evaluator: runs at each checkpoint, unless a `ValidationHandler` of yours runs it. A `LossEvaluator` also runs
            at the end, and picks the best model.
        train_handlers: MONAI or ignite handlers to attach. An optimiser that has a scheduler of yours is left to it,
            without `warmup_steps`, `lr_schedule` or `lr_decay`. A handler that has a `state_dict` resumes.
        options: how long and how to train: the fields of `settings_class`.

    Attributes:
        network: the network that is trained.
        optimizer: the optimiser of that network.
        scaler: the gradient scaler, which is enabled in float16.
    """

    settings_class: type[TrainerSettings] = TrainerSettings
    network: torch.nn.Module
    scaler: Any

    def __init__(
        self,
        recipe: TrainingTask,
        optimizers: dict[str, Optimizer],
        train_data_loader: Iterable,
        output_dir: str | os.PathLike,
        runtime: Runtime,
        *,
        epoch_length: int | None = None,
        evaluator: Evaluator | None = None,
        train_handlers: Sequence[Any] = (),
        plan: Any = None,
        **options: Any,
    ) -> None:
        settings = self.settings_class(**options)
        if settings.lr_schedule and settings.lr_decay is None:
            settings = replace(settings, lr_decay=0.0)
        self.recipe = recipe.to(runtime.device)
        recipe.settings = settings
        steps = settings.max_steps
        if isinstance(train_data_loader, ResumableLoader):
            train_data_loader._check_memory(settings.accumulation_steps)
        self.checkpoint_every = settings.checkpoint_every or min(1000, math.ceil(steps / 4))
        if epoch_length is None:
            epoch_length = _steps_in_a_pass(train_data_loader, settings.accumulation_steps, runtime) or steps
        epochs = math.ceil(steps / integer("epoch_length", epoch_length))
        super().__init__(runtime.device, epochs, [], epoch_length, decollate=False)

        self.data_loader = train_data_loader
        self.runtime = runtime
        self.plan = plan
        self.logger = logger
        self.network = recipe.trained()[recipe.name]
        self.optimizers = optimizers
        self.optimizer = optimizers[recipe.name]
        for name, network in recipe.trained().items():
            check_optimizer(name, optimizers[name], network)
        # Over all ranks, those of a group too: their gradients may differ by rounding, and their weights must not.
        self._replicated = DistributedDataParallel(recipe) if dist.is_initialized() else None
        self.evaluator = evaluator if isinstance(evaluator, LossEvaluator) else LossEvaluator([])
        self.evaluator.set_trainer(self)
        self._validator = evaluator or self.evaluator
        self._folder = RunFolder(output_dir, recipe.name)
        self._checkpointing = Checkpointing(self, self._folder)
        self._best = BestModel(self, self._folder)
        self._average: WeightAverage | None = None
        self._idle: dict[str, dict[str, Any]] = {"networks": {}, "optimizers": {}}
        self._start = getattr(self.network, "start", None)
        self._got_sigterm = False
        self._attach(checked_handlers("handlers", train_handlers))

    @property
    def settings(self) -> Any:
        """The settings. Once it runs, those that a resumed run keeps have their values."""
        return self.recipe.settings

    def run(self) -> Path:  # type: ignore[override]
        """
        Train, from the checkpoint in `output_dir` if there is one. Returns the folder of the latest model.

        On SIGTERM, all ranks finish the step, a checkpoint is saved, and `SystemExit` is raised with the status 143.
        """
        folder = self._folder
        layout = self.runtime.layout
        with folder.locked(layout):
            validating_at = self._resume()
            done = self.state.iteration
            if len(set(layout.collect(done))) > 1:
                raise RuntimeError(f"The ranks see different {folder.checkpoint}. Put output_dir on a shared disk.")
            if done < self.settings.max_steps or validating_at:
                self._train(validating_at)
            elif layout.is_main:
                logger.warning("%s has had %d steps. Raise max_steps to train it further.", folder.latest.path, done)
            if layout.is_main:
                self._checkpointing.export_latest()
                folder.latest.mark_finished()
                folder.best.mark_finished()
                logger.info("The model is in %s", folder.latest.path)
            layout.collect(None)  # No rank goes on before the files are there.
        return folder.latest.path

    def _train(self, validating_at: str | None) -> None:
        folder = self._folder
        layout = self.runtime.layout
        shapes = getattr(getattr(self.data_loader, "dataset", None), "shapes", None)
        if shapes and layout.is_main:
            batch_size = (getattr(self.data_loader, "batch_size", None) or 1) * self.settings.accumulation_steps
            steps = self.settings.max_steps - self.state.iteration
            title = TITLES.get(self.recipe.name, self.recipe.name)
            plan = describe_training(title, self.network, shapes, batch_size, steps, self.runtime.device)
            logger.info("%s", plan)
        log = folder.open(self.state.iteration, self.settings.max_steps) if layout.is_main else nullcontext()
        with log, changing_files(), self._catching_sigterm(), closing(self._steps()) as steps:
            try:
                self._best.measure_again()
                if validating_at:
                    self._repeat_validation(validating_at)
                if self.state.iteration < self.settings.max_steps:
                    # MONAI's `run` would replace the scaler, and hand the loader's batches to `_iteration` one by one.
                    Engine.run(self, steps, self.state.max_epochs)
            except DivergedError as error:
                exists = folder.checkpoint.exists()
                kept = f"The last good checkpoint is {folder.checkpoint}." if exists else "Nothing was saved yet."
                raise DivergedError(f"{error} {kept} {error.advice}") from None
            is_stopped = any(layout.collect(self._got_sigterm))
        if is_stopped:
            if layout.is_main:
                logger.warning("Stopped by SIGTERM after step %d. The same command resumes.", self.state.iteration)
            raise SystemExit(128 + signal.SIGTERM)

    def _attach(self, handlers: Sequence[Any]) -> None:
        validator = self._validator
        self._handlers = [*handlers, *self.evaluator.handlers]
        validations = [handler for handler in handlers if isinstance(handler, ValidationHandler)]
        has_examples = validator is not self.evaluator or len(self.evaluator.dataset) > 0
        is_validated = any(handler.validator is validator for handler in validations)
        if (is_validated or self.evaluator.handlers) and not has_examples:
            raise ValueError(
                "There are handlers for the evaluator, but no examples to validate on. List some scans under "
                '"validation" in the datalist.'
            )
        self._rates = LearningRates(self.optimizers, self._rate, self._handlers)
        stateful = [handler for handler in handlers if isinstance(handler, LrScheduleHandler) or has_state(handler)]

        averaging = ExitStack()
        validator.add_event_handler(Events.STARTED, self._checkpointing.before_validation)
        validator.add_event_handler(Events.STARTED, lambda: averaging.enter_context(self.averaged()))
        self.evaluator.add_event_handler(Events.COMPLETED, self._best.after_validation)
        validator.add_event_handler(Events.COMPLETED, lambda: averaging.close())

        self.add_event_handler(Events.GET_BATCH_STARTED, self._between_steps)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._folder.log_step)
        self.add_event_handler(Events.COMPLETED, self._finish)
        self._register_handlers(stateful)
        if has_examples and not is_validated:
            ValidationHandler(self.checkpoint_every, validator, epoch_level=False).attach(self)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._end_last_epoch)
        # Those handlers change what the checkpoint holds, so with them it waits until all have had their turn.
        if not (stateful or validations):
            self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        self._register_handlers([handler for handler in handlers if handler not in stateful])
        for handler in self._handlers:
            if isinstance(handler, EarlyStopHandler):  # In a config, it can't refer to the trainer that holds it.
                handler.set_trainer(self)

    def _steps(self) -> Generator[list[Batch]]:
        """This replica's batches for each step that remains."""
        layout = self.runtime.layout
        done = self.state.iteration
        per_step = self.settings.accumulation_steps * layout.num_replicas
        numbers = range(done * per_step + layout.replica, self.settings.max_steps * per_step, layout.num_replicas)
        with closing(load_batches(self.data_loader, numbers, self.settings.seed, layout)) as batches:
            for _ in range(done, self.settings.max_steps):
                yield [next(batches) for _ in range(self.settings.accumulation_steps)]

    def _iteration(self, engine: Any, batchdata: Any) -> StepOutput:
        self._checkpointing.progress = Progress.UNSAVED
        self._rates.apply(self.state.iteration)
        output = self._step(self, batchdata)
        if self._average:
            self._average.update()
        return output

    def averaged(self) -> AbstractContextManager:
        """The context in which the network has the weights that are validated, drawn and saved for use."""
        return using_weights(self.network, self._average.weights) if self._average else nullcontext()

    def _rate(self, base: float, step: int) -> float:
        settings = self.settings
        factor = settings.lr_schedule(step) if settings.lr_schedule else 1.0
        decay = (1 - (step - 1) / settings.max_steps) ** settings.lr_decay
        return base * factor * min(1.0, step / max(1, settings.warmup_steps)) * decay

    def _end_last_epoch(self) -> None:
        step = self.state.iteration
        if step == self.settings.max_steps and step % self.state.epoch_length:
            self.terminate_epoch()

    def _after_step(self) -> None:
        if self.state.iteration == self.settings.max_steps:
            self._finish()
        elif self._checkpointing.is_due():
            self._save_and_draw()

    def _between_steps(self) -> None:
        if any(self.runtime.layout.collect(self._got_sigterm)):
            self._checkpointing.save()
            self._checkpointing.progress = Progress.STOPPED
            self.terminate()
        elif self._checkpointing.is_due():
            self._save_and_draw()

    def _finish(self) -> None:
        """At the last step, which a handler may have brought forward."""
        if self._checkpointing.progress is Progress.STOPPED:
            return
        if len(self.evaluator.dataset) and self._best.validated_step != self.state.iteration:
            self.evaluator.run(self.state.epoch)
        self._save_and_draw()

    def _repeat_validation(self, event: str) -> None:
        """Do what was left to do at the checkpoint's step, which was written before the validation at this event."""
        self._checkpointing.progress = Progress.AWAITING_VALIDATION
        if self._validator is not self.evaluator or len(self.evaluator.dataset):
            self._validator.run(max(1, self.state.epoch))
        if event == "ITERATION_COMPLETED" and self.state.iteration % self.state.epoch_length == 0:
            self.fire_event(Events.EPOCH_COMPLETED)
        self._save_and_draw()

    @torch.no_grad()
    def _save_and_draw(self) -> None:
        if not self._checkpointing.save():
            return
        examples = self.evaluator.dataset if len(self.evaluator.dataset) else getattr(self.data_loader, "dataset", None)
        # All the ranks of a group must call the network.
        if self.runtime.layout.replica == 0 and isinstance(examples, Sized):
            torch.manual_seed(derive_seed(0))
            item = read_example(examples, 0, derive_seed(0))[0]
            with self.averaged(), self.runtime.autocast():
                self._folder.log_picture(self.recipe.eval().draw(item), self.state.iteration)

    def _identity(self) -> dict[str, Any]:
        return {
            **self.recipe.identity(),
            "seed": self.settings.seed,
            "optimizer": type(self.optimizer).__name__,
            "optimized_tensors": [len(group["params"]) for group in self.optimizer.param_groups],
        }

    def checkpoint(self) -> dict[str, Any]:
        """All from which the run resumes."""
        networks = {name: network.state_dict() for name, network in self.recipe.trained().items()}
        optimizers = {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()}
        return {
            "identity": self._identity(),
            "step": self.state.iteration,
            "start": self._start,
            "plan": self.plan and asdict(self.plan),
            "model": self.recipe.model_to_save.config,
            "best": self.state.best_metric,
            "networks": {**self._idle["networks"], **networks},
            "optimizers": {**self._idle["optimizers"], **optimizers},
            "average": self._average.state_dict() if self._average else None,
            "loss_scaler": self.scaler.state_dict(),
            "schedulers": self._rates.state_dict(),
            "handlers": save_states(self._handlers),
            "settings": {**self.settings.kept(), "precision": self.runtime.precision},
        }

    def _resume(self) -> str | None:
        """Go to where the checkpoint was written, if there is one. Returns the event whose validation it still owes."""
        path = self._folder.checkpoint
        saved = read_checkpoint(path)
        if saved:
            check_identity(path, saved["identity"], self._identity())
            check_start(path, saved["start"], self._start)
            self._start = saved["start"]
            self.runtime = self.runtime.continuing(saved["settings"]["precision"])
        self.recipe.settings = self.settings.resumed(saved["settings"] if saved else {})
        self.scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=self.runtime.precision == "float16")
        self._step = TrainingStep(
            task=self.recipe,
            replicated=self._replicated,
            optimizers=self.optimizers,
            scaler=self.scaler,
            runtime=self.runtime,
        )
        self.state.best_metric = math.inf
        if saved:
            self._load(saved, path)
        if self.settings.ema_decay:
            self._average = WeightAverage(self.network, self.settings.ema_decay)
            if saved and saved["average"]:
                self._average.load_state_dict(saved["average"])
        return saved["validating_at"] if saved else None

    def _load(self, saved: Mapping[str, Any], path: Path) -> None:
        trained = self.recipe.trained()
        for name, weights in saved["networks"].items():
            if name in trained:
                load_strictly(trained[name], weights, path)
                optimizer = self.optimizers[name]
                optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["optimizers"][name]})
            else:  # A discriminator whose loss has no weight for now is carried on, for when it has one again.
                self._idle["networks"][name] = weights
                self._idle["optimizers"][name] = saved["optimizers"][name]
        if saved["loss_scaler"]:
            self.scaler.load_state_dict(saved["loss_scaler"])
        step = saved["step"]
        self._rates.load_state_dict(saved["schedulers"])
        load_states(self._handlers, saved["handlers"], step)
        self.state.best_metric = saved["best"]
        self.state.iteration = self._best.validated_step = step
        self.state.epoch = step // self.state.epoch_length
        if self.runtime.layout.is_main:
            logger.info("Resuming from %s, after step %d. Delete it to start afresh.", path, step)

    @contextmanager
    def _catching_sigterm(self) -> Iterator[None]:
        self._got_sigterm = False
        if threading.current_thread() is not threading.main_thread():  # Python delivers signals only there.
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def _steps_in_a_pass(loader: Iterable, accumulation_steps: int, runtime: Runtime) -> int | None:
    try:
        batches = len(loader)  # type: ignore[arg-type]
    except TypeError:
        return None
    # Any other loader holds only its own replica's batches.
    replicas = runtime.layout.num_replicas if isinstance(loader, ResumableLoader) else 1
    return math.ceil(batches / (accumulation_steps * replicas))
