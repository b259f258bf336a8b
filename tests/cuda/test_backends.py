"""The two GPU back ends against float64, and the choice between them."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from torch import nn

from monai_ext.execution import single_block
from monai_ext.execution.running import boxes, tape
from monai_ext.networks.acceleration import accelerate, constant_weights
from monai_ext.ops.cuda import choice
from monai_ext.ops.cuda.eager import EagerBackend
from monai_ext.ops.geometry import SAME
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import Norm, finish_norm_backward, merge_moments
from monai_ext.ops.select import Choice, choose_backend
from monai_ext.ops.stage import Stage, Weights
from tests.ops.contract import STAGES, check_stage, stage_id
from tests.reference import assert_equal

CPU = torch.device("cpu")
TYPES = [(torch.float32, 2e-5), (torch.float16, 4e-3), (torch.bfloat16, 4e-2)]
MORE_CHANNELS_THAN_A_TILE = Stage(SAME, 80, 96, 8, 1e-6, silu=True)


@pytest.fixture(
    params=[pytest.param("interpreter", marks=pytest.mark.stand_ins), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def triton_backend(request):
    """Makes the back end with Triton's kernels, for a type."""
    pytest.importorskip("triton")
    from monai_ext.ops.cuda.fused import TritonBackend

    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("no real GPU")
    device = CPU if request.param == "interpreter" else request.getfixturevalue("cuda")
    return lambda dtype: TritonBackend(dtype, device)


@pytest.mark.parametrize("size", [(9, 5, 6), (2, 3, 9), (9, 2), (11,)])
@pytest.mark.parametrize("stage", STAGES, ids=stage_id)
def test_eager_contract_in_float64(stage, size):
    check_stage(EagerBackend(torch.float64, CPU), stage, size, 1e-12, outer=len(size) - 1)


@pytest.mark.parametrize("stage", STAGES, ids=stage_id)
def test_eager_contract_in_one_box(stage):
    check_stage(EagerBackend(torch.float64, CPU), stage, (6, 4, 2) if stage.conv.halves else (5, 2, 3), 1e-12, count=1)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("stage", STAGES, ids=stage_id)
def test_eager_contract_on_a_gpu(stage, dtype, tolerance, cuda):
    check_stage(EagerBackend(dtype, cuda), stage, (9, 3, 4), tolerance)


@pytest.mark.parametrize(("spread", "size"), [(300, 100), (0.01, 1e-5)])
def test_eager_gradients_keep_their_range_in_float16(spread, size):
    x, grad = (torch.randn(2, 1, 4, 8, 8, 8) * torch.tensor([spread, size]).view(2, 1, 1, 1, 1, 1)).half()
    backend, stage = EagerBackend(torch.float16, CPU), Stage(SAME, 4, 4, 4, 1e-9)
    norm = backend.norm(stage, Weights(x, x, torch.ones(4), torch.zeros(4)), backend.moments(x))
    expected = ((x.double() - x.double().mean((2, 3, 4), keepdim=True)) * grad).sum((2, 3, 4))
    assert_equal(backend.norm_sums_(x, grad, norm)[1], expected, 1e-2)


@pytest.mark.parametrize("stage", [*STAGES, MORE_CHANNELS_THAN_A_TILE], ids=stage_id)
def test_triton_contract(stage, triton_backend):
    size, batch = ((2, 3, 2), 1) if stage.conv.doubles else ((3, 6, 4), 2)  # The interpreter is slow.
    check_stage(triton_backend(torch.float32), stage, size, 2e-5, batch=batch, outer=1)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES[1:])
@pytest.mark.parametrize("stage", [STAGES[0], STAGES[1], STAGES[7]], ids=stage_id)
def test_triton_contract_in_sixteen_bits(stage, dtype, tolerance, triton_backend):
    check_stage(triton_backend(dtype), stage, (3, 2, 5), tolerance, batch=1, count=1)


@pytest.mark.parametrize("channels", [16, 3])
def test_triton_stays_accurate_when_the_mean_is_1000_deviations(channels, triton_backend):
    backend, values = triton_backend(torch.float32), 1000 + torch.randn(1, channels, 11, 13, 9)
    x = empty(values.shape, torch.float32, backend.device).copy_(values)
    count, mean, squares = merge_moments(backend.moments(x), 3)[..., 0].cpu()
    variance, expected = torch.var_mean(values.double().flatten(2), 2, correction=0)
    assert (mean - expected).abs().max() < 2e-4
    assert_equal(squares / count, variance)
    stage = Stage(SAME, channels, 2, 1, 1e-6, silu=True)
    check_stage(backend, stage, (3, 6, 4), 2e-4, batch=1, count=1, mean=1000)


def test_triton_sums_the_norms_terms_over_many_parts_and_wide_groups(triton_backend):
    from monai_ext.ops.cuda import operators

    device = triton_backend(torch.float32).device
    sums, factors = torch.randn(2, 3, 18, 300, device=device), torch.randn(4, 3, 18, device=device)
    factors[1] = factors[1, :, :2].repeat_interleave(9, 1)  # A group has one deviation.
    outs = [torch.empty(shape, device=device) for shape in (18, 18, (3, 18), (3, 18))]
    operators.norm_terms(sums, factors, 2, 77, *outs)
    assert_equal(outs, finish_norm_backward(Norm(factors.double(), True), 2, 77, sums.double().sum(3)))


@pytest.mark.parametrize("changes", [{"up": True}, {"down": True, "out_channels": 4}, {"out_channels": 16}], ids=str)
def test_a_tape_follows_its_inputs_and_weights(changes, triton_backend, engine_at_any_size, monkeypatch):
    backend = triton_backend(torch.float32)
    monkeypatch.setattr(single_block, "choose_backend", lambda *_: Choice(backend, ""))
    theirs = DiffusionUNetResnetBlock(3, 4, 5, norm_num_groups=2, **changes).to(backend.device)
    theirs.norm2.bias = theirs.norm2.weight  # At first, one tensor is in two places.
    ours = accelerate(copy.deepcopy(theirs))
    boxes.runner_for.cache_clear()
    with mock.patch.object(tape._Tape, "_play", autospec=True, side_effect=tape._Tape._play) as play:
        for turn in range(2):
            inputs = [torch.randn(shape, device=backend.device).requires_grad_() for shape in ((2, 4, 2, 2, 2), (2, 5))]
            results = []
            for block in (ours, theirs):
                torch.manual_seed(turn)
                for layer in (block.conv1.conv, block.conv2.conv, block.norm1, block.norm2) if turn else ():
                    layer.bias = nn.Parameter(torch.randn(len(layer.bias) + 1, device=backend.device)[1:])
                for weight in block.parameters():
                    nn.init.normal_(weight)
                out = block(*inputs)
                grads = torch.autograd.grad(out.sin().sum(), [*inputs, *block.parameters()])
                with torch.no_grad(), constant_weights() if turn else nullcontext():
                    results.append([out, block(*inputs), torch.cat([grad.flatten() for grad in grads])])
            assert_equal(*results)
            assert play.call_count == 3 * turn


def test_triton_indexes_with_64_bits(triton_backend):
    """Two planes that lie 2³¹ elements apart. On a CPU, the memory between them is never touched."""
    backend = triton_backend(torch.float16)
    room = torch.empty(2**31 + 64, dtype=torch.float16, device=backend.device)
    x = room.as_strided((1, 16, 2, 2, 2), (0, 1, 2**31, 32, 16)).copy_(torch.randn(1, 16, 2, 2, 2))
    expected = x.cpu().double()
    assert torch.equal(backend.activate(x, ((0, 0),) * 3, None), x)
    backend.finish(backend.empty(x.shape).fill_(1), torch.ones(16, device=backend.device), x, x, False)
    assert_equal(x, expected + 2, 1e-3)


@pytest.fixture
def fresh_choice(cuda, monkeypatch):
    """Triton is allowed, and hasn't been checked yet."""
    pytest.importorskip("triton")
    monkeypatch.delenv("MONAI_EXT_KERNELS", raising=False)
    choice.find_failure.cache_clear()
    yield
    choice.find_failure.cache_clear()


@pytest.mark.filterwarnings("error:Triton")
def test_kernels_that_pass_their_check_are_used(fresh_choice, cuda, monkeypatch):
    state = torch.get_rng_state()
    assert "Triton" in choose_backend(torch.float16, cuda, 3).backend.name
    assert torch.equal(state, torch.get_rng_state())
    assert type(choose_backend(torch.float64, cuda, 3).backend) is EagerBackend
    monkeypatch.setenv("MONAI_EXT_KERNELS", "0")
    assert type(choose_backend(torch.float16, cuda, 3).backend) is EagerBackend


@pytest.mark.parametrize("fault", ["build", "wrong", "idle"])
@pytest.mark.parametrize(
    "operator", ["norm_factors", "activate", "upsample_backward", "measure", "norm_terms", "norm_backward"]
)
def test_a_kernel_that_fails_is_reported_once_and_not_used(operator, fault, fresh_choice, cuda, monkeypatch, recwarn):
    from monai_ext.ops.cuda import check, operators

    working = getattr(operators, operator)

    def broken(*arguments):
        if fault == "build":
            raise RuntimeError("no C compiler")
        out = arguments[1 if operator == "norm_backward" else -1]
        if fault == "wrong":
            working(*arguments)
        out.mul_(1.02 if fault == "wrong" else torch.nan)

    monkeypatch.setattr(operators, operator, broken)
    monkeypatch.setattr(check, "CHANNELS", (4,))
    for _ in range(2):
        backend, reason = choose_backend(torch.float16, cuda, 3)
        assert type(backend) is EagerBackend and ("no C compiler" if fault == "build" else "wrong results") in reason
    assert len([warning for warning in recwarn if "PyTorch's operators are used" in str(warning.message)]) == 1
