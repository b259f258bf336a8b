"""The weights that a network computes with, where they differ from the tensors that it stores."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from monai_ext.utils.torch_compat import forward_pre_hooks


@torch.no_grad()
def effective_state_dict(network: nn.Module) -> dict[str, torch.Tensor]:
    """`state_dict()` as a plain network would have it: each weight that is computed replaces what it is made from."""
    state = dict(network.state_dict())
    for path, module in network.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, value, sources in _computed_weights(module):
            state = {key: each for key, each in state.items() if not key.startswith(prefix + sources)}
            state[prefix + name] = value.detach().clone()
    return state


def _computed_weights(module: Any) -> Iterator[tuple[str, torch.Tensor, str]]:
    """For each weight that the module computes: its name, its value, and the prefix of the keys it is made from."""
    if parametrize.is_parametrized(module):
        for name, steps in module.parametrizations.items():
            # In training mode, a parametrization may drop entries at random or update its own state.
            yield name, copy.deepcopy(steps).eval()(), f"parametrizations.{name}."
    for hook in forward_pre_hooks(module):  # PyTorch's older way
        if isinstance(hook, BasePruningMethod):
            yield hook._tensor_name, hook.apply_mask(module), f"{hook._tensor_name}_"
        elif isinstance(hook, WeightNorm):
            yield hook.name, hook.compute_weight(module), f"{hook.name}_"
        elif isinstance(hook, SpectralNorm):
            yield hook.name, hook.compute_weight(module, do_power_iteration=False), f"{hook.name}_"
