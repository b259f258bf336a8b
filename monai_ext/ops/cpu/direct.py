"""PyTorch's own convolution on one window, for the stages and sizes at which nothing else is faster on a CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_ext.ops.backend import WorkSpace
from monai_ext.ops.geometry import Borders, ConvKind, crop_like
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import wide
from monai_ext.ops.stage import Stage, pad, upsample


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


class DirectConvolution:
    """Convolves the dense channels-last windows of one volume, one after another.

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
            weight.ndim == 5
            and kind is not ConvKind.TRANSPOSED
            and dtype != torch.float64
            and torch.backends.mkldnn.is_available()
            and bool(torch.backends.mkldnn.enabled)
        )

    @staticmethod
    def work_elements(stage: Stage, window: Sequence[int], box: Sequence[int]) -> WorkSpace:
        """About how many elements the convolution allocates to go forward on tensors of these shapes."""
        weight = stage.weight_elements(len(box) - 2)
        padded = math.prod(window) * (2 * 2 ** (len(window) - 2) if stage.kind is ConvKind.UP else 1)
        return WorkSpace(weight, weight + 2 * math.prod(box) + padded)

    def forward(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        """Write the convolution of `window` to `out`."""
        x, settings = self._prepare(window, borders)
        if self._onednn:
            stride, padding, dilation = settings[:3]
            result = torch.mkldnn_convolution(x, self.weight, self.bias, padding, stride, dilation, 1)
        else:
            result = torch.convolution(x, self.weight, self.bias, *settings)
        out.copy_(crop_like(result, out))

    def backward_input(self, grad: Tensor, borders: Borders, shape: Sequence[int]) -> Tensor:
        """The gradient of a window of this shape."""
        with torch.enable_grad():  # Autograd knows the way back through padding and upsampling.
            window = empty(shape, self.weight.dtype, grad.device).zero_().requires_grad_()
            x, settings = self._prepare(window, borders)
        grad_x = self._backward(x.detach(), settings, borders, grad, (True, False, False))[0]
        return torch.autograd.grad(x, window, grad_x.to_dense())[0]

    def backward_weight(self, window: Tensor, borders: Borders, grad: Tensor) -> None:
        """Add this window's part to the weight's gradient."""
        part = self._backward(*self._prepare(window, borders), borders, grad, (False, True, False))[1]
        part = part.to_dense().to(wide(part.dtype))
        self._weight_grad = part if self._weight_grad is None else self._weight_grad.add_(part)

    def weight_grad(self) -> Tensor:
        """The sum over all calls of `backward_weight`."""
        assert self._weight_grad is not None
        return self._weight_grad

    def _backward(
        self, x: Tensor, settings: tuple, borders: Borders, grad: Tensor, wanted: tuple[bool, bool, bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad = grad.to(x.dtype)
        if self.kind is ConvKind.TRANSPOSED:
            grad = pad(grad, [(0, 1 - after) for _, after in borders])
        converts = self._onednn and x.shape[1] > 1 and self.kind is not ConvKind.POINT  # Otherwise it doesn't pay.
        return torch.ops.aten.convolution_backward(
            grad, x.to_mkldnn() if converts else x, self.weight, None, *settings, wanted
        )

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
