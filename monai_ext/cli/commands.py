"""The commands. Their functions are only named here, so that --help answers without importing PyTorch."""

from __future__ import annotations

from typing import NamedTuple

from monai_ext.settings import batch, tools, training
from monai_ext.settings.declaration import Settings
from monai_ext.settings.sampling import SampleSettings
from monai_ext.settings.scoring import ScoreSettings


class Command(NamedTuple):
    """A command calls `function`, in the module that is named before the colon, with the settings that were given."""

    summary: str
    settings: type[Settings]
    function: str


GROUPS = {
    "train": "train all that samples need, or one model; the same command resumes",
    "cache": "inspect, prune, export or import a latent cache",
}
COMMANDS = {
    "demo": Command(
        "train tiny models on a scan and draw the results; needs no download or GPU",
        tools.DemoSettings,
        "cli.demo:demo",
    ),
    "doctor": Command(
        "check the results, speed and memory on this machine beside MONAI's", tools.DoctorSettings, "cli.doctor:doctor"
    ),
    "encode": Command("bring a latent cache up to date with some scans", batch.EncodeSettings, "workflows:encode"),
    "decode": Command("decode a cache to scans on their sources' grids", batch.DecodeSettings, "workflows:decode"),
    "reconstruct": Command(
        "encode and decode scans, without a cache", batch.ReconstructSettings, "workflows:reconstruct"
    ),
    "train all": Command(
        "train the autoencoder, encode, and train the diffusion model, as planned from the scans",
        training.WholeTraining,
        "workflows.training.everything:run_all",
    ),
    "train autoencoder": Command(
        "train the autoencoder on scans", training.AutoencoderTraining, "workflows.training.jobs:run_training"
    ),
    "train diffusion": Command(
        "train a diffusion model on the latents of a cache",
        training.DiffusionTraining,
        "workflows.training.jobs:run_training",
    ),
    "train controlnet": Command(
        "train a ControlNet on a cache and its label maps",
        training.ControlNetTraining,
        "workflows.training.jobs:run_training",
    ),
    "sample": Command("draw new scans from a diffusion model", SampleSettings, "workflows:sample"),
    "score": Command(
        "tell whether samples look real, copy a patient, follow their masks, and are of use",
        ScoreSettings,
        "workflows:score",
    ),
    "export": Command(
        "write a model in the layout that NVIDIA's scripts load", tools.ModelExportSettings, "workflows:export_model"
    ),
    "cache info": Command(
        "say what a cache holds and how it was made", batch.CacheSettings, "workflows:describe_cache"
    ),
    "cache verify": Command("check every entry against its checksums", batch.CacheSettings, "workflows:verify_cache"),
    "cache prune": Command(
        "remove damaged entries, and those of scans that are gone, changed or unlisted",
        batch.PruneSettings,
        "workflows:prune_cache",
    ),
    "cache export": Command(
        "write the latents and label maps in NVIDIA's layout", batch.ExportSettings, "workflows:export_cache"
    ),
    "cache import": Command(
        "add NVIDIA's _emb.nii.gz files to a cache", batch.ImportSettings, "workflows:import_cache"
    ),
    "bundle": Command("copy the packaged MONAI bundle into a folder", tools.BundleSettings, "workflows:copy_bundle"),
}
