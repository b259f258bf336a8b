"""The native back end's results, with each instruction set that this machine has."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from monai_ext.networks.lowering.table import NEAREST_UP, STRIDED
from monai_ext.ops.cpu.native import library
from monai_ext.ops.cpu.native.backend import NativeBackend
from monai_ext.ops.cpu.native.build import INSTRUCTION_SETS
from monai_ext.ops.geometry import DOWN, POINT, SAME, UP, footprint_of
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import Norm
from monai_ext.ops.stage import Stage, Weights, reference
from tests.ops.contract import STAGES, check_stage, stage_id
from tests.reference import assert_equal, winograd_everywhere

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request):
    """Makes back ends for one instruction set."""
    if problem := library.problem(request.param):
        pytest.skip(problem)
    return lambda dtype=torch.float32, threads=2: NativeBackend(dtype, CPU, request.param, threads)


def stored(values, dtype=torch.float32):
    return empty(values.shape, dtype, CPU).copy_(values)


def run(backend, stage, x, weight, norm=None, out_dtype=None):
    """A stage without a bias on a whole volume, and the moments of its result."""
    out = empty(stage.output_shape(x.shape), out_dtype or backend.dtype, CPU)
    kernel = backend.kernel(stage, weight, torch.zeros(len(weight)), out.shape)
    _, borders = footprint_of(stage.conv, tuple(map(range, out.shape[2:])), x.shape[2:])
    return out, kernel.forward(x, borders, norm, None, out, True)


def unit_norm(stage):
    """A norm that changes nothing."""
    return Norm(torch.tensor([0.0, 1, 1, 0]).view(4, 1, 1).repeat(1, 1, stage.in_channels), stage.silu)


@pytest.mark.parametrize("winograd", ["prepared", "few tiles", None])
@pytest.mark.parametrize("stage", STAGES, ids=stage_id)
def test_contract(native, stage, winograd):
    with winograd_everywhere(winograd == "few tiles") if winograd else nullcontext():
        check_stage(native(), stage, (9, 6, 5) if winograd else (5, 2, 3), 2e-5, outer=None if winograd else 2)


@pytest.mark.parametrize("seed", range(30))
def test_sweep_over_shapes_channels_groups_and_halos(native, seed):
    draw = random.Random(seed)
    kind = draw.choice([SAME] * 3 + [UP, DOWN, POINT, NEAREST_UP, STRIDED])
    inputs, outputs = (draw.choice([1, 2, 3, 7, 12, 16, 20, 33, 48, 64, 70]) for _ in range(2))
    stage = Stage(kind, inputs, outputs)
    if kind not in (UP, DOWN) and draw.random() < 0.7:
        groups = draw.choice([count for count in range(1, inputs + 1) if inputs % count == 0])
        stage = stage._replace(groups=groups, eps=1e-6, silu=draw.random() < 0.7)
    size = [draw.randint(2 if kind is DOWN else 1, 5 if kind.upsamples else 10) for _ in range(2)]
    size.insert(draw.randrange(3), draw.randint(4, 11))
    dtype = draw.choice([torch.float32, *library.DTYPES])
    options = {"batch": draw.randint(1, 2), "count": draw.randint(1, 2), "outer": draw.choice([None, 0, 1, 2])}
    with winograd_everywhere(seed % 3 == 2) if seed % 3 else nullcontext():
        check_stage(native(dtype, draw.randint(1, 5)), stage, size, TOLERANCES[dtype], seed=seed, **options)


@pytest.mark.parametrize(
    ("stage", "size", "threads"),
    [
        (
            Stage(SAME, 8, 8, 2, 1e-6, silu=True),
            (22, 19, 37),
            3,
        ),  # Uneven blocks, and several for each thread.
        (Stage(SAME, 130, 140, 2, 1e-6, silu=True), (3, 4, 5), 8),  # The threads share out the channels.
        (Stage(DOWN, 130, 140), (4, 5, 6), 3),
        (Stage(POINT, 40, 8, 4, 1e-6), (17, 21, 23), 2),  # The norm's passes have several parts.
    ],
)
@pytest.mark.parametrize("few_tiles", [False, True])
def test_work_that_threads_share(native, stage, size, threads, few_tiles):
    with winograd_everywhere(few_tiles):
        check_stage(native(threads=threads), stage, size, 2e-5, batch=1, count=1)


def test_the_gradient_of_upsampling_in_several_slabs(native, monkeypatch):
    monkeypatch.setattr("monai_ext.ops.cpu.native.backend.FINE_ELEMENTS", 1)
    for size in ((9, 3, 2), (2, 9, 3), (3, 2, 9)):
        check_stage(native(), Stage(UP, 5, 4), size, 2e-5)


def test_moments_of_values_far_from_zero(native):
    x = stored(1000 + torch.randn(2, 19, 30, 31, 32, generator=torch.Generator().manual_seed(0)))
    count, mean, squares = native().moments(x)[..., 0]
    values = x.double().flatten(2)
    assert (count == values.shape[2]).all()
    assert (mean - values.mean(2)).abs().max() < 1e-3
    assert_equal(squares / count, values.var(2, correction=0), 1e-4)


@pytest.mark.parametrize("channels", [1, 16, 64])
def test_silu_over_its_whole_range(native, channels):
    values = torch.cat([torch.linspace(-20, 20, 6392), torch.tensor([-1e30, -1e4, -200, -88, 88, 200, 1e4, 1e30])])
    x, stage = stored(values.view(1, channels, 1, 1, -1)), Stage(POINT, channels, channels, 1, 0.0, True)
    out, _ = run(native(), stage, x, torch.eye(channels).view(channels, channels, 1, 1, 1), unit_norm(stage))
    torch.testing.assert_close(out.double(), F.silu(x.double()), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_are_read_and_rounded_as_pytorch_does_it(native, dtype, channels):
    def copy(values, to):
        x = stored(values.view(1, 1, 1, 1, -1).expand(-1, channels, -1, -1, -1), values.dtype)
        weight = torch.full((channels, channels, 1, 1, 1), 1.0 / channels) if to == torch.float32 else None
        if weight is None:
            x, weight = x[:, :1], torch.ones(channels, 1, 1, 1, 1)
        out, _ = run(native(), Stage(POINT, x.shape[1], channels), x, weight, out_dtype=to)
        torch.testing.assert_close(out[0, -1, 0, 0], values.to(to), rtol=0, atol=1e-37, equal_nan=True)

    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    copy(every, torch.float32)
    halfway = ((every[:-1].double() + every[1:].double()) / 2).float()
    beyond = torch.tensor([65519.0, 65520.0, 1e5, -3.4e38])
    copy(torch.cat([every.float(), halfway, halfway * (1 + 1e-6), halfway * (1 - 1e-6), beyond]), dtype)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", library.DTYPES)
def test_what_is_not_finite_comes_out_so(native, dtype, value):
    x, stage = stored(torch.randn(1, 16, 12, 12, 12), dtype), Stage(SAME, 16, 16, 1, 0.0, True)
    x[0, 3, 5, 6, 7] = value
    out, moments = run(native(dtype), stage, x, torch.randn(16, 16, 3, 3, 3), unit_norm(stage))
    assert not out[..., 4:7, 5:8, 6:9].isfinite().any()
    assert moments[2].isnan().all()
    assert native(dtype).moments(x)[2, 0, :, 0].isnan().tolist() == [channel == 3 for channel in range(16)]


@pytest.mark.parametrize("kind", [SAME, DOWN])
def test_offsets_beyond_32_bits(native, kind):
    step = 2**29 + 16  # Only the pages that are written take up memory.
    x = torch.empty_strided((1, 16, 6, 4, 4), (0, 1, step, 64, 16), dtype=torch.float16).normal_()
    stage, weights = Stage(kind, 16, 16), Weights(torch.randn(16, 16, 3, 3, 3), torch.zeros(16))
    with winograd_everywhere():
        out, _ = run(native(), stage, x, weights.weight)
    assert_equal(out, reference(stage, x.double(), weights), 2e-5)


@pytest.mark.parametrize("length", [4, 10])
def test_weights_of_any_layout_and_type(native, length):
    x, stage = stored(torch.randn(1, 6, 8, length, length)), Stage(SAME, 6, 5)
    weight = torch.randn(5, 6, 3, 3, 3).bfloat16().float()
    others = weight.bfloat16(), weight.double(), stored(weight), weight.mT.contiguous().mT
    assert all(torch.equal(run(native(), stage, x, other)[0], run(native(), stage, x, weight)[0]) for other in others)
