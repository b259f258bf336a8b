"""The autoencoder, and gradient checkpointing for it and for MONAI's generative networks."""

from monai_ext.networks.autoencoder import AutoencoderKlMaisi
from monai_ext.networks.checkpointing import disable_gradient_checkpointing, enable_gradient_checkpointing

__all__ = ["AutoencoderKlMaisi", "disable_gradient_checkpointing", "enable_gradient_checkpointing"]
