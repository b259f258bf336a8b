"""Running the autoencoder in overlapping windows, as NVIDIA's scripts do. This changes the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from monai.inferers import SlidingWindowInferer
from torch import Tensor

from monai_ext.utils.arguments import per_axis

Direction = Literal["encode", "decode"]

_OVERLAP = 0.4


@dataclass(frozen=True)
class Windows:
    """The size of the encoder's windows and of the decoder's, both in voxels of the image."""

    encode: list[int]
    decode: list[int]

    @classmethod
    def parse(cls, window: str | int | Sequence[int]) -> Windows:
        """From ``"maisi"``, or from one or three lengths."""
        if not isinstance(window, str):
            size = per_axis("window", window, int)
            return cls(size, size)
        if window.lower() != "maisi":
            raise ValueError(f"window is {window!r}, but it must be 'maisi', or three lengths in voxels of the image.")
        return cls([320, 320, 160], [320, 320, 320])

    def check(self, downsampling: int) -> None:
        """Refuse windows that don't hold a whole number of latent voxels."""
        if any(length % downsampling for length in (*self.encode, *self.decode)):
            raise ValueError(f"window is {self.encode}, but this autoencoder needs multiples of {downsampling}.")

    def size_for(self, step: Direction, size: Sequence[int], downsampling: int) -> list[int]:
        """The window for an input of this spatial size. An input with no more voxels than a window runs whole."""
        self.check(downsampling)
        window = self.encode if step == "encode" else [length // downsampling for length in self.decode]
        return list(size) if math.prod(size) <= math.prod(window) else list(map(min, size, window))


def run_in_windows(network: Callable[[Tensor], Tensor], x: Tensor, window: Sequence[int]) -> Tensor:
    """Run the network on each window of a batch, and blend the results with Gaussian weights."""
    inferer = SlidingWindowInferer(window, overlap=_OVERLAP, mode="gaussian", device="cpu")
    return inferer(x, network)  # type: ignore[return-value]
