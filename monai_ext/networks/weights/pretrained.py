"""Saving an autoencoder, and loading it from a folder, a weights file or the Hugging Face Hub."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from monai_ext.networks.weights.folder import CLASS_KEY, DATA_KEY, read_model, write_model
from monai_ext.networks.weights.hub import AUTOENCODERS, locate, published_name
from monai_ext.networks.weights.infer_config import has_published_shapes, infer_config
from monai_ext.networks.weights.layouts import class_by_keys, older_upsampling_keys, with_plain_upsampling_keys
from monai_ext.networks.weights.runs import find_model
from monai_ext.networks.weights.state_dicts import (
    HIDDEN_ARGUMENTS,
    MAISI,
    PLAIN,
    StateDict,
    check_fit,
    load_strictly,
    unwrap,
)

Network = TypeVar("Network", bound="PretrainedMixin")


class PretrainedMixin(nn.Module):
    """
    Loading and saving for an autoencoder.

    Attributes:
        config: the constructor arguments that define the architecture.
        saved_as: the class whose weights it takes: `MAISI` or `PLAIN`.
        data: what it remembers of the scans that it was trained on, such as their spacing. It may be empty.
    """

    config: dict[str, Any]
    saved_as: ClassVar[str] = MAISI
    data: Mapping[str, Any] = {}

    @classmethod
    def from_pretrained(cls: type[Network], weights: str | os.PathLike, **kwargs: Any) -> Network:
        """
        Build the network that some weights belong to, and load them. It comes in float32 and in evaluation mode.

        Args:
            weights: a run's folder, one written by `save_pretrained`, or a weights file. For the MAISI class, also
                `"maisi-v1"`, `"maisi-v2"` or `"maisi-mask"`, which are downloaded once.
            kwargs: constructor arguments, such as `num_splits`. A bare weights file that is not of a published
                architecture needs `norm_num_groups`, and for the MAISI class `use_convtranspose` too, because its
                shapes can't tell them.
        """
        return SavedAutoencoder.read(weights).build(cls, kwargs)

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """
        Write `config.json` and `model.safetensors` into `folder`, for `from_pretrained`.

        A weight that is parametrized, pruned or normalised is saved as the plain weight that it amounts to.
        """
        header = {} if self.saved_as == MAISI else {CLASS_KEY: self.saved_as}
        write_model(folder, self, {**header, **self.config, **({DATA_KEY: self.data} if self.data else {})})

    def load_weights(self, weights: str | os.PathLike) -> None:
        """
        Load every weight, or raise a `ValueError` that names the keys that don't fit and change nothing.

        Args:
            weights: a name, a folder or a file, as for `from_pretrained`.
        """
        SavedAutoencoder.read(weights).load_into(self)

    def load_old_state_dict(self, old_state_dict: Mapping[str, Any], verbose: bool = False) -> None:
        """
        As `load_weights`, for a state dict or checkpoint in memory.

        Args:
            old_state_dict: the weights, under today's keys or older ones. It is left unchanged.
            verbose: accepted as in MONAI. Keys that don't fit are always named.
        """
        state = unwrap(old_state_dict, "the state dict")
        SavedAutoencoder("the state dict", state, None, class_by_keys(state)).load_into(self)


@dataclass(frozen=True)
class SavedAutoencoder:
    """
    An autoencoder's weights, and what is known about them.

    Attributes:
        source: what to call them in messages.
        state: the weights.
        config: the constructor arguments that were saved with them, if any.
        class_name: the class that they belong to, or None if they are in the older layout, which both classes had.
        data: the record of the scans that they were trained on, if any.
    """

    source: object
    state: StateDict
    config: dict[str, Any] | None
    class_name: str | None
    data: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, weights: str | os.PathLike) -> SavedAutoencoder:
        """Read a published model, a folder or a file."""
        weights = find_model(weights, "autoencoder")
        content, config = read_model(locate(weights, AUTOENCODERS))
        state = unwrap(content, weights)
        class_name = MAISI if published_name(weights, AUTOENCODERS) else class_by_keys(state)
        if config is not None:
            class_name = config.pop(CLASS_KEY, class_name)
        if class_name not in (MAISI, PLAIN, None):
            raise ValueError(f"{weights} holds a {class_name}, but this release knows only {MAISI} and {PLAIN}.")
        return cls(weights, state, config, class_name, config.pop(DATA_KEY, {}) if config else {})

    def build(self, network_class: type[Network], kwargs: Mapping[str, Any]) -> Network:
        """Return a network of this class with the weights. `kwargs` take the place of the saved arguments."""
        state = self._state_for(network_class.saved_as, kwargs)
        config = self.config
        if config is None:
            config = infer_config(self.state, kwargs, self.source, network_class.saved_as)
        unknown = sorted(config.keys() - _arguments(network_class))
        if unknown:
            raise ValueError(
                f"{self.source} is not a saved {network_class.saved_as}: its config has {', '.join(unknown)}."
            )
        # A misspelt argument is the caller's mistake, not the file's.
        inspect.signature(network_class).bind_partial(**kwargs)
        arguments = {**config, **kwargs}
        without_ranks = {name: value for name, value in arguments.items() if name != "spatial_group"}
        check_fit(network_class, without_ranks, state, self.source)
        # The initial weights are thrown away, so drawing them shouldn't move the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            network = network_class(**arguments)
        self._warn_of_the_other_class(network)
        load_strictly(network, state, self.source)
        network.data = self.data
        return network.eval()

    def load_into(self, network: PretrainedMixin) -> None:
        """Load the weights into a network that exists, unless they were saved for another."""
        state = self._state_for(network.saved_as, network.config)
        for name in HIDDEN_ARGUMENTS:
            if self.config and name in self.config and self.config[name] != network.config[name]:
                raise ValueError(
                    f"{self.source} was saved with {name}={self.config[name]}, but this network has "
                    f"{network.config[name]}. Use from_pretrained to build the network that fits."
                )
        self._warn_of_the_other_class(network)
        load_strictly(network, state, self.source)
        network.data = self.data

    def _state_for(self, class_name: str, arguments: Mapping[str, Any]) -> StateDict:
        """Return the weights under keys that this class takes, or refuse them if they are the other's."""
        if class_name == MAISI and self.class_name == PLAIN:
            raise ValueError(
                f"{self.source} doesn't hold the weights of a MAISI autoencoder: its decoder is that of MONAI's plain "
                f"{PLAIN}, which upsamples differently. Load it with monai_ext.networks.{PLAIN}."
            )
        if class_name == PLAIN and self.class_name == MAISI:
            raise ValueError(
                f"{self.source} holds the weights of a MAISI autoencoder, which upsamples differently from {PLAIN}. "
                f"Load it with monai_ext.networks.{MAISI}."
            )
        if class_name == MAISI or self.class_name == PLAIN:
            return self.state
        if arguments.get("use_convtranspose") and older_upsampling_keys(self.state):
            raise ValueError(
                f"{self.source} is in the older layout, whose transposed convolution has a kernel of 3, but that of "
                f"{PLAIN} has 2. Load it with monai_ext.networks.{MAISI}, which computes the same network."
            )
        return with_plain_upsampling_keys(self.state)

    def _warn_of_the_other_class(self, network: PretrainedMixin) -> None:
        """Warn if the weights fit the other class too, are likely to be its, and would decode wrongly here."""
        if self.class_name or network.config["use_convtranspose"] or not older_upsampling_keys(self.state):
            return
        likely = MAISI if has_published_shapes(self.state) else PLAIN
        if likely != network.saved_as:
            trained = "by NVIDIA, or from its weights" if likely == MAISI else f"as MONAI Generative's {PLAIN}"
            warnings.warn(
                f"The keys of {self.source} fit both {MAISI} and {PLAIN}. If it was trained {trained}, it will decode "
                f"wrongly here: load it with monai_ext.networks.{likely}. A folder written by save_pretrained records "
                "the class, and gets no such warning.",
                stacklevel=4,
            )


def _arguments(network_class: type) -> set[str]:
    """Return the named constructor arguments of a class and its bases."""
    constructors = (base.__init__ for base in network_class.__mro__)  # type: ignore[misc]
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}
