"""`torch.compile` for volumes of any size, with a cache on disk that is safe to copy."""

from __future__ import annotations

import atexit
import hashlib
import logging
import os
import platform
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monai_ext import __version__
from monai_ext.utils.files import atomic_path
from monai_ext.utils.hardware import cpu_flags
from monai_ext.utils.torch_compat import inductor_cache_folders, mark_dynamic

logger = logging.getLogger(__name__)

_OUR_VARIABLE = "MONAI_EXT_COMPILE_CACHE"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "monai_ext", "compile")
    return Path(os.environ.get(_OUR_VARIABLE) or default)


def machine_key(device: torch.device) -> str:
    """Everything that compiled code takes for granted, so that another machine's is never loaded."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    software = (__version__, torch.__version__, sys.version_info[:2], platform.libc_ver())
    facts = (software, platform.machine(), sorted(cpu_flags() or ()), hardware)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class Artefacts:
    """The compiler's files: a private folder while the process runs, and one archive between runs.

    A damaged library crashes the process that loads it. So the compiler never works in a shared folder, and gets only
    files whose checksums in the archive are right. `torch.compiler.save_cache_artifacts` would leave the libraries out.
    """

    def __init__(self, archive: Path, folder: Path) -> None:
        self.archive = archive
        self.folder = folder
        try:
            with zipfile.ZipFile(archive) as packed:
                packed.extractall(folder)
        except FileNotFoundError:
            pass
        except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
            logger.warning(f"The compile cache {archive} is damaged ({error}), and will be made again.")
            shutil.rmtree(folder)
            folder.mkdir()
        self._stored = self._files()

    def _files(self) -> set[Path]:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path for path in files if path.suffix not in (".lock", ".pyc", ".gch")}

    def store(self) -> None:
        """Write the archive again if the compiler has made new files."""
        files = self._files()
        if files <= self._stored:
            return
        self._stored = files
        try:
            self.archive.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(self.archive) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as packed:
                for path in sorted(files):
                    packed.write(path, path.relative_to(self.folder))
        except OSError as error:
            logger.warning(f"The compile cache {self.archive} can't be written ({error}). Set MONAI_EXT_COMPILE_CACHE.")


@cache
def _artefacts(device: torch.device) -> Artefacts:
    folder = tempfile.mkdtemp(prefix="monai_ext_compile_")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Artefacts(cache_folder() / f"{machine_key(device)}.zip", Path(folder))


@contextmanager
def _compile_cache(device: torch.device) -> Iterator[None]:
    """Point the compiler at our cache for one call, unless the user has chosen a folder for it, and none for us."""
    # PyTorch writes its default into the variable, so the variable's presence doesn't show that the user set it.
    earlier, default = inductor_cache_folders()
    if earlier != default and not os.environ.get(_OUR_VARIABLE):
        yield
        return
    artefacts = _artefacts(device)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(artefacts.folder)
    try:
        yield
    finally:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = earlier
    artefacts.store()


def call_compiled(method: Callable, x: Tensor) -> Any:
    """`method(x)`, compiled once for all sizes. PyTorch keeps the result with the method's code."""
    x = x.contiguous().detach()
    # Axis by axis: with `dynamic=True`, axes that happen to be equal in the first scan would have to stay equal.
    for axis in range(2, x.ndim):
        mark_dynamic(x, axis)
    with _compile_cache(x.device):
        return torch.compile(method, fullgraph=True)(x)
