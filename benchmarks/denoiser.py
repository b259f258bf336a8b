"""The published denoiser and ControlNet beside MONAI's: in float32 on a CPU, and in float16 on a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi

from benchmarks.harness import Row, Work, measure_here, measure_in_turns
from benchmarks.work import compare
from monai_ext.execution.replay import replayed
from monai_ext.networks.acceleration import accelerate, constant_weights
from monai_ext.runtime.measurement import Measurement

_LEVELS: dict[str, Any] = {
    "spatial_dims": 3,
    "in_channels": 4,
    "num_channels": [64, 128, 256, 512],
    "num_res_blocks": 2,
    "attention_levels": [False, False, True, True],
    "num_head_channels": [0, 0, 32, 32],
    "resblock_updown": True,
    "include_fc": True,
    "num_class_embeds": 128,
}
DENOISER = partial(DiffusionModelUNetMaisi, **_LEVELS, out_channels=4, include_spacing_input=True)
CONTROLNET = partial(
    ControlNetMaisi, **_LEVELS, conditioning_embedding_in_channels=8, conditioning_embedding_num_channels=[8, 32, 64]
)
SMALL_DENOISER = partial(
    DENOISER,
    num_channels=[32, 64, 128],
    num_res_blocks=1,
    attention_levels=[False, False, True],
    num_head_channels=[0, 0, 32],
    norm_num_groups=8,
    resblock_updown=False,
)
NETWORKS: dict[str, partial] = {"control": CONTROLNET, "small": SMALL_DENOISER}
DEFAULT = (64, 64, 32)


class Case(NamedTuple):
    """A step on a latent, with the least speed-up and the largest share of MONAI's peak that it is held to.

    The step is the denoiser's `forward`; its `train` with the backward pass too; `small`, which is that for the small
    denoiser; `sample`, which is one of many forward passes with the same weights; or the ControlNet's: `control`.
    """

    step: str
    size: tuple[int, int, int]
    speed: float | None
    peak: float | None
    triton: bool = True
    batch: int = 1

    def __str__(self) -> str:
        shape = "×".join(map(str, (self.batch, 4, *self.size)))
        return f"{self.step} {shape}{'' if self.triton else ', without Triton'}"


CPU_CASES = [
    Case("forward", DEFAULT, 4.2, 0.8),
    Case("forward", (56, 72, 40), 4.2, 0.8),
    Case("train", DEFAULT, 4, 0.6),
    Case("train", (56, 72, 40), 4, 0.6),
    Case("control", DEFAULT, 3 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 5, None),
    Case("small", (20, 20, 20), 2.7, None, batch=8),
]
GPU_CASES = [
    Case("forward", (128, 128, 32), 2.8, 0.8),
    Case("forward", (128, 128, 32), 2, 1, triton=False),
    Case("train", (128, 128, 32), 1.9, 0.45),
    Case("control", (128, 128, 128), 1.5, 0.5),
]
# At these sizes a GPU waits for its host.
HOST_CASES = [
    Case(step, size, speed if size == DEFAULT else 1 / 1.2, None, batch=batch)
    for size in (DEFAULT, (32, 32, 32))
    for step, speed in (("sample", 2), ("forward", 1), ("train", 1), ("control", 1))
    for batch in (1, 2)
]


def build(step: str, device: str, is_ours: bool) -> torch.nn.Module:
    """The network for a step, without weights that are zero: a GPU is faster on those."""
    with torch.device(device):
        network = NETWORKS.get(step, DENOISER)(use_flash_attention=device != "cpu")
    for weight in network.parameters():
        if weight.ndim == 5:
            torch.nn.init.normal_(weight, 0, 0.01)
    return accelerate(network) if is_ours else network


@contextmanager
def around(step: str, device: str) -> Iterator[None]:
    """The calls of one `sample` share their converted weights, for MONAI too."""
    with ExitStack() as stack:
        if step == "sample":
            stack.enter_context(torch.autocast(torch.device(device).type, torch.float16))
            stack.enter_context(constant_weights())
        yield


def one_call(network: torch.nn.Module, case: Case, half: bool = False, replays: bool = False) -> Work:
    """One bare call, under float16 autocast if `half` is set. Its inputs are made beforehand."""
    step, size, batch = case.step, case.size, case.batch
    predict = replayed(network, [network]) if replays else network
    device = next(network.parameters()).device
    weights = list(network.parameters())
    with torch.device(device):
        latent = torch.randn(batch, 4, *size)
        inputs = {"timesteps": torch.full([batch], 500.0), "class_labels": torch.ones(batch, dtype=torch.long)}
        if step == "control":
            dtype = torch.float16 if half else torch.float32
            inputs["controlnet_cond"] = torch.rand(batch, 8, *(4 * length for length in size), dtype=dtype).round_()
        else:
            inputs["spacing_tensor"] = torch.ones(batch, 3)
    trains = step in ("train", "small")

    def call() -> None:
        with torch.set_grad_enabled(trains), torch.autocast(device.type, torch.float16, enabled=half):
            out = predict(x=latent, **inputs)
        if trains:
            out.float().abs().mean().backward()
            for weight in weights:
                weight.grad = None

    return call


def prepare_on_a_cpu(case: Case, is_ours: bool) -> Work:
    network = build(case.step, "cpu", is_ours)
    one_call(network, case._replace(size=(8, 8, 8)))()
    return one_call(network, case)


def measure_on_a_gpu(device: str, case: Case, is_ours: bool, compiles: bool = False) -> Measurement:
    with mock.patch.dict(os.environ, MONAI_EXT_KERNELS=str(int(case.triton))), around(case.step, device):
        network = build(case.step, device, is_ours)
        if compiles:
            network.compile(dynamic=False)
        work = one_call(network, case, half=True, replays=is_ours and case.step == "sample")
        for _ in range(2):  # cuDNN chooses its algorithms, and a graph is captured.
            work()
        return measure_here(work, repeats=5)


def run(device: str) -> Iterator[Row]:
    if device == "cpu":
        for case in CPU_CASES:
            setups = [partial(prepare_on_a_cpu, case, is_ours) for is_ours in (True, False)]
            ours, peer = measure_in_turns(*setups, rounds={"train": 1, "small": 7}.get(case.step, 3))
            yield from compare(str(case), ours, peer, case.speed, case.peak)
        return
    larger = [Case(step, (128, 128, 128), 1, None) for step in ("forward", "train")]
    for case in (*HOST_CASES, *GPU_CASES, *larger):
        ours, peer = (measure_on_a_gpu(device, case, is_ours) for is_ours in (True, False))
        yield from compare(str(case), ours, peer, case.speed, case.peak)
