"""A saved model: `config.json`, which describes it, beside `model.safetensors`."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import reprlib
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from monai_ext import __version__
from monai_ext.networks.weights.effective import effective_state_dict
from monai_ext.networks.weights.files import is_safetensors, read_file
from monai_ext.networks.weights.state_dicts import RUN_ARGUMENTS, StateDict, find_state_dict
from monai_ext.utils.files import atomic_path

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CLASS_KEY = "class"
#: The key of what a model remembers of its data.
DATA_KEY = "data"
# A model is saved in the oldest format that has all its keys, so that a release which would misuse it refuses it.
_FORMAT_OF_KEY = {CLASS_KEY: 2, "given_contrasts": 2, DATA_KEY: 3}
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# The weights carry their config too, so that they can be copied alone, and can't be paired with another's.
_METADATA_KEY = "monai_ext"
# In a config.json that was changed on purpose: which weights file the change is meant for.
_EDITED_KEY = "edited_for"
# In the weights' copy of the config. The first release didn't write it, and let config.json be edited freely.
_RELEASE_KEY = "saved_by"


def write_model(folder: str | os.PathLike, network: nn.Module, config: Mapping[str, Any]) -> None:
    """Write each file whole or not at all. Should only one get written, `read_model` notices."""
    folder = Path(folder).expanduser()
    copy = _config_text({**config, _RELEASE_KEY: __version__})
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.cpu().contiguous() for key, value in effective_state_dict(network).items()}
    with atomic_path(folder / CONFIG_FILE) as config_file, atomic_path(folder / WEIGHTS_FILE) as weights_file:
        config_file.write_text(_config_text(config), encoding="utf-8")
        weights_file.write_bytes(safetensors.torch.save(tensors, metadata={_METADATA_KEY: copy}))


def with_config(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    """A state dict for `torch.save` in which `read_model` finds `config`, and other programs find only the weights."""
    result: Any = OrderedDict(state)
    result._metadata = {_METADATA_KEY: {"config": _config_text(config)}}  # where PyTorch keeps its modules' versions
    return result


def read_model(path: Path) -> tuple[Any, dict[str, Any] | None]:
    """The content of a saved model or of any weights file, and the config that came with it, if one did."""
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if path.is_dir() and not file.is_file():
        inside = sorted(str(each.parent) for each in path.glob(f"*/{WEIGHTS_FILE}"))
        advice = f"Did you mean {' or '.join(inside)}?" if inside else "Name a saved model's folder or a weights file."
        raise FileNotFoundError(f"{path} holds no {WEIGHTS_FILE}. {advice}")
    content = read_file(file)
    return content, _config_of(path, _own_config(file, content))


def read_config(weights: str | os.PathLike) -> dict[str, Any]:
    """The config that `read_model` would give, without holding the weights. It is empty if there is none."""
    path = Path(weights).expanduser()
    file = path / WEIGHTS_FILE if path.is_dir() else path
    with suppress(OSError, safetensors.SafetensorError):
        outline = read_file(file, "meta") if zipfile.is_zipfile(file) else None  # as `torch.save` writes them
        if outline or is_safetensors(file):
            return _config_of(path, _own_config(file, outline)) or {}
    return {}


def check_version(found: object, known: int, source: object) -> None:
    """Refuse a file from a later release."""
    if not isinstance(found, int) or found > known:
        raise ValueError(
            f"{source} has format version {found!r}, but this release reads up to {known}. Upgrade monai-ext."
        )


def _own_config(file: Path, content: Any) -> dict[str, Any] | None:
    """The config that a weights file carries, if any."""
    if is_safetensors(file):
        with safetensors.safe_open(file, "pt") as opened:
            text = (opened.metadata() or {}).get(_METADATA_KEY)
    else:
        text = (getattr(find_state_dict(content, file), "_metadata", None) or {}).get(_METADATA_KEY, {}).get("config")
    return _parse_config(text, file) if text else None


def _config_of(path: Path, own: dict[str, Any] | None) -> dict[str, Any] | None:
    """A folder's `config.json`, if it goes with the weights' `own` config. Without that file, the latter."""
    is_first_release = own is not None and own.pop(_RELEASE_KEY, None) is None
    if not (path / CONFIG_FILE).is_file():
        return own
    config = _parse_config((path / CONFIG_FILE).read_bytes(), path / CONFIG_FILE)
    edited_for = config.pop(_EDITED_KEY, None)
    if own is not None:
        _check_pair(path, config, own, edited_for, is_first_release)
    return config


def _check_pair(
    folder: Path, config: Mapping[str, Any], own: Mapping[str, Any], edited_for: object, is_first_release: bool
) -> None:
    """Raise unless the folder's config is that of its weights, or an edit that is meant for them."""
    # No save writes the arguments that say how to run a network, so they can't come from another one.
    keys = sorted(key for key in {*config, *own} - RUN_ARGUMENTS if config.get(key, ...) != own.get(key, ...))
    if not keys:
        return
    checksum = hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest()[:16]
    if edited_for == checksum:
        return
    changes = "; ".join(f"{key} is {reprlib.repr(config.get(key))}, not {reprlib.repr(own.get(key))}" for key in keys)
    message = (
        f"{folder / CONFIG_FILE} is not the config that {WEIGHTS_FILE} was saved with: {changes}. If a save was "
        f"interrupted or files were mixed up, delete {CONFIG_FILE}, because the weights carry their own. If you "
        f'changed it on purpose, add "{_EDITED_KEY}": "{checksum}" to it.'
    )
    if not (is_first_release and edited_for is None and _is_edited_by_hand(folder, config, keys)):
        raise ValueError(message)
    logger.warning("%s It looks edited by hand, so it is used.", message)


def _is_edited_by_hand(folder: Path, config: Mapping[str, Any], changed: Sequence[str]) -> bool:
    """Whether a config that has these keys `changed` can be told from one that another save has left behind."""
    # The first two only set the defaults and the warnings of sampling, and no training leaves out the autoencoder.
    if all(key in ("example", "modalities") or (key == "autoencoder_id" and not config.get(key)) for key in changed):
        return True
    file = folder / CONFIG_FILE
    is_as_saved = file.read_bytes().splitlines() == _config_text(config).encode().splitlines()
    return not is_as_saved and file.stat().st_mtime_ns > (folder / WEIGHTS_FILE).stat().st_mtime_ns


def _format_of(config: Mapping[str, Any]) -> int:
    return max((version for key, version in _FORMAT_OF_KEY.items() if key in config), default=FORMAT_VERSION)


def _config_text(config: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": _format_of(config), **config}, indent=2) + "\n"


def _parse_config(text: str | bytes, source: Path) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{source} must hold a JSON object, but holds a {type(config).__name__}.")
    check_version(config.pop("format_version", FORMAT_VERSION), _format_of(config), source)
    return config
