"""Named architectures, whose values give way to those of the weights that a training starts from."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from monai_ext.diffusion.definitions import MAISI_DENOISER
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.infer_config import IMAGE_CONFIG

PRESETS: dict[str, partial] = {
    "maisi_autoencoder": partial(AutoencoderKlMaisi, **IMAGE_CONFIG),
    "small_autoencoder": partial(
        AutoencoderKlMaisi,
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        latent_channels=4,
        num_channels=[16, 16, 32],
        num_res_blocks=[0, 1, 1],  # Blocks at full resolution would take most of the time.
        attention_levels=[False, False, False],
        # With so large an epsilon, the norms hardly divide by their input's deviation. That of a small patch is unlike
        # that of a whole padded scan, and a short training can't learn to make up for it.
        norm_num_groups=1,
        norm_eps=100.0,
    ),
    "laptop_autoencoder": partial(
        AutoencoderKlMaisi,
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        latent_channels=4,
        num_channels=[16, 16],
        num_res_blocks=[0, 1],
        attention_levels=[False, False],
        use_convtranspose=True,
        norm_num_groups=1,
        norm_eps=10_000.0,
    ),
    "maisi_denoiser": MAISI_DENOISER,
    "small_denoiser": partial(
        MAISI_DENOISER.func,
        spatial_dims=3,
        in_channels=4,
        out_channels=4,
        num_channels=[16, 32, 32, 64],
        num_res_blocks=1,
        attention_levels=[False, False, False, True],
        num_head_channels=[0, 0, 0, 32],
        norm_num_groups=4,  # A norm with one channel to a group would remove the shift that carries the conditions.
        num_class_embeds=128,
        include_spacing_input=False,  # Times 100, it would drown them.
        include_top_region_index_input=False,
        include_bottom_region_index_input=False,
    ),
}
PRESETS |= {
    f"laptop_denoiser_{levels}": partial(
        PRESETS["small_denoiser"],
        num_channels=[16, 32, 64, 96][:levels],
        attention_levels=[False] * (levels - 1) + [True],
        num_head_channels=16,
        norm_num_groups=4,
    )
    for levels in range(1, 5)
}


class Architecture(partial):
    """A network's class with its arguments. The user didn't choose those that are named in `defaults`."""

    defaults: frozenset[str]
    preset: str

    @property
    def is_small(self) -> bool:
        return not self.preset.startswith("maisi")


def from_preset(preset: str, **arguments: Any) -> partial:
    """
    A network's class with the arguments of a named architecture. Calling the result builds the network.

    Weights to fine-tune bring their own architecture, which takes the preset's place.

    Args:
        preset: `maisi`, `small` or `laptop`, and then `_autoencoder` or `_denoiser`. The last has its levels too, as
            in `laptop_denoiser_2`.
        arguments: arguments of the class. Each is obeyed, or refused if weights contradict it. None leaves it to the
            weights or the preset, unless None is the class's own default, as for `num_class_embeds`.

    Example:
        >>> from_preset("small_autoencoder", latent_channels=8)().latent_channels
        8
    """
    if preset not in PRESETS:
        raise ValueError(f"preset is {preset!r}, but it must be one of {', '.join(PRESETS)}.")
    base = PRESETS[preset]
    nullable = {name for name, each in inspect.signature(base.func).parameters.items() if each.default is None}
    chosen = {name: value for name, value in arguments.items() if value is not None or name in nullable}
    architecture = Architecture(base.func, **{**base.keywords, **chosen})
    architecture.defaults = frozenset(base.keywords.keys() - chosen.keys())
    architecture.preset = preset
    return architecture


def chosen_arguments(definition: Any) -> dict[str, Any]:
    """The arguments that the user gave a network's class."""
    defaults = definition.defaults if isinstance(definition, Architecture) else ()
    return {name: value for name, value in getattr(definition, "keywords", {}).items() if name not in defaults}
