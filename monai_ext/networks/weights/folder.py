"""A saved model: `config.json`, which describes it, beside `model.safetensors`."""

from __future__ import annotations

import hashlib
import json
import os
import reprlib
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from monai_ext.networks.weights.effective import effective_state_dict
from monai_ext.networks.weights.files import is_safetensors, read_file
from monai_ext.networks.weights.state_dicts import StateDict, unwrap
from monai_ext.utils.files import atomic_path

__all__: list[str] = []

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# The weights carry their config too, so that they can be copied alone, and can't be paired with another's.
_METADATA_KEY = "monai_ext"
# In a config.json that was changed on purpose: which weights file the change is meant for.
_EDITED_KEY = "edited_for"


def write_model(folder: str | os.PathLike, network: nn.Module, config: Mapping[str, Any]) -> None:
    """Write each file whole or not at all. Should only one get written, `read_model` notices."""
    folder, text = Path(folder).expanduser(), _config_text(config)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.cpu().contiguous() for key, value in effective_state_dict(network).items()}
    with atomic_path(folder / CONFIG_FILE) as config_file, atomic_path(folder / WEIGHTS_FILE) as weights_file:
        config_file.write_text(text, encoding="utf-8")
        weights_file.write_bytes(safetensors.torch.save(tensors, metadata={_METADATA_KEY: text}))


def with_config(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    """A state dict for `torch.save` in which `read_model` finds `config`, and other programs find only the weights."""
    result: Any = OrderedDict(state)
    result._metadata = {_METADATA_KEY: {"config": _config_text(config)}}  # where PyTorch keeps its modules' versions
    return result


def read_model(path: Path) -> tuple[Any, dict[str, Any] | None]:
    """The content of a saved model or of any weights file, and the config that came with it, if one did."""
    if not path.is_dir():
        content = read_file(path)
        if is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_METADATA_KEY)
        else:
            text = (getattr(unwrap(content, path), "_metadata", None) or {}).get(_METADATA_KEY, {}).get("config")
        return content, _parse_config(text, path) if text else None

    if not (path / WEIGHTS_FILE).is_file():
        inside = sorted(str(file.parent) for file in path.glob(f"*/{WEIGHTS_FILE}"))
        advice = f"Did you mean {' or '.join(inside)}?" if inside else "Name a saved model's folder or a weights file."
        raise FileNotFoundError(f"{path} holds no {WEIGHTS_FILE}. {advice}")
    content, own = read_model(path / WEIGHTS_FILE)
    if not (path / CONFIG_FILE).is_file():
        return content, own
    config = _parse_config((path / CONFIG_FILE).read_bytes(), path / CONFIG_FILE)
    edited_for = config.pop(_EDITED_KEY, None)
    if own is not None and config != own:
        _check_edit(path, config, own, edited_for)
    return content, config


def check_version(found: object, known: int, source: object) -> None:
    """Refuse a file from a later release."""
    if not isinstance(found, int) or found > known:
        raise ValueError(
            f"{source} has format version {found!r}, but this release reads up to {known}. Upgrade monai-ext."
        )


def _check_edit(folder: Path, config: Mapping[str, Any], own: Mapping[str, Any], edited_for: object) -> None:
    """Raise unless a config that differs from the weights' own says that it is meant for these very weights."""
    checksum = hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest()[:16]
    if edited_for != checksum:
        changes = "; ".join(
            f"{key} is {reprlib.repr(config.get(key))}, not {reprlib.repr(own.get(key))}"
            for key in sorted({*config, *own})
            if config.get(key, ...) != own.get(key, ...)
        )
        raise ValueError(
            f"{folder / CONFIG_FILE} is not the config that {WEIGHTS_FILE} was saved with: {changes}. If a save was "
            f"interrupted or files were mixed up, delete {CONFIG_FILE}, because the weights carry their own. If you "
            f'changed it on purpose, add "{_EDITED_KEY}": "{checksum}" to it.'
        )


def _config_text(config: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **config}, indent=2) + "\n"


def _parse_config(text: str | bytes, source: Path) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{source} must hold a JSON object, but holds a {type(config).__name__}.")
    check_version(config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, source)
    return config
