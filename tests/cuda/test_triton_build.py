"""Every Triton kernel, built for real GPUs through the code that launches it. This needs no GPU."""

import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from monai_ext.ops.cuda import check
from monai_ext.ops.geometry import SAME, UP

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="it only interprets")]


@pytest.fixture
def build(monkeypatch):
    """Makes launches compile for an architecture instead, and returns the list that their results go to."""
    from triton.backends.compiler import GPUTarget

    from monai_ext.ops.cuda import operators

    compiled, built = operators.compiled, []

    class Builder:
        def __init__(self, kernel, aligned):
            self.kernel, self.aligned = kernel, aligned

        def __getitem__(self, grid):
            def warm_up(*arguments, **keywords):
                built.append(
                    (self.aligned, compiled(self.kernel, self.aligned).warmup(*arguments, grid=grid, **keywords))
                )

            return warm_up

    def start(architecture):
        driver = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(operators, "compiled", Builder)
        return built

    yield start
    compiled.cache_clear()


def backend(dtype):
    from monai_ext.ops.cuda.fused import TritonBackend

    return TritonBackend(dtype, torch.device("cpu"))


def launch_as_the_check_does(dtype):
    for channels in check.CHANNELS:
        list(check.operator_results(backend(dtype), dtype, channels))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_build_without_spills(architecture, dtype, build, tmp_path):
    built = build(architecture)
    launch_as_the_check_does(dtype)
    kernels = {kernel.hash: (aligned, kernel) for aligned, kernel in built}
    assert len(kernels) == 14  # Six kernels in two forms, and the two for a norm's factors and its gradient's terms.
    cuobjdump = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    for aligned, kernel in kernels.values():
        (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.run([cuobjdump, "-res-usage", cubin], capture_output=True, text=True, check=True).stdout
        assert "STACK:0 " in usage and "LOCAL:0 " in usage, (kernel.name, usage)  # Spills would go there.
        if aligned:
            ptx = kernel.asm["ptx"]
            assert "ld.global.v4" in ptx and not re.search(r"(ld|st)\.global\.b16", ptx), kernel.name


def test_no_scan_needs_a_kernel_that_the_check_has_not_run(build):
    from monai_ext.ops.stage import Stage
    from tests.ops.contract import check_stage

    built = build(90)
    launch_as_the_check_does(torch.float16)
    checked = {kernel.hash for _, kernel in built}
    for size in ((1, 16, 9), (5, 1, 32)):
        for channels in (1, 4, 32, 125):
            for stage in (Stage(SAME, channels, 16, 1, 1e-6, True), Stage(UP, channels, channels)):
                with pytest.raises(AssertionError):  # Nothing has run, so the results are wrong.
                    check_stage(backend(torch.float16), stage, size, 1e-2, batch=1)
    assert len(built) > 200 and {kernel.hash for _, kernel in built} == checked
