"""The autoencoder."""

from monai_ext.networks.autoencoder import AutoencoderKlMaisi

__all__ = ["AutoencoderKlMaisi"]
