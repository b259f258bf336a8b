"""MAISI's networks for MONAI, accelerated, with commands that train them, generate 3D scans and score those."""

# Nothing is imported here, so that the command line answers --help without loading torch.
__version__ = "0.4.0"
