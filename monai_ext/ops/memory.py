"""Allocation of activations and work buffers."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SPARE_BYTES = 1 << 29
_SLACK_BYTES = 16 << 20  # The most by which reused pages may exceed their tensor, which adds to the peak.

reuses_pages: ContextVar[bool] = ContextVar("reuses_pages", default=False)
_spare: list[mmap.mmap] = []


@contextmanager
def reusing_pages() -> Iterator[None]:
    """Large tensors that are made within this leave their pages to the next. Fresh ones can cost more than a stage."""
    token = reuses_pages.set(True)
    try:
        yield
    finally:
        reuses_pages.reset(token)


def strides_of(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides of a dense tensor whose dimensions lie in memory in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * shape[dim]
    return strides


def memory_order(ndim: int, outer: int | None = None) -> list[int]:
    """The channels-last order of dimensions. With the spatial axis `outer` first, each slab along it is contiguous."""
    order = [0, *range(2, ndim), 1][:ndim]
    return order if outer is None else [outer + 2, *(dim for dim in order if dim != outer + 2)]


def is_channels_last(x: Tensor) -> bool:
    """Whether `x`, which need not be dense, is laid out as back ends expect it."""
    if x.ndim == 5 and x.is_contiguous(memory_format=torch.channels_last_3d):
        return True
    channels = x.shape[1]
    steps = [stride for dim, stride in enumerate(x.stride()) if dim != 1 and x.shape[dim] > 1]
    return (channels == 1 or x.stride(1) == 1) and all(step and step % channels == 0 for step in steps)


def tensor_on(pages: mmap.mmap | memoryview, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor on mapped memory. It is not a view, because autograd restricts the views that a function returns."""
    storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides_of(shape, order))


@lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...], outer: int | None) -> list[int]:
    return strides_of(shape, memory_order(len(shape), outer))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, outer: int | None = None) -> Tensor:
    """An uninitialised tensor in the `memory_order` for `outer`.

    On Linux a large one is mapped directly. Huge pages make its first write five times cheaper, and its memory goes
    back to the system when it dies instead of fragmenting the heap, which makes the peak predictable. Only
    within `reusing_pages` is some of it kept, until a large tensor is made outside.
    """
    size = math.prod(shape) * dtype.itemsize
    if size >= _HUGE_PAGE and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # No huge pages in this kernel, or no memory, which PyTorch's error explains better.
            return tensor_on(_pages(size), shape, memory_order(len(shape), outer), dtype)
    return torch.empty_strided(shape, _strides(tuple(shape), outer), dtype=dtype, device=device)


def _pages(size: int) -> mmap.mmap | memoryview:
    if not reuses_pages.get():
        release_spare_pages()
    try:  # The nearest in size, and rather one that is larger.
        pages = min(_spare, key=lambda spare: max(len(spare) - size, 4 * (size - len(spare))))
        _spare.remove(pages)
    except ValueError:  # There is none, or another thread has taken it.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
    if not reuses_pages.get():
        return pages
    if not size <= len(pages) <= size + min(size, _SLACK_BYTES):
        pages.resize(size)
    view = memoryview(pages)[:size]
    weakref.finalize(view, _keep, pages).atexit = False
    return view


def _keep(pages: mmap.mmap) -> None:
    if len(pages) + sum(map(len, _spare)) <= _SPARE_BYTES:
        _spare.append(pages)


def release_spare_pages() -> None:
    """Hand back what `reusing_pages` has kept."""
    _spare.clear()


def trim_heap() -> None:
    """Hand freed memory back to the system, where the C library can do that."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is not None and hasattr(library, "malloc_trim"):
        library.malloc_trim(0)


class Buffer:
    """Work space that is reused from box to box. Each request invalidates the one before."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._data = torch.empty(0, dtype=dtype, device=device)
        self._views: dict[tuple[int, ...], Tensor] = {}

    def take(self, *shape: int) -> Tensor:
        """A contiguous tensor."""
        if shape not in self._views:
            size = math.prod(shape)
            if size > self._data.numel():
                self._views.clear()
                self._data = empty([size], self._data.dtype, self._data.device)
            self._views[shape] = self._data[:size].view(shape)
        return self._views[shape]

    def volume(self, shape: Sequence[int]) -> Tensor:
        """A channels-last tensor `[N, C, ...]`."""
        return self.take(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
