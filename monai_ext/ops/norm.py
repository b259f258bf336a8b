"""GroupNorm's statistics for a volume that is seen one box at a time.

*Moments* are three numbers for a set of values: their count, their mean, and the sum of their squared distances from
the mean. Unlike plain sums of squares, they stay accurate when the mean is large, and those of parts can be merged.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monai_ext.ops.stage import Stage, Weights


def wide(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or float32 if that is more precise."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_wide(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, contiguous, in the precision in which activations of this type are computed."""
    return (tensor.double() if dtype == torch.float64 else tensor.float()).contiguous()


def widest(device: torch.device) -> torch.dtype:
    """The precision of sums over a whole volume."""
    return torch.float32 if device.type == "mps" else torch.float64


def merge_moments(moments: Tensor, dim: int) -> Tensor:
    """The moments `[3, ...]` of the union of the parts along `dim`, which is kept with a length of 1.

    Parts may be empty.
    """
    counts, means, squares = moments.to(widest(moments.device)).split(1)
    count = counts.sum(dim, keepdim=True)
    mean = (counts * means).sum(dim, keepdim=True) / count.clamp(min=1)
    square = torch.addcmul(squares, counts, (means - mean).square()).sum(dim, keepdim=True)
    return torch.cat([count, mean, square])


class Norm(NamedTuple):
    """What comes before a stage's convolution once the statistics are known: `x * scale + shift`, and perhaps SiLU.

    Attributes:
        factors: `mean`, `rstd`, `scale` and `shift` as one contiguous `[4, N, C]`, in float32 or, for such
            activations, in float64.
        silu: whether SiLU follows.
    """

    factors: Tensor
    silu: bool

    @property
    def mean(self) -> Tensor:
        """The mean of each channel's group, less the stage's embedding."""
        return self.factors[0]

    @property
    def rstd(self) -> Tensor:
        """One over the standard deviation of each channel's group."""
        return self.factors[1]

    @property
    def scale(self) -> Tensor:
        return self.factors[2]

    @property
    def shift(self) -> Tensor:
        return self.factors[3]


def norm_factors(stage: Stage, weights: Weights, moments: Tensor, dtype: torch.dtype) -> Tensor:
    """The factors of a `Norm` as `[4, N, C]`, from the moments `[3, N, C, parts]` of the whole volume."""
    assert weights.norm_weight is not None and weights.norm_bias is not None
    batch = moments.shape[1]
    groups = stage.groups
    counts, means, squares = moments.to(widest(moments.device)).unflatten(2, (groups, -1))
    # The embedding is never added to the volume. It moves the means, and the factors make up for it.
    embedding = None if weights.embedding is None else weights.embedding.reshape(batch, groups, -1, 1)
    if embedding is not None:
        means = means + embedding
    count = counts.sum((2, 3), keepdim=True)
    mean = (counts * means).sum((2, 3), keepdim=True).div_(count)
    square = torch.addcmul(squares, counts, (means - mean).square_()).sum((2, 3), keepdim=True)
    variance = square.div_(count).add_(stage.eps)
    factors = moments.new_empty((4, *means.shape[:3], 1), dtype=wide(dtype))
    own_mean, own_rstd, scale, shift = factors.unbind()
    if embedding is None:
        own_mean.copy_(mean)
    else:
        torch.sub(mean, embedding, out=own_mean)
    torch.rsqrt(variance.expand_as(scale), out=own_rstd)
    torch.mul(own_rstd, weights.norm_weight.view(groups, -1, 1), out=scale)
    torch.addcmul(weights.norm_bias.view(groups, -1, 1), own_mean, scale, value=-1, out=shift)
    return factors.view(4, batch, -1)


def finish_norm_backward(norm: Norm, groups: int, voxels: int, sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Finish the norm's backward pass, given `Backend.norm_sums_` summed over the whole volume. It overwrites `sums`.

    Returns:
        The gradients of the norm's weight and bias, and the `offset` and `slope` for `Backend.norm_backward_`.
    """
    _, rstd, scale, _ = norm.factors.unbind()
    sums.select(0, 1).mul_(rstd)
    weighted = (sums * scale).view(2, -1, sums.shape[2] // groups)
    terms = weighted.mean(2, keepdim=True).expand_as(weighted) / -voxels
    offset, slope = terms.reshape(sums.shape).to(scale.dtype).unbind()
    grad_bias, grad_weight = sums.sum(1).unbind()
    return grad_weight, grad_bias, offset, slope.mul_(rstd)
