"""Checks of the autoencoder's arguments and inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from monai.data import MetaTensor

from monai_ext.utils.arguments import flag, integer

_COUNTS = ("spatial_dims", "in_channels", "out_channels", "latent_channels", "norm_num_groups")
_SWITCHES = (
    "with_encoder_nonlocal_attn",
    "with_decoder_nonlocal_attn",
    "include_fc",
    "use_combined_linear",
    "use_flash_attention",
    "use_convtranspose",
)


def _per_level(name: str, values: Any, levels: int | None) -> list:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) == 0:
        raise ValueError(f"{name} is {values!r}, but it must be a list with one entry for each level.")
    if levels is not None and len(values) != levels:
        raise ValueError(f"{name} is {values!r}, but it needs one entry for each of the {levels} levels.")
    return list(values)


def checked_architecture(arguments: Mapping[str, Any], channels_name: str) -> dict[str, Any]:
    """Those of a constructor's arguments that define the architecture, in plain types that JSON can hold.

    `channels_name` is the argument that lists each level's channels, which MONAI's two classes call differently.
    """
    config: dict[str, Any] = {name: integer(name, arguments[name]) for name in _COUNTS}
    config |= {name: flag(name, arguments[name]) for name in _SWITCHES}
    widths, num_res_blocks, norm_eps = arguments[channels_name], arguments["num_res_blocks"], arguments["norm_eps"]
    if config["spatial_dims"] > 3:
        raise ValueError(f"spatial_dims is {config['spatial_dims']}, but it must be 1, 2 or 3.")
    if not isinstance(norm_eps, Real) or not float(norm_eps) >= 0:
        raise ValueError(f"norm_eps is {norm_eps!r}, but it must be a small positive number, such as 1.0e-6.")

    channels = [integer(f"An entry of {channels_name}", n) for n in _per_level(channels_name, widths, None)]
    if any(n % config["norm_num_groups"] for n in channels):
        raise ValueError(
            f"{channels_name} is {channels}, but every entry must be a multiple of norm_num_groups, which is "
            f"{config['norm_num_groups']}."
        )
    if isinstance(num_res_blocks, Integral):
        num_res_blocks = [num_res_blocks] * len(channels)
    blocks = _per_level("num_res_blocks", num_res_blocks, len(channels))
    attention = _per_level("attention_levels", arguments["attention_levels"], len(channels))
    return config | {
        channels_name: channels,
        "num_res_blocks": [integer("An entry of num_res_blocks", n, 0) for n in blocks],
        "attention_levels": [flag("An entry of attention_levels", level) for level in attention],
        "norm_eps": float(norm_eps),
    }


def check_shape(shape: Sequence[int], spatial_dims: int, channels: int, stride: int) -> None:
    if len(shape) != spatial_dims + 2:
        layout = ", ".join(["batch", "channels", *"XYZ"[:spatial_dims]])
        raise ValueError(f"The input has the shape {tuple(shape)}, but it must be [{layout}].")
    if shape[1] != channels:
        raise ValueError(f"The input has the shape {tuple(shape)}, but its channels (dimension 1) must be {channels}.")
    if shape[0] == 0:
        raise ValueError(f"The input has the shape {tuple(shape)}, which is an empty batch.")
    if any(length < stride for length in shape[2:]):
        raise ValueError(
            f"The input has the shape {tuple(shape)}, but every spatial axis must be at least {stride} long. Pad it."
        )


def without_metadata(x: Any) -> Any:
    return x.as_tensor() if isinstance(x, MetaTensor) else x
