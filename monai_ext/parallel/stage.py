"""The step that the whole network is made of: `conv(silu(norm(x))) + residual`, with any part but `conv` left out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_ext.ops.direct import DirectKernel
from monai_ext.ops.geometry import ConvKind
from monai_ext.ops.norm import wide


class Operands(NamedTuple):
    """The tensors that go into a stage."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    residual: Tensor | None = None

    @property
    def need_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in self)

    def output_shape(self, kind: ConvKind) -> list[int]:
        return [self.x.shape[0], self.bias.shape[0], *(kind.output_length(length) for length in self.x.shape[2:])]


@dataclass(frozen=True)
class Stage:
    """What to do with the operands.

    Attributes:
        kind: which convolution.
        groups: the norm's groups, or 0 for no norm.
        eps: the norm's epsilon.
        silu: whether SiLU follows the norm.
        spare: an operand that the caller has no more use for. The result may take its memory.
        final: whether the result leaves the network, and so must be an ordinary contiguous tensor.
    """

    kind: ConvKind
    groups: int = 0
    eps: float = 0.0
    silu: bool = False
    spare: Literal["x", "residual"] | None = None
    final: bool = False

    def plain(self, operands: Operands, dtype: torch.dtype) -> Tensor:
        """The stage on the whole volume, in operators that autograd can differentiate any number of times."""
        x = operands.x.to(wide(dtype))
        if operands.norm_weight is not None and operands.norm_bias is not None:
            weight, bias = operands.norm_weight.to(x.dtype), operands.norm_bias.to(x.dtype)
            x = torch.group_norm(x.contiguous(), self.groups, weight, bias, self.eps)
        if self.silu:
            x = F.silu(x)
        kernel = DirectKernel(self.kind, operands.weight, operands.bias, x.dtype)
        out = kernel.convolve(x, (self.kind.halo,) * (x.ndim - 2))
        return (out if operands.residual is None else out + operands.residual).to(dtype)
