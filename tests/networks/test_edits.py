"""A hooked or edited network computes what MONAI's computes after the same edit, or is refused by name."""

import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune

from monai_ext.execution.running.inference import Inference
from tests.reference import (
    ATTENTION,
    assert_equal,
    assert_same_pass,
    build,
    differentiate,
    error,
    exact_twin,
    infer,
    monai_twin,
    volume,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*runs whole")
X = volume(1, 1, 12, 8, 8)
# Two slabs send even this small input through the engine. The encoder's blocks are: 0 convolution, 1 residual, 2 down,
# 3 residual, 4 down, 5 residual with a shortcut, 6 attention, and so on.
CONFIG = {**ATTENTION, "num_channels": (8, 8, 16), "with_decoder_nonlocal_attn": False, "num_splits": 2}


class Rectified(nn.Sequential):
    def forward(self, x):
        return super().forward(x).relu()


def wrap(layer, method="forward"):
    """As LoRA, accelerate and profilers do."""
    original = getattr(layer, method)
    setattr(layer, method, lambda *arguments: original(*arguments).abs())


def bare(*arguments, **keywords):
    torch.manual_seed(5)
    return nn.Conv3d(*arguments, **keywords)


def without_weights(norm):
    norm.affine, norm.weight, norm.bias = False, None, None


def dilate(conv):
    conv.dilation = conv.padding = (2, 2, 2)


def narrow(conv):
    conv.weight = nn.Parameter(conv.weight[..., 1:2, 1:2, 1:2].clone())
    conv.padding = (0, 0, 0)


def invert_norm(block, inputs):
    block.norm1.weight.data.fill_(-1)


# Each with the name under which it is refused when the volume can't be held whole.
EDITS = {
    "adapter": (lambda b: setattr(b[1].conv1.conv, "conv", Rectified(b[1].conv1.conv.conv)), "1.conv1.conv.conv"),
    "no norm": (lambda b: setattr(b[1], "norm2", nn.Identity()), "1.norm2"),
    "dilation": (lambda b: dilate(b[1].conv1.conv.conv), "1.conv1.conv.conv"),
    "smaller weight": (lambda b: narrow(b[1].conv1.conv.conv), "1.conv1.conv.conv"),
    "pruning": (lambda b: prune.l1_unstructured(b[1].conv2.conv.conv, "weight", 0.7), "1.conv2.conv.conv"),
    "convolution's forward": (lambda b: wrap(b[1].conv1.conv.conv), "1.conv1.conv.conv"),
    "_conv_forward": (lambda b: wrap(b[1].conv1.conv.conv, "_conv_forward"), "1.conv1.conv.conv"),
    "wrapper's forward": (lambda b: wrap(b[2].conv), "2.conv"),
    "norm's forward": (lambda b: wrap(b[3].norm1), "3.norm1"),
    "last norm's forward": (lambda b: wrap(b[-2]), "10"),
    "added module": (lambda b: b[1].conv2.conv.add_module("act", nn.ReLU()), "1.conv2.conv"),
    "module added to the first block": (lambda b: b[0].conv.add_module("act", nn.Tanh()), "0.conv"),
    "norm without weights": (lambda b: without_weights(b[1].norm1), "1.norm1"),
    "last norm without weights": (lambda b: without_weights(b[-2]), "10"),
    "norm that ignores its weights": (lambda b: setattr(b[1].norm1, "affine", False), "1.norm1"),
    "unknown block": (lambda b: b.__setitem__(1, nn.AvgPool3d(3, stride=1, padding=1)), "1"),
    "appended block": (lambda b: b.append(nn.ReLU()), "10"),
    "attention's linear": (lambda b: wrap(b[6].attn.to_v), "6.attn.to_v"),
    "attention's dropout": (lambda b: setattr(b[6].attn.drop_output, "p", 1.0), "6.attn"),
    "block's own forward": (lambda b: setattr(b[1], "forward", lambda x: x.abs()), "1"),
}
LAYER_HOOKS = {
    "hook": lambda b: b[1].norm2.register_forward_hook(lambda module, inputs, out: -out),
    "pre-hook": lambda b: b[1].conv1.conv.conv.register_forward_pre_hook(lambda module, inputs: inputs[0].relu()),
}
SERVED = {
    "block hook": lambda b: b[1].register_forward_hook(lambda module, inputs, out: out.abs()),
    "block hook in place": lambda b: b[2].register_forward_hook(lambda module, inputs, out: out.mul_(-2).add_(1)),
    "first convolution's hook": lambda b: b[0].register_forward_hook(lambda module, inputs, out: out.abs()),
    "pre-hook on the weights": lambda b: b[1].register_forward_pre_hook(invert_norm),
    "bare block": lambda b: b.__setitem__(1, bare(8, 8, 3, padding=1)),
    "bare shortcut": lambda b: setattr(b[5], "nin_shortcut", bare(8, 16, 1)),
    "bare downsampling": lambda b: setattr(b[2], "conv", bare(8, 8, 3, stride=2)),
    "wrapped block": lambda b: wrap(b[3]),
    "parametrisation": lambda b: parametrizations.weight_norm(
        b[1].conv2.conv.conv
    ).parametrizations.weight.original0.data.neg_(),
}


def edited(edit, **settings):
    network = build(CONFIG, **settings)
    twin = monai_twin(network)
    for model in (network, twin):
        edit(model.encoder.blocks)
    return network, twin


@pytest.mark.parametrize("name", [*EDITS, *LAYER_HOOKS, *SERVED])
def test_an_edit_has_the_effect_that_it_has_in_monai(name):
    network, twin = edited(EDITS[name][0] if name in EDITS else {**LAYER_HOOKS, **SERVED}[name])
    expected = differentiate(twin, X)
    assert_same_pass(differentiate(network, X), expected)
    with torch.no_grad():
        assert_equal(network.encode(X), expected[0][:2])
        assert error(build(CONFIG).encode(X)[0], expected[0][0]) > 1e-2


@pytest.mark.parametrize("name", EDITS)
def test_within_a_budget_an_edit_is_refused_by_name(name):
    network, _ = edited(EDITS[name][0], max_memory="1GB")
    with torch.no_grad(), pytest.raises(ValueError, match=rf"^blocks\.{EDITS[name][1]} has .* max_memory"):
        network.reconstruct(X)


@pytest.mark.parametrize("name", LAYER_HOOKS)
def test_within_a_budget_a_hook_on_a_layer_warns(name):
    network, _ = edited(LAYER_HOOKS[name], max_memory="1GB")
    with torch.no_grad(), pytest.warns(UserWarning, match=r"blocks\.1\..* fused away"):
        network.encode(X)


@pytest.mark.parametrize("name", SERVED)
def test_within_a_budget_blocks_can_be_hooked_and_wrapped(name):
    network, twin = edited(SERVED[name], max_memory="1GB")
    with torch.no_grad():
        assert_equal(network.encode(X), twin.encode(X))


def test_only_the_edited_block_leaves_the_engine():
    network, _ = edited(EDITS["adapter"][0])
    with torch.no_grad(), mock.patch.object(Inference, "run", autospec=True, side_effect=Inference.run) as run:
        network.encode(X)
    assert [len(call.args[0].graph.nodes) for call in run.call_args_list] == [1, 16]


def test_a_hook_that_changes_the_shape():
    def crop(blocks):
        blocks[1].register_forward_hook(lambda module, inputs, out: out[:, :, 4:])

    network, twin = edited(crop)
    with torch.no_grad():
        assert_equal(network.encode(X), twin.encode(X))
        network.max_memory = "1GB"
        with pytest.raises(ValueError, match=r"changed the input of blocks\.2"):
            network.encode(X)


def test_hooks_can_take_views():
    network, twin = edited(
        lambda b: b[1].register_forward_hook(lambda _, x, y: (x[0].view(-1) * y.view(-1)).view_as(y))
    )
    assert_same_pass(differentiate(network, X), differentiate(twin, X))


def edit_for_one_call(blocks):
    def start(block, inputs):
        wrap(block.conv1.conv.conv)

    blocks[1].register_forward_pre_hook(start)
    blocks[1].register_forward_hook(lambda block, *_: delattr(block.conv1.conv.conv, "forward"))


def keep_in_float32(blocks):
    """The usual cure for a block that overflows."""
    blocks[1].conv2.conv.conv.weight.data *= 1e6
    original = blocks[1].forward
    blocks[1].forward = torch.autocast("cpu", enabled=False)(lambda x: original(x.float()) / 1e6)


@pytest.mark.parametrize("edit", [edit_for_one_call, keep_in_float32])
def test_what_a_wrapper_changes_during_the_call(edit):
    network, twin = edited(edit)
    with torch.no_grad():
        expected = twin.encode(X)
        with torch.autocast("cpu", torch.float16):
            assert_equal(network.encode(X), expected, 1e-2)
            network.max_memory = "1GB"
            with pytest.raises(ValueError, match=r"^blocks\.1"):
                network.encode(X)


def test_a_patched_class(monkeypatch):
    network, twin = edited(lambda blocks: None)
    original = nn.Conv3d.forward
    monkeypatch.setattr(nn.Conv3d, "forward", lambda self, x: original(self, x).tanh())
    assert_equal(infer(network, X), infer(twin, X))


def test_a_global_hook():
    network, twin = edited(lambda blocks: None)
    with register_module_forward_hook(lambda layer, _, out: out.tanh() if isinstance(layer, nn.Conv3d) else None):
        assert_same_pass(differentiate(network, X), differentiate(twin, X))
        network.max_memory = "1GB"
        with torch.no_grad(), pytest.raises(ValueError, match="register_module_forward_hook"):
            network.encode(X)


def test_backward_hooks_on_blocks():
    network, twin = edited(lambda b: b[1].register_full_backward_hook(lambda module, grads, _: (-grads[0],)))
    assert_same_pass(differentiate(network, X), differentiate(twin, X))


def test_a_parametrisation_with_state_is_evaluated_once_in_a_pass():
    def normalise(blocks):
        torch.manual_seed(0)
        parametrizations.spectral_norm(blocks[0].conv.conv, n_power_iterations=1)
        blocks[0].conv.conv.parametrizations.weight[0]._v.normal_()

    network, twin = edited(normalise)
    assert_equal(network.encode(X), twin.encode(X), 1e-5)


def test_forward_mode_differentiation():
    network, tangents = build(CONFIG), []
    for model in (network, exact_twin(network).float()):
        with forward_ad.dual_level():
            tangents.append(forward_ad.unpack_dual(model.reconstruct(forward_ad.make_dual(X, X.flip(2)))).tangent)
    assert_equal(*tangents)
    network.max_memory = "1GB"
    with forward_ad.dual_level(), pytest.raises(ValueError, match="Forward-mode"):
        network.encode(forward_ad.make_dual(X, X.flip(2)))


def test_batched_gradients():
    network, grads = build(num_splits=2), []
    for model in (network, monai_twin(network)):
        x = X.clone().requires_grad_()
        mu = model.encode(x)[0]
        wanted = [x, *model.encoder.blocks[1].parameters()]
        grads.append(torch.autograd.grad(mu, wanted, volume(3, *mu.shape), is_grads_batched=True))
    assert_equal(*(torch.cat([grad.flatten() for grad in each]) for each in grads), tolerance=1e-3)


def test_two_threads_share_a_hooked_block():
    network, twin = edited(SERVED["block hook"], max_memory="1GB")
    inputs, results, inside = [X, volume(1, 1, 8, 12, 8, seed=1)], {}, threading.Barrier(2, timeout=60)

    def meet(block, inputs):
        inside.wait()

    network.encoder.blocks[1].register_forward_pre_hook(meet)
    encode = torch.no_grad()(lambda index: results.update({index: network.encode(inputs[index])[0]}))
    threads = [threading.Thread(target=encode, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_equal([results[0], results[1]], [twin.encode(x)[0] for x in inputs])
