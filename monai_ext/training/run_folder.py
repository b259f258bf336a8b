"""What a training leaves in its output folder, and shows while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ignite.engine import Engine
from monai.handlers import TensorBoardStatsHandler
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from monai_ext.training.checkpoints import checkpoint_path
from monai_ext.utils.files import leftovers

__all__: list[str] = []


class RunFolder:
    """
    The paths of one training, its TensorBoard log and its progress bar. Nothing is logged unless it is open.

    Attributes:
        latest: the folder of the latest model.
        best: the folder of the model with the lowest validation loss.
        checkpoint: the file from which the training resumes.
    """

    def __init__(self, output_dir: str | os.PathLike, name: str) -> None:
        root = Path(output_dir).expanduser()
        self.latest, self.best, self.checkpoint = root / name, root / f"{name}_best", checkpoint_path(root, name)
        self._log_dir = root / "tensorboard" / name
        self._writer: SummaryWriter | None = None

    @contextmanager
    def open(self, done: int, max_steps: int) -> Iterator[None]:
        """Log the steps after the first `done`. Only the main rank calls this."""
        self._remove_leftovers()
        bar = tqdm(desc=self.latest.name, total=max_steps, initial=done, unit="step")
        # purge_step hides what a killed run logged after its last checkpoint.
        with bar as self._bar, SummaryWriter(self._log_dir, purge_step=done + 1) as self._writer:
            self._curves = TensorBoardStatsHandler(self._writer)
            try:
                yield
            finally:
                self._writer = None

    def log_step(self, trainer: Engine) -> None:
        if self._writer:
            self._curves.iteration_completed(trainer)
            output: dict = trainer.state.output  # type: ignore[assignment]
            self._bar.set_postfix({"loss": output["loss"], **trainer.state.metrics}, refresh=False)
            self._bar.update()

    def log_validation(self, loss: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar("validation_loss", loss, step)

    def log_picture(self, picture: Image.Image, step: int) -> None:
        if self._writer:
            self._writer.add_image("picture", np.asarray(picture), step, dataformats="HWC")

    def _remove_leftovers(self) -> None:
        """Delete what a killed run left half written. Another training may be writing its own checkpoint right now."""
        halves = [file for file in leftovers(self.checkpoint.parent) if file.name.endswith(self.checkpoint.name)]
        for file in (*halves, *leftovers(self.latest), *leftovers(self.best)):
            file.unlink(missing_ok=True)
