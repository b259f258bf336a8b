"""MONAI engines that train the autoencoder, a diffusion model and a ControlNet, and the parts that they take."""

from monai_ext.data.datasets.patches import CentralPatches, RandomPatches
from monai_ext.training.autoencoder import AutoencoderLosses, AutoencoderTrainer
from monai_ext.training.batches import ResumableLoader
from monai_ext.training.controlnet import ControlNetTrainer
from monai_ext.training.diffusion import DiffusionTrainer
from monai_ext.training.evaluator import LossEvaluator
from monai_ext.training.rates import build_optimizer

__all__ = [
    "AutoencoderLosses",
    "AutoencoderTrainer",
    "CentralPatches",
    "ControlNetTrainer",
    "DiffusionTrainer",
    "LossEvaluator",
    "RandomPatches",
    "ResumableLoader",
    "build_optimizer",
]
