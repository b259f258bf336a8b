"""Inference on a CPU beside MONAI's networks in OpenVINO, in float32."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import denoiser
from benchmarks.harness import Row, Work, measure_in_turns
from benchmarks.work import BASELINE, MAISI, OURS, input_shape, prepare

_IMAGE = (96, 96, 96)


def run(device: str) -> Iterator[Row]:
    if device != "cpu" or find_spec("openvino") is None:
        return
    case = denoiser.Case("forward", denoiser.DEFAULT, None, None)
    pairs: dict[str, list] = {f"denoiser, {case}": [partial(denoiser.prepare_on_a_cpu, case, True), _denoiser]}
    for step in ("encode", "decode"):
        pairs[f"{step} 96³"] = [partial(prepare, device, step, _IMAGE, OURS), partial(_autoencoder, step)]
    for work, setups in pairs.items():
        ours, peer = measure_in_turns(*setups, rounds=2)
        yield Row(f"{work}, beside OpenVINO", "time", ours.seconds, peer.seconds, "s", at_least=1)


def _denoiser() -> Work:
    inputs = {"timesteps": torch.ones(1), "class_labels": torch.ones(1).long(), "spacing_tensor": torch.ones(1, 3)}
    network = denoiser.build("forward", "cpu", is_ours=False)
    return _converted(network, torch.randn(1, 4, 8, 8, 8), torch.randn(1, 4, *denoiser.DEFAULT), inputs)


def _autoencoder(step: str) -> Work:
    settings: dict[str, Any] = MAISI | BASELINE
    network = getattr(settings.pop("network")(**settings), f"{step}r")
    return _converted(network, torch.rand(input_shape(step, (16,) * 3)), torch.rand(input_shape(step, _IMAGE)), {})


def _converted(network: torch.nn.Module, example: torch.Tensor, x: torch.Tensor, others: dict[str, Any]) -> Work:
    """The network is traced on a tiny example, compiled for the shape of `x`, and warmed up."""
    import openvino

    with torch.no_grad():
        model = openvino.convert_model(network.eval(), example_input={"x": example, **others})
    inputs = {name: tensor.numpy() for name, tensor in {"x": x, **others}.items()}
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    work = partial(openvino.compile_model(model, "CPU", options), inputs)
    work()
    return work
