"""`torch.compile`, `torch.export` and tracing."""

import io

import pytest
import torch

from tests.reference import ATTENTION, SMALL, assert_equal, build, exact_twin, monai_twin, volume

TWO_LEVELS = {**SMALL, "num_res_blocks": 1, "num_channels": (8, 16), "attention_levels": (False, False)}
X, OTHER = volume(1, 1, 16, 20, 12), volume(1, 1, 36, 10, 26)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "grad"), [(TWO_LEVELS, False), (TWO_LEVELS, True), ({**ATTENTION, "num_splits": 2}, False)]
)
def test_compiles_into_one_graph_for_all_sizes(config, grad):
    network = build(config)
    encode, decode = (
        torch.compile(method, backend="aot_eager", fullgraph=True, dynamic=True)
        for method in (network.encode, network.decode)
    )
    with torch.set_grad_enabled(grad), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (volume(1, 1, 28, 20, 12), OTHER):
            mu, sigma = monai_twin(network).encode(x)
            assert_equal([*encode(x), decode(mu.detach())], [mu, sigma, monai_twin(network).decode(mu)])


def test_compiling_keeps_the_budget():
    network = build(TWO_LEVELS, max_memory=1)
    with torch.no_grad(), pytest.raises(ValueError, match="too small"):
        torch.compile(network.encode, backend="eager")(X)


@pytest.mark.parametrize("num_splits", [1, 2])
def test_export_needs_no_operator_of_ours(num_splits):
    network = build(TWO_LEVELS, num_splits=num_splits)
    program = torch.export.export(network, (X,))
    assert "monai_ext" not in program.graph_module.code
    assert_equal(program.module()(X)[1:], monai_twin(network).encode(X))


@pytest.mark.parametrize("settings", [{}, {"num_splits": 2, "use_checkpointing": True}])
def test_a_saved_trace_works_at_other_sizes(settings):
    network, file = build(TWO_LEVELS, **settings), io.BytesIO()
    torch.jit.save(torch.jit.trace_module(network, {"reconstruct": X}), file)
    file.seek(0)
    assert_equal(torch.jit.load(file).reconstruct(OTHER), monai_twin(network).reconstruct(OTHER))


@pytest.mark.parametrize("settings", [{"num_splits": 2}, {"max_memory": "1GB"}])
def test_transforms_of_functions(settings):
    network = build(TWO_LEVELS, **settings)
    ours, theirs = (
        torch.func.jvp(model.reconstruct, (X,), (X.flip(2),)) for model in (network, exact_twin(network).float())
    )
    assert_equal(ours, theirs)
    batch = torch.stack([X, X.flip(2)])
    with torch.no_grad():
        assert_equal(torch.func.vmap(network.reconstruct)(batch)[1], monai_twin(network).reconstruct(batch[1]))
