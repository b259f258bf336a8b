"""What a denoiser takes and draws, channel by channel."""

from __future__ import annotations

from dataclasses import dataclass

from monai_ext.diffusion.prior import PLACE_CHANNELS

# Keys among a model's conditions:
EXTENT = "extent"  # the size without padding, in voxels of the latent
LABELS = "labels"  # the channels of a label map
LABELS_GIVEN = "labels_given"  # whether that map is given; if not, one is drawn


@dataclass(frozen=True)
class Channels:
    """
    The parts of a denoiser's input. It predicts the first two.

    Attributes:
        drawn: the channels of the noisy latent.
        labels: those of the label map, if it learns that too.
        given: those of the given contrasts' latents.
        has_place: whether it is told where each voxel lies in the scan.
    """

    drawn: int
    labels: int = 0
    given: int = 0
    has_place: bool = False

    @property
    def parts(self) -> list[int]:
        """The size of each part, in order. The last is the channel that says whether the label map is given."""
        return [self.drawn, self.labels, self.given, PLACE_CHANNELS * self.has_place, int(self.labels > 0)]

    @property
    def arguments(self) -> dict[str, int]:
        """The arguments of the denoiser's class."""
        return {"in_channels": sum(self.parts), "out_channels": self.drawn + self.labels}
