"""PyTorch's own convolution on one window: the plain twin of the Winograd kernel, and the only kernel on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.ops.geometry import Borders, ConvKind, crop_like
from monai_ext.ops.norm import wide


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode=("linear", "bilinear", "trilinear")[x.ndim - 3])


def pad(x: Tensor, amounts: Sequence[tuple[int, int]]) -> Tensor:
    """Add zeros before and after each spatial axis, or crop it where the amount is negative."""
    flat = [amount for pair in reversed(amounts) for amount in pair]
    return F.pad(x, flat) if any(flat) else x


def padded_input(kind: ConvKind, window: Tensor, borders: Borders) -> Tensor:
    """What a convolution that adds no padding must be given, to produce exactly the box of this window."""
    if kind is ConvKind.UP:
        # The outermost upsampled plane is right at the volume's border, where interpolation clamps. Elsewhere it
        # lacks a neighbour, and isn't needed.
        return pad(upsample(window), [(1 if before else -1, 1 if after else -1) for before, after in borders])
    return pad(window, borders)


def pads_wrongly(x: Tensor) -> bool:
    """Whether a convolution of stride 1 can't be trusted to pad `x` itself.

    With AVX-512, oneDNN in torch 2.13 then returns garbage as the weight's gradient in bfloat16, if the depth is 2.
    """
    if not x.is_cpu or x.ndim != 5:
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return dtype == torch.bfloat16 and x.shape[2] == 2


class DirectKernel:
    """Convolves the windows of one volume, one after another.

    Args:
        kind: which convolution.
        weight: as the layer holds it.
        bias: `[out channels]`.
        dtype: the precision of the arithmetic.
    """

    def __init__(self, kind: ConvKind, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.kind = kind
        self.weight = weight.to(dtype).movedim(1, -1).contiguous().movedim(-1, 1)
        self.bias = bias.to(dtype)
        self._weight_grad: Tensor | None = None
        # PyTorch takes a box for a small input and leaves oneDNN out, which is up to ten times slower. So ask for it.
        self._onednn = (
            weight.is_cpu
            and weight.ndim == 5
            and kind is not ConvKind.TRANSPOSED
            and dtype != torch.float64
            and torch.backends.mkldnn.is_available()
            and bool(torch.backends.mkldnn.enabled)
        )

    @staticmethod
    def work_size(kind: ConvKind, weight: Sequence[int], window: Sequence[int], out: Sequence[int]) -> int:
        """About how many elements the kernel allocates to go forward on tensors of these shapes."""
        padded = math.prod(window) * (2 * 2 ** (len(window) - 2) if kind is ConvKind.UP else 1)
        return 2 * (math.prod(weight) + math.prod(out)) + padded

    def convolve(self, window: Tensor, borders: Borders) -> Tensor:
        x, settings = self._prepare(window, borders)
        if self._onednn:
            stride, padding, dilation = settings[:3]
            return torch.mkldnn_convolution(x, self.weight, self.bias, padding, stride, dilation, 1)
        return torch.convolution(x, self.weight, self.bias, *settings)

    def forward(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        """Write the convolution of `window` to `out`."""
        out.copy_(crop_like(self.convolve(window, borders), out))

    def backward(
        self, window: Tensor, borders: Borders, grad: Tensor, *, for_input: bool, for_weight: bool
    ) -> Tensor | None:
        """Add this window's part to the weight's gradient, and return the window's own gradient."""
        with torch.enable_grad():
            window = window.detach().requires_grad_(for_input)
            x, settings = self._prepare(window, borders)
        grad = grad.to(x.dtype)
        if self.kind is ConvKind.TRANSPOSED:
            grad = pad(grad, [(0, 1 - after) for _, after in borders])
        converts = self._onednn and x.shape[1] > 1 and self.kind is not ConvKind.POINT  # Otherwise it doesn't pay.
        source = x.detach().to_mkldnn() if converts else x
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad, source, self.weight, None, *settings, (for_input, for_weight, False)
        )
        if for_weight:
            grad_weight = grad_weight.to_dense().to(wide(grad_weight.dtype))
            self._weight_grad = grad_weight if self._weight_grad is None else self._weight_grad.add_(grad_weight)
        return torch.autograd.grad(x, window, grad_x.to_dense())[0] if for_input else None

    def weight_grad(self) -> Tensor:
        """The sum over all calls of `backward`."""
        if self._weight_grad is None:
            return torch.zeros_like(self.weight, dtype=wide(self.weight.dtype))
        return self._weight_grad

    def _prepare(self, window: Tensor, borders: Borders) -> tuple[Tensor, tuple]:
        """The input of `torch.convolution`, and its arguments from the stride on."""
        x = window.to(self.weight.dtype)
        zeros, ones, twos = ([value] * len(borders) for value in range(3))
        if self.kind is ConvKind.TRANSPOSED:
            # A halo plane makes one output plane too many, which the caller crops.
            return x, (twos, ones, ones, True, [after for _, after in borders], 1)
        padding = zeros
        if self.kind is ConvKind.SAME and not pads_wrongly(x):  # Padding on both sides needs no copy.
            padding = [min(border) for border in borders]
            borders = tuple((0, 0) if min(border) else border for border in borders)
        stride = twos if self.kind is ConvKind.DOWN else ones
        return padded_input(self.kind, x, borders), (stride, padding, ones, False, zeros, 1)
