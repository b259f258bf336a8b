import io
import logging
import os
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from monai.inferers import sliding_window_inference
from tqdm import tqdm

from monai_ext.runtime import compilation, runtime
from monai_ext.runtime.compilation import Artefacts
from monai_ext.runtime.runtime import Runtime
from monai_ext.utils.hardware import free_memory
from tests.reference import assert_equal, build, error, monai_twin, volume

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "'half'.*auto, float32, tf32"),
        ({"precision": "tf32", "device": "cpu"}, "only on CUDA"),
        ({"dim_split": 3}, "0, 1 or 2"),
        ({"window": "big"}, "'maisi'"),
        ({"window": [8, 8]}, "list of three"),
        ({"device": "gpu"}, "'gpu'"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"max_memory": "a lot"}, "'a lot'"),
        ({"ranks_per_volume": 2, "num_splits": 2}, "torchrun"),
        ({"scratch_dir": "absent"}, "absent"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Runtime(**options)


@pytest.mark.parametrize(("flags", "warns"), [({"avx2"}, True), ({"avx512_bf16"}, False)])
def test_an_emulated_precision_is_pointed_out(monkeypatch, caplog, flags, warns):
    monkeypatch.setattr(runtime, "cpu_flags", lambda: flags)
    network, x = build(), volume(1, 1, 8, 8, 8)
    mu, _ = Runtime(precision="bfloat16", device="cpu").encode(network, x)
    assert ("emulates bfloat16" in caplog.text) == warns
    assert mu.dtype == torch.float32
    assert 1e-4 < error(mu, monai_twin(network).encode(x)[0]) < 8e-2


@pytest.mark.parametrize(("peaks_free", "streams"), [(1.5, False), (1.2, True), (1e-6, True), (None, False)])
def test_a_scan_that_does_not_fit_is_streamed(monkeypatch, caplog, peaks_free, streams):
    network, x = build(), volume(1, 1, 96, 64, 64)
    free = peaks_free and int(peaks_free * network.estimate_memory(x.shape, "encode").peak)
    monkeypatch.setattr(runtime, "free_memory", lambda device: free)
    with caplog.at_level(logging.INFO), torch.no_grad():
        assert_equal(Runtime(device="cpu").encode(network, x), network.encode(x))
    assert ("streams" in caplog.text) == streams
    assert network.max_memory is None


def test_auto_is_float16_on_cuda_and_is_the_default(monkeypatch):
    assert Runtime(precision="auto", device="cpu").precision == "float32"
    monkeypatch.setattr(runtime, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace())
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())
    auto = Runtime()
    assert (auto.continuing("float32").precision, torch.backends.cudnn.allow_tf32) == ("float32", False)
    assert (auto.precision, Runtime(precision="float32").continuing("float16").precision) == ("float16", "float32")


@pytest.mark.parametrize(("capability", "is_offered"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_is_neither_taken_nor_recommended_on_an_old_gpu(monkeypatch, capability, is_offered):
    monkeypatch.setattr(runtime, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace())
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())
    auto = Runtime(precision="auto")
    assert ("bfloat16" in auto.overflow_cure, "float32" in auto.overflow_cure) == (is_offered, True)
    for make in (partial(Runtime, precision="bfloat16"), partial(auto.continuing, "bfloat16")):
        if is_offered:
            assert make().precision == "bfloat16"
        else:
            with pytest.raises(ValueError, match=r"cuda:0 has 7\.5\. Use --precision float16 or float32"):
                make()


def watch(network, monkeypatch, note):
    """Call `note` with the input whenever the network is about to encode."""
    encode = network.encode
    monkeypatch.setattr(network, "encode", lambda x: note(x) or encode(x), raising=False)


@pytest.mark.parametrize(("dim_split", "expected"), [(None, [1, 2]), (0, [0, 0])])
def test_each_volume_is_split_along_its_longest_axis(dim_split, expected, monkeypatch):
    runner, axes = Runtime(num_splits=2, dim_split=dim_split, device="cpu"), []
    network = runner.place(build())
    watch(network, monkeypatch, lambda _: axes.append(network.dim_split))
    for x in (volume(1, 1, 8, 16, 12), volume(1, 1, 8, 8, 12)):
        assert_equal(runner.encode(network, x), monai_twin(build()).encode(x))
    assert axes == expected


@pytest.mark.parametrize(("max_memory", "failures", "calls"), [(None, 1, 2), ("1GB", 1, 1), (None, 99, None)])
def test_a_pass_that_runs_out_of_memory_gets_a_smaller_budget_if_that_was_ours(
    max_memory, failures, calls, monkeypatch
):
    def run_out(_):
        budgets.append(network.max_memory or network.estimate_memory(x.shape, "encode").peak)
        if len(budgets) <= failures:
            raise torch.OutOfMemoryError

    network, x, budgets = build(), volume(1, 1, 96, 64, 64), []
    watch(network, monkeypatch, run_out)
    runner = Runtime(max_memory=max_memory, device="cpu")
    if calls == 2:
        with torch.no_grad():
            assert_equal(runner.encode(network, x), build().encode(x))
    else:
        with pytest.raises(torch.OutOfMemoryError):
            runner.encode(network, x)
    assert budgets == sorted(set(budgets), reverse=True)
    assert len(budgets) == calls if calls else budgets[-1] == network.estimate_memory(x.shape, "encode").minimum
    assert network.max_memory is None


@torch.no_grad()
def test_windows_are_those_of_monais_inferer_around_monais_network():
    network, x = build(), volume(1, 1, 40, 20, 12)
    twin, runner = monai_twin(network), Runtime(window=[20, 20, 16], device="cpu")
    blend = partial(sliding_window_inference, sw_batch_size=1, overlap=0.4, mode="gaussian")
    mu, sigma = runner.encode(network, x)
    assert_equal([mu, sigma], [blend(x, (20, 20, 12), predictor=lambda x, i=i: twin.encode(x)[i]) for i in (0, 1)])
    assert_equal([runner.decode(network, mu)], [blend(mu, (5, 5, 3), predictor=twin.decode)])
    assert error(mu, twin.encode(x)[0]) > 1e-2
    thin = x[..., :8]  # It is longer than a window, but has no more voxels.
    assert_equal(runner.encode(network, thin), twin.encode(thin))


def test_a_long_pass_shows_the_time_left_without_hooks(monkeypatch):
    screen, network = io.StringIO(), build()
    always = {"file": screen, "disable": False, "delay": 0, "mininterval": 0, "miniters": 0}
    monkeypatch.setattr(runtime, "tqdm", lambda **options: tqdm(**options | always))
    watch(network, monkeypatch, lambda _: any(module._forward_hooks for module in network.modules()) and pytest.fail())
    Runtime(num_splits=2, device="cpu").encode(network, volume(1, 1, 64, 32, 32))
    shown = [int(percent) for percent in re.findall(r"encode: +(\d+)%.*? so far, \d\d:\d\d left", screen.getvalue())]
    assert shown == sorted(shown)
    assert (len(set(shown)) > 4, shown[-1]) == (True, 100)


def test_nvidias_windows():
    windows = Runtime(window="maisi").windows
    assert windows.size_for("encode", [512, 256, 768], 4) == [320, 256, 160]
    assert windows.size_for("decode", [128, 64, 192], 4) == [80, 64, 80]
    with pytest.raises(ValueError, match="multiples of 4"):
        Runtime(window=30).encode(build(), volume(1, 1, 8, 8, 8))


GIB = 2**30


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8 * GIB),
        ({"memory.max": "max", "memory.current": GIB, "memory.stat": "inactive_file 0\nactive_file 0"}, 8 * GIB),
        (
            {
                "job/memory.max": 4 * GIB,
                "job/memory.current": 3 * GIB,
                "job/memory.stat": f"inactive_file {GIB}\nactive_file 0",
            },
            2 * GIB,
        ),
        (
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": GIB,
                "memory/memory.stat": "total_inactive_file 0\ntotal_active_file 0",
            },
            3 * GIB,
        ),
    ],
)
def test_free_memory_heeds_the_container(tmp_path, monkeypatch, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if files:  # Otherwise this is a system without /proc, such as macOS.
        files["proc/self/cgroup"] = "0::/job/step"
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_memory(CPU, tmp_path) == expected
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free_memory(CPU, tmp_path) == expected // 2


@pytest.mark.parametrize("damage", [None, lambda b: b[:-40], lambda b: b[:300] + b"xx" + b[302:], lambda b: b""])
def test_the_compiler_gets_whole_artefacts_or_none(tmp_path, damage):
    first, second, archive, content = tmp_path / "a", tmp_path / "b", tmp_path / "cache/key.zip", os.urandom(1000)
    first.mkdir(), second.mkdir()
    artefacts = Artefacts(archive, first)
    (first / "kernel.so").write_bytes(content)
    artefacts.store()
    if damage:
        archive.write_bytes(damage(archive.read_bytes()))
    Artefacts(archive, second)
    assert [path.read_bytes() for path in second.iterdir()] == ([] if damage else [content])


def test_another_processor_gets_other_artefacts(monkeypatch):
    here = compilation.machine_key(CPU)
    monkeypatch.setattr(compilation, "cpu_flags", lambda: {"other"})
    assert compilation.machine_key(CPU) != here


@pytest.mark.parametrize(("theirs", "ours"), [(True, False), (True, True), (False, False)])
def test_the_users_folder_for_the_compiler_is_obeyed_and_stays_set(tmp_path, monkeypatch, theirs, ours):
    def compile_and_note_the_folder(method, **options):
        return lambda x: used.append(os.environ["TORCHINDUCTOR_CACHE_DIR"]) or method(x)

    used = []
    folder = str(tmp_path / "theirs")
    monkeypatch.setattr(torch, "compile", compile_and_note_the_folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MONAI_EXT_COMPILE_CACHE", str(tmp_path / "ours") if ours else "")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", folder)
    if not theirs:
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    Runtime(compile=True, device="cpu").encode(build(), volume(1, 1, 8, 8, 8))
    assert "monai_ext_compile_" not in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    assert (os.environ.get("TORCHINDUCTOR_CACHE_DIR") == folder) == theirs
    assert used == [folder] if theirs and not ours else "monai_ext_compile_" in used[0]


COMPILE = """
from torch._dynamo.utils import counters
from monai_ext.runtime.runtime import Runtime
from tests.reference import *

runtime, network = Runtime(compile=True, device="cpu"), build()
for size in [(16, 16, 16), (24, 9, 30), (64, 32, 48)]:
    mu, sigma = runtime.encode(network, volume(1, 1, *size))
    assert_equal([mu, sigma, runtime.decode(network, mu)], infer(monai_twin(network), volume(1, 1, *size)))
print(counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.slow
def test_a_copied_cache_spares_a_second_process_the_compilation(tmp_path):
    def graphs_and_misses(cache):
        env = {**os.environ, "MONAI_EXT_COMPILE_CACHE": str(cache)}
        return subprocess.run(
            [sys.executable, "-c", COMPILE], env=env, check=True, stdout=subprocess.PIPE
        ).stdout.split()

    assert graphs_and_misses(tmp_path / "here") == [b"2", b"2"]
    assert graphs_and_misses((tmp_path / "here").rename(tmp_path / "there")) == [b"2", b"0"]
