"""Loading an autoencoder of whichever class some weights belong to."""

from __future__ import annotations

import os
from typing import Any

from monai_ext.networks import AutoencoderKL, AutoencoderKlMaisi
from monai_ext.networks.autoencoder_base import Autoencoder
from monai_ext.networks.weights.pretrained import SavedAutoencoder
from monai_ext.networks.weights.state_dicts import PLAIN

# These say how the MAISI class runs. The plain class has no such choices, and its norms follow autocast.
_ONLY_FOR_MAISI = ("norm_float16", "print_info", "save_mem")


def autoencoder_from_pretrained(weights: str | os.PathLike, **kwargs: Any) -> Autoencoder:
    """
    Call `from_pretrained` of the class that the weights belong to. If that can't be told, it is the MAISI class.

    Args:
        weights: a name, a folder or a file.
        kwargs: constructor arguments. Those that say how to run the network may have the MAISI class's names.
    """
    saved = SavedAutoencoder.read(weights)
    if saved.class_name != PLAIN:
        return saved.build(AutoencoderKlMaisi, kwargs)
    if "use_checkpointing" in kwargs:
        kwargs["use_checkpoint"] = kwargs.pop("use_checkpointing")
    return saved.build(AutoencoderKL, {name: value for name, value in kwargs.items() if name not in _ONLY_FOR_MAISI})
