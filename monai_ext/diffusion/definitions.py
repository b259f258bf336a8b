"""Definitions of denoisers and noise schedulers: NVIDIA's, and those of any class, in a form that JSON can hold."""

from __future__ import annotations

import functools
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import ControlNet, DiffusionModelUNet
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, NoiseSchedules, PNDMScheduler, RFlowScheduler
from torch import nn

from monai_ext.networks import accelerate, diffusion_networks
from monai_ext.networks.weights.state_dicts import StateDict, check_fit, plain_key
from monai_ext.utils.arguments import flag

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
    # Two in five of its timesteps are more than 80% noise. Only there does the denoiser need its conditions, and with
    # small latents "rflow" draws so few of them that a short training never learns to use the conditions.
    "rflow_small": functools.partial(
        RFlowScheduler, use_discrete_timesteps=False, sample_method="logit-normal", loc=1.0, scale=1.5
    ),
    # Larger latents get noisier timesteps, in training and in sampling, because more noise is needed to drown them.
    "rflow_laptop": functools.partial(
        RFlowScheduler,
        use_discrete_timesteps=False,
        sample_method="logit-normal",
        loc=0.3,
        scale=1.2,
        use_timestep_transform=True,
        base_img_size_numel=16**3,
    ),
    "ddpm": functools.partial(
        DDPMScheduler, schedule="scaled_linear_beta", beta_start=0.0015, beta_end=0.0195, clip_sample=False
    ),
}

#: The schedulers of the overlay `small` give way to that of weights or of a resumed run, as its denoiser does.
GIVING_WAY = ("rflow_small", "rflow_laptop")

# The classes that run on the engine. A network of any other class runs as it is.
_ACCELERATED = (DiffusionModelUNetMaisi, DiffusionModelUNet, ControlNetMaisi, ControlNet)
# A definition names MONAI's class in place of our drop-in, so that NVIDIA's scripts and earlier releases can build it.
_MONAI_CLASSES: dict[type, type] = {
    diffusion_networks.DiffusionModelUNetMaisi: DiffusionModelUNetMaisi,
    diffusion_networks.ControlNetMaisi: ControlNetMaisi,
}
# A definition comes from a file, which may be a stranger's. So it only chooses among these classes, and among those
# that the program itself has passed to `define`, and nothing is ever imported for it.
_BY_NAME = {cls.__name__: cls for cls in (*_ACCELERATED, RFlowScheduler, DDPMScheduler, DDIMScheduler, PNDMScheduler)}
_DEFINED: dict[str, type] = {}


def define(name: str, builder: Any) -> Definition:
    """Return the definition of what a class, or a `functools.partial` of one, would build."""
    cls = getattr(builder, "func", builder)
    arguments = getattr(builder, "keywords", {})
    if not isinstance(cls, type) or getattr(builder, "args", None):
        raise ValueError(
            f"{name} must be a class with its keyword arguments, so that it can be saved, but is a "
            f"{type(builder).__name__}. In a config, put `_mode_: callable` beside its `_target_`."
        )
    cls = _MONAI_CLASSES.get(cls, cls)
    for key, parameter in inspect.signature(cls).parameters.items():
        if key in arguments and isinstance(parameter.default, bool):
            flag(key, arguments[key])
    target = f"{cls.__module__}.{cls.__qualname__}"
    _DEFINED[target] = cls
    try:
        return json.loads(json.dumps({"_target_": target, **arguments}))
    except TypeError as error:
        raise ValueError(f"The arguments of {name} must be numbers, text or lists, to be saved: {error}.") from None


def define_scheduler(scheduler: Any) -> Definition:
    """Do what `define` does, also for the names in `SCHEDULERS`."""
    if isinstance(scheduler, str) and scheduler.lower() not in SCHEDULERS:
        raise ValueError(f"scheduler must be rflow or ddpm, or rflow_small for a short training, but is {scheduler!r}.")
    return define("scheduler", SCHEDULERS[scheduler.lower()] if isinstance(scheduler, str) else scheduler)


def same_training(given: Definition, own: Definition) -> bool:
    """
    Whether a model that was trained with the scheduler `own` would have been trained alike with `given`.

    A default that is spelled out and the clipping of samples don't count. Nor does a number of timesteps that `given`
    leaves open, because NVIDIA's files bring their own.
    """
    first, second = (_spelled_out(each) for each in (given, own))
    names = {name for name in (*first, *second) if not name.startswith("clip_sample")}
    if "num_train_timesteps" not in given:
        names.discard("num_train_timesteps")
    return all(first.get(name) == second.get(name) for name in names)


def defaults_of(function: Callable) -> dict[str, Any]:
    """Return the default of each argument of a function or class that has one."""
    parameters = inspect.signature(function).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def _spelled_out(scheduler: Definition) -> dict[str, Any]:
    arguments = defaults_of(class_of(scheduler)) | scheduler
    schedule = arguments.get("schedule", "")
    return (defaults_of(NoiseSchedules[schedule]) if schedule in NoiseSchedules else {}) | arguments


def class_of(definition: Mapping[str, Any]) -> type[nn.Module]:
    """Return the network or scheduler that a definition names."""
    target = str(definition.get("_target_") if isinstance(definition, Mapping) else definition)
    is_monais = target.startswith(("monai.", "monai_ext."))
    cls = _DEFINED.get(target) or (_BY_NAME.get(target.rpartition(".")[2]) if is_monais else None)
    if not (isinstance(definition, Mapping) and cls and issubclass(cls, nn.Module)):
        raise ValueError(
            f"{target} is not one of MONAI's diffusion networks or schedulers, and a model's files never cause an "
            "import. If it is a torch.nn.Module of your own, give that class as `denoiser` or `scheduler`."
        )
    return cls


def arguments_of(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments in a definition."""
    return {key: value for key, value in definition.items() if key != "_target_"}


def takes_flash_attention(definition: Mapping[str, Any]) -> bool:
    """Whether the definition's class has the argument `use_flash_attention`."""
    return "use_flash_attention" in inspect.signature(class_of(definition)).parameters


def build_network(definition: Mapping[str, Any], device: torch.device) -> Any:
    """Build a denoiser or a ControlNet on `device`. If it is one of MONAI's, it runs on the engine."""
    cls = class_of(definition)
    arguments = arguments_of(definition)
    # MONAI refuses flash attention without a GPU, so a saved definition can't decide it. The engine always uses it.
    if takes_flash_attention(definition):
        arguments["use_flash_attention"] = device.type == "cuda" and cls not in _ACCELERATED
    network = cls(**arguments).to(device)
    return accelerate(network) if cls in _ACCELERATED else network


def check_definition(definition: Mapping[str, Any], state: StateDict, source: object) -> None:
    """Raise unless `state` fits the network of this definition, before any memory is spent on that network."""
    class_of(definition)
    check_fit(lambda **arguments: build_network(arguments, torch.device("meta")), definition, state, source)


def read_switches(state: StateDict, expected: Mapping[str, Any]) -> dict[str, Any]:
    """
    Return the arguments in which NVIDIA's networks differ from one another, as their weights tell them.

    Args:
        state: the weights of a denoiser or a ControlNet.
        expected: the definition that they were thought to have. It decides only what the weights leave open.
    """
    shapes = {plain_key(key): value.shape for key, value in state.items()}
    switches = {
        "resblock_updown": any(".downsampler.norm1." in key for key in shapes),
        # Not plain keys: the old `proj_attn` was stored even where it was never applied.
        "include_fc": any(".attn.out_proj." in key for key in state),
        "num_class_embeds": shapes.get("class_embedding.weight", [None])[0],
        "include_spacing_input": "spacing_layer.0.weight" in shapes,
        "include_top_region_index_input": "top_region_index_layer.0.weight" in shapes,
        "include_bottom_region_index_input": "bottom_region_index_layer.0.weight" in shapes,
    }
    # MONAI 1.4 stored `out_proj` in the same way. NVIDIA's architecture for DDPM dates from then and doesn't apply it,
    # unless the user describes that very architecture with the projection.
    is_maisi = shapes.get("middle_block.resnet_1.norm1.weight") == (MAISI_DENOISER.keywords["num_channels"][-1],)
    is_wanted = expected.get("include_fc") and not expected.get("resblock_updown")
    if is_maisi and not (switches["resblock_updown"] or switches["num_class_embeds"] or is_wanted):
        switches["include_fc"] = False
    return switches


def without_unused_projections(state: StateDict, definition: Mapping[str, Any], source: object) -> StateDict:
    """Return the weights of one of NVIDIA's files, less the projections that its attention blocks don't apply."""
    unused = {key for key in state if ".attn.out_proj." in key and not definition["include_fc"]}
    if unused:
        warnings.warn(f"As in NVIDIA's scripts, the weights `attn.out_proj` in {source} go unused.", stacklevel=2)
    return {key: value for key, value in state.items() if key not in unused}
