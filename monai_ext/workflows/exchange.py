"""Moving latents between a cache and NVIDIA's ``_emb.nii.gz`` layout."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from tqdm.auto import tqdm

from monai_ext.data.cache import nvidia
from monai_ext.data.cache.entry import Settings
from monai_ext.data.cache.refresh import Refresh
from monai_ext.data.cache.store import LatentCache, survey
from monai_ext.data.errors import CacheError, ScanError
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.scan import Scan, common_root
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.utils.files import write_atomically
from monai_ext.workflows.encoding import open_for_writing
from monai_ext.workflows.pipeline import attempt, conclude
from monai_ext.workflows.preflight import output_paths
from monai_ext.workflows.report import Report

__all__ = ["export_cache", "import_cache"]

_DATALIST = "datalist_emb.json"


def export_cache(cache_dir: str | os.PathLike, output_dir: str | os.PathLike) -> Report:
    """
    Write each entry's unscaled μ as ``NAME_emb.nii.gz`` with its sidecar, and ``datalist_emb.json`` that lists them.

    Raises:
        FailedInputsError: some entries are damaged. All others are written.
    """
    cache = LatentCache(cache_dir)
    entries, damaged = survey(cache)
    if not entries:
        raise CacheError(f"The cache {cache.folder} has no entry that can be read.")
    scans = [entry.scan for entry in entries.values()]
    root = common_root(scans)
    names = [
        entry.scan.name(root).removesuffix("_emb" if entry.frozen else "") + (entry.flip and f"_flip-{entry.flip}")
        for entry in entries.values()
    ]
    outputs = output_paths(scans, names, output_dir, nvidia.SUFFIX)

    report, datalist = Report(), defaultdict(list)
    for file, error in damaged.items():
        with attempt(str(file), report):
            raise error
    for file, name, output in zip(tqdm(entries, "Exporting", unit="entry"), names, outputs, strict=True):
        with attempt(str(file), report):
            entry, mu, _ = cache.read(file)
            nvidia.write_embedding(output, entry, cache.settings, mu)
            report.done[str(file)] = "written"
            for section in entry.scan.sections:
                # NVIDIA's scripts find a latent by its scan's name.
                datalist[section].append({"image": f"{name}.nii.gz", "modality": entry.scan.modality})
    write_atomically(Path(output_dir).expanduser() / _DATALIST, json.dumps(datalist, indent=2).encode())
    return conclude(report, "Exporting")


def import_cache(
    inputs: Inputs,
    weights: str | os.PathLike,
    cache_dir: str | os.PathLike,
    *,
    modality: str | None = None,
    replace: bool = False,
) -> Report:
    """
    Add ``_emb.nii.gz`` files to a cache. Each holds one sample, so its entry has σ = 0 and is marked as frozen.

    Args:
        inputs: such files, and folders of them.
        weights: the autoencoder that encoded them. NVIDIA's files don't say, so this is taken on trust.
        cache_dir: the cache, which is made if need be.
        modality: for every file whose sidecar names none.
        replace: discard the cache's latents if they were made with other weights or settings.

    Raises:
        FailedInputsError: some files couldn't be imported. All others are in the cache.
    """
    scans = [scan for scan in find_scans(inputs, modality) if scan.path.name.lower().endswith(nvidia.SUFFIX)]
    if not scans:
        raise ValueError(f"There are no files named *{nvidia.SUFFIX} among the inputs.")
    vae = AutoencoderKlMaisi.from_pretrained(weights)
    settings = _settings(scans[0], weights_id(vae))
    cache, _ = open_for_writing(cache_dir, settings, scans, replace)

    report = Report()
    for scan in tqdm(scans, "Importing", unit="latent"):
        with attempt(str(scan.path), report):
            if (origin := nvidia.origin_of(scan.path)) and origin != settings:
                raise ScanError(f"{scan.path} was made with {'; '.join(origin.differences(settings))}.")
            refresh = Refresh(cache, nvidia.describe_embedding(scan), [""])
            latent, geometry = nvidia.read_embedding(refresh.scan, vae.config["latent_channels"], vae.downsampling)
            refresh.store({"": (geometry, latent, torch.zeros_like(latent))}, frozen=True)
            report.done[str(scan.path)] = "imported"
    return conclude(report, "Importing")


def _settings(scan: Scan, weights: str) -> Settings:
    """Those that our own export recorded, or else NVIDIA's."""
    with suppress(ScanError):  # Reported when its turn comes.
        if origin := nvidia.origin_of(scan.path):
            if origin.weights != weights:
                raise CacheError(f"{scan.path} was made with the weights {origin.weights[:12]}, not {weights[:12]}.")
            return origin
    return Settings(weights, Preprocessing(grid="maisi").describe(), "float32")
