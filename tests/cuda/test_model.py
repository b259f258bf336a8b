"""What a pass would launch, move and hold on an H100. These are counts in a model, the same on every run."""

import functools
from unittest import mock

import pytest
import torch

from benchmarks import denoiser, plain
from benchmarks.gpu import CASES, Case
from monai_ext.networks import AutoencoderKlMaisi, accelerate
from tests.networks.diffusion_reference import CLASSES, arguments_for

pytestmark = pytest.mark.stand_ins
OTHER_SIZES = [
    Case("encode", (384, 320, 224), 2.2, 1.0),
    Case("decode", (384, 320, 224), 2.0, 0.65),
    Case("encode", (156, 212, 100), 2.2, 1.0),
    Case("decode", (156, 212, 100), 2.0, 0.65),
    Case("decode", (128, 128, 128), 2.0, 0.65),
]


@pytest.fixture(autouse=True)
def fast_convolutions(monkeypatch):
    """The targets at large sizes were set for 600 TFLOP/s. The printed model assumes half of that."""
    monkeypatch.setattr("tests.cuda.model.FLOP_PER_S", 600e12)


@pytest.fixture
def model(monkeypatch):
    """The model, which here also refuses what must never reach a GPU."""
    from tests.cuda import model

    class Strict(model.Count):
        def charge(self, name, args, given, ins, outs):
            if name.startswith(("convolution", "upsample_tri")):
                assert all(tensor.numel() < 2**31 for tensor in ins + outs)
                assert all(t.shape[1] == 1 or t.stride(1) == 1 for t in ins[:1] if t.shape[1] > 4)
            wide = [t for t in outs if t.ndim == 5 and t.dtype == torch.float32 and t.shape[1] > 4 and t.shape[2] > 3]
            assert not wide, f"{name} makes a float32 activation"
            super().charge(name, args, given, ins, outs)

    def ours(step, size, triton=True, **settings):
        with monkeypatch.context() as patch:
            patch.setenv("MONAI_EXT_KERNELS", str(int(triton)))
            patch.setattr(model, "Count", Strict)
            return model.count(AutoencoderKlMaisi, step, size, **settings)

    return ours


@functools.cache
def peer(step, size):
    from tests.cuda import model

    return model.count(model.Monai, step, size)


@pytest.mark.parametrize("case", [*CASES, *OTHER_SIZES], ids=str)
def test_speed_and_peak_beside_monai(case, model):
    ours = model(case.step, case.size, case.triton, num_splits=case.num_splits, dim_split=1)
    theirs = peer(case.step, case.size)
    assert theirs.seconds / ours.seconds >= case.speed
    assert ours.peak / theirs.peak <= case.peak
    assert ours.link == 0 and ("triton_finish" in ours.by) == case.triton


def estimate(step, size, **settings):
    from tests.cuda import model

    with model.fake_cuda(), torch.autocast("cuda", torch.float16):
        with torch.device("cuda"):
            network = AutoencoderKlMaisi(**model.MAISI, **settings)
        return network.estimate_memory((1, 1, *size) if step == "encode" else (1, 4, *(n // 4 for n in size)), step)


@pytest.mark.parametrize("step", ["encode", "decode"])
def test_the_largest_ct_in_16_gb(step, model):
    """Without Triton the count takes minutes: `MONAI_EXT_KERNELS=0 python -m tests.cuda.model budgets` prints it."""
    counted = model(step, (512, 512, 768), max_memory="16GB")
    expected = estimate(step, (512, 512, 768), max_memory="16GB")
    assert counted.seconds <= 9 and counted.link == expected.scratch == 0
    assert counted.peak < expected.peak <= min(16e9, 1.15 * counted.peak)


@pytest.mark.parametrize("step", ["encode", "decode"])
def test_the_estimate_without_a_budget(step, model):
    counted = model(step, (256, 256, 128))
    assert counted.peak < estimate(step, (256, 256, 128)).peak <= 1.15 * counted.peak


@pytest.mark.parametrize("step", plain.GPU_SIZES)
def test_the_plain_autoencoder_beside_monai(step):
    from tests.cuda import model

    ours, theirs = (
        model.count(who["network"], step, plain.GPU_SIZES[step], plain.BRATS) for who in (plain.OURS, plain.PEER)
    )
    assert theirs.seconds / ours.seconds >= 2 and ours.peak / theirs.peak <= 0.55
    assert not ours.contiguous_convolutions


@pytest.mark.parametrize("case", denoiser.GPU_CASES, ids=str)
def test_the_denoiser_beside_monai(case):
    from tests.cuda import model

    ours = model.count_denoiser(case, True)
    theirs = peer_denoiser(case._replace(triton=True, speed=None, peak=None))
    assert theirs.seconds / ours.seconds >= case.speed
    assert ours.peak / theirs.peak <= case.peak
    assert theirs.contiguous_convolutions and not ours.contiguous_convolutions


@pytest.mark.parametrize(("step", "speed"), [("sample", 2), ("train", 1.5)])
def test_the_default_size_takes_fewer_launches_and_less_of_the_device(step, speed):
    from tests.cuda import model

    ours, theirs = (model.count_denoiser(denoiser.Case(step, denoiser.DEFAULT, None, None), own) for own in (1, 0))
    assert theirs.seconds / ours.seconds >= speed and ours.launches <= 0.7 * theirs.launches


@functools.cache
def peer_denoiser(case):
    from tests.cuda import model

    return model.count_denoiser(case, False)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("hooked", [False, True])
def test_no_convolution_is_contiguous_even_in_a_block_that_runs_as_modules(cls, hooked):
    from tests.cuda import model

    with model.fake_cuda(), torch.autograd.set_multithreading_enabled(False):
        with torch.device("cuda"):
            network = accelerate(
                cls(**arguments_for(cls, resblock_updown=hooked, in_channels=1, num_class_embeds=None))
            )
            inputs = [
                torch.empty(1, 1, 4, 4, 4),
                torch.ones(1),
                *[torch.empty(1, 2, 8, 8, 8)] * ("Control" in cls.__name__),
            ]
        for layer in network.modules() if hooked else ():
            layer.register_forward_hook(lambda *_: None)
        with model.Count() as counted:
            with torch.autocast("cuda", torch.float16):
                out = network(*inputs)
            out[-1].sum().backward()
    assert counted.by["conv"] and not counted.contiguous_convolutions


@pytest.mark.parametrize("job", ["denoiser", "sample"])
def test_the_largest_ct_is_trained_on_and_denoised_in_24_gb(job):
    """Decoding follows within `max_memory`."""
    from tests.cuda import model

    assert model.count_job(job, (128, 128, 192)) <= 24e9


def test_a_budget_is_refused_in_bfloat16_on_a_gpu_that_lacks_it():
    from tests.cuda import model

    with model.fake_cuda(), torch.no_grad(), torch.autocast("cuda", torch.bfloat16), torch.device("cuda"):
        network = AutoencoderKlMaisi(**model.MAISI, max_memory="5GB")
        with (
            mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
            pytest.raises(ValueError, match="Use float16"),
        ):
            network.encode(torch.empty(1, 1, 64, 64, 64))
