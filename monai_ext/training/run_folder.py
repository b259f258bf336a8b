"""What a training leaves in its output folder, and shows while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from ignite.engine import Engine
from monai.handlers import TensorBoardStatsHandler
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from monai_ext.parallel import Layout
from monai_ext.training.checkpoints import checkpoint_path
from monai_ext.training.model_folder import ModelFolder
from monai_ext.utils.files import leftovers, locked, naming_full_disk

# The loader's workers inherit the lock, and PyTorch ends them within five seconds of their parent's death.
_LOCK_SECONDS = 6


class RunFolder:
    """
    The files of one training, its TensorBoard log and its progress bar. Nothing is logged unless it is open.

    Attributes:
        latest: the latest model.
        best: the model with the lowest validation loss.
        checkpoint: the file from which the training resumes.
    """

    def __init__(self, output_dir: str | os.PathLike, name: str) -> None:
        self._root = Path(output_dir).expanduser()
        self._name = name
        self._log_dir = self._root / "tensorboard" / name
        self._writer: SummaryWriter | None = None
        self.latest = ModelFolder(self._root / name)
        self.best = ModelFolder(self._root / f"{name}_best")
        self.checkpoint = checkpoint_path(self._root, name)

    @contextmanager
    def locked(self, layout: Layout) -> Iterator[None]:
        """Keep other trainings of this kind out. All ranks call this. The system releases the lock after a kill."""
        with ExitStack() as stack:
            refusal: OSError | None = None
            try:
                if layout.is_main:
                    busy = f"Another training is writing {self.latest.path}. Wait, or choose another output_dir."
                    stack.enter_context(locked(self._root / f".{self._name}.lock", busy, _LOCK_SECONDS))
            except OSError as error:
                refusal = error
            refusal = layout.collect(refusal)[0]
            if refusal:
                raise refusal
            yield

    @contextmanager
    def open(self, done: int, max_steps: int) -> Iterator[None]:
        """Make ready for the steps after the first `done`, and log them. Only the main rank calls this."""
        self._remove_leftovers()
        self.latest.take_over(is_resumed=done > 0, step=done)
        self.best.take_over(is_resumed=done > 0)
        bar = tqdm(desc=self._name, total=max(done, max_steps), initial=done, unit="step")
        # purge_step hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(self._log_dir, purge_step=done + 1)
        with naming_full_disk(self._log_dir), bar as self._bar, writer as self._writer:
            self._curves = TensorBoardStatsHandler(writer)
            try:
                yield
            finally:
                self._writer = None

    def log_step(self, trainer: Engine) -> None:
        if self._writer:
            self._curves.iteration_completed(trainer)
            output: dict = trainer.state.output  # type: ignore[assignment]
            self._bar.set_postfix({"loss": output["loss"]}, refresh=False)
            self._bar.update()

    def log_validation(self, loss: float, step: int, is_best: bool) -> None:
        if self._writer:
            self._writer.add_scalar("validation_loss", loss, step)
            self._bar.write(f"Step {step}: validation loss {loss:.4g}{', the best so far' if is_best else ''}")

    def log_picture(self, picture: Image.Image, step: int) -> None:
        if self._writer:
            self._writer.add_image("picture", np.asarray(picture), step, dataformats="HWC")

    def _remove_leftovers(self) -> None:
        """Delete what a killed run left half written. Another training may be writing its own checkpoint right now."""
        halves = [file for file in leftovers(self.checkpoint.parent) if file.name.endswith(self.checkpoint.name)]
        for file in (*halves, *leftovers(self.latest.path), *leftovers(self.best.path)):
            file.unlink(missing_ok=True)
