"""`monai-ext doctor`."""

import pytest
import torch

from monai_ext.cli import doctor, main
from monai_ext.ops.backend import Backend
from monai_ext.ops.norm import Norm
from tests.reference import SMALL

pytestmark = pytest.mark.usefixtures("engine_at_any_size")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(doctor, "IMAGE_CONFIG", SMALL)
    monkeypatch.setattr(
        doctor,
        "DENOISER",
        {"num_channels": [32, 32], "attention_levels": [0, 0], "num_head_channels": 8, "num_res_blocks": 1},
    )
    monkeypatch.setattr(doctor, "TIMED_IMAGE", dict.fromkeys(("cpu", "cuda"), (16, 16, 16)))
    monkeypatch.setattr(doctor, "TIMED_LATENT", dict.fromkeys(("cpu", "cuda"), (4, 4, 4)))
    monkeypatch.setattr(doctor, "CHECKED_IMAGE", (25, 20, 22))
    monkeypatch.setattr(doctor, "CHECKED_LATENT", (4, 6, 4))


def test_it_names_the_back_end_and_why(monkeypatch, capsys):
    monkeypatch.setenv("MONAI_EXT_KERNELS", "0")
    state = torch.get_rng_state()
    assert main(["doctor", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert "PyTorch's operators: MONAI_EXT_KERNELS is 0" in text and text.count(" ok") == 5 and "as fast" in text
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", [1.01, float("nan")])
def test_a_wrong_kernel_gives_status_1(fault, monkeypatch, capsys):
    norm = Backend.norm
    monkeypatch.setattr(Backend, "norm", lambda *given: Norm(norm(*given).factors * fault, given[1].silu))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("DISAGREES") == 5


def test_it_survives_monais_network_running_out_of_memory(monkeypatch, capsys):
    encode = doctor.MonaiMaisi.encode

    def cramped(network, x):
        if x.shape[2:] == doctor.TIMED_IMAGE["cpu"]:
            raise torch.OutOfMemoryError
        return encode(network, x)

    monkeypatch.setattr(doctor.MonaiMaisi, "encode", cramped)
    assert main(["doctor", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert text.count("runs out of memory") == 1 and text.count("as fast") == 2


def test_on_a_gpu_it_checks_float32_without_tf32_and_float16_without_cached_weights(cuda, capsys, monkeypatch):
    results, states = doctor._results, set()

    def watched(*arguments):
        caches = torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled()
        states.add((caches, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return results(*arguments)

    monkeypatch.setattr(doctor, "_results", watched)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count(" ok") == 10 and states == {(False, False, False)}
