"""Working out an autoencoder's constructor arguments from the names and shapes of its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from monai_ext.networks.weights.layouts import class_by_keys
from monai_ext.networks.weights.state_dicts import MAISI, PLAIN, StateDict, plain_key

_PUBLISHED_IN_COMMON = {
    "spatial_dims": 3,
    "latent_channels": 4,
    "attention_levels": [False, False, False],
    "with_encoder_nonlocal_attn": False,
    "with_decoder_nonlocal_attn": False,
    "include_fc": False,
    "use_combined_linear": False,
    "norm_num_groups": 32,
    "norm_eps": 1e-6,
}
IMAGE_CONFIG: dict[str, Any] = {
    **_PUBLISHED_IN_COMMON,
    "in_channels": 1,
    "out_channels": 1,
    "num_channels": [64, 128, 256],
    "num_res_blocks": [2, 2, 2],
    "use_convtranspose": False,
}
MASK_CONFIG: dict[str, Any] = {
    **_PUBLISHED_IN_COMMON,
    "in_channels": 8,
    "out_channels": 125,
    "num_channels": [32, 64, 128],
    "num_res_blocks": [1, 2, 2],
    "use_convtranspose": True,
}


def infer_config(state: StateDict, given: Mapping[str, Any], source: object, class_name: str = MAISI) -> dict[str, Any]:
    """
    Return the constructor arguments of this class that `state` belongs to.

    MAISI weights with the shapes of a published model get its arguments. For any others, those that shapes can't tell
    must be among `given`: a guess would load without complaint and give wrong numbers.
    """
    try:
        config = _read_shapes(state)
    except (KeyError, IndexError) as error:
        kind = "a MAISI autoencoder" if class_name == MAISI else f"an {class_name}"
        raise ValueError(
            f"{source} doesn't hold the weights of {kind}: {error} is missing. Its first key is {next(iter(state))!r}."
        ) from None
    published = _published_config(config)
    if published and class_name == MAISI:
        return dict(published)

    levels = len(config["num_channels"])
    needed = {MAISI: ["norm_num_groups"], PLAIN: ["norm_num_groups"]}
    if levels > 1:
        needed[MAISI].append("use_convtranspose")
    missing = [name for name in needed[class_name] if name not in given]
    if missing:
        calls = {
            name: f"\n  {name}.from_pretrained({str(source)!r}, {'=..., '.join(untold)}=...).save_pretrained(folder)"
            for name, untold in needed.items()
        }
        advice = calls[class_name]
        if class_name == MAISI and class_by_keys(state) is None and levels > 1:
            advice += f"\nIts keys also fit the plain {PLAIN} of MONAI Generative, which decodes differently. For that:"
            advice += calls[PLAIN]
        raise ValueError(
            f"{source} is not of a published architecture, and its shapes can't tell {' or '.join(missing)}. "
            "Give the values it was trained with (norm_eps too, if that wasn't 1e-6), and save a folder that needs "
            f"none:{advice}"
        )
    return config if class_name == MAISI else _as_plain(config, state)


def has_published_shapes(state: StateDict) -> bool:
    """Whether the weights have the shapes of one of NVIDIA's autoencoders."""
    try:
        return _published_config(_read_shapes(state)) is not None
    except (KeyError, IndexError):
        return False


def _published_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    return next((each for each in (IMAGE_CONFIG, MASK_CONFIG) if config.items() <= each.items()), None)


def _as_plain(config: Mapping[str, Any], state: StateDict) -> dict[str, Any]:
    plain = {"channels" if name == "num_channels" else name: value for name, value in config.items()}
    plain["use_convtranspose"] = any(".deconv." in key for key in state)
    if any(".proj_attn." in key for key in state):
        plain["include_fc"] = False  # MONAI Generative stored this projection, but never applied it.
    elif not any(".attn." in plain_key(key) for key in state):
        del plain["include_fc"]  # It has no effect without attention, so it keeps its default.
    return plain


def _read_shapes(state: StateDict) -> dict[str, Any]:
    """Return the arguments that the shapes tell, under the MAISI class's names."""
    shapes = {re.sub(r"\.(post|de)conv\.", ".", plain_key(key)): tuple(value.shape) for key, value in state.items()}
    encoder = _spell_blocks(shapes, "encoder")
    decoder = _spell_blocks(shapes, "decoder")
    # Between the first convolution and the last norm, convolutions change the resolution, and so part the levels.
    levels = encoder[1:-2].split("c")
    # A level with attention ends on it, so "rar" at the end can only be the non-local block.
    encoder_nonlocal = levels[-1].endswith("rar")
    if encoder_nonlocal:
        levels[-1] = levels[-1][:-3]

    channels = []
    end = 0
    for level in levels:
        last = end + level.rfind("r") + 1
        channels.append(shapes[f"encoder.blocks.{last}.{'conv2.' if level else ''}weight"][0])
        end += len(level) + 1

    first = shapes["encoder.blocks.0.weight"]
    return {
        "spatial_dims": len(first) - 2,
        "in_channels": first[1],
        "out_channels": shapes[f"decoder.blocks.{len(decoder) - 1}.weight"][0],
        "latent_channels": shapes["quant_conv_mu.weight"][0],
        "num_channels": channels,
        "num_res_blocks": [level.count("r") for level in levels],
        "attention_levels": ["a" in level for level in levels],
        "with_encoder_nonlocal_attn": encoder_nonlocal,
        "with_decoder_nonlocal_attn": len(decoder[1:-2].split("c")[0]) > len(levels[-1]),
        "include_fc": any(".attn.out_proj." in key for key in shapes),
        "use_combined_linear": any(".attn.qkv." in key for key in shapes),
    }


def _spell_blocks(shapes: Mapping[str, tuple[int, ...]], half: str) -> str:
    """One letter a block: r for residual, a for attention, c for a lone convolution or norm."""
    letters = ""
    while True:
        block = f"{half}.blocks.{len(letters)}"
        if f"{block}.norm1.weight" in shapes:
            letters += "r"
        elif f"{block}.norm.weight" in shapes:
            letters += "a"
        elif f"{block}.weight" in shapes:
            letters += "c"
        elif letters and not any(key.startswith(f"{block}.") for key in shapes):
            return letters
        else:
            raise KeyError(f"a weight of {block}")
