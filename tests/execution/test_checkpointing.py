"""Checkpointing of our own network. The contract test shows that gradients stay equal."""

from collections import Counter

import pytest
import torch

from monai_ext.networks.blocks import MaisiAttentionBlock, MaisiResBlock
from tests.reference import ATTENTION, build, monai_twin, volume

X = volume(1, 1, 16, 16, 16)


def block_calls(network, work):
    """How often the residual and attention blocks start, as a set of counts."""
    calls = Counter()
    blocks = [block for block in network.modules() if isinstance(block, MaisiResBlock | MaisiAttentionBlock)]
    hooks = [block.register_forward_pre_hook(lambda block, _: calls.update([block])) for block in blocks]
    work()
    for hook in hooks:
        hook.remove()
    return {calls[block] for block in blocks}


def saved_bytes(network):
    weights = {weight.untyped_storage().data_ptr() for weight in network.parameters()}
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.reconstruct(X)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.parametrize("num_splits", [1, 2])
def test_every_block_is_recomputed_once_and_only_for_gradients(num_splits):
    network = build(ATTENTION, num_splits=num_splits)

    def step():
        network.reconstruct(X).sum().backward()

    assert block_calls(network, step) == {1}
    network.enable_gradient_checkpointing()
    assert network.use_checkpoint
    assert block_calls(network, step) == {2}
    assert block_calls(network, torch.no_grad()(lambda: network.reconstruct(X))) == {1}
    network.disable_gradient_checkpointing()
    assert block_calls(network, step) == {1}


@pytest.mark.parametrize(("num_splits", "share"), [(1, 0.45), (2, 0.75)])
def test_saved_activations_shrink(num_splits, share):
    plain, checkpointed = (build(num_res_blocks=2, num_splits=num_splits, use_checkpointing=on) for on in (False, True))
    assert saved_bytes(checkpointed) < share * saved_bytes(plain)
    assert saved_bytes(checkpointed) < 0.3 * saved_bytes(monai_twin(plain))


def test_recomputation_uses_the_plan_of_its_own_forward_pass():
    network, other = build(num_splits=3, use_checkpointing=True), volume(1, 1, 8, 24, 12)
    twin = monai_twin(network)
    for model in (network, twin):
        first = model.reconstruct(X).square().mean()
        network.num_splits = 1
        (first + model.reconstruct(other).square().mean()).backward()
    torch.testing.assert_close(
        *([w.grad for w in model.parameters()] for model in (network, twin)), rtol=1e-3, atol=1e-5
    )
