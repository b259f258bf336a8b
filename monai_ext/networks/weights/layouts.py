"""Telling which of the two autoencoder classes some weights belong to. They differ only in how they upsample."""

from __future__ import annotations

import re

from monai_ext.networks.weights.state_dicts import MAISI, PLAIN, StateDict, plain_key

_PLAIN_UPSAMPLING = re.compile(r"decoder\.blocks\.\d+\.(postconv|deconv)\.")
_MAISI_NESTING = re.compile(r"(encoder\.blocks\.0|\.conv)\.conv\.conv\.")


def class_by_keys(state: StateDict) -> str | None:
    """Return the class whose present layout the keys have. Their older layouts are the same, and give None."""
    if any(_PLAIN_UPSAMPLING.search(key) for key in state):
        return PLAIN
    return MAISI if any(_MAISI_NESTING.search(key) for key in state) else None


def older_upsampling_keys(state: StateDict) -> list[str]:
    """Return the keys of the upsampling convolutions in the older layout, where they lie between the decoder's ends."""
    blocks = {key: re.fullmatch(r"decoder\.blocks\.(\d+)\.(weight|bias)", plain_key(key)) for key in state}
    numbers = {key: int(match[1]) for key, match in blocks.items() if match}
    last_norm = max(numbers.values(), default=0) - 1
    return [key for key, number in numbers.items() if 0 < number < last_norm]


def with_plain_upsampling_keys(state: StateDict) -> StateDict:
    """Return weights of MONAI Generative with the upsampling keys that MONAI's `AutoencoderKL` has today."""
    renamed = {key: ".postconv.".join(plain_key(key).rsplit(".", 1)) for key in older_upsampling_keys(state)}
    return {renamed.get(key, key): value for key, value in state.items()}
