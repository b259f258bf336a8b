"""The MAISI 3D autoencoder for MONAI: faster, split across GPUs, with a latent cache."""

# Nothing is imported here, so that the command line answers --help without loading torch.
__version__ = "0.2.0"
