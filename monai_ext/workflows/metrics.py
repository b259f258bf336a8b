"""How close one volume is to another."""

from __future__ import annotations

import torch
from monai.metrics import PSNRMetric

# These are the usual constants of SSIM.
_WINDOW = 11
_SIGMA = 1.5
_C1 = 0.01**2
_C2 = 0.03**2

_SLAB = 32  # planes at a time, because SSIM holds a dozen volumes


def compare(result: torch.Tensor, image: torch.Tensor, width: float) -> dict[str, float]:
    """
    PSNR, SSIM, mean absolute error and bias of `result`.

    Args:
        result: `[1, X, Y, Z]`.
        image: the truth, scaled so that its intensity range is [0, 1].
        width: the width of that range in the source's units, which the error and the bias are given in.
    """
    error = result - image
    return {
        "psnr": float(PSNRMetric(max_val=1.0)(result[None], image[None])),  # type: ignore[arg-type]
        "ssim": _ssim(result, image),
        "mae": width * error.abs().mean().item(),
        "bias": width * error.mean().item(),
    }


def _ssim(result: torch.Tensor, image: torch.Tensor) -> float:
    """The value of MONAI's `SSIMMetric`, whose convolution with a whole 3D window takes minutes on a clinical scan."""
    window = [min(_WINDOW, length) for length in image.shape[1:]]
    total = 0.0
    count = 0
    for start in range(0, image.shape[1] - window[0] + 1, _SLAB):
        a, b = (volume[0, start : start + _SLAB + window[0] - 1] for volume in (result, image))
        mean_a, mean_b, squares, product = (_blur(term, window) for term in (a, b, a * a + b * b, a * b))
        mean_product = mean_a * mean_b
        mean_squares = mean_a * mean_a + mean_b * mean_b
        luminance = (2 * mean_product + _C1) / (mean_squares + _C1)
        structure = (2 * (product - mean_product) + _C2) / (squares - mean_squares + _C2)
        total += (luminance * structure).sum().item()
        count += luminance.numel()
    return total / count


def _blur(volume: torch.Tensor, window: list[int]) -> torch.Tensor:
    """Gaussian means over every window that lies wholly inside, one axis after another."""
    for axis, size in enumerate(window):
        weights = (-0.5 * ((torch.arange(size) - (size - 1) / 2) / _SIGMA) ** 2).softmax(0).tolist()
        shifted = [volume.narrow(axis, offset, volume.shape[axis] - size + 1) for offset in range(size)]
        volume = torch.zeros_like(shifted[0])
        for weight, term in zip(weights, shifted, strict=True):
            volume.add_(term, alpha=weight)
    return volume
