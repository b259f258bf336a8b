"""Times steps as a GPU's host runs them, ours and MONAI's in turns, and prints JSON. It needs no GPU.

The published layers are 4 channels wide here, and run on tiny inputs under float16 autocast. Ours go through the Triton
back end. Triton's kernels and all convolutions are skipped, which leaves Python, PyTorch's dispatcher and autograd.
Since it patches PyTorch, this is a program of its own.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks.denoiser import DENOISER, NETWORKS, Case, around, one_call
from benchmarks.work import BASELINE, MAISI, OURS
from monai_ext.networks import accelerate
from monai_ext.networks.lowering.unmodified import remember
from monai_ext.ops.cuda.fused import TritonBackend

_ROUNDS = 40
_NARROW: dict[str, Any] = {"num_channels": [4] * 4, "num_head_channels": 4, "norm_num_groups": 2}


def _convolve(x: Tensor, weight: Tensor, _: Any, stride: list[int], padding: list[int], *others: Any) -> Tensor:
    """An empty result, in the layout that cuDNN would give it."""
    outputs, inputs, taps = weight.shape[:3]
    if others[1]:  # It is transposed.
        axes = zip(x.shape[2:], padding, others[2], strict=True)
        shape = inputs, *[(length - 1) * stride[0] - 2 * pad + taps + extra for length, pad, extra in axes]
    else:
        shape = outputs, *[(length + 2 * padding[0] - taps) // stride[0] + 1 for length in x.shape[2:]]
    layout = torch.channels_last_3d if weight.stride(4) > 1 else torch.contiguous_format
    return torch.empty(x.shape[0], *shape, dtype=x.dtype, memory_format=layout)


def _convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: list[int], *others: Any) -> tuple:
    for_x, for_weight, for_bias = others[-1]
    of_x = torch.empty_like(x) if for_x else None
    return of_x, torch.empty_like(weight) if for_weight else None, x.new_empty(bias) if for_bias else None


def _normalise_in_float32(norm: torch.nn.GroupNorm, x: Tensor) -> Tensor:
    """As CUDA's autocast does, and the CPU's doesn't."""
    return F.group_norm(x.float(), norm.num_groups, norm.weight, norm.bias, norm.eps)


def skip_kernels(stack: ExitStack) -> None:
    """From now on, Triton compiles for an H100 and goes through every launch but for the call of the driver."""

    def launch_nothing(*_: object) -> None:
        pass

    def load_nothing(kernel: Any) -> None:
        kernel.function = None
        kernel._run = launch_nothing

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    stack.enter_context(mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", load_nothing))
    backend = TritonBackend(torch.float16, torch.device("cpu"))
    stack.enter_context(mock.patch("monai_ext.ops.select.choose_cpu_backend", lambda *_: (backend, "")))
    # Small inputs would go to the plain modules on a CPU, but not on a GPU.
    stack.enter_context(mock.patch("monai_ext.execution.passes.Pass.prefers_modules", False))
    stack.enter_context(mock.patch.object(torch.nn.GroupNorm, "forward", _normalise_in_float32))
    remember(torch.nn.GroupNorm)  # The engine would take that for a user's edit.
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl("convolution", _convolve, "CPU")
    library.impl("convolution_backward", _convolve_backward, "CPU")


def denoiser_step(step: str, is_ours: bool) -> Callable[[], object]:
    """One of the steps of `benchmarks.denoiser`."""
    network = NETWORKS.get(step, DENOISER)(**_NARROW)
    for layer in network.modules():
        if hasattr(layer, "use_flash_attention"):  # MONAI's constructors refuse it without a GPU.
            layer.use_flash_attention = True
    return one_call(accelerate(network) if is_ours else network, Case(step, (8, 8, 8), None, None), half=True)


def autoencoder_step(is_ours: bool) -> Callable[[], object]:
    settings: dict[str, Any] = MAISI | (OURS if is_ours else BASELINE) | {"num_channels": [4] * 3, "norm_num_groups": 2}
    autoencoder = settings.pop("network")(**settings | {"norm_float16": True})
    image = torch.rand(1, 1, 8, 8, 8)

    def step() -> None:
        with torch.autocast("cpu", torch.float16):
            out = autoencoder(image)[0]
        out.float().mean().backward()
        autoencoder.zero_grad()

    return step


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    """Prints our median time and MONAI's for each step."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # What a skipped kernel would have written is any bits at all.
    steps = "sample", "forward", "train", "control"
    pairs = {step: [denoiser_step(step, own) for own in (True, False)] for step in steps}
    pairs["autoencoder"] = [autoencoder_step(own) for own in (True, False)]
    figures = {}
    with ExitStack() as stack:
        skip_kernels(stack)
        for step, pair in pairs.items():
            with around(step, "cpu"):
                rounds = [list(map(_seconds, pair)) for _ in range(_ROUNDS)]
            figures[step] = [median(own) for own in zip(*rounds, strict=True)]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
