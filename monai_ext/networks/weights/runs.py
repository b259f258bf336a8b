"""Finding a model in a training's folder: the latest of its kind, or the one that a cache or another model needs."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from monai_ext.networks.weights.folder import CLASS_KEY, WEIGHTS_FILE, read_model
from monai_ext.networks.weights.state_dicts import MAISI, autoencoder_digest, digest

logger = logging.getLogger(__name__)

#: The folder in which `train all` keeps the autoencoder that it was given.
GIVEN_AUTOENCODER = "autoencoder_given"
Role = Literal["autoencoder", "diffusion", "controlnet"]
#: What messages call the model of each role.
TITLES = {"autoencoder": "autoencoder", "diffusion": "diffusion model", "controlnet": "ControlNet"}


def find_model(weights: Any, role: Role, model_id: str | None = None) -> Any:
    """
    The model that `weights` stands for. A name, a file or a saved model stands for itself.

    A run's folder stands for its latest model in this role, or for an earlier one if only that has the `model_id`.
    """
    run = run_folder(weights)
    if run is None:
        return weights
    latest = run / role
    if role == "autoencoder" and not latest.exists() and (run / GIVEN_AUTOENCODER).exists():
        latest = run / GIVEN_AUTOENCODER
    earlier = find_copy(run, role, model_id) if model_id and saved_id(latest) != model_id else None
    if earlier:
        logger.info("Taking %s, because the latest %s isn't the one that is needed.", earlier, TITLES[role])
        return earlier
    if not (latest / WEIGHTS_FILE).is_file():
        raise ValueError(f"{run} holds no {TITLES[role]}. Name another, or run `monai-ext train {role}` there.")
    return latest


def run_folder(weights: object) -> Path | None:
    """The folder, if `weights` names the output of a training rather than one model."""
    if not isinstance(weights, str | os.PathLike) or weights == "":
        return None
    folder = Path(weights).expanduser()
    holds_models = any((folder / role / WEIGHTS_FILE).is_file() for role in TITLES)
    return folder if holds_models and not (folder / WEIGHTS_FILE).exists() else None


def saved_id(folder: Path) -> str | None:
    """The `weights_id` of a saved autoencoder, or the digest of another saved model. None if it can't be read."""
    with suppress(KeyError, ValueError, OSError):
        state, config = read_model(folder)
        if config and "latent_channels" in config:
            return autoencoder_digest(state, config, config.get(CLASS_KEY, MAISI))
        return digest(state)
    return None


def find_copy(folder: str | os.PathLike, name: str, model_id: str | None) -> Path | None:
    """The saved model in `folder` that has this id, and whose name starts with `name`. Kept copies come first."""
    for file in sorted(Path(folder).expanduser().glob(f"{name}*/{WEIGHTS_FILE}"), reverse=True):
        if model_id and saved_id(file.parent) == model_id:
            return file.parent
    return None


def where_kept(weights: object, model_id: str | None) -> str:
    """A sentence for a refusal of `weights`, if those with this id lie beside them in a training's folder."""
    path = Path(str(weights))
    name = path.name.partition("_")[0]
    found = find_copy(path.parent, name, model_id) if name in TITLES else None
    return f" Those weights are kept in {found}." if found else ""
