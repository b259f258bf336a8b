"""The file from which a training resumes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from monai_ext.networks.weights.files import read_file
from monai_ext.networks.weights.folder import check_version
from monai_ext.networks.weights.runs import saved_id, where_kept
from monai_ext.utils.files import CHECKPOINT, atomic_path

FORMAT_VERSION = 2
# A checkpoint that doesn't list its settings is of a run that had these.
_UNLISTED_SETTINGS = {"precision": "float32", "lr_decay": 0.0, "label_dropout": 0.0, "ema_decay": 0.0}
_UNLISTED_PARTS: dict[str, Any] = {
    "schedulers": [],
    "handlers": {},
    **dict.fromkeys(["average", "validating_at", "start", "plan", "model"]),
}
#: The `start` of a network that was given no weights. Any other has the id of those.
SCRATCH = "scratch"


def checkpoint_path(output_dir: str | os.PathLike, name: str) -> Path:
    return Path(output_dir).expanduser() / CHECKPOINT.format(name)


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    """Write the file whole or not at all, which MONAI's `CheckpointSaver` doesn't."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, partial)
        except RuntimeError as error:  # PyTorch names neither the file nor the reason.
            raise OSError(f"{path} can't be written, probably because the disk is full. Make room.") from error


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """What `write_checkpoint` wrote, or None if there is no such file."""
    if not path.exists():
        return None
    content = read_file(path)
    if not isinstance(content, dict) or "identity" not in content:
        raise ValueError(f"{path} is not a training checkpoint. Move it away, or choose another output_dir.")
    check_version(content.get("format_version"), FORMAT_VERSION, path)
    return {**_UNLISTED_PARTS, **content, "settings": {**_UNLISTED_SETTINGS, **content.get("settings", {})}}


def check_start(path: Path, saved: str | None, start: str | None) -> None:
    """Refuse weights to fine-tune, unless the run began from them or has come to them. None stands for unknown."""
    if saved and start not in (None, SCRATCH, saved) and start != saved_id(path.parents[1] / path.stem):
        began = "scratch" if saved == SCRATCH else f"other weights ({saved[:12]})"
        raise ValueError(
            f"{path} is of a run that began from {began}, so the weights to fine-tune would be ignored. Choose another "
            "output_dir to fine-tune them, or give what it began with to resume it."
        )


def check_identity(path: Path, saved: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Refuse to resume a run with other networks, another optimiser or another seed."""
    for key, before in saved.items():
        now = identity.get(key)
        if now != before:
            kept = where_kept(path.parents[1] / key, before)  # The key of another model's id is named after that model.
            raise ValueError(
                f"{path} is of a run with {key}={before!r}, so it can't be resumed with {key}={now!r}.{kept} "
                "To resume it, give what it began with, also any weights that it fine-tunes. For a new run, choose "
                "another output_dir."
            )
