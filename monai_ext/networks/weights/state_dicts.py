"""State dicts in the layouts that checkpoints come in, and loading them strictly."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

StateDict = Mapping[str, torch.Tensor]

#: The two autoencoder classes.
MAISI = "AutoencoderKlMaisi"
PLAIN = "AutoencoderKL"

# Constructor arguments that change the numbers, but leave no trace in the weights' names and shapes.
HIDDEN_ARGUMENTS = ("norm_num_groups", "norm_eps", "use_convtranspose")
# The autoencoder's constructor arguments that say how to run it. They are no part of a saved architecture.
RUN_ARGUMENTS = frozenset(
    (
        "num_splits",
        "dim_split",
        "max_memory",
        "scratch_dir",
        "use_checkpointing",
        "use_checkpoint",
        "norm_float16",
        "print_info",
        "save_mem",
    )
)

# Constructor arguments that decide how many blocks a network has.
_BLOCK_COUNTS = (
    "num_res_blocks",
    "transformer_num_layers",
    "channels",
    "num_channels",
    "conditioning_embedding_num_channels",
)
_WRAPPERS = ("unet_state_dict", "controlnet_state_dict", "state_dict", "model", "model_state_dict")
# Path components that wrappers add: DistributedDataParallel, torch.compile, and the nesting of convolutions.
_WRAPPER_NAMES = frozenset({"module", "_orig_mod", "conv"})


def unwrap(checkpoint: Any, source: object) -> StateDict:
    """Return a network's weights from a checkpoint, without what Lightning and `AveragedModel` put around them."""
    state = find_state_dict(checkpoint, source)
    state = {key: value for key, value in state.items() if key.rpartition(".")[2] != "n_averaged"}
    if "pytorch-lightning_version" in checkpoint:  # Beside its model, such a module may hold a discriminator or losses.
        state = {key: value for key, value in state.items() if key.startswith("model.")} or state
    return _without_model_prefix(state)


def find_state_dict(checkpoint: Any, source: object) -> StateDict:
    """Return the state dict in a checkpoint as it was saved. `source` names the checkpoint in errors."""
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"{source} holds a {type(checkpoint).__name__}, but a state dict is needed.")
    for name in _WRAPPERS:
        if isinstance(checkpoint.get(name), Mapping):
            return find_state_dict(checkpoint[name], source)
    if not checkpoint or not all(isinstance(value, torch.Tensor) for value in checkpoint.values()):
        raise ValueError(
            f"{source} holds no weights: neither a state dict, nor one under {', '.join(_WRAPPERS)}. "
            f"Its keys are: {_some(checkpoint) or 'none'}."
        )
    return checkpoint


def _without_model_prefix(state: StateDict) -> StateDict:
    # This can't be left to `plain_key`: that would change the digest of a denoiser with a submodule of this name.
    while state and all(plain_key(key).startswith("model.") for key in state):
        state = {key.partition("model.")[2]: value for key, value in state.items()}
    return state


def plain_key(key: str) -> str:
    """What the spellings of a key have in common: `module.encoder.blocks.0.conv.bias` is `encoder.blocks.0.bias`."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)
    key = re.sub(r"(?<=\d)\.(to_[qkv])\.", r".attn.\1.", key)
    return key.replace(".proj_attn.", ".attn.out_proj.")


def load_strictly(network: nn.Module, state: StateDict, source: object) -> None:
    """Load `state`, however its keys are spelled. Unless all of it fits, raise and leave `network` as it was."""
    found, unused = _match(network, state, source)
    if unused:  # old attention blocks stored this projection whether or not they applied it
        warnings.warn(f"This network has include_fc=False, so these go unused: {_some(unused)}.", stacklevel=3)
    network.load_state_dict(found)


def check_fit(build: Callable[..., nn.Module], arguments: Mapping[str, Any], state: StateDict, source: object) -> None:
    """
    Raise unless `state` fits the network that `build(**arguments)` would make, without allocating that network.

    The arguments come from a file, so they may ask for more memory than any machine has.
    """
    # Even without storage, a million blocks would take an hour to make. Each has a tensor or more.
    for name in _BLOCK_COUNTS:
        values = arguments.get(name, [])
        values = values if isinstance(values, list | tuple) else [values]
        blocks = len(values) if name.endswith("channels") else sum(each for each in values if isinstance(each, int))
        if blocks > len(state):
            raise ValueError(f"{name} asks for {blocks:,} blocks, but {source} holds only {len(state)} tensors.")
    try:
        with torch.device("meta"):
            outline = build(**arguments)
    except (TypeError, RuntimeError, OverflowError, IndexError, ZeroDivisionError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"No network can be built from the arguments for {source}: {reason}") from error
    _match(outline, state, source)


def _match(network: nn.Module, state: StateDict, source: object) -> tuple[StateDict, list[str]]:
    """`state` under the keys of `network`, and the keys that may go unused. Raises if anything else doesn't fit."""
    wanted = network.state_dict()
    # `unwrap` has taken the prefix off the saved keys, also where it was the network's own.
    names = {plain_key(short): key for short, key in zip(_without_model_prefix(wanted), wanted, strict=True)}
    names |= {plain_key(key): key for key in wanted}
    found: dict[str, torch.Tensor] = {}
    unexpected = []
    unused = []
    for key, value in state.items():
        name = key if key in wanted else names.get(plain_key(key))
        if name is None and ".proj_attn." in key:
            unused.append(key)
        elif name is None or name in found:
            unexpected.append(key)
        else:
            found[name] = value.as_subclass(torch.Tensor)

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
    return found, unused


def weights_id(autoencoder: nn.Module) -> str:
    """
    A SHA-256 digest of what an autoencoder computes: its class, its weights, and the arguments that change its
    results.

    The file's layout, the device and the way the network is run don't count. Caches and diffusion models store the
    digest, so the way it is computed must never change.
    """
    network: Any = autoencoder
    return autoencoder_digest(network.state_dict(), network.config, network.saved_as)


def autoencoder_digest(state: StateDict, config: Mapping[str, Any], class_name: str) -> str:
    """Return the `weights_id` of an autoencoder of this class, without building it."""
    arguments: list[Any] = [float(config[name]) for name in HIDDEN_ARGUMENTS]
    if class_name != MAISI:  # The MAISI class's digests were released without a class.
        arguments.append(class_name)
    return digest(state, arguments)


def digest(state: StateDict, arguments: Any = None) -> str:
    """A SHA-256 digest of some weights, however their keys are spelled, and of `arguments` that JSON can hold."""
    result = hashlib.sha256(json.dumps(arguments).encode())
    for key in sorted(state, key=plain_key):
        result.update(json.dumps([plain_key(key), list(state[key].shape)]).encode())
        result.update(state[key].to("cpu", torch.float32).numpy().astype("<f4").tobytes())
    return result.hexdigest()


def _some(keys: Iterable[object], limit: int = 6) -> str:
    names = [str(key) for key in keys]
    return ", ".join(names[:limit]) + (", …" if len(names) > limit else "")
