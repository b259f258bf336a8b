import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import AutoencoderKL, DiffusionModelUNet
from monai.networks.nets.autoencoderkl import AEKLResBlock
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monai_ext.networks import AutoencoderKlMaisi, disable_gradient_checkpointing, enable_gradient_checkpointing
from monai_ext.ops.memory import trim_heap

LEVELS = {"spatial_dims": 3, "num_res_blocks": (1, 1), "attention_levels": (False, True), "norm_num_groups": 4}
UNET = {**LEVELS, "in_channels": 2, "num_head_channels": 4}
CROSS = {"with_conditioning": True, "cross_attention_dim": 3, "dropout_cattn": 0.3}


def build(name):
    """A network and its keyword arguments."""
    torch.manual_seed(0)
    inputs = {"x": torch.randn(2, 2, 8, 8, 8)}
    timed = {**inputs, "timesteps": torch.tensor([3, 700])}
    if name == "DiffusionModelUNetMaisi":
        network = DiffusionModelUNetMaisi(**UNET, out_channels=2, num_channels=(8, 8), include_spacing_input=True)
        inputs = {**timed, "spacing_tensor": torch.rand(2, 3)}
    elif name == "DiffusionModelUNet":
        network = DiffusionModelUNet(**UNET, **CROSS, out_channels=2, channels=(8, 8))
        inputs = {**timed, "context": torch.randn(2, 5, 3, requires_grad=True)}
    elif name == "ControlNetMaisi":
        network = ControlNetMaisi(
            **UNET, num_channels=(8, 8), conditioning_embedding_num_channels=(8,), use_checkpointing=False
        )
        inputs = {**timed, "controlnet_cond": torch.randn(2, 1, 8, 8, 8)}
    elif name == "AutoencoderKL":
        network = AutoencoderKL(**LEVELS, in_channels=2, out_channels=2, channels=(8, 8))
    else:
        network = AutoencoderKlMaisi(**LEVELS, in_channels=2, out_channels=2, num_channels=(8, 8))
    for parameter in network.parameters():  # MONAI starts some at zero, which would make most gradients zero
        nn.init.normal_(parameter, std=0.2)
    return network, inputs


def flatten(output):
    return output.flatten() if isinstance(output, torch.Tensor) else torch.cat([flatten(part) for part in output])


def step(network, inputs, autocast=False):
    """The output, and the gradient of everything that has one."""
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        output = flatten(network(**inputs))
    leaves = [tensor for tensor in (*network.parameters(), *inputs.values()) if tensor.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    output.float().square().mean().backward()
    return output.detach(), [leaf.grad for leaf in leaves]


def saved_bytes(network, inputs):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        network(**inputs)
    return sum(storage.nbytes() for storage in storages.values())


MONAI_NETWORKS = ["DiffusionModelUNetMaisi", "DiffusionModelUNet", "ControlNetMaisi", "AutoencoderKL"]
every_network = pytest.mark.parametrize("name", [*MONAI_NETWORKS, "AutoencoderKlMaisi"])


@every_network
@pytest.mark.parametrize("autocast", [False, True])
def test_results_and_keys_do_not_change(name, autocast):
    network, inputs = build(name)
    keys, expected = list(network.state_dict()), step(network, inputs, autocast)
    assert enable_gradient_checkpointing(network) is network
    torch.testing.assert_close(step(network, inputs, autocast), expected)
    assert list(network.state_dict()) == keys


@every_network
def test_it_saves_memory_and_can_be_undone(name):
    network, inputs = build(name)
    plain, classes = saved_bytes(network, inputs), [type(module) for module in network.modules()]
    enable_gradient_checkpointing(enable_gradient_checkpointing(network))
    assert saved_bytes(network, inputs) < 0.5 * plain
    disable_gradient_checkpointing(network)
    assert saved_bytes(network, inputs) == plain
    assert [type(module) for module in network.modules()] == classes


@pytest.mark.parametrize("name", MONAI_NETWORKS)
def test_every_block_runs_twice_in_training_and_once_without_gradients(name):
    network, inputs = build(name)
    enable_gradient_checkpointing(network)
    calls = {path: 0 for path, _ in network.named_modules() if path.endswith(("norm1", "to_k"))}
    for path in calls:
        network.get_submodule(path).register_forward_pre_hook(lambda *_, p=path: calls.update({p: calls[p] + 1}))
    step(network, inputs)
    assert set(calls.values()) == {2}
    with torch.no_grad():
        network(**inputs)
    assert set(calls.values()) == {3}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_is_checkpointed_and_has_its_own_weights(duplicate):
    network, inputs = build("DiffusionModelUNet")
    expected, plain = step(network, inputs), saved_bytes(network, inputs)
    twin = duplicate(enable_gradient_checkpointing(network))
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(step(twin, inputs), expected)
    assert saved_bytes(twin, inputs) < 0.5 * plain


@every_network
def test_adapters_inside_frozen_blocks_get_their_gradients(name):
    network, inputs = build(name)
    inputs = {key: value.detach() for key, value in inputs.items()}
    for path, parameter in network.named_parameters():
        parameter.requires_grad_(".to_v." in path)
    expected = step(network, inputs)
    assert all(gradient.abs().max() > 0 for gradient in expected[1])
    torch.testing.assert_close(step(enable_gradient_checkpointing(network), inputs), expected)


@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_distributed_data_parallel(find_unused_parameters):
    network, inputs = build("DiffusionModelUNetMaisi")
    expected = step(network, inputs)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(network, find_unused_parameters=find_unused_parameters)
        enable_gradient_checkpointing(wrapped)
        for _ in range(2):  # a gradient that is reported twice, or never, shows only in the second step
            torch.testing.assert_close(step(wrapped, inputs), expected)
    finally:
        dist.destroy_process_group()


def test_nothing_to_checkpoint_is_an_error():
    with pytest.raises(ValueError, match="Sequential has nothing to checkpoint"):
        enable_gradient_checkpointing(nn.Sequential(nn.Conv3d(1, 1, 3)))


@pytest.mark.parametrize(("length", "trims"), [(16, 0), (256, 2)])
def test_a_large_block_trims_the_heap_before_it_runs_and_reruns(monkeypatch, length, trims):
    calls, block, x = [], AEKLResBlock(2, 4, 2, 1e-6, 4), torch.rand(1, 4, length, length, requires_grad=True)
    monkeypatch.setattr("monai_ext.networks.checkpointing.trim_heap", lambda: calls.append(trim_heap()))
    expected = torch.autograd.grad(block(x).square().sum(), x)
    actual = torch.autograd.grad(enable_gradient_checkpointing(block)(x).square().sum(), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(calls) == trims
