"""A model that a training saves again and again, but never over weights that are finished or still needed."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai_ext.networks.weights.folder import CONFIG_FILE, WEIGHTS_FILE
from monai_ext.networks.weights.runs import find_copy, saved_id
from monai_ext.utils.files import PARTIAL, naming_full_disk, write_atomically

logger = logging.getLogger(__name__)

_RECORD_FILE = "training.json"
# The files in which a model or a cache names the weights that it belongs to, and large folders that have none.
_DEPENDENTS = {CONFIG_FILE, "cache.json"}
_BULK = {"entries", "preprocessed", "tensorboard"}


class ModelFolder:
    """
    The folder of a run's latest or best model. A record in it gives the model's step, and whether its run finished.

    Only the main rank may change it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._announced: Path | None = None

    def exists(self) -> bool:
        return (self.path / WEIGHTS_FILE).is_file()

    def is_after(self, step: int) -> bool:
        """Whether it holds the model of this step, as far as its record tells."""
        return self.exists() and self._record().get("step", step) == step

    def take_over(self, is_resumed: bool, step: int | None = None) -> None:
        """
        Before a run's first step, keep the model unless the same run left it unfinished.

        Args:
            is_resumed: whether the run has a checkpoint. If not, the model is of another run.
            step: the model's step, in case it has no record.
        """
        if not self.exists():
            return
        record = self._record() or {"step": step, "finished": True}
        if record["finished"] or not is_resumed:
            self._keep(record["step"])
            self._write_record(record["step"] if is_resumed else None, finished=False)

    def save(self, model: Any, step: int) -> None:
        """Replace the model with this one, which has `save_pretrained`."""
        self._keep_if_needed()
        if self.exists():  # If the run is killed in between, the new weights must not have the old ones' step.
            self._write_record(None, finished=False)
        model.save_pretrained(self.path)
        self._write_record(step, finished=False)

    def remove(self) -> None:
        """Delete the model, which `take_over` has kept."""
        if self.exists():
            for name in (WEIGHTS_FILE, CONFIG_FILE, _RECORD_FILE):
                (self.path / name).unlink(missing_ok=True)
            if not any(self.path.iterdir()):
                self.path.rmdir()

    def mark_finished(self) -> None:
        record = self._record()
        if self.exists() and record:
            self._write_record(record["step"], finished=True)

    def _keep_if_needed(self) -> None:
        if not self.exists():
            return
        record = self._record()
        texts = [file.read_bytes() for file in _dependents(self.path.parent)]
        model_id = saved_id(self.path)
        if record.get("finished") or (model_id and any(model_id.encode() in text for text in texts)):
            self._keep(record.get("step"))

    def _keep(self, step: int | None) -> None:
        """Copy the model to a name that says its step, unless there is such a copy already."""
        root = self.path.parent
        model_id = saved_id(self.path)
        copy = find_copy(root, f"{self.path.name}_step", model_id)
        copy = copy or find_copy(root, f"{self.path.name}_earlier", model_id)
        if copy is None:
            name = f"{self.path.name}_step{step}" if step else f"{self.path.name}_earlier"
            copy = root / name
            count = 1
            while copy.exists():
                count += 1
                copy = root / f"{name}_{count}"
            unfinished = root / f"{PARTIAL}{self.path.name}"
            unfinished.mkdir(exist_ok=True)
            for file in (WEIGHTS_FILE, CONFIG_FILE):
                if (self.path / file).exists():
                    with naming_full_disk(copy / file):
                        shutil.copy2(self.path / file, unfinished / file)
            unfinished.rename(copy)
        if copy != self._announced:
            logger.warning("This training replaces the model in %s, so that is kept in %s.", self.path, copy)
        self._announced = copy

    def _record(self) -> dict[str, Any]:
        file = self.path / _RECORD_FILE
        return json.loads(file.read_bytes()) if file.exists() else {}

    def _write_record(self, step: int | None, finished: bool) -> None:
        write_atomically(self.path / _RECORD_FILE, json.dumps({"step": step, "finished": finished}).encode())


def _dependents(run: Path) -> Iterator[Path]:
    """The configs of all models and caches in a run's folder, at any depth, or linked into it."""
    seen = set()
    for folder, folders, files in os.walk(run, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        folders[:] = set(folders) - _BULK if is_new else []
        yield from (Path(folder, name) for name in _DEPENDENTS.intersection(files))
