"""A check of this installation on this machine, beside MONAI's own networks."""

from __future__ import annotations

import copy
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiMaisi
from torch import Tensor, nn

from monai_ext import __version__
from monai_ext.diffusion.definitions import MAISI_DENOISER
from monai_ext.networks import AutoencoderKlMaisi, accelerate
from monai_ext.networks.weights.infer_config import IMAGE_CONFIG
from monai_ext.ops.geometry import crop_like
from monai_ext.ops.memory import release_spare_pages
from monai_ext.ops.select import choose_backend
from monai_ext.runtime.measurement import Measurement, measure_call
from monai_ext.runtime.runtime import Runtime
from monai_ext.utils.hardware import is_out_of_memory

# The published denoiser without its last level, which has three quarters of the weights and little of the work.
DENOISER: dict[str, Any] = {
    "num_channels": [64, 128, 256],
    "attention_levels": [False, False, True],
    "num_head_channels": 32,
}
# Uneven lengths for the results, so that the kernels' edges count.
CHECKED_IMAGE = (21, 16, 18)
CHECKED_LATENT = (12, 8, 20)
# These keep MONAI's networks to some seconds on a CPU, and to about 2 GB on a GPU.
TIMED_IMAGE = {"cpu": (48, 48, 48), "cuda": (128, 128, 128)}
TIMED_LATENT = {"cpu": (32, 32, 16), "cuda": (128, 128, 32)}
_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3


class _Networks(NamedTuple):
    """Ours, or MONAI's."""

    autoencoder: Any
    denoiser: nn.Module

    def denoise(self, latent: Tensor) -> Tensor:
        ones = latent.new_ones(1, 3, dtype=torch.float32)
        return self.denoiser(latent, 500 * ones[:, 0], class_labels=ones[:, 0].long(), spacing_tensor=ones)


def doctor(device: torch.device | str | None = None) -> bool:
    """Print the versions and the back end in use, and compare results, time and memory with MONAI's networks.

    Args:
        device: where to run. By default, a GPU if there is one.

    Returns:
        Whether all results agree with MONAI's.
    """
    device = Runtime(device=device, precision="float32").device  # It turns TF32 off.
    half = device.type == "cuda"
    for name, value in _facts(device, torch.float16 if half else torch.float32):
        print(f"{name:<11}{value}", flush=True)

    kind = "cuda" if half else "cpu"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        ours, theirs = _build(device)
        small, large = (torch.rand(1, 1, *size).to(device) for size in (CHECKED_IMAGE, TIMED_IMAGE[kind]))
        noise, large_noise = (torch.randn(1, 4, *size).to(device) for size in (CHECKED_LATENT, TIMED_LATENT[kind]))

    print("\nDistance from MONAI's result in float32, as a share of its largest value")
    agree = True
    for name, distance, allowed in _distances(ours, theirs, small, noise, half):
        agree &= distance <= allowed
        verdict = "ok" if distance <= allowed else "DISAGREES"
        print(f"  {name:<35}{distance:8.1e}   allowed {allowed:.1e}   {verdict}", flush=True)

    print(f"\nTime and memory in {'float16' if half else 'float32'}")
    with torch.no_grad(), torch.autocast(device.type, torch.float16, enabled=half):
        latent = ours.autoencoder.encode(large)[0]
        for name, x, own, peer in (
            ("encode", large, ours.autoencoder.encode, theirs.autoencoder.encode),
            ("decode", latent, ours.autoencoder.decode, theirs.autoencoder.decode),
            ("denoise", large_noise, ours.denoise, theirs.denoise),
        ):
            work = f"{name} {'×'.join(map(str, x.shape[2:]))}"
            print(f"  {work:<21}{_race(partial(own, x), partial(peer, x), device)}", flush=True)
    print("\nAll results agree." if agree else "\nA result disagrees. Please report this, and try MONAI_EXT_KERNELS=0.")
    return agree


def _facts(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str]]:
    yield "monai-ext", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "PyTorch", torch.__version__
    yield "MONAI", metadata.version("monai")
    if device.type == "cuda":
        yield "device", f"{device}, {torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
    else:
        yield "device", f"{device}, using {torch.get_num_threads()} of {os.cpu_count()} logical cores"
    backend, reason = choose_backend(dtype, device, 3)
    yield "back end", f"{backend.name}: {reason}"


def _build(device: torch.device) -> tuple[_Networks, _Networks]:
    """Our networks and MONAI's, with the same random weights."""
    autoencoder = AutoencoderKlMaisi(**IMAGE_CONFIG, norm_float16=True)
    peer = MonaiMaisi(**IMAGE_CONFIG, num_splits=1, save_mem=False)
    peer.load_state_dict(autoencoder.state_dict())
    denoiser = MAISI_DENOISER(**DENOISER, use_flash_attention=device.type == "cuda")
    for layer in denoiser.modules():
        if isinstance(layer, nn.Conv3d):  # MONAI starts some at zero, which would hide any fault before them.
            layer.reset_parameters()
    ours = _Networks(autoencoder.to(device), accelerate(copy.deepcopy(denoiser)).to(device))
    return ours, _Networks(peer.to(device), denoiser.to(device))


def _gradients(network: nn.Module, output: Tensor, target: Tensor) -> Tensor:
    loss = (output.float() - target).square().mean()
    grads = torch.autograd.grad(loss, list(network.parameters()), allow_unused=True)
    return torch.cat([grad.flatten() for grad in grads if grad is not None])


def _results(networks: _Networks, x: Tensor, z: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """Inference and training take different ways through the engine, so both are run."""
    autoencoder = networks.autoencoder
    with torch.no_grad():
        results = {
            "latent": autoencoder.encode(x)[0],
            "image": autoencoder.decode(z),
            "denoised": networks.denoise(noise),
        }
    image = autoencoder.reconstruct(x)
    results["autoencoder's gradients"] = _gradients(autoencoder, image, crop_like(x, image))
    results["denoiser's gradients"] = _gradients(networks.denoiser, networks.denoise(noise), noise)
    return results


def _distances(
    ours: _Networks, theirs: _Networks, x: Tensor, noise: Tensor, half: bool
) -> Iterator[tuple[str, float, float]]:
    """What was compared, how far ours is from MONAI's float32 result, and how far it may be."""
    with torch.no_grad():  # Both decode this latent, so that a decoder isn't blamed for its encoder's rounding.
        z = theirs.autoencoder.encode(x)[0]
    expected = _results(theirs, x, z, noise)

    def distances(networks: _Networks) -> dict[str, float]:
        found = _results(networks, x, z, noise)
        return {name: float((found[name] - e).abs().max() / e.abs().max()) for name, e in expected.items()}

    for name, distance in distances(ours).items():
        yield f"{name} in float32", distance, _GRADIENT_TOLERANCE if "gradients" in name else _TOLERANCE
    if half:
        _use_float16_norms(theirs.autoencoder)
        # Before torch 2.11, weights that were cached in a pass without gradients get none in the next pass either.
        with torch.autocast(x.device.type, torch.float16, cache_enabled=False):
            own = distances(ours)
            peer = distances(theirs)
        yield from ((f"{name} in float16", own[name], 2 * peer[name]) for name in own)


def _use_float16_norms(theirs: nn.Module) -> None:
    """Give MONAI's network `norm_float16=True`, as ours and NVIDIA's configs have. It then runs only in float16."""
    for layer in theirs.modules():
        if hasattr(layer, "norm_float16"):
            layer.norm_float16 = True  # type: ignore[assignment]


def _measure(work: Callable[[], object], device: torch.device) -> Measurement:
    if device.type == "cuda":  # cuDNN chooses its algorithms in the first call.
        work()
    release_spare_pages()  # Those of earlier checks would be missing from the peak.
    return measure_call(work, device)


def _race(ours: Callable[[], object], theirs: Callable[[], object], device: torch.device) -> str:
    own = _measure(ours, device)
    try:
        peer = _measure(theirs, device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return f"{own.seconds:.3g} s and {own.peak / 1e6:.0f} MB; MONAI's network runs out of memory"
    text = f"{own.seconds:.3g} s beside MONAI's {peer.seconds:.3g} s, {peer.seconds / own.seconds:.1f}× as fast"
    return f"{text}; peak {own.peak / 1e6:.0f} MB beside {peer.peak / 1e6:.0f} MB" if peer.peak else text
