"""Convolution and normalisation on one box of a volume, in plain PyTorch. Internal: nothing here is public."""
