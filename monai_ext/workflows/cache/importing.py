"""Adding latents in NVIDIA's ``_emb.nii.gz`` layout to a cache."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from monai_ext.data.cache import nvidia
from monai_ext.data.cache.datalists import Datalists
from monai_ext.data.cache.entry import NVIDIA_WINDOW, CacheSettings
from monai_ext.data.cache.store import WritableCache, stored_settings
from monai_ext.data.cache.update import EntryUpdate
from monai_ext.data.errors import CacheError, ScanError
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.loading import Autoencoder, autoencoder_from_pretrained
from monai_ext.networks.weights.runs import find_model
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.settings.batch import ImportSettings
from monai_ext.settings.functions import job
from monai_ext.workflows.batch.pipeline import Job, Reserve, run_jobs
from monai_ext.workflows.batch.report import Report
from monai_ext.workflows.encoding import open_for_writing

logger = logging.getLogger(__name__)


@job(ImportSettings, "inputs", "weights", "cache_dir")
def import_cache(settings: ImportSettings) -> Report:
    """
    Add ``_emb.nii.gz`` files to a cache. Each holds one sample, so its entry has σ = 0 and is marked as frozen.

    A datalist's entry may name ``a_emb.nii.gz`` or its scan ``a.nii.gz``. Its fields are kept, and override those of
    the file's sidecar, except for the modality. Entries for training that have the ``fold`` 0 go into the section
    ``validation``, as in NVIDIA's scripts. The files don't say which `weights` encoded them, so that is taken on trust.

    Raises:
        FailedInputsError: some files couldn't be imported. All others are in the cache.
    """
    scans = _find_embeddings(settings.inputs, settings.modality, settings.dataset_dir)
    before = stored_settings(settings.cache_dir)
    own_id = before.weights if before and not settings.replace else None
    vae = autoencoder_from_pretrained(find_model(settings.weights, "autoencoder", own_id))
    stored = _settings(scans[0], weights_id(vae), before)
    datalists = Datalists()
    cache, _ = open_for_writing(settings.cache_dir, stored, scans, settings.replace, datalists)
    read = partial(_read, cache, datalists, vae)
    return run_jobs("Importing", {str(scan.path): partial(read, scan) for scan in scans})


def _find_embeddings(inputs: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None) -> list[Scan]:
    """List each file once, with its datalist's fields if it has any."""
    found = {}
    for scan in sorted(find_scans(inputs, modality, dataset_dir), key=lambda scan: bool(scan.datalist)):
        if scan.datalist or nvidia.is_embedding(scan.path):
            path = nvidia.embedding_path(scan.path)
            found[path] = replace(scan, path=path, other_paths=())
    if not found:
        raise ValueError(f"There are no latents named {nvidia.PATTERN} among the inputs.")
    scans = [found[path] for path in sorted(found, key=str)]
    if scans[0].datalist and not any(map(os.path.exists, found)):
        raise ValueError(
            f"None of the latents that {scans[0].datalist} stands for exists, such as {scans[0].path}. Name the folder "
            "that holds them with --dataset-dir."
        )
    # NVIDIA's scripts encode only the section "training".
    wanted = [scan for scan in scans if {"training", "validation"} & {*scan.sections} or scan.path.exists()]
    if len(wanted) < len(scans):
        logger.info(
            "%d entries that aren't for training have no latent, and are passed over.", len(scans) - len(wanted)
        )
    return _hold_out_fold_0(wanted)


def _hold_out_fold_0(scans: list[Scan]) -> list[Scan]:
    held_out = {scan.path for scan in scans if "training" in scan.sections and scan.fields.get("fold") in (0, "0")}
    if held_out:
        logger.info("%d entries have the fold 0, so they are held out for validation.", len(held_out))
    return [replace(scan, sections=("validation",)) if scan.path in held_out else scan for scan in scans]


def _settings(scan: Scan, weights: str, stored: CacheSettings | None) -> CacheSettings:
    """Return the settings that our own export recorded, or else NVIDIA's, as the cache names them if it has them."""
    with suppress(ScanError):  # It is reported when its turn comes.
        origin = nvidia.origin_of(scan.path)
        if origin:
            if origin.weights != weights:
                raise CacheError(f"{scan.path} was made with the weights {origin.weights[:12]}, not {weights[:12]}.")
            return origin
    settings = CacheSettings(weights, Preprocessing(grid="maisi").describe(), "float32", NVIDIA_WINDOW)
    return stored if stored and stored.agree_on_nvidias_latents(settings) else settings


def _read(cache: WritableCache, datalists: Datalists, vae: Autoencoder, scan: Scan, _: Reserve) -> Job:
    update = EntryUpdate(cache, scan, [""])
    with update.discarding_on_failure():
        origin = nvidia.origin_of(scan.path)
        if origin and origin != cache.settings:
            raise ScanError(f"{scan.path} was made with {'; '.join(origin.differences(cache.settings))}.")
        update.compare(nvidia.describe_embedding(scan), datalists)
        contrasts = len(update.scan.checked_modalities()) if vae.config["in_channels"] == 1 else 1
        latent, geometry = nvidia.read_embedding(update.scan, vae.latent_channels * contrasts, vae.downsampling)
        update.check_unmodified()

    def finish(_: list) -> str:
        update.store({"": (geometry, latent, torch.zeros_like(latent))}, frozen=True)
        return "imported"

    return Job([], finish, update.discard_stale)
