"""How the native back end is chosen and called: threads, forks, memory, and the checks of its operators."""

import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from monai_ext.ops.cpu.native import build, library, operators
from monai_ext.ops.cpu.native.backend import NativeBackend
from monai_ext.ops.cpu.pytorch import TorchBackend
from monai_ext.ops.geometry import DOWN, POINT, SAME, UP
from monai_ext.ops.memory import empty
from monai_ext.ops.select import choose_backend
from monai_ext.ops.stage import Stage
from tests.reference import assert_equal, exact_twin, infer, volume
from tests.reference import build as build_network

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not library.usable(), reason=str(library.problem("portable")))


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("MONAI_EXT_KERNELS", raising=False)


@pytest.fixture
def library_folder(tmp_path, monkeypatch):
    """An empty folder in which the libraries are looked for."""
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    library.load.cache_clear(), library.problem.cache_clear()
    yield tmp_path
    library.load.cache_clear(), library.problem.cache_clear()


def best(threads=4):
    return NativeBackend(torch.float32, CPU, library.usable()[-1], threads)


def random_volume(*shape):
    return empty(shape, torch.float32, CPU).normal_()


def eventually(condition):
    """The system goes on listing a thread for a moment after it has ended."""
    return any(condition() or time.sleep(0.01) for _ in range(500))


def make_work():
    """A function that runs one stage both ways on several threads, and returns the bytes of all results."""
    x, grad, weight = random_volume(1, 32, 24, 20, 28), random_volume(1, 32, 24, 20, 28), torch.randn(32, 32, 3, 3, 3)

    def work():
        kernel = best().kernel(Stage(SAME, 32, 32), weight, torch.zeros(32), x.shape)
        out, borders = torch.empty_like(x), ((1, 1),) * 3
        moments = kernel.forward(x, borders, None, None, out, True)
        kernel.backward_weights(x, borders, None, grad)
        results = out, moments, kernel.backward_input(grad, borders, x.shape, None), *kernel.weight_gradients()
        return b"".join(result.numpy().tobytes() for result in results)

    return work


def test_results_are_the_same_every_time_and_from_two_threads_at_once():
    works = make_work(), make_work()
    expected = [work() for work in works]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda work: work(), works * 3)) == expected * 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its data loaders")
def test_a_forked_process_can_go_on():
    work = make_work()
    expected = work()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(work() != expected), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs Linux's OpenMP")
@pytest.mark.parametrize("threads", [2, 4])
def test_a_call_runs_on_pytorchs_own_threads_and_leaves_them_all(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    x = random_volume(1, 64, 64, 64, 32).fill_(3)
    pool = {thread.id for thread in psutil.Process().threads()}
    with ThreadPoolExecutor(1) as watcher:
        seen = watcher.submit(lambda: {each.id for _ in range(50) for each in psutil.Process().threads()})
        while not seen.done():
            assert (best(threads).moments(x)[1] == 3).all()
        assert len(seen.result() - pool) == 1  # The watcher itself.
    x.add_(1)
    assert eventually(lambda: {thread.id for thread in psutil.Process().threads()} <= pool)


@pytest.mark.skipif("avx512" not in library.usable(), reason="needs AVX-512")
def test_eight_channels_get_the_vectors_that_they_fill():
    chosen = [best().instructions_for(Stage(SAME, channels, 32)) for channels in (4, 8, 16, 64)]
    assert chosen == ["avx512", "avx2", "avx512", "avx512"]


@pytest.mark.parametrize(("kind", "length"), [(SAME, 4), *((kind, 16) for kind in (SAME, UP, DOWN, POINT))])
def test_the_work_space_is_what_is_allocated_and_is_freed(kind, length, monkeypatch):
    x, stage, sizes = random_volume(2, 24, 12, 14, length), Stage(kind, 24, 40), []
    out = random_volume(*stage.output_shape(x.shape))
    for module in ("memory", "cpu.native.backend"):
        monkeypatch.setattr(
            f"monai_ext.ops.{module}.empty", lambda shape, *_: sizes.append(4 * shape[0]) or torch.empty(shape)
        )
    kernel = best().kernel(stage, torch.randn(40, 24, *[1 if kind is POINT else 3] * 3), torch.zeros(40), out.shape)
    for _ in range(2):
        kernel.forward(x, (kind.halo,) * 3, None, None, out, False)
    assert sizes == [size for size in best().work_space(stage, out.shape, x.shape, out.shape) if size]
    del kernel
    assert operators.scratch()._data.numel() == 0


def test_a_network_follows_changes_of_its_weights():
    network, x = build_network(), volume(1, 1, 12, 12, 12)
    with torch.no_grad():
        infer(network, x)
        for weight in network.parameters():
            weight.data.mul_(1.25)
        assert_equal(infer(network, x), infer(exact_twin(network), x))


def test_the_fastest_instructions_are_chosen_with_pytorchs_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    backend, reason = choose_backend(torch.float32, CPU, 3)
    assert backend == best(7)
    assert backend.instructions in reason
    if (capability := torch.backends.cpu.get_cpu_capability().lower()) in build.INSTRUCTION_SETS:
        assert capability in library.usable()


@pytest.mark.parametrize(
    ("setting", "dtype", "dims", "flags", "reason"),
    [
        ("0", torch.float32, 3, set(), "MONAI_EXT_KERNELS is 0"),
        ("1", torch.float64, 3, set(), "float64"),
        ("", torch.float32, 2, set(), "3D"),
        ("", torch.bfloat16, 3, {"amx_bf16"}, "matrix units"),
    ],
)
def test_when_pytorchs_operators_are_chosen(setting, dtype, dims, flags, reason, monkeypatch):
    monkeypatch.setenv("MONAI_EXT_KERNELS", setting)
    monkeypatch.setattr("monai_ext.ops.cpu.pytorch.cpu_flags", lambda: flags)
    choice = choose_backend(dtype, CPU, dims)
    assert choice.backend == TorchBackend(dtype, CPU)
    assert reason in choice.reason


def test_instructions_can_be_forced(monkeypatch):
    for name in library.usable():
        monkeypatch.setenv("MONAI_EXT_KERNELS", name.upper())
        assert choose_backend(torch.float32, CPU, 3).backend.instructions == name
    monkeypatch.setenv("MONAI_EXT_KERNELS", "sse")
    with pytest.raises(ValueError, match=r"'sse'.* 0 or to one of portable, avx2, avx512"):
        choose_backend(torch.float32, CPU, 3)


@pytest.mark.parametrize(
    ("file", "reason"),
    [(None, "wasn't built"), ("portable.0123.so", "other sources"), (build.library_name("portable"), "portable")],
)
def test_a_library_that_is_missing_stale_or_broken_is_not_used(library_folder, file, reason, monkeypatch):
    if file:
        (library_folder / file).write_text("not a library")
    choice = choose_backend(torch.float32, CPU, 3)
    assert isinstance(choice.backend, TorchBackend)
    assert reason in choice.reason
    monkeypatch.setenv("MONAI_EXT_KERNELS", "portable")
    with pytest.raises(ValueError, match=reason):
        choose_backend(torch.float32, CPU, 3)


def test_instructions_that_the_processor_lacks_are_not_loaded(library_folder):
    for path in build.SOURCE.parent.glob("*.so"):
        shutil.copy(path, library_folder)
    library.load("portable").processor_level = lambda: 0
    assert library.usable() == ["portable"]
    assert "no AVX2 instructions" in library.problem("avx2")


def good_arguments():
    """For each operator, arguments that it accepts."""
    x, out, factor = random_volume(2, 4, 5, 6, 7), random_volume(2, 3, 5, 6, 7), torch.ones(2, 4)
    prepared = torch.zeros(library.load("portable").prepared_floats(4, 3, 27, True))
    source = {"footprint": x, "scale": factor, "shift": factor, "silu": True, "upsampling": ""}
    source |= {"origin": [-1] * 3, "taps": [3] * 3, "stride": 1, "winograd": True, "few_tiles": False}
    norm = {"x": x, "grad": x.clone(), "mean": factor, "scale": factor, "shift": factor, "silu": True}
    return {
        "prepare": {"weight": torch.ones(3, 4, 27), "taps": list(range(27)), "winograd": True, "prepared": prepared},
        "convolve": {"out": out, "moments": torch.zeros(3, 2, 3, 1).double(), "prepared": prepared, "order": []}
        | {"bias": torch.ones(3), "residual": out, **source},
        "weight_gradient": {
            "weight": torch.zeros(3, 4, 3, 3, 3),
            "bias": torch.zeros(3).double(),
            "grad": out,
            **source,
        },
        "upsampling_gradient": {
            "coarse": x,
            "fine": random_volume(2, 4, 10, 2, 14),
            "origin": [0, 10, 0],
            "upsampling": "linear",
        },
        "moments": {"result": torch.zeros(3, 2, 4, 1).double(), "x": x},
        "norm_sums": {"sums": torch.zeros(2, 2, 4).double(), **norm},
        "norm_backward": {"offset": factor, "slope": factor, **norm},
    }


def call(name, arguments):
    getattr(torch.ops.monai_ext, name)(**{"instructions": "portable", "threads": 1, **arguments})


def test_every_tensor_of_every_operator_is_checked():
    for name, arguments in good_arguments().items():
        call(name, arguments)
        for key, good in arguments.items():
            if not isinstance(good, torch.Tensor):
                continue
            wrong = [good.int(), good[:-1], good[None], good[:0]]
            if (name, key) == ("prepare", "weight"):
                wrong[1] = good[:, :-1]
            else:  # The same shape, with a gap after each element.
                wrong.append(torch.stack([good, good], -1)[..., 0])
            for bad in wrong:
                with pytest.raises(ValueError, match="must"):
                    call(name, arguments | {key: bad})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("convolve", {"threads": 0}),
        ("convolve", {"shift": None}),
        ("convolve", {"upsampling": "linear"}),
        ("convolve", {"stride": 2}),
        ("convolve", {"stride": 3, "winograd": False}),
        ("convolve", {"winograd": False}),
        ("convolve", {"few_tiles": True}),
        ("convolve", {"few_tiles": True, "prepared": torch.ones(3, 4, 27)}),
        ("convolve", {"few_tiles": True, "prepared": torch.ones(3, 5, 27), "order": list(range(27))}),
        ("weight_gradient", {"few_tiles": True, "winograd": False}),
        ("convolve", {"taps": [3, 3, 2]}),
        ("convolve", {"origin": [0, 0]}),
        ("convolve", {"origin": [0, 0, 2**62]}),
        ("convolve", {"out": random_volume(2, 3, 1, 6, 7).expand(-1, -1, 5, -1, -1)}),
        ("convolve", {"residual": random_volume(2, 3, 5, 6, 6)}),
        ("prepare", {"taps": [27] * 27}),
        ("prepare", {"taps": [0]}),
        ("upsampling_gradient", {"upsampling": "cubic"}),
        ("upsampling_gradient", {"origin": [0, 11, 0]}),
        ("upsampling_gradient", {"origin": [0, 0, -1]}),
    ],
)
def test_other_wrong_arguments_are_refused(name, change):
    with pytest.raises(ValueError):
        call(name, good_arguments()[name] | change)
