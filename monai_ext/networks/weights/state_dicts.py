"""Reading weights in the layouts that MAISI checkpoints come in, and loading them strictly."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

__all__ = ["weights_id"]

StateDict = dict[str, torch.Tensor]

# Constructor arguments that change the numbers, but leave no trace in the weights' names and shapes.
HIDDEN_ARGUMENTS = ("norm_num_groups", "norm_eps", "use_convtranspose")

_WRAPPERS = ("unet_state_dict", "state_dict", "model")
# Path components that wrappers add: DistributedDataParallel, torch.compile, and the nesting of convolutions.
_WRAPPER_NAMES = frozenset({"module", "_orig_mod", "conv"})


def is_safetensors(path: Path) -> bool:
    """Tell by the content: files in a hub cache have no extension."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_file(path: str | os.PathLike) -> Any:
    """Read a safetensors or PyTorch file onto the CPU, without running any code that it holds."""
    path = Path(path)
    try:
        if is_safetensors(path):
            return safetensors.torch.load(path.read_bytes())
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise ValueError(
                f"{path} holds a pickled {refused[1]}, and loading it could run code. "
                "If you trust the file, load it yourself and save only its state dict."
            ) from error
        raise ValueError(f"{path} is not a weights file, or is damaged. Download or save it again.") from error


def unwrap(checkpoint: Any, source: object) -> StateDict:
    """Find the state dict in a checkpoint. `source` names the checkpoint in errors."""
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"{source} holds a {type(checkpoint).__name__}, but a state dict is needed.")
    for name in _WRAPPERS:
        if isinstance(checkpoint.get(name), Mapping):
            return unwrap(checkpoint[name], source)
    if not checkpoint or not all(isinstance(value, torch.Tensor) for value in checkpoint.values()):
        raise ValueError(
            f"{source} holds no weights: neither a state dict, nor one under {', '.join(_WRAPPERS)}. "
            f"Its keys are: {_some(checkpoint) or 'none'}."
        )
    return dict(checkpoint)


def plain_key(key: str) -> str:
    """What the spellings of a key have in common: `module.encoder.blocks.0.conv.bias` is `encoder.blocks.0.bias`."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)
    key = re.sub(r"(?<=\d)\.(to_[qkv])\.", r".attn.\1.", key)
    return key.replace(".proj_attn.", ".attn.out_proj.")


def load_strictly(network: nn.Module, state: StateDict, source: object) -> None:
    """Load `state`, however its keys are spelled. Unless all of it fits, raise and leave `network` as it was."""
    wanted = network.state_dict()
    names = {plain_key(key): key for key in wanted}
    found: StateDict = {}
    unexpected, unused = [], []
    for key, value in state.items():
        name = key if key in wanted else names.get(plain_key(key))
        if name is None and ".proj_attn." in key:
            unused.append(key)
        elif name is None or name in found:
            unexpected.append(key)
        else:
            found[name] = value

    problems = {
        "missing": [key for key in wanted if key not in found],
        "unexpected": unexpected,
        "of another shape": [
            f"{key} ({tuple(value.shape)}, not {tuple(wanted[key].shape)})"
            for key, value in found.items()
            if value.shape != wanted[key].shape
        ],
        "with NaN or infinity": [key for key, value in found.items() if not value.isfinite().all()],
    }
    if any(problems.values()):
        lines = "".join(f"\n  {len(keys)} {what}: {_some(keys)}" for what, keys in problems.items() if keys)
        raise ValueError(f"The weights in {source} don't fit this {type(network).__name__}. Keys:{lines}")
    if unused:  # old attention blocks stored this projection whether or not they applied it
        warnings.warn(f"This network has include_fc=False, so these go unused: {_some(unused)}.", stacklevel=3)
    network.load_state_dict(found)


def weights_id(autoencoder: nn.Module) -> str:
    """
    A SHA-256 digest of what an autoencoder computes: its weights, and the arguments that change its results.

    The file's layout, the device and the way the network is run don't count. Caches and diffusion models store the
    digest, so the way it is computed must never change.
    """
    config: Any = autoencoder.config
    digest = hashlib.sha256(json.dumps([float(config[name]) for name in HIDDEN_ARGUMENTS]).encode())
    for key, value in sorted((plain_key(key), value) for key, value in autoencoder.state_dict().items()):
        digest.update(json.dumps([key, list(value.shape)]).encode())
        digest.update(value.to("cpu", torch.float32).numpy().astype("<f4").tobytes())
    return digest.hexdigest()


def _some(keys: Iterable[object], limit: int = 6) -> str:
    names = [str(key) for key in keys]
    return ", ".join(names[:limit]) + (", …" if len(names) > limit else "")
