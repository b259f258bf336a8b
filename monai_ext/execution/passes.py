"""One pass through the encoder or the decoder: its back end, its ranks, its plan and its estimate."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from monai_ext.execution import modes
from monai_ext.execution.blocks import Block, Network, group_into_runs, refusal
from monai_ext.execution.graph import Graph, join
from monai_ext.execution.planning.planner import Plan, PlanRequest, plan_pass, smallest_budget
from monai_ext.execution.running.offload import Store
from monai_ext.execution.settings import Settings
from monai_ext.ops.backend import Backend
from monai_ext.ops.cuda.choice import supports_bfloat16
from monai_ext.ops.geometry import ceil_div
from monai_ext.ops.select import choose_backend
from monai_ext.parallel.agreement import check_settings, failing_together
from monai_ext.parallel.budget import MemoryEstimate, too_small
from monai_ext.parallel.ranks import Ranks, all_gather, shard_edges

logger = logging.getLogger(__name__)

# Bounds on the elements of the largest activation. Below the first, plain modules are faster on a CPU. Below the second
# they work on accelerators for which we have no tuned back end: it leaves room for padding under 2³¹.
_CPU_PLAIN_ELEMENTS = 1 << 17
_OTHER_PLAIN_ELEMENTS = 7 << 28
# How many tensors are held at once: by plain modules, of the largest activation's size, and around a pass, of the
# latent's.
_PLAIN_COPIES = 4
_LATENT_COPIES = 8


class Pass:
    """One call of the encoder or the decoder on an input of a given shape.

    It notes the settings when it is made, so a checkpointed block is recomputed as it first ran.

    Attributes:
        dtype: the type in which activations are stored.
        bounded: whether ranks or a budget rule out calling a layer as a module, which would need its whole input.
        slabs: into how many slabs at least each rank cuts its shard.
    """

    def __init__(self, network: Network, settings: Settings, shape: Sequence[int]) -> None:
        self.network = network
        self.shape = tuple(shape)
        self.device = network.weight.device
        self.dtype = modes.precision(network.weight)
        self.budget = settings.max_memory
        self.scratch_dir = settings.scratch_dir
        self.checkpoints = settings.use_checkpoint
        self.print_info = settings.print_info
        self.group = settings.group
        self.ranks = None if self.group is None else Ranks(self.group, settings.dim_split + 2, self.device)
        self.bounded = self.group is not None or self.budget is not None
        self._dim, self._num_ranks = (0, 1) if self.group is None else (settings.dim_split, self.group.size())
        self.slabs = ceil_div(max(settings.num_splits, 1), self._num_ranks)

    @cached_property
    def backend(self) -> Backend:
        return choose_backend(self.dtype, self.device, len(self.shape) - 2).backend

    @property
    def prefers_modules(self) -> bool:
        """Whether plain modules are the better way for an input of this size on this device."""
        if self.device.type == "meta":
            return True
        if self.slabs > 1 or self.device.type == "cuda":
            return False
        if self.device.type != "cpu":
            return self._latent_voxels * self.network.largest < _OTHER_PLAIN_ELEMENTS
        # A compiled graph that chose by size would be compiled again for other sizes.
        return not torch.compiler.is_compiling() and self._latent_voxels * self.network.largest < _CPU_PLAIN_ELEMENTS

    def estimate(self) -> MemoryEstimate:
        """What this pass needs without gradients."""
        blocks = self.network.find_blocks()
        plain = _PLAIN_COPIES * self._latent_voxels * self.network.largest * max(self.network.weight.itemsize, 4)
        if any(block.edit for block in blocks):  # No budget is accepted, and the shapes inside are unknown.
            return MemoryEstimate(plain, 0, plain)
        request = self.request(self.graphs(blocks))
        minimum = smallest_budget(request)
        plan = plan_pass(request, None if self.budget is None else max(self.budget, minimum))
        assert plan is not None
        if not self.bounded and (self.prefers_modules or any(block.hook or block.is_hooked for block in blocks)):
            return MemoryEstimate(max(plain, plan.peak), 0, minimum)
        return MemoryEstimate(plan.peak, Store(plan.offloaded, self.device, request.axis, None).disk, minimum)

    def check_budget(self, and_then: Pass) -> None:
        """Before this pass does any work, refuse a budget or a disk that it or the next pass would refuse."""
        own, following = (each.request(each.graphs(each.agreed_blocks())) for each in (self, and_then))
        with failing_together(self.group, self.device):
            minimum = max(smallest_budget(own), smallest_budget(following))
            if self.budget is not None and minimum > self.budget:
                raise too_small(self.budget, self.shape, minimum)
        and_then.plan(following)

    def agreed_blocks(self) -> list[Block]:
        """The blocks, if all can be fused. One that has hooks on any rank counts as hooked, so that all plan alike."""
        blocks = self.network.find_blocks()
        with failing_together(self.group, self.device):
            edit = modes.unfusable_mode() or next((block.edit for block in blocks if block.edit), None)
            if edit:
                raise refusal(edit)
        if self.group is None:
            return blocks
        hooked = all_gather(torch.tensor([int(block.is_hooked) for block in blocks], device=self.device), self.group)
        return [block._replace(is_hooked=any(ranks)) for block, ranks in zip(blocks, hooked.T.tolist(), strict=True)]

    def graphs(self, blocks: list[Block]) -> list[Graph]:
        """The graph of each run of blocks, for the whole pass."""
        chains = [join(block.nodes for block in run) for run in group_into_runs(blocks)]
        stride = 2 ** sum(node.conv.halves for nodes in chains for node in nodes)
        graphs = [
            Graph(chains[0], self.shape, self._dim, shard_edges(self.shape[self._dim + 2], self._num_ranks, stride))
        ]
        for nodes in chains[1:]:
            graphs.append(graphs[-1].following(nodes))
        return graphs

    def request(self, graphs: Iterable[Graph], last: bool = True) -> PlanRequest:
        latent = self._latent_voxels * self.network.latent_channels * max(self.dtype.itemsize, 4)
        return PlanRequest(tuple(graphs), self.backend, self.slabs, _LATENT_COPIES * latent, last)

    def plan(self, request: PlanRequest) -> tuple[Plan, Store]:
        """The plan for inference and the place for what it offloads, once all ranks agree and the disk has room."""
        if self.budget is not None and self.dtype == torch.bfloat16 and not supports_bfloat16(self.device):
            raise ValueError(
                f"max_memory can't be kept in bfloat16 on a {torch.cuda.get_device_name(self.device)}: cuDNN has no "
                "such convolution for it, and PyTorch's own takes several GB more. Use float16."
            )
        plan = plan_pass(request, self.budget)
        if self.group is not None:
            loops = [(loop.computed, loop.sources) for graph in plan.loops for loop in graph] if plan else []
            digest = hash((*loops, plan is not None and plan.offloaded > 0))
            check_settings({"the plan, which depends on the back end and its threads": digest}, self.group, self.device)
        if plan is None:
            assert self.budget is not None
            raise too_small(self.budget, self.shape, smallest_budget(request))
        store = Store(plan.offloaded, self.device, request.axis, self.scratch_dir)
        if plan.offloaded:
            with failing_together(self.group, self.device):  # The ranks may share a disk, or may not.
                store.check_space(self._num_ranks)
        self.log(str(plan))
        return plan, store

    def log(self, how: str) -> None:
        if self.print_info:
            logger.info(f"{type(self.network.module).__name__} on {self.shape}, with {self.backend.name}: {how}")

    @property
    def _latent_voxels(self) -> int:
        return self.shape[0] * math.prod([ceil_div(length, self.network.stride) for length in self.shape[2:]])
