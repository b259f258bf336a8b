"""The file from which a training resumes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from monai_ext.networks.weights.folder import check_version
from monai_ext.networks.weights.state_dicts import load_strictly, read_file
from monai_ext.training.trainer import RecipeTrainer
from monai_ext.utils.files import atomic_path

__all__: list[str] = []

FORMAT_VERSION = 1


def checkpoint_path(output_dir: Path, name: str) -> Path:
    return output_dir / "checkpoints" / f"{name}.pt"


def save_checkpoint(path: Path, trainer: RecipeTrainer, identity: Mapping[str, Any]) -> None:
    """Write the trainer's state, whole or not at all."""
    content = {
        "format_version": FORMAT_VERSION,
        "identity": dict(identity),
        "step": trainer.state.iteration,
        "best": trainer.state.best_metric,
        "networks": {name: network.state_dict() for name, network in trainer.recipe.trained().items()},
        "optimizers": {name: optimizer.state_dict()["state"] for name, optimizer in trainer.optimizers.items()},
        "loss_scaler": trainer.loss_scaler.state_dict(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        torch.save(content, partial)


def load_checkpoint(path: Path, trainer: RecipeTrainer, identity: Mapping[str, Any]) -> None:
    """Bring the trainer to where the checkpoint was written. Hyperparameters stay as they are configured now."""
    content = read_file(path)
    if not isinstance(content, dict) or "identity" not in content:
        raise ValueError(f"{path} is not a training checkpoint. Move it away, or choose another output_dir.")
    check_version(content.get("format_version"), FORMAT_VERSION, path)
    for key, before in content["identity"].items():
        if (now := identity.get(key)) != before:
            raise ValueError(
                f"{path} is of a run with {key}={before!r}, so it can't be resumed with {key}={now!r}. "
                "Choose another output_dir, or delete the file to start afresh."
            )

    for name, network in trainer.recipe.trained().items():
        if name in content["networks"]:  # a discriminator may join later
            load_strictly(network, content["networks"][name], path)
            optimizer = trainer.optimizers[name]
            optimizer.load_state_dict({**optimizer.state_dict(), "state": content["optimizers"][name]})
    if content["loss_scaler"]:
        trainer.loss_scaler.load_state_dict(content["loss_scaler"])
    trainer.state.iteration, trainer.state.best_metric = content["step"], content["best"]
