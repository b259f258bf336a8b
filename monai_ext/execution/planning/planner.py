"""The plan of an inference pass: which activations are kept, which are recomputed, and which are offloaded.

This is the one place that decides how a pass runs, and the memory estimate is read from the plan that runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from monai_ext.execution.graph import Attention, Graph
from monai_ext.execution.planning.costs import Costs
from monai_ext.execution.planning.slab_loop import Place, SlabLoop
from monai_ext.ops.backend import Backend

# On a GPU, `num_splits` asks for less memory, but thinner slabs alone save little. So a split pass recomputes, if that
# brings its peak down to this share for no more than this factor of time.
_SPLIT_PEAK, _SPLIT_TIME = 0.75, 1.3

Kept = tuple[tuple[int, Place], ...]
"""The kept activations that later loops will read, with their places."""


class PlanRequest(NamedTuple):
    """Everything that a plan depends on, but for the budget.

    Attributes:
        graphs: the pass, cut before and after each block that has hooks. A graph's input and output are kept whole.
        backend: what computes it.
        slabs: into how many slabs at least each rank cuts its shard.
        reserved: bytes that the caller holds meanwhile, and that count against a budget.
        last: whether the last graph's output leaves the network.
    """

    graphs: tuple[Graph, ...]
    backend: Backend
    slabs: int = 1
    reserved: int = 0
    last: bool = True

    @property
    def axis(self) -> int:
        """Slab loops walk along the longest axis, because its planes are the smallest."""
        lengths = self.graphs[0].largest_shards[0][2:]
        return lengths.index(max(lengths))


class Plan(NamedTuple):
    """The loops of each graph, with their estimated time, and the most bytes on the device and offloaded at once."""

    loops: tuple[tuple[SlabLoop, ...], ...]
    seconds: float = 0.0
    peak: int = 0
    offloaded: int = 0

    def __str__(self) -> str:
        loops = [loop for graph in self.loops for loop in graph]
        stages = sum(len(loop.computed) for loop in loops)
        return (
            f"{stages} stages in {len(loops)} slab loops, {self.peak:,} bytes at the peak, {self.offloaded:,} offloaded"
        )


@lru_cache(maxsize=256)
def plan_pass(request: PlanRequest, budget: int | None = None) -> Plan | None:
    """The fastest plan whose peak is within `budget`, or None. It offloads only if no plan fits without that."""
    plan = _plan_without_budget(request)
    if budget is None or plan.peak <= budget:
        return plan
    if budget < smallest_budget(request):
        return None
    return PlanSearch(request, budget).run() or PlanSearch(request, budget, offload=True).run()


@lru_cache(maxsize=256)
def smallest_budget(request: PlanRequest) -> int:
    """The least budget that is accepted. It takes one stage at a time, as recomputing needs room for several."""
    plan = PlanSearch(request, math.inf, recompute=False, offload=True, smallest=True).run()
    assert plan is not None
    return plan.peak


@lru_cache(maxsize=256)
def _plan_without_budget(request: PlanRequest) -> Plan:
    plan = PlanSearch(request, math.inf, recompute=False).run()
    assert plan is not None
    if request.slabs > 1 and request.backend.device.type != "cpu":
        smaller = PlanSearch(request, _SPLIT_PEAK * plan.peak).run()
        if smaller is not None and smaller.seconds <= _SPLIT_TIME * plan.seconds:
            return smaller
    return plan


@dataclass
class PlanSearch:
    """Dynamic programming over the activations in order.

    What a loop costs depends only on the kept activations that are still needed. So for each such set, only the best
    plan that leads to it has to be remembered.
    """

    request: PlanRequest
    budget: float
    recompute: bool = True
    offload: bool = False
    smallest: bool = False

    def run(self) -> Plan | None:
        request = self.request
        ends = {Place.DEVICE: Plan(())}
        for index, graph in enumerate(request.graphs):
            last = request.last and index == len(request.graphs) - 1
            costs = Costs(graph, request.backend, request.axis, request.slabs, index == 0, last)
            starts, ends = ends, {}
            for start, plan in starts.items():
                for place, longer in self._search(costs, start, plan._replace(loops=(*plan.loops, ()))):
                    self._remember(ends, place, longer)
        if Place.DEVICE not in ends:
            return None
        plan = ends[Place.DEVICE]
        if graph.num_ranks > 1:  # The whole output is gathered, and one more shard is on its way there.
            plan = plan._replace(peak=max(plan.peak, self._peak(costs.sizes[-1] * (graph.num_ranks + 2))))
        return plan if plan.peak <= self.budget else None

    def _search(self, costs: Costs, start: Place, plan: Plan) -> Iterator[tuple[Place, Plan]]:
        """The best way to extend `plan` through one graph, for each place of its output."""
        plans: dict[Kept, Plan] = {((0, start),): plan}
        for target in range(1, costs.graph.output + 1):
            before, plans = plans, {}
            for kept, plan in before.items():
                for place in self._places(costs, target):
                    extended = self._extend(costs, plan, dict(kept), target, place)
                    if extended is not None:
                        self._remember(plans, *extended)
        return ((kept[-1][1], plan) for kept, plan in plans.items())

    def _remember(self, best: dict, key: object, plan: Plan) -> None:
        rival = best.get(key)
        if rival is None or (plan.peak < rival.peak if self.smallest else plan.seconds < rival.seconds):
            best[key] = plan

    def _places(self, costs: Costs, target: int) -> list[Place | None]:
        """Where an activation may go. None means that it isn't kept."""
        graph = costs.graph
        if isinstance(graph.node(target).operation, Attention) or (costs.last and target == graph.output):
            return [Place.DEVICE]
        kept: list[Place | None] = [Place.DEVICE, Place.OFFLOADED] if self.offload else [Place.DEVICE]
        if target == graph.output:
            return kept
        if not self.offload and all(node.input != target for node in graph.nodes):
            return [None]  # A shortcut is read once, by the next stage. Keeping it would only raise the peak.
        return [*kept, None] if self.recompute else kept

    def _extend(
        self, costs: Costs, plan: Plan, kept: dict[int, Place], target: int, place: Place | None
    ) -> tuple[Kept, Plan] | None:
        """`plan` with the fastest loop for `target` that fits, and what is kept after it. None if none fits."""
        graph = costs.graph
        if place is None and target not in graph.measured:  # Nothing needs it yet.
            return tuple(kept.items()), plan
        computed, sources = graph.trace([target], kept)
        if isinstance(graph.node(target).operation, Attention) and len(computed) > 1:
            return None
        after = kept if place is None else {**kept, target: place}
        wanted = [i for i in range(target + 1) if graph.last_reader.get(i, math.inf) > target]
        needed = {0, *graph.trace(wanted, after)[1]}  # The caller holds the graph's input.
        if place is not None and self.recompute and any(0 < i < target - 2 and i not in wanted for i in needed):
            return None  # Keeping the inside of a block whose input is recomputed gains little, and slows the search.

        sizes = {i: 0 if costs.first and i == 0 else costs.sizes[i] for i in kept}
        resident = sum(size for i, size in sizes.items() if kept[i] is Place.DEVICE)
        if self._peak(resident) > self.budget:
            return None
        loop = SlabLoop(tuple(computed), tuple(sources), place, frees=tuple(i for i in kept if i not in needed))
        for option in costs.options(loop, kept, thinnest_only=self.smallest):
            peak = self._peak(resident + option.memory)
            if peak <= self.budget:
                offloaded = sum(sizes.values()) - resident
                offloaded += costs.sizes[target] * (place is Place.OFFLOADED and option.loop.overwrites is None)
                loops = (*plan.loops[:-1], (*plan.loops[-1], option.loop))
                seconds = plan.seconds + option.loop.seconds
                longer = Plan(loops, seconds, max(plan.peak, peak), max(plan.offloaded, offloaded))
                return tuple(item for item in after.items() if item[0] in needed), longer
        return None

    def _peak(self, counted: int) -> int:
        counted += self.request.reserved
        return counted + self.request.backend.allowance(counted)
