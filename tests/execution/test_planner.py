"""The planner's choices, and that every plan it can make gives the same numbers."""

import random
from itertools import pairwise
from unittest import mock

import pytest
import torch

from monai_ext.execution import passes
from monai_ext.execution.graph import Node
from monai_ext.execution.planning import planner
from monai_ext.execution.planning.costs import Costs
from monai_ext.execution.planning.slab_loop import Place
from monai_ext.execution.progress import Progress, report_progress
from monai_ext.execution.running.boxes import runner_for
from monai_ext.execution.running.inference import Inference, Schedule
from monai_ext.execution.running.offload import Store
from monai_ext.ops.cpu.pytorch import TorchBackend
from monai_ext.ops.geometry import SAME
from monai_ext.ops.stage import Stage, Weights, reference
from monai_ext.parallel.ranks import shard_edges
from tests.plans import random_plans
from tests.reference import ATTENTION, IMAGE, MASK, SMALL, assert_equal, build, exact_twin, infer, volume


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def request_of(part, shape):
    run = part.make_pass(shape)
    return run.request(run.graphs(run.network.find_blocks()))


@pytest.mark.parametrize(
    ("length", "ranks", "edges"),
    [(32, 2, (0, 16, 32)), (31, 3, (0, 12, 20, 31)), (11, 4, (0, 4, 11, 11, 11)), (4, 2, (0, 4, 4))],
)
def test_shares_start_on_the_stride(length, ranks, edges):
    assert shard_edges(length, ranks, 4) == edges


@pytest.mark.parametrize(
    "seed", [n if n in (1, 2, 3, 5, 7) else pytest.param(n, marks=pytest.mark.slow) for n in range(30)]
)
def test_any_plan_is_exact_in_float64(seed):
    draw = random.Random(seed)
    dims, levels = draw.choice([1, 2, 3, 3]), draw.randint(1, 4)
    config = {
        "spatial_dims": dims,
        "in_channels": draw.randint(1, 2),
        "out_channels": draw.randint(1, 3),
        "num_res_blocks": [draw.randint(1, 2) for _ in range(levels)],
        "num_channels": [draw.choice([4, 8]) for _ in range(levels)],
        "attention_levels": [level > 1 and draw.random() < 0.4 for level in range(levels)],
        "norm_num_groups": 2,
        "include_fc": draw.random() < 0.5,
        "use_convtranspose": draw.random() < 0.4,
    }
    axis, stride = draw.randrange(dims), 2 ** (levels - 1)
    lengths = [draw.randint(30, 70) if dim == axis else draw.randint(stride, 11) for dim in range(dims)]
    network, x = (
        build(config, seed, max_memory="1GB").double(),
        volume(draw.randint(1, 2), config["in_channels"], *lengths),
    )
    if seed % 2:
        for part in (network.encoder, network.decoder):
            draw.choice(part.blocks[1:-2]).register_forward_hook(lambda *_: None)
    with random_plans(seed):
        assert_equal(infer(network, x), infer(exact_twin(network), x), 1e-10)


@pytest.mark.parametrize("config", [IMAGE, MASK, {**IMAGE, "with_decoder_nonlocal_attn": True}])
def test_more_memory_is_never_slower_and_offloading_comes_last(config):
    request = request_of(build(config).decoder, (1, 4, 40, 24, 20))
    low, high = planner.smallest_budget(request), planner.plan_pass(request).peak
    budgets = [round(low * (high / low) ** (step / 5)) for step in range(7)]
    plans = [planner.plan_pass(request, budget) for budget in budgets]
    assert all(plan.peak <= budget for plan, budget in zip(plans, budgets, strict=True))
    assert all(a.seconds >= b.seconds and bool(a.offloaded) >= bool(b.offloaded) for a, b in pairwise(plans))
    assert plans[0].offloaded and not plans[-3].offloaded and plans[-3].seconds > plans[-1].seconds
    assert planner.plan_pass(request, low - 1) is None


@pytest.mark.parametrize("dim_split", [0, 1, 2])
def test_loops_walk_along_the_longest_axis(dim_split):
    assert request_of(build(dim_split=dim_split).encoder, (1, 1, 32, 90, 40)).axis == 1


@pytest.mark.parametrize("budget", [None, "smallest"])
def test_a_residual_may_span_any_number_of_stages(budget):
    stage = Stage(SAME, 4, 4, 2, 1e-6, silu=True)
    nodes = (*(Node(stage, source) for source in range(6)), Node(stage, 6, residual=1))
    weights = [Weights(0.2 * torch.randn(4, 4, 3, 3).double(), *torch.randn(3, 4).double()) for _ in nodes]
    values = [volume(1, 4, 40, 9).double()]
    for node, own in zip(nodes, weights, strict=True):
        values.append(reference(stage, values[node.input], own, node.residual and values[node.residual]))
    runner = runner_for(nodes, values[0].shape, TorchBackend(torch.float64, torch.device("cpu")), 1, True)
    request = planner.PlanRequest((runner.graph,), runner.backend)
    plan = planner.plan_pass(request, budget and planner.smallest_budget(request))
    schedule = Schedule(plan.loops[0], request.axis, Store(plan.offloaded, torch.device("cpu"), request.axis, None))
    assert_equal(Inference(runner, weights, schedule).run(values[0], Progress()), values[-1], 1e-10)


def test_a_shape_is_planned_once():
    network, x = build(max_memory="1GB"), volume(1, 1, 12, 9, 10)
    network.encode(x)
    with mock.patch.object(Costs, "options", side_effect=AssertionError):
        build(max_memory="1GB").encode(x)


def test_a_hooked_block_sees_its_whole_input_and_output():
    network, x, seen = build(), volume(1, 1, 128, 48, 48), []
    twin = exact_twin(network).float()
    for model in (network, twin):
        model.encoder.blocks[1].register_forward_hook(lambda _, inputs, out: seen.append([inputs[0], out]))
    network.max_memory = network.estimate_memory(x.shape, "encode").minimum
    assert network.estimate_memory(x.shape, "encode").scratch >= 2 * 16 * x.nbytes
    assert_equal(network.encode(x), twin.encode(x))
    assert_equal(*seen)  # Nothing has overwritten them since.


def test_attention_is_never_streamed():
    request = request_of(build(ATTENTION).decoder, (1, 4, 32, 16, 16))
    graph, (loops,) = request.graphs[0], planner.plan_pass(request, planner.smallest_budget(request)).loops
    attending = [loop for loop in loops if any(hasattr(graph.node(i).operation, "scale") for i in loop.computed)]
    assert [(len(loop.computed), loop.place) for loop in attending] == [(1, Place.DEVICE)] * 2


@pytest.mark.parametrize("recomputes", [False, True])
def test_progress_moves_evenly_without_hooks(recomputes):
    network, z, reports = build(SMALL, num_splits=8), volume(1, 4, 32, 6, 6), []
    plan = planner.plan_pass

    def frugal(request, budget):
        return planner.PlanSearch(request, plan(request).peak - 1).run() if recomputes else plan(request)

    def note(done, total):
        assert not any(block._forward_hooks for block in network.modules())
        reports.append(done / total)

    with mock.patch.object(passes, "plan_pass", frugal), report_progress(note):
        network.decode(z)
    steps = [b - a for a, b in pairwise([0, *reports])]
    assert reports[-1] == 1 and min(steps) >= 0 and max(steps) < 0.1
