"""Giving a trained diffusion model new inputs without changing what it computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace

import torch

from monai_ext.diffusion.condition_embedding import EMBEDDING_NAME
from monai_ext.diffusion.conditions import Condition, describe_conditions
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.model import DiffusionModel


@torch.no_grad()
def with_new_inputs(
    model: DiffusionModel,
    conditions: Mapping[str, Condition],
    given_contrasts: int,
    in_channels: int,
    label_codes: LabelCodes | None = None,
) -> DiffusionModel:
    """
    Return a copy of `model` that takes more inputs, and that ignores the new ones until it is trained.

    Args:
        model: the trained model.
        conditions: its conditions and the new ones, as `fit_conditions` merges them.
        given_contrasts: how many contrasts the copy is given.
        in_channels: the channels of all contrasts' latents together.
        label_codes: those of the label maps that the copy draws too, if the model draws none.
    """
    channels = replace(model.channels, given=in_channels - model.channels.drawn)
    config = {**model.config, "conditions": describe_conditions(conditions), "given_contrasts": given_contrasts}
    if label_codes:
        channels = replace(channels, labels=label_codes.channels)
        config["label_codes"] = asdict(label_codes)
        if model.prior:
            mean, variance = model.prior.config.values()
            config["prior"] = {"mean": mean + [0.0] * channels.labels, "variance": variance + [1.0] * channels.labels}
    config["denoiser"] = {**config["denoiser"], **channels.arguments}
    result = DiffusionModel.from_config(config, model.scale_factor.device, "the model")
    result.scale_factor.copy_(model.scale_factor)
    result.published = model.published

    state = result.denoiser.state_dict()
    for key, trained in model.denoiser.state_dict().items():
        if key == "conv_in.conv.weight":  # The weights of new channels stay 0.
            parts = zip(
                state[key].zero_().split(channels.parts, 1), trained.split(model.channels.parts, 1), strict=True
            )
            for new, old in parts:
                _copy_into_corner(new, old)
        elif not key.startswith(f"{EMBEDDING_NAME}."):
            _copy_into_corner(state[key].zero_(), trained)
    for index, name in enumerate(sorted(conditions)):
        branch = getattr(result.denoiser, EMBEDDING_NAME).branches[index]
        if name not in model.declared_conditions:
            branch[-1].weight.zero_()
            continue
        # A new category keeps its random weights, from which it is learnt much sooner than from 0.
        old_branch = getattr(model.denoiser, EMBEDDING_NAME).branches[sorted(model.declared_conditions).index(name)]
        for new, trained in zip(branch.parameters(), old_branch.parameters(), strict=True):
            _copy_into_corner(new, trained)
    return result


def _copy_into_corner(destination: torch.Tensor, source: torch.Tensor) -> None:
    destination[tuple(slice(length) for length in source.shape)] = source
