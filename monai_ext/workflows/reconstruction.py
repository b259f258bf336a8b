"""Encoding scans and decoding them again, without a cache."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from torch import Tensor

from monai_ext.data.cache.noise import draw_latent, noise_seed
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.loading import Autoencoder
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.batch import ReconstructSettings
from monai_ext.settings.functions import job
from monai_ext.workflows.batch.pipeline import Job, Reserve, on_main, run_jobs
from monai_ext.workflows.batch.preflight import (
    check_budget,
    image_shapes,
    list_scans,
    load_autoencoder,
    preprocessing_for,
    scan_outputs,
)
from monai_ext.workflows.batch.report import Report
from monai_ext.workflows.decoding import write_scan


@job(ReconstructSettings, "inputs", "weights", "output_dir")
def reconstruct(
    settings: ReconstructSettings, *, preprocessing: Preprocessing | None = None, runtime: Runtime | None = None
) -> Report:
    """
    Write what `encode` and then `decode` would, without a cache.

    Raises:
        FailedInputsError: some scans couldn't be reconstructed. All others are written.
    """
    runtime = runtime or Runtime()
    scans = on_main(runtime.layout, partial(list_scans, settings.inputs, settings.modality, settings.dataset_dir))
    seeds = [noise_seed(settings.sample, settings.seed, scan.name()) for scan in scans]
    vae = load_autoencoder(runtime, settings.weights)
    preprocessing = preprocessing_for(vae, preprocessing, scans)
    check_budget(runtime, vae, "reconstruct", image_shapes(preprocessing, scans))
    outputs = on_main(runtime.layout, partial(scan_outputs, scans, settings.output_dir))
    readers = {
        str(scan.path): partial(_read, preprocessing, scan, paths, own_seed)
        for scan, paths, own_seed in zip(scans, outputs, seeds, strict=True)
    }
    return run_jobs("Reconstructing", readers, partial(round_trip, runtime, vae), runtime)


def round_trip(runtime: Runtime, vae: Autoencoder, image: Tensor, seed: int | None = None) -> Tensor:
    """Encode a batch of images, and decode μ, or with a seed a draw of μ + σ·ε."""
    return runtime.decode(vae, draw_latent(*runtime.encode(vae, image), seed))


def _read(preprocessing: Preprocessing, scan: Scan, outputs: list[Path], seed: int | None, reserve: Reserve) -> Job:
    reserve(preprocessing.peak_memory(scan))
    image, geometry = preprocessing(scan)
    return Job([image], partial(write_scan, geometry, outputs), options={"seed": seed})
