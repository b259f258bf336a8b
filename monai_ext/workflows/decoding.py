"""Latents back into scans: those of a cache, or straight from the encoder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from monai_ext.data.cache.entry import Entry
from monai_ext.data.cache.store import LatentCache, survey
from monai_ext.data.errors import CacheError
from monai_ext.data.io.discovery import Inputs
from monai_ext.data.io.files import Content
from monai_ext.data.scan import Scan, common_root
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.workflows.pipeline import Job, on_main, run_jobs
from monai_ext.workflows.preflight import check_budget, image_shapes, list_scans, load_autoencoder, output_paths
from monai_ext.workflows.report import Report
from monai_ext.workflows.runtime import Runtime

__all__ = ["decode", "reconstruct"]


def decode(
    weights: str | os.PathLike,
    cache_dir: str | os.PathLike,
    output_dir: str | os.PathLike,
    *,
    runtime: Runtime | None = None,
) -> Report:
    """
    Decode the μ of every scan in a cache to a ``.nii.gz`` file on its source's grid, in its source's units.

    Args:
        weights: the autoencoder that encoded the cache.
        cache_dir: the cache. Flipped views are left out.
        output_dir: gets each file at its source's path relative to the inputs' common folder.
        runtime: how to run the network; by default ``Runtime()``.

    Raises:
        FailedInputsError: some entries couldn't be decoded. All others are written.
        CacheError: the cache was encoded with other weights.
    """
    runtime = runtime or Runtime()
    cache = on_main(runtime.layout, partial(LatentCache, cache_dir))
    vae = load_autoencoder(runtime, weights)
    if (identity := weights_id(vae)) != cache.settings.weights:
        raise CacheError(
            f"The cache {cache.folder} was encoded with the weights {cache.settings.weights[:12]}, but {weights} are "
            f"{identity[:12]}. Latents mean something only to the weights that encoded them."
        )
    entries, damaged = on_main(runtime.layout, partial(survey, cache))
    if not entries and not damaged:
        raise CacheError(f"The cache {cache.folder} is empty. Fill it with `monai-ext encode`.")
    entries = {file: entry for file, entry in entries.items() if not entry.flip}
    check_budget(runtime, vae, "decode", (entry.shape for entry in entries.values()))
    outputs = on_main(runtime.layout, partial(_outputs, list(entries.values()), output_dir))
    readers = {
        str(entry.scan.path): partial(_read_entry, cache, file, output)
        for (file, entry), output in zip(entries.items(), outputs, strict=True)
    }
    readers |= {str(file): partial(_fail, error) for file, error in damaged.items()}
    return run_jobs(readers, partial(runtime.decode, vae), runtime.layout, "Decoding")


def reconstruct(
    inputs: Inputs,
    weights: str | os.PathLike,
    output_dir: str | os.PathLike,
    *,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    preprocessing: Preprocessing | None = None,
    runtime: Runtime | None = None,
) -> Report:
    """
    Write what `encode` and then `decode` would, without a cache. The arguments are theirs.

    Raises:
        FailedInputsError: some scans couldn't be reconstructed. All others are written.
    """
    runtime, preprocessing = runtime or Runtime(), preprocessing or Preprocessing()
    scans = on_main(runtime.layout, partial(list_scans, inputs, modality, dataset_dir))
    vae = load_autoencoder(runtime, weights)
    check_budget(runtime, vae, "reconstruct", image_shapes(preprocessing, scans))
    outputs = on_main(runtime.layout, partial(output_paths, scans, [scan.name() for scan in scans], output_dir))
    readers = {
        str(scan.path): partial(_read_scan, preprocessing, scan, output)
        for scan, output in zip(scans, outputs, strict=True)
    }
    return run_jobs(
        readers, lambda image: runtime.decode(vae, runtime.encode(vae, image)[0]), runtime.layout, "Reconstructing"
    )


def _outputs(entries: Sequence[Entry], output_dir: str | os.PathLike) -> list[Path]:
    if not (scans := [entry.scan for entry in entries]):
        return []
    root = common_root(scans)
    outputs = output_paths(scans, [scan.name(root) for scan in scans], output_dir)
    # The cache can't know where its sources have been moved or copied to, but it knows their content.
    sizes, digests = {entry.content.size for entry in entries}, {entry.content.sha256 for entry in entries}
    for output in outputs:
        if output.is_file() and output.stat().st_size in sizes and Content.of(output).sha256 in digests:
            raise ValueError(f"The output {output} would overwrite a scan. Choose another output folder.")
    return outputs


def _fail(error: Exception) -> Job:
    raise error


def _read_entry(cache: LatentCache, file: Path, output: Path) -> Job:
    entry, mu, _ = cache.read(file)
    return Job([mu], partial(_write, entry.geometry, output))


def _read_scan(preprocessing: Preprocessing, scan: Scan, output: Path) -> Job:
    image, geometry = preprocessing(scan)
    return Job([image], partial(_write, geometry, output))


def _write(geometry: Geometry, output: Path, images: list[torch.Tensor]) -> str:
    if not images[0].isfinite().all():
        raise ValueError("the decoded image has NaN or infinite values. Check the weights and the precision.")
    geometry.save(images[0][0], output)
    return "written"
