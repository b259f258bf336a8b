"""Working out an autoencoder's constructor arguments from the names and shapes of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai_ext.networks.weights.state_dicts import StateDict, plain_key

__all__: list[str] = []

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


def infer_config(state: StateDict, given: Mapping[str, Any], source: object) -> dict[str, Any]:
    """
    The constructor arguments that `state` belongs to.

    Weights with the shapes of a published model get its arguments. For any others, those that shapes can't tell must
    be among `given`: a guess would load without complaint and give wrong numbers.
    """
    try:
        config = _read_shapes({plain_key(key): tuple(value.shape) for key, value in state.items()})
    except (KeyError, IndexError) as error:
        raise ValueError(
            f"{source} doesn't hold the weights of a MAISI autoencoder: {error} is missing. "
            f"Its first key is {next(iter(state))!r}."
        ) from None
    for published in (IMAGE_CONFIG, MASK_CONFIG):
        if config.items() <= published.items():
            return dict(published)

    needed = ["norm_num_groups", "use_convtranspose"] if len(config["num_channels"]) > 1 else ["norm_num_groups"]
    if missing := [name for name in needed if name not in given]:
        arguments = ", ".join(f"{name}=..." for name in needed)
        raise ValueError(
            f"{source} is not of a published architecture, and its shapes can't tell {' or '.join(missing)}. "
            "Give the values it was trained with (norm_eps too, if that wasn't 1e-6), and save a folder that needs "
            f"none:\n  AutoencoderKlMaisi.from_pretrained({str(source)!r}, {arguments}).save_pretrained(folder)"
        )
    return config


def _read_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    encoder, decoder = _spell_blocks(shapes, "encoder"), _spell_blocks(shapes, "decoder")
    # Between the first convolution and the last norm, convolutions change the resolution, and so part the levels.
    levels = encoder[1:-2].split("c")
    # A level with attention ends on it, so "rar" at the end can only be the non-local block.
    encoder_nonlocal = levels[-1].endswith("rar")
    if encoder_nonlocal:
        levels[-1] = levels[-1][:-3]

    channels, end = [], 0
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
