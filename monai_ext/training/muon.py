"""Muon for 3D convolutions. PyTorch's own takes only matrices, and computes in bfloat16, which most CPUs emulate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

_MOMENTUM = 0.9
# The published coefficients of the Newton-Schulz iteration, with which five rounds bring singular values near 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Adam):
    """Updates a kernel by its orthogonalised momentum, in a step of Adam's size, and the rest by Adam."""

    def __init__(self, params: Iterable[torch.Tensor], lr: float = 1e-3, **arguments: Any) -> None:
        super().__init__(params, lr=lr, **{"betas": (0.9, 0.99), "foreach": True, **arguments})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            for kernel in group["params"]:
                if kernel.ndim == 5 and kernel.grad is not None:
                    gradients[kernel] = kernel.grad
                    self._update(kernel, group["lr"], group["weight_decay"])
                    kernel.grad = None  # Adam passes over it.
        super().step()
        for kernel, gradient in gradients.items():
            kernel.grad = gradient

    def _update(self, kernel: Any, rate: float, weight_decay: float) -> None:
        state = self.state[kernel]
        if not state:  # Adam's loader wants a `step` in each state.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
        state["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
        direction = _orthogonalised(kernel.grad.lerp(state["momentum"], _MOMENTUM).flatten(1))
        kernel.mul_(1 - rate * weight_decay)
        kernel.sub_(direction.view_as(kernel), alpha=0.2 * rate * max(direction.shape) ** 0.5)


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    a, b, c = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    # Each round multiplies by a polynomial of the small Gram matrix, so the wide one is multiplied only once.
    gram = matrix @ matrix.T
    identity = torch.eye(len(gram), device=gram.device)
    product = identity
    for _ in range(5):
        factor = a * identity + b * gram + c * gram @ gram
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix
