"""Decoding the latents of a cache to scans."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from monai_ext.data.cache.entry import Entry
from monai_ext.data.cache.noise import draw_latent, noise_seed
from monai_ext.data.cache.store import LatentCache, read_headers
from monai_ext.data.errors import CacheError
from monai_ext.data.io.files import Content, stat_of
from monai_ext.data.scan import common_root
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.networks.weights.runs import find_model, where_kept
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.runtime.runtime import Runtime, is_finite
from monai_ext.settings.batch import DecodeSettings
from monai_ext.settings.functions import job
from monai_ext.workflows.batch.output_folder import write_again_if_cleared
from monai_ext.workflows.batch.pipeline import Job, Reader, Reserve, failing, image_memory, on_main, run_jobs
from monai_ext.workflows.batch.preflight import check_budget, load_autoencoder, scan_outputs
from monai_ext.workflows.batch.report import Report


@job(DecodeSettings, "weights", "cache_dir", "output_dir")
def decode(settings: DecodeSettings, *, runtime: Runtime | None = None) -> Report:
    """
    Decode the μ of every scan in a cache to a ``.nii.gz`` file on its source's grid, in its source's units.

    Several contrasts come back as they came: each in a file of its own, or together in a 4D file. Each
    file's path is its source's, relative to the inputs' common folder. Flipped views are left out.

    Raises:
        FailedInputsError: some entries couldn't be decoded. All others are written.
        CacheError: the cache was encoded with other weights.
    """
    runtime = runtime or Runtime()
    cache = on_main(runtime.layout, partial(LatentCache, settings.cache_dir))
    weights = find_model(settings.weights, "autoencoder", cache.settings.weights)
    vae = load_autoencoder(runtime, weights)
    identity = weights_id(vae)
    if identity != cache.settings.weights:
        raise CacheError(
            f"The cache {cache.folder} was encoded with the weights {cache.settings.weights[:12]}, but {weights} are "
            f"{identity[:12]}. Latents mean something only to the weights that encoded them."
            f"{where_kept(weights, cache.settings.weights)}"
        )
    entries, damaged = on_main(runtime.layout, partial(read_headers, cache))
    if not entries and not damaged:
        raise CacheError(f"The cache {cache.folder} is empty. Fill it with `monai-ext encode`.")
    entries = {file: entry for file, entry in entries.items() if not entry.flip}
    readers: dict[str, Reader] = {}
    scans = [entry.scan for entry in entries.values()]
    if scans:
        root = common_root(scans)
        seeds = [noise_seed(settings.sample, settings.seed, scan.name(root)) for scan in scans]
        check_budget(runtime, vae, "decode", (entry.shape for entry in entries.values()))
        outputs = on_main(runtime.layout, partial(_outputs, list(entries.values()), settings.output_dir))
        for (file, entry), paths, own_seed in zip(entries.items(), outputs, seeds, strict=True):
            readers[str(entry.scan.path)] = partial(_read, cache, file, image_memory(entry.geometry), paths, own_seed)
    readers |= {str(file): failing(error) for file, error in damaged.items()}
    return run_jobs("Decoding", readers, partial(runtime.decode, vae), runtime)


def write_scan(geometry: Geometry, outputs: list[Path], results: list[torch.Tensor]) -> str:
    """Finish a job whose one result is a decoded image, by writing it as its source was."""
    if not is_finite(results[0]):
        raise ValueError("the decoded image has NaN or infinite values. Check the weights and the precision.")
    write_again_if_cleared(partial(geometry.save, results[0][0], outputs))
    return "written"


def _outputs(entries: Sequence[Entry], output_dir: str | os.PathLike) -> list[list[Path]]:
    outputs = scan_outputs([entry.scan for entry in entries], output_dir)
    # A source may have this package's mark too, and may have been moved. The cache still knows its content.
    sizes = {entry.content.size for entry in entries}
    digests = {entry.content.sha256 for entry in entries}
    for paths in outputs:
        if all(map(Path.is_file, paths)) and stat_of(paths)[0] in sizes and Content.of(paths).sha256 in digests:
            raise ValueError(f"The output {paths[0]} would overwrite a scan. Choose another output folder.")
    return outputs


def _read(cache: LatentCache, file: Path, memory: int, outputs: list[Path], seed: int | None, reserve: Reserve) -> Job:
    reserve(memory)
    entry, mu, sigma = cache.read(file)
    return Job([draw_latent(mu, sigma, seed)], partial(write_scan, entry.geometry, outputs))
