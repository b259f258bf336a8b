"""Weights files, their layouts, saved models and the Hugging Face Hub."""

from monai_ext.networks.weights.state_dicts import weights_id

__all__ = ["weights_id"]
