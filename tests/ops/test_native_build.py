"""The native code under the sanitizers, and the package without it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from monai_ext.ops.cpu.native import build, library

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

SANITIZED_TESTS = """
import pathlib, sys, pytest
from monai_ext.ops.cpu.native import build
build.FOLDER = pathlib.Path(sys.argv[1])
sys.exit(pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", "tests/ops/test_native.py", "-k", sys.argv[2]]))
"""
WHICH_BACK_END = """
import sys, torch, monai_ext.ops.select as select
assert select.__file__.startswith(sys.argv[1])
print(select.choose_backend(torch.float32, torch.device("cpu"), 3))
"""


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
def test_the_sweep_under_addresssanitizer_and_ubsan(tmp_path):
    assert library.usable(), "Build the native code first: python setup.py build_ext --inplace"
    name = os.environ.get("MONAI_EXT_KERNELS") or library.usable()[-1]
    shutil.copy(build.FOLDER / build.library_name("portable"), tmp_path)  # It is asked what the processor can do.
    flags = [*build.FLAGS, *build.INSTRUCTION_SETS[name], "-O1", "-g1", "-shared", "-fPIC"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    output("g++", *flags, build.SOURCE, "-o", tmp_path / build.library_name(name))
    runtimes = " ".join(output("g++", f"-print-file-name={file}") for file in ("libasan.so", "libstdc++.so"))
    environment = os.environ | {"LD_PRELOAD": runtimes, "ASAN_OPTIONS": "detect_leaks=0"}
    report = output(
        sys.executable, "-c", SANITIZED_TESTS, tmp_path, f"{name} and not 32_bits", cwd=ROOT, env=environment
    )
    assert "passed" in report
    assert "skipped" not in report


@pytest.mark.parametrize("editable", [False, True])
def test_it_installs_without_a_compiler(tmp_path, editable):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "monai_ext", source / "monai_ext", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, *["-e"] * editable, source]
    output(sys.executable, *install, env=environment)
    place = source if editable else site
    environment = os.environ | {"PYTHONPATH": str(place), "MONAI_EXT_KERNELS": ""}
    choice = output(sys.executable, "-c", WHICH_BACK_END, place, cwd=tmp_path, env=environment)
    assert "TorchBackend" in choice
    assert "wasn't built" in choice
