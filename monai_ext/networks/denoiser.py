"""The denoiser and its noise scheduler: NVIDIA's definitions, and definitions that can be saved as JSON."""

from __future__ import annotations

import functools
import inspect
import json
import pydoc
from collections.abc import Mapping
from typing import Any

from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.schedulers import DDPMScheduler, RFlowScheduler
from torch import nn

from monai_ext.networks.weights.state_dicts import StateDict, plain_key
from monai_ext.utils.arguments import flag

__all__: list[str] = []

Definition = dict[str, Any]  # a class's dotted path under `_target_`, and its arguments

MAISI_DENOISER = functools.partial(
    DiffusionModelUNetMaisi,
    spatial_dims=3,
    in_channels=4,
    out_channels=4,
    num_channels=[64, 128, 256, 512],
    num_res_blocks=2,
    attention_levels=[False, False, True, True],
    num_head_channels=[0, 0, 32, 32],
    resblock_updown=True,
    include_fc=True,
    num_class_embeds=128,
    include_spacing_input=True,
    include_top_region_index_input=False,
    include_bottom_region_index_input=False,
)

SCHEDULERS = {
    "rflow": functools.partial(RFlowScheduler, use_discrete_timesteps=False, use_timestep_transform=True, scale=1.4),
    "ddpm": functools.partial(
        DDPMScheduler, schedule="scaled_linear_beta", beta_start=0.0015, beta_end=0.0195, clip_sample=False
    ),
}


def define(name: str, builder: Any) -> Definition:
    """The definition of what a class, or a `functools.partial` of one, would build."""
    cls, arguments = getattr(builder, "func", builder), getattr(builder, "keywords", {})
    if not isinstance(cls, type) or getattr(builder, "args", None):
        raise ValueError(
            f"{name} must be a class with its keyword arguments, so that it can be saved, but is a "
            f"{type(builder).__name__}. In a config, put `_mode_: callable` beside its `_target_`."
        )
    for key, parameter in inspect.signature(cls).parameters.items():
        if key in arguments and isinstance(parameter.default, bool):
            flag(key, arguments[key])
    try:
        return json.loads(json.dumps({"_target_": f"{cls.__module__}.{cls.__qualname__}", **arguments}))
    except TypeError as error:
        raise ValueError(f"The arguments of {name} must be numbers, text or lists, to be saved: {error}.") from None


def define_scheduler(scheduler: Any) -> Definition:
    """As `define`, and for the names in `SCHEDULERS`."""
    if isinstance(scheduler, str) and scheduler.lower() not in SCHEDULERS:
        raise ValueError(f"scheduler must be {' or '.join(SCHEDULERS)}, but is {scheduler!r}.")
    return define("scheduler", SCHEDULERS[scheduler.lower()] if isinstance(scheduler, str) else scheduler)


def instantiate(definition: Mapping[str, Any], **if_accepted: Any) -> Any:
    """Build a network or a scheduler. Nothing else is called, because definitions are read from downloaded files."""
    arguments = dict(definition)
    target = arguments.pop("_target_")
    cls = None if "__main__" in target.split(".")[1:] else pydoc.locate(target)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ValueError(f"{target} is not a torch.nn.Module that can be imported here.")
    accepted = inspect.signature(cls).parameters
    return cls(**{**arguments, **{key: value for key, value in if_accepted.items() if key in accepted}})


def read_switches(state: StateDict) -> dict[str, Any]:
    """The arguments in which NVIDIA's denoisers differ from one another, as their weights tell them."""
    shapes = {plain_key(key): value.shape for key, value in state.items()}
    return {
        "resblock_updown": any(".downsampler.norm1." in key for key in shapes),
        # Not plain keys: the old `proj_attn` was stored even where it was never applied.
        "include_fc": any(".attn.out_proj." in key for key in state),
        "num_class_embeds": shapes.get("class_embedding.weight", [None])[0],
        "include_spacing_input": "spacing_layer.0.weight" in shapes,
        "include_top_region_index_input": "top_region_index_layer.0.weight" in shapes,
        "include_bottom_region_index_input": "bottom_region_index_layer.0.weight" in shapes,
    }
