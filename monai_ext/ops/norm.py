"""GroupNorm's statistics for a volume that is seen one box at a time.

*Moments* are three numbers for a set of values: their count, their mean, and the sum of their squared distances from
the mean. Unlike plain sums of squares, they stay accurate when the mean is large, and those of parts can be merged.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monai_ext.ops.stage import Stage, Weights


def wide(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or float32 if that is more precise."""
    return torch.float64 if dtype == torch.float64 else torch.float32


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


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """A view of `[N, C]` that broadcasts over the volume `like`."""
    return values.view(*values.shape, *[1] * (like.ndim - 2))


class Norm:
    """A stage's GroupNorm once its statistics are known: `x * scale + shift`, and then SiLU if `silu` is set.

    Args:
        stage: says whether SiLU follows, and gives the epsilon.
        weights: the stage's parameters.
        moments: `[3, N, groups, 1]`, of the whole volume.
        dtype: the type of the activations.

    Attributes:
        mean: `[N, C]`, contiguous, in float32 (in float64 for such activations). It is the mean of the channel's group.
        rstd: one over the standard deviation of the channel's group, in the same form.
        scale: the factor for each channel, in the same form.
        shift: the term for each channel, in the same form.
    """

    def __init__(self, stage: Stage, weights: Weights, moments: Tensor, dtype: torch.dtype) -> None:
        assert weights.norm_weight is not None and weights.norm_bias is not None
        self.silu = stage.silu
        self._count, mean, squares = moments
        self._rstd = (squares / self._count + stage.eps).rsqrt()
        self._weight = weights.norm_weight.view(stage.groups, -1)
        scale = self._rstd * self._weight
        shift = weights.norm_bias.view(stage.groups, -1) - mean * scale
        factors = torch.stack([mean.expand_as(scale), self._rstd.expand_as(scale), scale, shift])
        self.mean, self.rstd, self.scale, self.shift = factors.flatten(2).to(wide(dtype))

    def backward(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Finish the norm's backward pass, given `Backend.norm_sums_` summed over the whole volume.

        Returns:
            The gradients of the norm's weight and bias, and the `offset` and `slope` for `Backend.norm_backward_`.
        """
        plain, centred = sums.unflatten(2, self._weight.shape)
        sums = torch.stack([plain, centred * self._rstd])
        terms = (sums * self._weight).sum(3, keepdim=True) * (-self._rstd / self._count)
        terms[1] *= self._rstd
        offset, slope = terms.expand_as(sums).flatten(2).to(self.scale.dtype).contiguous()
        grad_bias, grad_weight = sums.flatten(2).sum(1)
        return grad_weight, grad_bias, offset, slope
