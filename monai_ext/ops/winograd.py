"""Winograd's convolution F(4, 3) on all three axes: an eighth of the multiplications.

Along one axis, 4 outputs of a 3-tap filter g on 6 inputs d are `Aᵀ((G g) ⊙ (Bᵀ d))` (Lavin and Gray, 2016). In 3D a
tile of 64 voxels thus costs 216 channel mixings instead of 1728. Everything is a batched matrix product on
channels-last data, in buffers that stay in the processor's cache.

Zero padding and linear upsampling are linear maps along an axis too, so they are multiplied into each tile's Bᵀ. The
upsampled volume never exists.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.ops.direct import pad, padded_input
from monai_ext.ops.geometry import Borders, ConvKind, ceil_div, crop_like
from monai_ext.ops.memory import Buffer, empty

TILE = 4
_POINTS = TILE + 2
_PRODUCTS = _POINTS**3
# With infinity, the points at which the polynomials are evaluated. The textbook's ±1 and ±2 round much worse.
_NODES = (0.0, 0.625, -0.625, 1.5, -1.5)

_Axis = list[tuple[slice, Tensor]]
"""For each tile along an axis, the planes of the window that it reads and the matrix that transforms them."""


def _evaluation(terms: int) -> Tensor:
    """The `[6, terms]` matrix that takes a polynomial's coefficients to its values at the points."""
    rows = [[node**power for power in range(terms)] for node in _NODES] + [[0.0] * (terms - 1) + [1.0]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


@cache
def _matrices(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A `[6, 4]` for one axis, and G `[216, 27]` for all three."""
    return _evaluation(TILE).to(dtype), reduce(torch.kron, [_evaluation(3)] * 3).to(dtype)


@cache
def _axis(kind: ConvKind, length: int, border: tuple[int, int], dtype: torch.dtype) -> _Axis:
    identity = torch.eye(length, dtype=torch.float64, device="cpu")
    signal = padded_input(kind, identity[None], (border,))[0].T  # [outputs + 2, length]
    signal = F.pad(signal, (0, 0, 0, -(len(signal) - 2) % TILE))
    transform = torch.linalg.inv(_evaluation(_POINTS)).T
    tiles = []
    for start in range(0, len(signal) - 2, TILE):
        rows = signal[start : start + _POINTS]
        used = rows.any(0).nonzero()
        planes = slice(int(used[0]), int(used[-1]) + 1)
        tiles.append((planes, (transform @ rows[:, planes]).to(dtype).contiguous()))
    return tiles


def _as_tiles(volume: Tensor) -> Tensor:
    """View `[N, C, X, Y, Z]` as `[4, 4, 4, X/4, Y/4, Z/4, N, C]`, the order in which the products come out."""
    n, c, x, y, z = volume.shape
    return volume.view(n, c, x // TILE, TILE, y // TILE, TILE, z // TILE, TILE).permute(3, 5, 7, 2, 4, 6, 0, 1)


class WinogradKernel:
    """`DirectKernel` for the kinds `SAME` and `UP`, in 3D, on a CPU. Windows must be dense and channels-last.

    The weight is transformed anew for every volume. That costs little, and can't go stale.
    """

    def __init__(self, kind: ConvKind, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.kind, self.dtype, self.bias = kind, dtype, bias.to(dtype)
        self._a, self._g = _matrices(dtype)
        out_channels, in_channels = weight.shape[:2]
        flat = empty([_PRODUCTS * out_channels * in_channels], dtype, weight.device).view(_PRODUCTS, -1)
        torch.mm(self._g, weight.to(dtype).transpose(0, 1).reshape(-1, 27).T, out=flat)
        self.weight = flat.view(_PRODUCTS, in_channels, out_channels)
        self._weight_grad: Tensor | None = None
        # Each step reads the buffer that the step before it wrote, and writes the other.
        self._buffers = cycle([Buffer(dtype, weight.device) for _ in range(2)])
        self._kept = Buffer(dtype, weight.device)

    @staticmethod
    def work_size(kind: ConvKind, weight: Sequence[int], window: Sequence[int], out: Sequence[int]) -> int:
        tiles = out[0] * math.prod(ceil_div(length, TILE) for length in out[2:])
        return _PRODUCTS * (weight[0] * weight[1] + 2 * tiles * max(weight[:2]))

    def forward(self, window: Tensor, borders: Borders, out: Tensor) -> None:
        inputs = self._transform(window, self._axes(window, borders))
        products = self._take(_PRODUCTS, inputs.shape[1], out.shape[1])
        torch.bmm(inputs, self.weight, out=products)
        for axis in (2, 1, 0):
            products = self._multiply(self._a.T, products.view(_POINTS**axis, _POINTS, -1))
        lengths = [ceil_div(length, TILE) * TILE for length in out.shape[2:]]
        ragged = lengths != list(out.shape[2:])
        whole = next(self._buffers).volume([*out.shape[:2], *lengths]) if ragged else out
        tiles = _as_tiles(whole)
        torch.add(products.view(tiles.shape), self.bias, out=tiles)
        if ragged:
            out.copy_(crop_like(whole, out))

    def backward(
        self, window: Tensor, borders: Borders, grad: Tensor, *, for_input: bool, for_weight: bool
    ) -> Tensor | None:
        axes = self._axes(window, borders)
        tiles = _as_tiles(pad(grad, [(0, -length % TILE) for length in grad.shape[2:]]))
        products = self._take(*tiles.shape).copy_(tiles)
        for axis in (0, 1, 2):
            buffer = self._kept if axis == 2 else None
            products = self._multiply(self._a, products.view(_POINTS**axis, TILE, -1), buffer)
        products = products.view(_PRODUCTS, -1, grad.shape[1])
        if for_weight:
            self._accumulator().baddbmm_(self._transform(window, axes).mT, products)
        if not for_input:
            return None
        inputs = self._take(_PRODUCTS, products.shape[1], window.shape[1])
        torch.bmm(products, self.weight.mT, out=inputs)
        return self._transform_adjoint(inputs, axes, window.shape)

    def weight_grad(self) -> Tensor:
        grad = self._accumulator().view(_PRODUCTS, -1).T @ self._g
        return grad.view(*self.weight.shape[1:], 3, 3, 3).transpose(0, 1)

    def _accumulator(self) -> Tensor:
        if self._weight_grad is None:
            self._weight_grad = empty([self.weight.numel()], self.dtype, self.weight.device).zero_()
        return self._weight_grad.view_as(self.weight)

    def _take(self, *shape: int) -> Tensor:
        return next(self._buffers).take(*shape)

    def _multiply(self, matrix: Tensor, batch: Tensor, buffer: Buffer | None = None) -> Tensor:
        out = (buffer or next(self._buffers)).take(batch.shape[0], matrix.shape[0], batch.shape[2])
        return torch.bmm(matrix.expand(batch.shape[0], -1, -1), batch, out=out)

    def _axes(self, window: Tensor, borders: Borders) -> list[_Axis]:
        return [_axis(self.kind, *axis, self.dtype) for axis in zip(window.shape[2:], borders, strict=True)]

    def _transform(self, window: Tensor, axes: list[_Axis]) -> Tensor:
        """Bᵀ on each axis: `[N, C, X, Y, Z]` to `[216, tiles, C]`."""
        x, batch = window.movedim(1, -1), window.numel() // window.shape[1]
        # The innermost axis makes the smallest matrices, so it goes first, while there is the least data.
        for length, tiles in zip(window.shape[:1:-1], reversed(axes), strict=True):
            batch //= length
            source = x.view(batch, length, -1)
            # The tile's index goes in front, because `bmm` is fast only into contiguous memory.
            x = self._take(len(tiles), batch, _POINTS, source.shape[2])
            for (planes, matrix), out in zip(tiles, x.unbind(), strict=True):
                torch.bmm(matrix.expand(batch, -1, -1), source[:, planes], out=out)
            batch *= len(tiles)
        return x.view(-1, _PRODUCTS, window.shape[1]).transpose(0, 1)

    def _transform_adjoint(self, inputs: Tensor, axes: list[_Axis], shape: Sequence[int]) -> Tensor:
        """B on each axis, summed where tiles overlap: `[216, tiles, C]` to `shape`."""
        x = self._take(inputs.shape[1], _PRODUCTS, shape[1]).copy_(inputs.transpose(0, 1))
        batch = len(x)
        for length, tiles in zip(shape[2:], axes, strict=True):
            batch //= len(tiles)
            source = x.view(len(tiles), batch, _POINTS, -1)
            x = self._take(batch, length, source.shape[3]).zero_()
            for (planes, matrix), tile in zip(tiles, source.unbind(), strict=True):
                x[:, planes].add_(self._multiply(matrix.T, tile, self._kept))
            batch *= length
        return x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
