"""The engine's door: it takes a pass, and runs each block fused or as a module."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from monai_ext.execution import modes
from monai_ext.execution.blocks import Block, Network, call_fused, refusal
from monai_ext.execution.boxes import Worker
from monai_ext.execution.compiled import run_compiled
from monai_ext.execution.graph import Graph, join
from monai_ext.execution.inference import Inference
from monai_ext.execution.offload import Store
from monai_ext.execution.planner import Plan, Request, plan_pass, smallest_budget
from monai_ext.execution.progress import Progress
from monai_ext.execution.settings import Settings
from monai_ext.execution.sweep import Sweep
from monai_ext.execution.training import run_with_gradients
from monai_ext.ops.backend import Backend
from monai_ext.ops.geometry import ConvKind, ceil_div
from monai_ext.ops.select import choose_backend
from monai_ext.parallel.agreement import check_settings, check_values, failing_together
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
    """

    def __init__(self, network: Network, settings: Settings, shape: Sequence[int]) -> None:
        self.network, self.shape = network, tuple(shape)
        self.device, self.dtype = network.weight.device, modes.precision(network.weight)
        self.budget, self.scratch_dir, self.strict = (
            settings.max_memory,
            settings.scratch_dir,
            settings.forbids_whole_volumes,
        )
        self.checkpoints, self.print_info = settings.use_checkpoint, settings.print_info
        self.ranks = None if settings.group is None else Ranks(settings.group, settings.dim_split + 2, self.device)
        self.dim = 0 if self.ranks is None else settings.dim_split
        self.slabs = ceil_div(max(settings.num_splits, 1), 1 if self.ranks is None else self.ranks.group.size())

    def run(self, x: Tensor) -> Tensor:
        if not self.strict:
            return self._run_on_one_device(x)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run_in_pieces)(x)
        return self._run_in_pieces(x)

    def estimate(self) -> MemoryEstimate:
        """What this pass needs without gradients."""
        blocks = self.network.find_blocks()
        plain = _PLAIN_COPIES * self._latent_voxels * self.network.largest * max(self.network.weight.itemsize, 4)
        if any(block.edit for block in blocks):  # No budget is accepted, and the shapes inside are unknown.
            return MemoryEstimate(plain, 0, plain)
        request = self._request(blocks)
        minimum = smallest_budget(request)
        plan = plan_pass(request, None if self.budget is None else max(self.budget, minimum))
        assert plan is not None
        if not self.strict and (self._prefers_modules or any(block.hook for block in blocks)):
            return MemoryEstimate(max(plain, plan.peak), 0, minimum)
        return MemoryEstimate(plan.peak, Store(plan.offloaded, self.device, request.axis, None).disk, minimum)

    def check_budget(self, and_then: Pass) -> None:
        """Before this pass does any work, refuse a budget or a disk that it or the next pass would refuse."""
        own, following = (each._request(each._agreed_blocks()) for each in (self, and_then))
        with failing_together(self._group, self.device):
            minimum = max(smallest_budget(own), smallest_budget(following))
            if self.budget is not None and minimum > self.budget:
                raise too_small(self.budget, self.shape, minimum)
        and_then._plan(following)

    def _run_on_one_device(self, x: Tensor) -> Tensor:
        blocks, compiling = self.network.find_blocks(), torch.compiler.is_compiling()
        fuses = not self._prefers_modules and not (compiling and modes.needs_grad(x, self.network.module.parameters()))
        name = modes.unfusable_mode() or next(
            (block.edit or block.hook for block in blocks if _is_changed(block)), None
        )
        if name is not None and self.slabs > 1 and not compiling:
            warnings.warn(f"{name}, so that part of the network runs whole, not in slabs.", stacklevel=2)
        if not fuses or modes.unfusable_mode():
            runs = [[block._replace(steps=())] for block in blocks]
        else:  # The compiler can't follow the way in which hooks are served.
            runs = _runs([b._replace(steps=()) if _is_changed(b) or (compiling and b.observed) else b for b in blocks])
        if compiling:
            for run in runs:
                x = self._compile(run, x) if run[0].steps else self._call_modules(run[0], x)
            return x
        for run, progress in zip(runs, Progress().divide([len(run) for run in runs]), strict=True):
            if run[0].steps:
                x = self._call_fused(run, partial(self._run_alone, run, run is runs[-1], progress), x)
            else:
                x = self._call_modules(run[0], x)
            progress.report(1)
        return x

    def _run_in_pieces(self, x: Tensor) -> Tensor:
        """Across ranks or within a budget. Every shape must then be known, and the whole pass is planned first."""
        blocks = self._agreed_blocks()
        if hook := next((block.hook for block in blocks if block.hook), None):
            message = f"{hook}, but with spatial_group or max_memory that layer is fused away. Hook whole blocks."
            warnings.warn(message, stacklevel=2)
        runs, request = _runs(blocks), self._request(blocks)
        if modes.needs_grad(x, self.network.module.parameters()) and self.budget is not None:
            warnings.warn("max_memory bounds inference only. Call the network under torch.no_grad().", stacklevel=2)
            self.budget = None
        plan, store = self._plan(request)
        if self.ranks is not None:
            check_values(x, self.network.module.parameters(), self.ranks.group, self.device)
            x = self.ranks.scatter(x, request.graphs[0].edges)
        stretches = Progress().divide([sum(sweep.seconds for sweep in sweeps) for sweeps in plan.sweeps])
        for run, graph, sweeps, progress in zip(runs, request.graphs, plan.sweeps, stretches, strict=True):
            compute = partial(self._compute, run, graph, sweeps, request.axis, store, run is runs[-1], progress)
            x = self._call_fused(run, compute, x)
            progress.report(1)
        return x if self.ranks is None else self.ranks.gather(x, request.graphs[-1].all_edges[-1])

    def _agreed_blocks(self) -> list[Block]:
        """The blocks, if all can be fused. One that any rank observes counts as observed, so that all plan alike."""
        blocks = self.network.find_blocks()
        with failing_together(self._group, self.device):
            if edit := modes.unfusable_mode() or next((block.edit for block in blocks if block.edit), None):
                raise refusal(edit)
        if self._group is None:
            return blocks
        observed = all_gather(torch.tensor([int(block.observed) for block in blocks], device=self.device), self._group)
        return [block._replace(observed=any(ranks)) for block, ranks in zip(blocks, observed.T.tolist(), strict=True)]

    def _call_modules(self, block: Block, x: Tensor) -> Tensor:
        x = x.contiguous()  # As MONAI's blocks would get it.
        for module in block.modules:
            x = checkpoint(module, x, use_reentrant=False) if self._recomputes(block) else module(x)
        return x

    def _call_fused(self, run: list[Block], compute: partial[Tensor], x: Tensor) -> Tensor:
        if not run[0].observed:
            return compute(x)
        call = partial(call_fused, run[0], compute, required=self.strict)
        return checkpoint(call, x, use_reentrant=False) if self._recomputes(run[0]) else call(x)

    def _recomputes(self, block: Block) -> bool:
        return self.checkpoints and block.checkpoints and torch.is_grad_enabled()

    def _compile(self, run: list[Block], x: Tensor) -> Tensor:
        weights = [own for block in run for own in block.weights()]
        return run_compiled(join([block.steps for block in run]), weights, x, self.dtype, self.slabs)

    def _run_alone(self, run: list[Block], last: bool, progress: Progress, x: Tensor) -> Tensor:
        """Plan and compute a run of blocks on the shape that it is given, which edited blocks may have changed."""
        graph = Graph(join(block.steps for block in run), tuple(x.shape), 0, (0, x.shape[2]))
        request = Request((graph,), self._backend, self.slabs, self._reserved, last)
        plan, store = self._plan(request)
        return self._compute(run, graph, plan.sweeps[0], request.axis, store, last, progress, x)

    def _compute(
        self,
        run: list[Block],
        graph: Graph,
        sweeps: Sequence[Sweep],
        axis: int,
        store: Store,
        last: bool,
        progress: Progress,
        x: Tensor,
    ) -> Tensor:
        worker = Worker(graph, self._backend, self.ranks, self.slabs)
        if x.shape != (expected := worker.shape(0, worker.share(0))):
            raise refusal(
                f"A hook has changed the input of {run[0].name} from the shape {expected} to {tuple(x.shape)}"
            )
        weights = [own for block in run for own in block.weights()]
        if modes.needs_grad(x, (tensor for own in weights for tensor in own or () if tensor is not None)):
            checkpoints = self.checkpoints and not run[0].observed  # Otherwise the block's call is recomputed.
            return run_with_gradients(worker, run, weights, x, checkpoints=checkpoints, last=last)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # The back end has autocast's type.
            return Inference(worker, weights, axis, store, last).run(sweeps, x, progress)

    def _request(self, blocks: list[Block]) -> Request:
        chains = [join(block.steps for block in run) for run in _runs(blocks)]
        stride = 2 ** sum(step.kind is ConvKind.DOWN for steps in chains for step in steps)
        edges = shard_edges(self.shape[self.dim + 2], 1 if self.ranks is None else self.ranks.group.size(), stride)
        graphs = [Graph(chains[0], self.shape, self.dim, edges)]
        for steps in chains[1:]:
            graphs.append(graphs[-1].following(steps))
        return Request(tuple(graphs), self._backend, self.slabs, self._reserved)

    def _plan(self, request: Request) -> tuple[Plan, Store]:
        plan = plan_pass(request, self.budget)
        if self._group is not None:
            sweeps = [(sweep.computed, sweep.sources) for graph in plan.sweeps for sweep in graph] if plan else []
            digest = hash((*sweeps, plan is not None and plan.offloaded > 0))
            check_settings(
                {"the plan, which depends on the back end and its threads": digest}, self._group, self.device
            )
        if plan is None:
            assert self.budget is not None
            raise too_small(self.budget, self.shape, smallest_budget(request))
        store = Store(plan.offloaded, self.device, request.axis, self.scratch_dir)
        if plan.offloaded:
            with failing_together(self._group, self.device):  # The ranks may share a disk, or may not.
                store.check_space(request.graphs[0].num_ranks)
        if self.print_info:
            logger.info(f"{type(self.network.module).__name__} on {self.shape}, with {self._backend.name}: {plan}")
        return plan, store

    @property
    def _group(self) -> ProcessGroup | None:
        return None if self.ranks is None else self.ranks.group

    @cached_property
    def _backend(self) -> Backend:
        return choose_backend(self.dtype, self.device, len(self.shape) - 2).backend

    @property
    def _prefers_modules(self) -> bool:
        if self.device.type == "meta":
            return True
        if self.slabs > 1 or self.device.type == "cuda":
            return False
        if self.device.type != "cpu":
            return self._latent_voxels * self.network.largest < _OTHER_PLAIN_ELEMENTS
        # A compiled graph that chose by size would be compiled again for other sizes.
        return not torch.compiler.is_compiling() and self._latent_voxels * self.network.largest < _CPU_PLAIN_ELEMENTS

    @property
    def _latent_voxels(self) -> int:
        return self.shape[0] * math.prod([ceil_div(length, self.network.stride) for length in self.shape[2:]])

    @property
    def _reserved(self) -> int:
        return _LATENT_COPIES * self._latent_voxels * self.network.latent_channels * max(self.dtype.itemsize, 4)


def _is_changed(block: Block) -> bool:
    return block.edit is not None or block.hook is not None


def _runs(blocks: list[Block]) -> list[list[Block]]:
    """Join the neighbouring blocks that are fused and that nobody observes. Every other block is a run of its own."""
    runs: list[list[Block]] = []
    for block in blocks:
        if runs and all(each.steps and not each.observed for each in (block, runs[-1][0])):
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs
