"""Activations that are parked in files, because they don't fit in the memory budget."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from monai_ext.ops.memory import tensor_on, trim_heap
from monai_ext.utils.sizes import format_size


class Scratch:
    """Makes tensors whose memory is a file, so that only the part in use counts against the process.

    The files have no name, so the system removes them however the process ends. While the host has memory to spare,
    they live in its page cache.

    Args:
        folder: where to make the files. By default, the system's temporary folder.
        above: activations of more bytes than this are parked.
    """

    def __init__(self, folder: str | os.PathLike | None, above: int) -> None:
        self.folder = os.fspath(folder or tempfile.gettempdir())
        self.above = above
        self._maps: WeakSet[mmap.mmap] = WeakSet()

    def check_space(self, needed: int) -> None:
        if not os.path.isdir(self.folder) or not os.access(self.folder, os.W_OK):
            raise OSError(f"The scratch folder {self.folder} isn't a writable folder. Make it, or set scratch_dir.")
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(
                f"This volume needs {format_size(needed)} of scratch space, but {self.folder} has {format_size(free)} "
                "free. Set scratch_dir to a larger disk, or raise max_memory."
            )

    def empty(self, shape: Sequence[int], dtype: torch.dtype, outer: int) -> Tensor:
        """An uninitialised CPU tensor, in which each slab along the dimension `outer` is one range of the file."""
        size = math.prod(shape) * dtype.itemsize
        with tempfile.TemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):  # A full disk is then an exception here, and not a signal later.
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
            pages = mmap.mmap(file.fileno(), size)
        self._maps.add(pages)
        return tensor_on(pages, shape, [outer, 0, *(dim for dim in range(2, len(shape)) if dim != outer), 1], dtype)

    def release(self) -> None:
        """Hand the pages that were touched back to the system. Their contents stay in the files."""
        trim_heap()  # What earlier boxes left there would count against the budget too.
        if hasattr(mmap, "MADV_DONTNEED"):
            for pages in self._maps:
                pages.madvise(mmap.MADV_DONTNEED)
