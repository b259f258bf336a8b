"""Saving the autoencoder, and loading it from a folder, a weights file or the Hugging Face Hub."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from monai_ext.networks.weights.folder import read_model, write_model
from monai_ext.networks.weights.hub import AUTOENCODERS, locate
from monai_ext.networks.weights.infer_config import infer_config
from monai_ext.networks.weights.state_dicts import HIDDEN_ARGUMENTS, StateDict, check_fit, load_strictly, unwrap

__all__: list[str] = []

Network = TypeVar("Network", bound="PretrainedMixin")


class PretrainedMixin(nn.Module):
    """Loading and saving for a network whose `config` holds the constructor arguments of its architecture."""

    config: dict[str, Any]

    @classmethod
    def from_pretrained(cls: type[Network], weights: str | os.PathLike, **kwargs: Any) -> Network:
        """
        Build the network that some weights belong to, and load them. It comes in float32 and in evaluation mode.

        Args:
            weights: `"maisi-v1"`, `"maisi-v2"` or `"maisi-mask"`, which are downloaded once; a folder written by
                `save_pretrained`; or a weights file.
            kwargs: constructor arguments, such as `num_splits`. A bare weights file that is not of a published
                architecture needs `norm_num_groups` and `use_convtranspose`, because its shapes can't tell them.
        """
        state, config = _read(weights)
        if config is None:
            config = infer_config(state, kwargs, weights)
        if unknown := sorted(config.keys() - _arguments(cls)):
            raise ValueError(f"{weights} is not a saved {cls.__name__}: its config has {', '.join(unknown)}.")
        inspect.signature(cls).bind_partial(**kwargs)  # A misspelt argument is the caller's mistake, not the file's.
        arguments = {**config, **kwargs}
        check_fit(cls, {name: value for name, value in arguments.items() if name != "spatial_group"}, state, weights)
        # The initial weights are thrown away, so drawing them shouldn't move the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            network = cls(**arguments)
        load_strictly(network, state, weights)
        return network.eval()

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """
        Write `config.json` and `model.safetensors` into `folder`, for `from_pretrained`.

        A weight that is parametrized, pruned or normalised is saved as the plain weight that it amounts to.
        """
        write_model(folder, self, self.config)

    def load_weights(self, weights: str | os.PathLike) -> None:
        """
        Load every weight, or raise a `ValueError` that names the keys that don't fit and change nothing.

        Args:
            weights: a name, a folder or a file, as for `from_pretrained`.
        """
        state, config = _read(weights)
        for name in HIDDEN_ARGUMENTS:
            if config and name in config and config[name] != self.config[name]:
                raise ValueError(
                    f"{weights} was saved with {name}={config[name]}, but this network has {self.config[name]}. "
                    "Use from_pretrained to build the network that fits."
                )
        load_strictly(self, state, weights)

    def load_old_state_dict(self, old_state_dict: Mapping[str, Any], verbose: bool = False) -> None:
        """
        As `load_weights`, for a state dict or checkpoint in memory.

        Args:
            old_state_dict: the weights, under today's keys or older ones. It is left unchanged.
            verbose: accepted as in MONAI. Keys that don't fit are always named.
        """
        load_strictly(self, unwrap(old_state_dict, "the state dict"), "the state dict")


def _arguments(cls: type) -> set[str]:
    """The named constructor arguments of a class and its bases."""
    return {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]


def _read(weights: str | os.PathLike) -> tuple[StateDict, dict[str, Any] | None]:
    content, config = read_model(locate(weights, AUTOENCODERS))
    return unwrap(content, weights), config
