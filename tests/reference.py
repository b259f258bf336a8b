"""Independent references for the network, and what "equal" means."""

from contextlib import contextmanager
from unittest import mock

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiMaisi
from monai.networks.nets import AutoencoderKL

from monai_ext import networks

SMALL = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 1,
    "num_res_blocks": (1, 1, 1),
    "num_channels": (16, 16, 32),
    "attention_levels": (False, False, False),
    "latent_channels": 4,
    "norm_num_groups": 4,
}
IMAGE = {**SMALL, "num_res_blocks": (2, 2, 2), "num_channels": (64, 128, 256), "norm_num_groups": 32}
MASK = {
    **IMAGE,
    "in_channels": 8,
    "out_channels": 125,
    "num_res_blocks": (1, 2, 2),
    "num_channels": (32, 64, 128),
    "use_convtranspose": True,
}
ATTENTION = {
    **SMALL,
    "attention_levels": (False, False, True),
    "with_encoder_nonlocal_attn": True,
    "with_decoder_nonlocal_attn": True,
}
# For the plain class, which has attention at both ends by default.
PLAIN = {name.replace("num_channels", "channels"): value for name, value in SMALL.items()}


def build(config=SMALL, seed=0, **settings):
    """Our network, with norms that aren't the identity. A config that has `channels` is for the plain class."""
    torch.manual_seed(seed)
    arguments = {**config, **settings}
    if "channels" in config:
        arguments["use_checkpoint"] = arguments.pop("use_checkpointing", False)
        arguments.pop("norm_float16", None)
    network = (networks.AutoencoderKL if "channels" in config else networks.AutoencoderKlMaisi)(**arguments)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if weight.ndim == 1 and "conv" not in name:
                weight.add_(0.3 * torch.randn_like(weight))
    return network


@contextmanager
def winograd_everywhere(few_tiles=False):
    """A context in which networks small enough for tests use the convolution that large ones do."""
    thresholds = mock.patch.multiple("monai_ext.ops.cpu.pytorch", WINOGRAD_VOXELS=1, WINOGRAD_PAIRS=1)
    native = mock.patch.multiple(
        "monai_ext.ops.cpu.native.backend", WINOGRAD_VOXELS=1, has_few_tiles=lambda *_: few_tiles
    )
    with thresholds, native:
        yield


def monai_twin(network, **settings):
    """MONAI's unsplit network with the same weights."""
    if "channels" in network.config:
        twin = AutoencoderKL(**network.config)
    else:
        twin = MonaiMaisi(**network.config, **{"num_splits": 1, "save_mem": False, **settings})
    twin.load_state_dict(network.state_dict(), strict=True)
    return twin


def exact_twin(network):
    """The same network in float64, made from MONAI's plain `AutoencoderKL`, because its MAISI class can't do that."""
    config = dict(network.config)
    if "channels" in config:
        return monai_twin(network).double()
    twin = AutoencoderKL(channels=config.pop("num_channels"), **config)
    for module in list(twin.modules()):
        if hasattr(module, "deconv"):  # MAISI's has a kernel of 3.
            channels = module.deconv.in_channels
            module.deconv = type(module.deconv)(channels, channels, 3, stride=2, padding=1, output_padding=1)
        if isinstance(module, torch.nn.Upsample):
            module.mode = ("linear", "bilinear", "trilinear")[config["spatial_dims"] - 1]
    with torch.no_grad():
        for theirs, ours in zip(twin.double().parameters(), network.parameters(), strict=True):
            theirs.copy_(ours)
            theirs.requires_grad_(ours.requires_grad)
    return twin


def volume(*shape, seed=0):
    """Noise on a slope along every axis, with one bright corner, so that no slab has the statistics of the whole."""
    x = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    for dim in range(2, len(shape)):
        x += torch.linspace(0, 1, shape[dim]).view(-1, *[1] * (len(shape) - dim - 1))
    x[(..., *(slice(length // 2) for length in shape[2:]))] += 2
    return x


def infer(network, x):
    """μ, σ and the reconstruction."""
    mu, sigma = network.encode(x.to(next(network.parameters())))
    return mu, sigma, network.decode(mu)


def differentiate(network, x, input_grad=True):
    """The outputs, the input's gradient and the weights' gradients, for a loss that weighs every voxel differently."""
    x = x.detach().to(next(network.parameters())).requires_grad_(input_grad)
    outputs = infer(network, x)
    generator = torch.Generator().manual_seed(1)
    sum((out * (0.5 + torch.randn(out.shape, generator=generator)).to(out)).mean() for out in outputs).backward()
    return outputs, x.grad, [weight.grad for weight in network.parameters()]


def error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).abs().max() / expected.abs().max())


def assert_equal(actual, expected, tolerance=1e-4):
    """`max|a − b| ≤ tolerance · max|b|`, for a tensor or for each of several."""
    pairs = [(actual, expected)] if isinstance(actual, torch.Tensor) else zip(actual, expected, strict=True)
    for ours, theirs in pairs:
        assert (found := error(ours, theirs)) <= tolerance, f"relative error {found:.2e} > {tolerance}"


def assert_same_pass(actual, expected, tolerance=1e-4):
    """Compare two results of `differentiate`. Gradients get ten times the tolerance."""
    assert_equal(actual[0], expected[0], tolerance)
    assert (actual[1] is None) == (expected[1] is None)
    if expected[1] is not None:
        assert_equal(actual[1], expected[1], 10 * tolerance)
    assert [grad is None for grad in actual[2]] == [grad is None for grad in expected[2]]
    grads = [[grad.flatten() for grad in result[2] if grad is not None] for result in (actual, expected)]
    if grads[1]:
        assert_equal(torch.cat(grads[0]), torch.cat(grads[1]), 10 * tolerance)
