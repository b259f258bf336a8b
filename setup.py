"""Builds the native code where there is a compiler for it. Everything else about the package is in setup.cfg."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "monai_ext.ops.cpu.native"
FOLDER = Path(*PACKAGE.split("."))
native = runpy.run_path(str(FOLDER / "build.py"))


class BuildLibraries(build_ext):
    """The extensions are plain shared libraries for `ctypes`. They use neither Python's headers nor PyTorch's."""

    def get_ext_filename(self, fullname):
        *package, instructions = fullname.split(".")
        return str(Path(*package, native["library_name"](instructions)))

    def get_export_symbols(self, ext):
        return []

    def build_extensions(self):
        self.parallel = None  # All of them are made from one source, so they would write the same object file.
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildLibraries},
    ext_modules=[
        Extension(
            f"{PACKAGE}.{instructions}",
            sources=[native["SOURCE"].as_posix()],
            extra_compile_args=[*native["FLAGS"], *native["INSTRUCTION_SETS"][instructions]],
            extra_link_args=["-pthread"],
            optional=True,
        )
        for instructions in native["instruction_sets"]()
    ],
)
