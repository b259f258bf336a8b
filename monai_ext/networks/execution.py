"""How the network runs: the one object that knows about splits, ranks, budgets and checkpointing."""

from __future__ import annotations

import copy
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from monai.data import MetaTensor
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from monai_ext.networks.arguments import check_shape, check_type
from monai_ext.networks.blocks import MaisiAttentionBlock, MaisiResBlock
from monai_ext.networks.coders import Coder
from monai_ext.networks.customised import find_hooked, find_replaced
from monai_ext.ops.geometry import ceil_div
from monai_ext.parallel.agreement import check_settings, check_values, failing_together
from monai_ext.parallel.budget import MemoryEstimate, Option, options, too_small
from monai_ext.parallel.compiled import CompiledRunner
from monai_ext.parallel.plan import Plan
from monai_ext.parallel.ranks import Ranks, broadcast_, deal
from monai_ext.parallel.runner import Runner
from monai_ext.utils.arguments import flag, integer
from monai_ext.utils.sizes import parse_size

logger = logging.getLogger(__name__)

# Bounds on the elements of the largest activation. Below the first, PyTorch's own operators are faster on a CPU. Below
# the second they work on a GPU: it leaves room for padding under 2³¹.
_CPU_PLAIN_ELEMENTS = 1 << 17
_GPU_PLAIN_ELEMENTS = 7 << 28
# How many tensors the plain operators hold at once: of the largest activation's size, and of the latent's.
_PLAIN_COPIES = 4
_LATENT_COPIES = 8


@dataclass
class Execution:
    """The settings that the autoencoder, its encoder and its decoder share. They never change the result."""

    spatial_dims: int
    num_splits: int = 1
    dim_split: int = 0
    spatial_group: dist.ProcessGroup | None = None
    max_memory: int | None = None
    scratch_dir: str | os.PathLike | None = None
    use_checkpoint: bool = False
    print_info: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_splits":
            value = integer(name, value, None)
        elif name == "dim_split" and (value := integer(name, value, 0)) >= self.spatial_dims:
            raise ValueError(f"dim_split is {value}, but it must be a spatial axis, 0 to {self.spatial_dims - 1}.")
        elif name == "spatial_group" and value is not None and not isinstance(value, dist.ProcessGroup):
            raise ValueError(f"spatial_group is {value!r}, but it must be a process group that this rank is part of.")
        elif name == "max_memory" and value is not None:
            value = parse_size(value)
        elif name in ("use_checkpoint", "print_info"):
            value = flag(name, value)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict) -> Execution:
        twin = copy.copy(self)
        twin.spatial_group = self.spatial_group  # A group is a connection: copies share it, and files leave it out.
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "spatial_group": None}

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The group to split volumes over, if there is anything to split."""
        group = self.spatial_group
        return group if group is not None and self.num_splits > 1 and group.size() > 1 else None

    def check_group(self) -> None:
        if self.group is not None and self.num_splits < self.group.size():
            raise ValueError(
                f"num_splits is {self.num_splits}, but spatial_group has {self.group.size()} ranks, which leaves some "
                f"without a slab. Use num_splits={self.group.size()} or more, or 1 to run each rank on its own."
            )

    def admit(self, coder: Coder, x: Tensor) -> Tensor:
        """Check an input, on all ranks at once, and strip its metadata, which wouldn't describe the output."""
        if not isinstance(x, Tensor):
            raise TypeError(f"The input is a {type(x).__name__}, but it must be a tensor. Use torch.as_tensor().")
        x = x.as_tensor() if isinstance(x, MetaTensor) else x
        if _capturing():
            return x
        weight = _weight(coder)
        if self.group is not None:
            settings = {
                "the step": type(coder).__name__,
                "the input's shape": tuple(x.shape),
                "precision": (x.dtype, _precision(weight)),
                "needing gradients": (_needs_grad(coder, x), torch.is_grad_enabled() and x.requires_grad),
                "the frozen weights": hash(tuple(weight.requires_grad for weight in coder.parameters())),
                **{name: getattr(self, name) for name in ("num_splits", "dim_split", "max_memory", "use_checkpoint")},
            }
            check_settings(settings, self.group, weight.device)
            self.check_group()
        check_shape(x.shape, self.spatial_dims, coder.in_channels, coder.grain)
        check_type(x, weight, _autocasts(weight))
        return x

    def run(self, coder: Coder, x: Tensor) -> Tensor:
        """One pass through the encoder or the decoder."""
        x = self.admit(coder, x)
        compiling = torch.compiler.is_compiling()
        if _capturing():
            return coder.chain(x, None, lambda block, x, _: block(x))
        if self.group is not None or self.max_memory is not None:
            _refuse_customised(coder)
            return (torch.compiler.disable(self._run_planned) if compiling else self._run_planned)(coder, x)
        if self._prefers_plain(coder, x.shape) or self._is_customised(coder):
            return coder.chain(x, None, self._call)
        if compiling:
            runner = None if _needs_grad(coder, x) else CompiledRunner(self._plan(coder, x.shape))
            return coder.chain(x, runner, self._call)
        return self._run_planned(coder, x)

    def share_noise(self, noise: Tensor) -> Tensor:
        """The first rank's `noise`, on every rank of the group."""
        if self.group is not None and not _capturing():
            check_settings({"the sample": (*noise.shape, noise.dtype)}, self.group, noise.device)
            return broadcast_(noise.contiguous(), 0, self.group)
        return noise

    def estimate(self, coder: Coder, shape: Sequence[int]) -> MemoryEstimate:
        check_shape(shape, self.spatial_dims, coder.in_channels, coder.grain)
        choices = list(self._options(coder, shape))
        least = min(choices, key=lambda option: option.peak)
        if self.max_memory is None and self.group is None and self._prefers_plain(coder, shape):
            size = _latent_voxels(coder, shape) * coder.growth * max(_weight(coder).itemsize, 4)
            return MemoryEstimate(max(_PLAIN_COPIES * size, choices[0].peak), 0, least.peak)
        chosen = next((option for option in choices if option.peak <= (self.max_memory or math.inf)), least)
        return MemoryEstimate(chosen.peak, chosen.disk, least.peak)

    def _prefers_plain(self, coder: Coder, shape: Sequence[int]) -> bool:
        weight = _weight(coder)
        if weight.is_meta:
            return True
        if self.num_splits > 1:
            return False
        if not weight.is_cpu:
            return _latent_voxels(coder, shape) * coder.growth < _GPU_PLAIN_ELEMENTS
        # A compiled graph that chose by size would be compiled again for other sizes.
        return not torch.compiler.is_compiling() and _latent_voxels(coder, shape) * coder.growth < _CPU_PLAIN_ELEMENTS

    def _is_customised(self, coder: Coder) -> bool:
        name = find_replaced(coder.blocks) or find_hooked(coder.blocks)
        if name and self.num_splits > 1:
            warnings.warn(f"{name} is hooked or replaced, so the volume runs whole, not in slabs.", stacklevel=2)
        return name is not None

    def _call(self, block: nn.Module, x: Tensor, runner: Runner | None) -> Tensor:
        # By keyword, or a pre-hook that returns a new input would drop the runner, and with it the other ranks.
        keywords: dict[str, Any] = {} if runner is None else {"runner": runner}
        if self.use_checkpoint and torch.is_grad_enabled() and isinstance(block, MaisiResBlock | MaisiAttentionBlock):
            return checkpoint(block, x, use_reentrant=False, **keywords)
        return block(x, **keywords)

    def _run_planned(self, coder: Coder, x: Tensor) -> Tensor:
        plan, needs_grad = self._plan(coder, x.shape), _needs_grad(coder, x)
        if needs_grad and plan.ranks is not None:  # Beside the saved activations, there is room for larger boxes.
            plan = replace(plan, shrink=plan.shrink // 2)
        if self.max_memory is not None and needs_grad:
            warnings.warn("max_memory bounds inference only. Call the network under torch.no_grad().", stacklevel=2)
        elif self.max_memory is not None:
            plan = self.fit(coder, x.shape, self.max_memory)
        if self.print_info:
            logger.info(f"{type(coder).__name__} on {tuple(x.shape)}: {plan}")
        if plan.ranks is None:
            return coder.chain(x, Runner(plan), self._call)
        check_values(x, coder.parameters(), plan.ranks.group, plan.device)
        return plan.ranks.gather(coder.chain(plan.ranks.scatter(x), Runner(plan), self._call))

    def _plan(self, coder: Coder, shape: Sequence[int]) -> Plan:
        weight, dim, splits = _weight(coder), self.dim_split, max(self.num_splits, 1)
        ranks = None
        if self.group is not None:
            ranks = Ranks(self.group, dim + 2, deal(shape[dim + 2], self.group.size(), coder.grain), weight.device)
        slabs = ceil_div(splits, 1 if ranks is None else len(ranks.shares))
        # Work space shrinks with the split too, or it would soon outweigh a rank's share. Much smaller boxes are slow.
        shrink = min(splits, 2) if ranks is None else min(len(ranks.shares), 4)
        return Plan(_precision(weight), weight.device, dim, slabs, ranks, shrink=shrink)

    def _options(self, coder: Coder, shape: Sequence[int]) -> Iterator[Option]:
        plan, share = self._plan(coder, shape), list(shape)
        if plan.ranks is not None:  # All ranks plan for the largest share, so that all accept or refuse alike.
            share[plan.ranks.axis] = max(plan.ranks.shares)

        @torch.no_grad()
        def rehearse(runner: Runner) -> None:
            # Through `forward`, so that the user's hooks don't see tensors without data.
            coder.chain(torch.empty(share, dtype=plan.dtype, device="meta"), runner, lambda b, *a: b.forward(*a))

        latent = _latent_voxels(coder, shape) * coder.latent_channels * max(plan.dtype.itemsize, 4)
        return options(plan, rehearse, _LATENT_COPIES * latent, self.scratch_dir)

    def fit(self, coder: Coder, shape: Sequence[int], limit: int) -> Plan:
        """The fastest plan within `limit`, if there is one and the disk has room for it."""
        chosen = next((option for option in self._options(coder, shape) if option.peak <= limit), None)
        if chosen is None:
            raise too_small(limit, shape, self.estimate(coder, shape).minimum)
        plan = chosen.plan
        if plan.scratch is not None and chosen.disk:
            with failing_together(self.group, plan.device):  # The ranks may share a disk, or may not.
                plan.scratch.check_space(chosen.disk * (1 if self.group is None else self.group.size()))
        return plan


def _refuse_customised(coder: Coder) -> None:
    if name := find_replaced(coder.blocks):
        raise ValueError(
            f"{name} has been replaced or pruned, so it can't be split across ranks or run within max_memory. Merge "
            "the change into its weight, or use torch.nn.utils.parametrize."
        )
    if name := find_hooked(coder.blocks):
        warnings.warn(f"With spatial_group or max_memory, {name} is fused away. Hook whole blocks.", stacklevel=2)


@torch.compiler.assume_constant_result  # Traced by the compiler of torch 2.8, the call would always say yes.
def _exporting() -> bool:
    return torch.compiler.is_exporting()


def _capturing() -> bool:
    """Whether the network is being traced, exported or transformed by `torch.func`. All need the plain operators."""
    if torch.compiler.is_compiling():
        return _exporting()
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _weight(coder: Coder) -> Tensor:
    """A weight that tells the coder's device and type. Replicas made by `DataParallel` list no parameters."""
    return coder.blocks[-2].weight  # type: ignore[return-value]


def _autocasts(weight: Tensor) -> bool:
    return not weight.is_meta and weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type)


def _precision(weight: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(weight.device.type) if _autocasts(weight) else weight.dtype


def _needs_grad(coder: Coder, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(weight.requires_grad for weight in coder.parameters()))


def _latent_voxels(coder: Coder, shape: Sequence[int]) -> int:
    return shape[0] * math.prod([ceil_div(length, coder.grain) for length in shape[2:]])
