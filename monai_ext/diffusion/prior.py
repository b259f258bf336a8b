"""What a small denoiser is told, so that a short training needn't learn it: where it is, and the latents' moments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

#: The number of channels that `place_channels` gives.
PLACE_CHANNELS = 4


class Prior(torch.nn.Module):
    """
    A Gaussian for each channel. Its rectified flow is known, and the network learns only how the real one differs.

    Args:
        mean: that of each channel that the denoiser draws, as it sees them.
        variance: likewise.
    """

    moments: torch.Tensor

    def __init__(self, mean: Sequence[float], variance: Sequence[float]) -> None:
        super().__init__()
        self.config = {"mean": list(mean), "variance": list(variance)}
        self.register_buffer("moments", torch.tensor([mean, variance]).view(2, 1, -1, 1, 1, 1), persistent=False)

    def velocity(
        self, network: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, noise_share: torch.Tensor
    ) -> torch.Tensor:
        """
        Predict `clean - noise` from `x = (1 - noise_share) · clean + noise_share · noise`.

        The network's input and its ideal output both have unit variance, whatever the share.
        """
        mean, variance = self.moments
        signal = 1 - noise_share
        centred = x - signal * mean
        total = signal**2 * variance + noise_share**2
        gaussian = mean + (signal * variance - noise_share) / total * centred
        return gaussian + (variance / total).sqrt() * network(centred / total.sqrt())


def inside_scan(extent: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """The share `[N, 1, *size]` of each latent voxel that isn't padding. `extent` is `[N, 3]`, in those voxels."""
    x, y, z = ((ends - starts).clamp(0, 1) for starts, ends in _axes(extent, size))
    return x * y * z


def place_channels(extent: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """`inside_scan`, and each axis's coordinate, which runs from -1 to 1 across the scan."""
    inside = inside_scan(extent, size)
    coordinates = [
        ((2 * starts + 1) / ends - 1).clamp(max=1.5).expand_as(inside) for starts, ends in _axes(extent, size)
    ]
    return torch.cat([inside, *coordinates], dim=1)


def _axes(extent: torch.Tensor, size: Sequence[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each axis, where its voxels start and where each scan ends, shaped to broadcast to `[N, 1, *size]`."""
    axes = []
    for axis, length in enumerate(size):
        starts = torch.arange(length, device=extent.device).view([-1 if other == axis else 1 for other in range(3)])
        axes.append((starts, extent[:, axis].clamp(max=length).view(-1, 1, 1, 1, 1)))
    return axes
