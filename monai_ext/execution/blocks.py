"""What the engine is told about a network's blocks, and how it runs a block's stages in the block's place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monai_ext.execution.graph import Step
from monai_ext.ops.stage import Weights

_replacement: ContextVar[tuple[nn.Module, Callable[[Tensor], Tensor]] | None] = ContextVar("forward", default=None)


class Block(NamedTuple):
    """One block of the encoder or the decoder.

    Attributes:
        name: for messages, such as `blocks.3`.
        modules: the block's module, or the last norm and convolution, which count as one block.
        steps: what it computes from its input, activation 0. Empty if it has an `edit`.
        weights: reads the parameters of each step. It is called once in a pass, after the block's own pre-hooks.
        checkpoints: whether gradient checkpointing applies to it.
        observed: whether it has hooks or a wrapped `forward`, so that it must be called even when it is fused.
        hook: the name of a layer inside it with a hook, which fusing would leave out.
        edit: says which layer isn't as it was built, and how.
    """

    name: str
    modules: tuple[nn.Module, ...]
    steps: tuple[Step, ...] = ()
    weights: Callable[[], list[Weights | None]] = list
    checkpoints: bool = False
    observed: bool = False
    hook: str | None = None
    edit: str | None = None


class Network(NamedTuple):
    """The encoder or the decoder.

    Attributes:
        module: the module itself.
        find_blocks: describes its blocks as they are now.
        weight: a parameter that tells its device and its type.
        latent_channels: the channels of the latent at one of its ends.
        stride: how many planes of its input make one of the latent.
        largest: a bound on the elements of any activation, for each voxel of the latent.
    """

    module: nn.Module
    find_blocks: Callable[[], list[Block]]
    weight: Tensor
    latent_channels: int
    stride: int
    largest: int


def fusable(forward: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """Decorate a block's `forward`, so that `call_fused` can put the engine in its place."""

    @functools.wraps(forward)
    def dispatch(self: nn.Module, x: Tensor) -> Tensor:
        replacement = None if torch.compiler.is_compiling() else _replacement.get()
        return replacement[1](x) if replacement is not None and replacement[0] is self else forward(self, x)

    return dispatch


def call_fused(block: Block, run: Callable[[Tensor], Tensor], x: Tensor, *, required: bool) -> Tensor:
    """Call a block with `run` in place of its `forward`. PyTorch serves its hooks, and other threads aren't affected.

    Raises:
        ValueError: if `run` is `required`, but a wrapper around the block's `forward` never got to it.
    """
    (module,), reached = block.modules, False

    def forward(x: Tensor) -> Tensor:
        nonlocal reached
        reached = True
        return run(x)

    token = _replacement.set((module, forward))
    try:
        x = module(x)
    finally:
        _replacement.reset(token)
    if required and not reached:
        raise refusal(f"{block.name} has had its forward method replaced")
    return x


def refusal(edit: str) -> ValueError:
    return ValueError(
        f"{edit}, so the network can't be split across ranks or run within max_memory. Run it without those two, hook "
        "whole blocks, merge the change into the weights, or use torch.nn.utils.parametrize."
    )
