"""GroupNorm and SiLU on a volume that is seen one box at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or float32 if that is more precise."""
    return torch.promote_types(dtype, torch.float32)


def widest(device: torch.device) -> torch.dtype:
    """The precision of sums over a whole volume."""
    return torch.float32 if device.type == "mps" else torch.float64


def box_moments_(box: Tensor, out: Tensor) -> None:
    """Write the moments of each channel of a dense channels-last `box`, which is destroyed, to `out`.

    Moments are `[3, N, C]`: the count, the mean, and the sum of squared distances from the mean. Unlike plain sums of
    squares, they stay accurate when the mean is large.
    """
    # Plane by plane, so that each thread sums what it wrote. Otherwise the threads would share out the channels.
    planes = box.movedim(1, -1).view(len(box), box.shape[2], -1, box.shape[1])
    mean = planes.mean(2).mean(1)
    out[0].fill_(planes.shape[1] * planes.shape[2])
    out[1].copy_(mean)
    out[2].copy_(planes.sub_(mean[:, None, None]).square_().sum(2).sum(1))


def merge_moments(moments: Tensor, dim: int) -> Tensor:
    """The moments of the union of the parts along `dim`. Parts may be empty."""
    counts, means, squares = moments.split(1)
    count = counts.sum(dim, keepdim=True)
    mean = (counts * means).sum(dim, keepdim=True) / count.clamp(min=1)
    square = (squares + counts * (means - mean).square()).sum(dim, keepdim=True)
    return torch.cat([count, mean, square]).squeeze(dim)


class Normaliser:
    """GroupNorm with known statistics, optionally followed by SiLU.

    Args:
        moments: `[3, N, groups]`, of the whole volume.
        weight: `[C]`.
        bias: `[C]`.
        eps: added to the variance.
        silu: whether SiLU follows.
        dtype: the precision of the arithmetic.
        ndim: the number of dimensions of a box.
    """

    def __init__(
        self, moments: Tensor, weight: Tensor, bias: Tensor, eps: float, silu: bool, dtype: torch.dtype, ndim: int
    ) -> None:
        self.silu, self.dtype, self.ndim = silu, dtype, ndim
        self.group_size = len(weight) // moments.shape[2]
        self.count, mean, squares = moments.repeat_interleave(self.group_size, 2)
        self.rstd = (squares / self.count + eps).rsqrt()
        self.weight = weight.to(moments.dtype)
        scale = self.rstd * self.weight
        self.mean, self.scale, self.shift = map(self._broadcast, (mean, scale, bias.to(moments.dtype) - mean * scale))

    def _broadcast(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).view(*values.shape, *[1] * (self.ndim - 2))

    def forward(self, box: Tensor, out: Tensor) -> None:
        torch.addcmul(self.shift, box, self.scale, out=out)
        if self.silu:
            F.silu(out, inplace=True)

    def backward_sums_(self, box: Tensor, grad: Tensor, work: Tensor) -> Tensor:
        """The first half of the backward pass: take `grad` back through SiLU, in place.

        Returns:
            `[2, N, C]`: this box's part of the gradients of the bias and of the weight.
        """
        if self.silu:
            torch.addcmul(self.shift, box, self.scale, out=work)
            grad.copy_(torch.ops.aten.silu_backward.grad_input(grad.to(self.dtype), work, grad_input=work))
        else:
            work.copy_(grad)
        plain = work.flatten(2).sum(2)
        centred = torch.sub(box, self.mean, out=work).mul_(grad).flatten(2).sum(2)
        return torch.stack([plain.to(self.rstd.dtype), centred * self.rstd])

    def backward_terms(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """What every voxel owes through the mean and the variance, from `backward_sums_` over the whole volume."""
        per_group = (sums * self.weight).unflatten(2, (-1, self.group_size)).sum(3)
        plain, centred = per_group.repeat_interleave(self.group_size, 2) * -self.rstd / self.count
        return self._broadcast(plain), self._broadcast(centred * self.rstd)

    def backward_(self, box: Tensor, grad: Tensor, terms: tuple[Tensor, Tensor], work: Tensor) -> None:
        """The second half: turn `grad` into the gradient of `box`, in place."""
        offset, slope = terms
        torch.addcmul(offset, torch.sub(box, self.mean, out=work), slope, out=work)
        torch.addcmul(work, grad, self.scale, out=grad)
