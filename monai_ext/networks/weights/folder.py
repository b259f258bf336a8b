"""A saved model: `config.json`, which describes it, beside `model.safetensors`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from monai_ext.networks.weights.state_dicts import is_safetensors, read_file
from monai_ext.utils.files import atomic_path

__all__: list[str] = []

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# The weights file carries the description too, so that it can be copied alone.
_METADATA_KEY = "monai_ext"


def write_model(folder: str | os.PathLike, state: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> None:
    """Write each file whole or not at all."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format_version": FORMAT_VERSION, **config}, indent=2) + "\n"
    tensors = {key: value.cpu().contiguous() for key, value in state.items()}
    with atomic_path(folder / CONFIG_FILE) as config_file, atomic_path(folder / WEIGHTS_FILE) as weights_file:
        config_file.write_text(text, encoding="utf-8")
        weights_file.write_bytes(safetensors.torch.save(tensors, metadata={_METADATA_KEY: text}))


def read_model(path: Path) -> tuple[Any, dict[str, Any] | None]:
    """The content of a saved model or of any weights file, and the config that came with it, if one did."""
    if not path.is_dir():
        content = read_file(path)
        if not is_safetensors(path):
            return content, None
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
        return content, _parse_config(text, path) if text else None

    if not (path / WEIGHTS_FILE).is_file():
        inside = sorted(str(file.parent) for file in path.glob(f"*/{WEIGHTS_FILE}"))
        advice = f"Did you mean {' or '.join(inside)}?" if inside else "Name a saved model's folder or a weights file."
        raise FileNotFoundError(f"{path} holds no {WEIGHTS_FILE}. {advice}")
    content, config = read_model(path / WEIGHTS_FILE)
    if (path / CONFIG_FILE).is_file():
        config = _parse_config((path / CONFIG_FILE).read_bytes(), path / CONFIG_FILE)
    return content, config


def check_version(found: object, known: int, source: object) -> None:
    """Refuse a file from a later release."""
    if not isinstance(found, int) or found > known:
        raise ValueError(
            f"{source} has format version {found!r}, but this release reads up to {known}. Upgrade monai-ext."
        )


def _parse_config(text: str | bytes, source: Path) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{source} must hold a JSON object, but holds a {type(config).__name__}.")
    check_version(config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, source)
    return config
