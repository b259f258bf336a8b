"""What the commands and the bundle configs call."""

from monai_ext.runtime.runtime import Runtime
from monai_ext.training.autoencoder import AutoencoderLosses
from monai_ext.workflows.batch.report import FailedInputsError, Report
from monai_ext.workflows.cache.exporting import export_cache
from monai_ext.workflows.cache.importing import import_cache
from monai_ext.workflows.cache.inspection import describe_cache, verify_cache
from monai_ext.workflows.cache.pruning import prune_cache
from monai_ext.workflows.config.bundle import check_keys, copy_bundle, run_job
from monai_ext.workflows.decoding import decode
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.evaluation import evaluate
from monai_ext.workflows.model_export import export_model
from monai_ext.workflows.reconstruction import reconstruct
from monai_ext.workflows.sampling.jobs import generate, sample
from monai_ext.workflows.scoring.job import score
from monai_ext.workflows.single_output import reconstructor
from monai_ext.workflows.training.autoencoder import build_autoencoder, list_training_scans
from monai_ext.workflows.training.controlnet import build_controlnet
from monai_ext.workflows.training.diffusion import build_diffusion_model
from monai_ext.workflows.training.everything import train_all
from monai_ext.workflows.training.jobs import train, train_controlnet, train_diffusion
from monai_ext.workflows.training.latents import TrainingLatents
from monai_ext.workflows.training.loop import TrainingLoop
from monai_ext.workflows.training.plans import plan_autoencoder, plan_diffusion
from monai_ext.workflows.training.presets import from_preset

__all__ = [
    "AutoencoderLosses",
    "FailedInputsError",
    "Report",
    "Runtime",
    "TrainingLatents",
    "TrainingLoop",
    "build_autoencoder",
    "build_controlnet",
    "build_diffusion_model",
    "check_keys",
    "copy_bundle",
    "decode",
    "describe_cache",
    "encode",
    "evaluate",
    "export_cache",
    "export_model",
    "from_preset",
    "generate",
    "import_cache",
    "list_training_scans",
    "plan_autoencoder",
    "plan_diffusion",
    "prune_cache",
    "reconstruct",
    "reconstructor",
    "run_job",
    "sample",
    "score",
    "train",
    "train_all",
    "train_controlnet",
    "train_diffusion",
    "verify_cache",
]
