"""Accelerated diffusion networks give the numbers of MONAI's, whatever is done to them."""

import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest
import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.data import MetaTensor
from monai.networks.nets import AutoencoderKL, ControlNet, DiffusionModelUNet, UNet
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

from monai_ext import networks
from monai_ext.execution.graph import Node
from monai_ext.execution.single_block import run_block
from monai_ext.networks import accelerate, disable_gradient_checkpointing, enable_gradient_checkpointing
from monai_ext.networks.acceleration import constant_weights, embed_in_slabs
from monai_ext.ops.geometry import SAME
from monai_ext.ops.memory import empty
from monai_ext.ops.stage import Stage, Weights
from tests import reference
from tests.networks.diffusion_reference import CLASSES, arguments_for, build, differentiate, predict, twins
from tests.reference import assert_equal, assert_same_pass, error, volume, winograd_everywhere

X = volume(2, 3, 6, 4, 8)
CASES = {
    "plain": ({}, X),
    "strided": ({"resblock_updown": False, "include_fc": False, "use_combined_linear": True}, X[:1]),
    "cross-attention": ({"with_conditioning": True, "cross_attention_dim": 5}, X),
    "2D": ({"spatial_dims": 2, "num_res_blocks": 2}, volume(3, 3, 10, 6)),
}


pytestmark = pytest.mark.usefixtures("engine_at_any_size")


class Operators(TorchDispatchMode):
    """Notes the name of each operator that runs, and the shapes that it makes."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.names.append(func.overloadpacket.__name__)
        self.shapes.add(getattr(out, "shape", ()))
        return out


def operators(work):
    with Operators() as seen, torch.no_grad():
        work()
    return seen


def is_on_the_engine(network):
    """Whether none of its convolutions is called as a module."""
    with mock.patch("torch.nn.functional.conv3d", wraps=torch.conv3d) as conv, torch.no_grad():
        predict(network, X[:1, :, :2, :2, :2])
    return not conv.called


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("cls", [CLASSES[0], *(pytest.param(cls, marks=pytest.mark.slow) for cls in CLASSES[1:])])
def test_equals_monai(cls, case, device):
    changes, x = CASES[case]
    ours, theirs = twins(cls, **changes)
    expected = differentiate(theirs, x)
    assert_same_pass(differentiate(ours.to(device), x), expected)
    with torch.no_grad():
        assert_equal(predict(ours, x), expected[0])


@pytest.mark.parametrize("kernels", [pytest.param("0", marks=pytest.mark.slow), "1"])
@pytest.mark.parametrize("updown", [False, True])
def test_equals_monai_with_winograd_and_checkpointing(updown, kernels, monkeypatch):
    monkeypatch.setenv("MONAI_EXT_KERNELS", kernels)
    ours, theirs = twins(resblock_updown=updown)
    with winograd_everywhere():
        assert_same_pass(differentiate(enable_gradient_checkpointing(ours), X), differentiate(theirs, X))


@pytest.mark.parametrize("joined_bytes", [0, 1 << 26])
def test_a_stage_may_add_its_own_input(joined_bytes, monkeypatch):
    monkeypatch.setattr("monai_ext.execution.running.stagewise._JOINED_BYTES", joined_bytes)
    conv, x = nn.Conv3d(3, 3, 3, padding=1), X.clone().requires_grad_()
    out = run_block(conv, (Node(Stage(SAME, 3, 3), 0, residual=0),), [Weights(conv.weight, conv.bias)], x)
    assert_equal(*(torch.autograd.grad(y.sin().sum(), [x, conv.weight]) for y in (out, conv(x) + x)))


@pytest.mark.slow
@pytest.mark.parametrize("updown", [False, True])
def test_odd_sizes_in_several_boxes_are_exact_in_float64(updown):
    ours, theirs = (network.double() for network in twins(ControlNet, resblock_updown=updown))
    x = volume(1, 3, 9, 5, 11)
    with mock.patch("monai_ext.ops.cpu.pytorch.TorchBackend.box_voxels", return_value=200):
        assert_same_pass(differentiate(ours, x), differentiate(theirs, x), 1e-10)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("updown", [False, True])
def test_every_block_is_on_the_engine(cls, updown):
    assert [is_on_the_engine(network) for network in twins(cls, resblock_updown=updown)] == [True, False]


@pytest.mark.parametrize("case", ["plain", "cross-attention", "hooked"])
def test_attention_never_forms_its_matrix(case):
    networks = twins(**CASES.get(case, CASES["plain"])[0])
    for network in networks if case == "hooked" else ():
        network.middle_block.attention.attn.to_q.register_forward_hook(lambda *_: None)
    tokens = 3 * 2 * 4
    seen = [operators(lambda network=network: predict(network, X)).shapes for network in networks]
    assert [any(shape[-2:] == (tokens, tokens) for shape in shapes) for shapes in seen] == [False, True]


def test_skip_connections_are_joined_without_fresh_pages_and_leave_plain_tensors():
    ours, monais = twins(DiffusionModelUNetMaisi)
    with mock.patch("monai_ext.execution.joining.empty", wraps=empty) as room:
        (result,) = predict(ours, X)
    assert room.call_count == sum(len(level.resnets) for level in ours.up_blocks)
    assert type(result) is torch.Tensor
    assert_equal([result], predict(monais, X))


def test_on_a_cpu_only_the_tiny_blocks_run_as_modules(monkeypatch):
    monkeypatch.undo()
    ours, theirs = twins(attention_levels=(False, False), channels=(32, 8))
    x = volume(1, 3, 12, 12, 10)
    with mock.patch("torch.nn.functional.conv3d", wraps=torch.conv3d) as conv:
        actual = differentiate(ours, x)
    shapes = {call.args[1].shape[:2] for call in conv.call_args_list if call.args[0].shape[2] == 12}
    assert (32, 3) in shapes and (32, 32) not in shapes
    assert_same_pass(actual, differentiate(theirs, x))


def test_dropout_in_attention_ends_with_training():
    ours, theirs = (net.eval() for net in twins(with_conditioning=True, cross_attention_dim=5, dropout_cattn=0.5))
    assert_equal(predict(ours, X), predict(theirs, X))


@pytest.mark.parametrize("cls", [DiffusionModelUNetMaisi, ControlNetMaisi])
def test_the_drop_ins(cls):
    drop_in, theirs = getattr(networks, cls.__name__), build(cls)
    assert inspect.signature(drop_in) == inspect.signature(cls) and issubclass(drop_in, cls)
    ours = build(drop_in, use_flash_attention=True)
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert type(ours) is drop_in and list(ours.state_dict()) == list(theirs.state_dict())
    assert_equal(predict(ours, X), predict(theirs, X))
    assert is_on_the_engine(ours)


@pytest.mark.parametrize("cls", [DiffusionModelUNetMaisi, DiffusionModelUNet])
def test_a_controlnet_steers_a_frozen_denoiser(cls):
    results = []
    for denoiser, controlnet in zip(twins(cls), twins(ControlNetMaisi), strict=True):
        *down, middle = predict(controlnet, X)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        out = denoiser.requires_grad_(False)(X, torch.tensor([5, 9]), class_labels=torch.tensor([0, 2]), **residuals)
        out.square().mean().backward()
        results.append(([out], None, [weight.grad for weight in controlnet.parameters()]))
    assert_same_pass(*results)


def wrap(layer):
    original = layer.forward
    layer.forward = lambda *arguments: original(*arguments).abs()


def subclass(layer):
    """As FSDP and patching libraries do."""
    cls = type(layer)
    layer.__class__ = type("Patched", (cls,), {"forward": lambda self, x: -cls.forward(self, x)})


def negate(layer):
    layer.register_forward_hook(lambda module, inputs, out: -out)


def first(network):
    return network.down_blocks[0].resnets[0]


EDITS = {
    "convolution's forward": lambda net: wrap(first(net).conv1.conv),
    "block's forward": lambda net: wrap(first(net)),
    "activation": lambda net: setattr(first(net), "nonlinearity", nn.Tanh()),
    "no norm": lambda net: setattr(first(net), "norm2", nn.Identity()),
    "pruning": lambda net: prune.l1_unstructured(first(net).conv2.conv, "weight", 0.7),
    "parametrisation": lambda net: parametrizations.weight_norm(
        net.conv_in.conv
    ).parametrizations.weight.original0.data.neg_(),
    "hook on a norm": lambda net: negate(first(net).norm1),
    "hook on the time": lambda net: negate(first(net).time_emb_proj),
    "hook on the shortcut": lambda net: negate(first(net).skip_connection),
    "hook on attention": lambda net: negate(net.middle_block.attention.attn.to_v),
    "hook on attention's heads": lambda net: negate(net.middle_block.attention.attn.out_rearrange),
    "attention's forward": lambda net: wrap(net.middle_block.attention.attn.to_v),
    "subclass of the time": lambda net: subclass(first(net).time_emb_proj),
    "hook on attention's matrix": lambda net: negate(net.middle_block.attention.attn.drop_weights),
    "hook on the last layer": lambda net: negate(net.out[2]),
    "attention's matrix": lambda net: setattr(net.middle_block.attention.attn, "drop_weights", nn.Sigmoid()),
    "subclass": lambda net: subclass(first(net).conv2),
    "pooling": lambda net: setattr(net.down_blocks[0].downsampler.downsample, "op", nn.MaxPool3d(2)),
    "interpolation": lambda net: setattr(net.up_blocks[0].upsampler.upsample[0], "mode", "trilinear"),
    "appended layer": lambda net: net.out.append(nn.Tanh()),
    "view in a block's hook": lambda net: first(net).register_forward_hook(
        lambda _, x, y: (x[0].view(-1) * y.view(-1)).view_as(y)
    ),
    "view in a level's hook": lambda net: net.middle_block.register_forward_hook(
        lambda _, x, y: -y.view(-1).view_as(y)
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_has_the_effect_that_it_has_in_monai(name):
    ours, theirs = twins()
    with torch.no_grad():
        before = predict(ours, X)[0]
    for network in (ours, theirs):
        EDITS[name](network)
    expected = differentiate(theirs, X)
    assert_same_pass(differentiate(ours, X), expected)
    assert error(before, expected[0][0]) > 1e-2


def test_a_class_that_is_patched_and_a_weight_that_is_replaced_after_a_call(monkeypatch):
    ours, theirs = twins()
    predict(ours, X)
    for network in (ours, theirs):
        first(network).conv1.conv.weight = nn.Parameter(-first(network).conv1.conv.weight.detach())
    assert_equal(predict(ours, X), predict(theirs, X))
    original = nn.GroupNorm.forward
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, x: original(self, x).tanh())
    assert_equal(predict(ours, X), predict(theirs, X))


def test_a_network_that_has_run_can_be_freed():
    network = twins()[0]
    predict(network, X)
    weights = [weakref.ref(weight) for weight in network.parameters()]
    del network
    gc.collect()
    assert all(weight() is None for weight in weights)


def test_a_global_hook():
    ours, theirs = twins()
    with register_module_forward_hook(lambda layer, _, out: out.tanh() if isinstance(layer, nn.Conv3d) else None):
        assert_equal(predict(ours, X), predict(theirs, X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_copies_are_accelerated_and_have_weights_of_their_own(duplicate):
    theirs = build()
    original = accelerate(accelerate(enable_gradient_checkpointing(copy.deepcopy(theirs))))
    ours = duplicate(original)
    nn.init.zeros_(first(original).conv1.conv.weight)
    assert_same_pass(differentiate(ours, X), differentiate(theirs, X))
    assert is_on_the_engine(disable_gradient_checkpointing(ours))


def test_weights_are_prepared_once_only_while_they_are_declared_constant():
    ours, theirs = twins()
    with torch.no_grad():
        with constant_weights():
            predict(ours, X)
            kept = operators(lambda: assert_equal(predict(ours, X.flip(2)), predict(theirs, X.flip(2))))
        fresh = operators(lambda: assert_equal(predict(ours, X.flip(2)), predict(theirs, X.flip(2))))
        assert len(kept.names) < len(fresh.names) and "prepare" not in kept.names
        for network in (ours, theirs):
            first(network).conv1.conv.weight.data.neg_()
        assert_equal(predict(ours, X), predict(theirs, X))


@pytest.mark.parametrize("length", [41, 56])
def test_the_embedding_in_slabs(length, monkeypatch):
    monkeypatch.setattr("monai_ext.execution.slabs.SLAB_VOXELS", 700)
    pair = [net.controlnet_cond_embedding for net in twins(ControlNet, conditioning_embedding_num_channels=(4, 6, 8))]
    source, lengths, results = volume(1, 1, 4, 2 * length, 6), [], []

    def prepare(slab):
        lengths.append(slab.shape[3])
        return torch.cat([slab, slab.sin()], 1)

    for embedding in pair:
        out = embed_in_slabs(embedding, source, prepare)
        (out * volume(*out.shape)).sum().backward()
        results.append(([out, embedding(prepare(source))], None, [weight.grad for weight in embedding.parameters()]))
    assert_same_pass(*results)
    assert max(lengths[:3]) <= length + 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    ours, theirs = twins()
    expected = differentiate(theirs, X)
    with torch.autocast("cpu", dtype):
        actual = differentiate(ours, X)
    assert actual[0][0].dtype == dtype
    assert_same_pass(actual, expected, 8 * torch.finfo(dtype).eps)


def test_metadata_and_one_timestep_for_a_batch():
    x = MetaTensor(X, meta={"name": "a"})
    ours, theirs = (net(x, MetaTensor([7])) for net in twins(DiffusionModelUNet, num_class_embeds=None))
    assert_equal(ours.as_tensor(), theirs.as_tensor())
    assert ours.meta["name"] == "a" and ours.is_contiguous()


def test_one_input_for_several_timesteps():
    condition = volume(1, 2, 12, 8, 16)
    assert_equal(
        *(net(X[:1], torch.tensor([3, 800]), condition)[1] for net in twins(ControlNet, num_class_embeds=None))
    )


def test_gradients_of_gradients():
    results = []
    for network in twins(attention_levels=(False, False)):
        network.middle_block.attention = nn.Identity()
        x = X.double().requires_grad_()
        (slope,) = torch.autograd.grad(predict(network.double(), x)[0].square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, first(network).time_emb_proj.weight]))
    assert_equal(*results, tolerance=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "grad"), [(DiffusionModelUNetMaisi, False), (ControlNet, True)])
def test_compiles_into_one_graph(cls, grad):
    torch.compiler.reset()
    ours, theirs = twins(cls)
    ours.compile(backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(grad):
        assert_equal(predict(ours, X), predict(theirs, X))


@pytest.mark.slow
def test_a_compiled_embedding_is_prepared_too():
    embeddings = [net.controlnet_cond_embedding for net in twins(ControlNet)]
    compiled = torch.compile(embed_in_slabs, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_equal(compiled(embeddings[0], X[:, :2], torch.cos), embeddings[1](X[:, :2].cos()))


def test_a_trace_needs_no_operator_of_ours():
    ours, theirs = twins(num_class_embeds=None)
    traced = torch.jit.trace(ours, example_kwarg_inputs={"timesteps": torch.tensor([3, 4]), "x": X}, check_trace=False)
    assert_equal(traced(X.flip(2), torch.tensor([9, 1])), theirs(X.flip(2), torch.tensor([9, 1])))


def test_networks_are_found_wherever_they_are_and_others_are_left_alone():
    denoiser, autoencoder = build(), reference.build(reference.ATTENTION)
    classes = [type(module) for module in autoencoder.modules()]
    both = nn.ModuleDict({"denoiser": denoiser, "autoencoder": autoencoder})
    assert accelerate(both) is both and classes == [type(module) for module in autoencoder.modules()]
    assert is_on_the_engine(denoiser)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv3d(1, 1, 3),
        lambda: UNet(3, 1, 1, (4, 8), (2,)),
        lambda: AutoencoderKL(3, 1, 1, 1, (4,), (True,), 1, 4),
    ],
)
def test_a_module_without_a_known_block_is_refused(make):
    with pytest.raises(ValueError, match="has no block that the engine knows"):
        accelerate(make())


@pytest.mark.parametrize(("x", "message"), [(X[:, :2], "doesn't fit"), (X[0], "5 dimensions"), (X.double(), "float64")])
def test_a_bad_input_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        twins()[0].conv_in(x)


def test_arguments_are_checked_as_monai_checks_them():
    with pytest.raises(ValueError, match="multiple of norm_num_groups"):
        networks.DiffusionModelUNetMaisi(**arguments_for(DiffusionModelUNetMaisi, norm_num_groups=5))
