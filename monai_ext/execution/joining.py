"""Concatenating volumes on the engine's spare pages. On a CPU, PyTorch's fresh ones take longer than the copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from monai_ext.ops.memory import empty, reusing_pages
from monai_ext.utils.torch_compat import without_subclasses


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat(parts, dim)`, in any layout."""
    is_plain = all(type(part) is Tensor and part.is_cpu and part.dtype == parts[0].dtype for part in parts)
    return _Join.apply(dim, *parts) if is_plain else torch.cat(list(parts), dim)


class ToBeJoined(Tensor):
    """A view of a skip connection, which makes the `torch.cat` in MONAI's block a `join`."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            if func is not torch.cat:
                return func(*args, **kwargs or {})
            parts = [part.as_subclass(Tensor) if type(part) is cls else part for part in args[0]]
        return join(parts, *args[1:], **kwargs or {})


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *parts: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.lengths = [part.shape[dim] for part in parts]
        shape = list(parts[0].shape)
        shape[dim] = sum(ctx.lengths)
        with reusing_pages():
            return torch.cat(parts, dim, out=empty(shape, parts[0].dtype, parts[0].device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.lengths, ctx.dim)
