"""Scans into a latent cache."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from monai_ext.data.cache.datalists import Datalists, listings_of
from monai_ext.data.cache.entry import CacheSettings
from monai_ext.data.cache.moves import follow_moves
from monai_ext.data.cache.store import WritableCache, stored_settings
from monai_ext.data.cache.update import EntryUpdate
from monai_ext.data.datasets.latents import check_contrasts
from monai_ext.data.errors import CacheError
from monai_ext.data.io.layout import parts_of_other_scans
from monai_ext.data.io.stray_labels import only_label_maps
from monai_ext.data.modality import parse_modalities
from monai_ext.data.scan import Scan, check_patients
from monai_ext.data.transforms.intensity import intensity_rules
from monai_ext.data.transforms.preprocessing import MULTIPLE, Preprocessing, flip_view, parse_flips
from monai_ext.networks.weights.runs import find_model, where_kept
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.batch import EncodeSettings
from monai_ext.settings.functions import job
from monai_ext.workflows.batch.pipeline import Job, Reserve, on_main, run_jobs
from monai_ext.workflows.batch.preflight import (
    check_budget,
    image_shapes,
    list_scans,
    load_autoencoder,
    preprocessing_for,
)
from monai_ext.workflows.batch.report import Report

logger = logging.getLogger(__name__)

_PASSED_OVER = "passed over"


@job(EncodeSettings, "inputs", "weights", "cache_dir")
def encode(
    settings: EncodeSettings, *, preprocessing: Preprocessing | None = None, runtime: Runtime | None = None
) -> Report:
    """
    Bring a latent cache up to date with some scans, encoding only those that are new, changed or damaged.

    Raises:
        FailedInputsError: some scans couldn't be encoded. All others are in the cache.
        CacheError: the cache was made with other weights or settings.
    """
    runtime = runtime or Runtime()
    preprocessing = preprocessing or Preprocessing()
    views = parse_flips(settings.flips)
    # Label maps are passed over when their turn comes, so that the scans that are cached needn't be opened.
    listing = partial(list_scans, settings.inputs, settings.modality, settings.dataset_dir, keep_label_maps=True)
    scans = on_main(runtime.layout, listing)
    before = on_main(runtime.layout, partial(stored_settings, settings.cache_dir))
    weights = find_model(settings.weights, "autoencoder", before.weights if before and not settings.replace else None)
    vae = load_autoencoder(runtime, weights)
    if before and not settings.replace:
        own = before.preprocessing
        native = {name: own.get(name) or "native" for name in ("spacing", "intensity_range")}
        preprocessing = preprocessing.following({"pad_to": MULTIPLE, **own, **native})
    preprocessing = preprocessing_for(vae, preprocessing, scans)
    if settings.modality and not preprocessing.intensity_range:
        intensity_rules(parse_modalities(settings.modality))
    window = runtime.windows.encode if runtime.windows else None
    identity = weights_id(vae)
    settings_in = partial(CacheSettings, identity, preprocessing.describe(), window=window)
    # A cache keeps its precision, unless it is about to be replaced for another reason.
    if before and (not settings.replace or before == settings_in(before.precision)):
        runtime = runtime.continuing(before.precision)

    datalists = Datalists()
    opening = partial(
        open_for_writing, settings.cache_dir, settings_in(runtime.precision), scans, settings.replace, datalists
    )
    try:
        cache, present = on_main(runtime.layout, opening)
    except CacheError as error:
        if before and before.weights != identity:
            raise CacheError(f"{error}{where_kept(weights, before.weights)}") from None
        raise
    new = [scan for scan, flips_present in zip(scans, present, strict=True) if not flips_present]
    check_budget(runtime, vae, "encode", image_shapes(preprocessing, new))
    read = partial(_read, cache, datalists, preprocessing, vae.config["in_channels"])
    readers = {
        str(scan.path): partial(read, scan, {*views, *flips_present})
        for scan, flips_present in zip(scans, present, strict=True)
    }
    report = run_jobs("Encoding", readers, partial(runtime.encode, vae), runtime)
    if set(report.done.values()) == {_PASSED_OVER}:
        raise only_label_maps(scans)
    return report


def open_for_writing(
    cache_dir: str | os.PathLike, settings: CacheSettings, scans: Sequence[Scan], replace: bool, datalists: Datalists
) -> tuple[WritableCache, list[list[str]]]:
    """Get a cache ready for these scans. Returns it, and for each scan the views that it has there."""
    cache = WritableCache.claim(cache_dir, settings, replace)
    for file in cache.leftovers():
        file.unlink(missing_ok=True)
    unlisted = follow_moves(cache, scans)
    views = cache.views()
    mistaken = {scan.path for scan in parts_of_other_scans(unlisted, scans)}
    if mistaken:
        logger.warning(
            "Removing the latents of %d files that were cached as scans, but are label maps or further contrasts, such "
            "as %s.",
            len(mistaken),
            min(mistaken),
        )
    for path in mistaken:
        for file in views.get(cache.file_of(path), {}).values():
            file.unlink(missing_ok=True)
    others = [scan for scan in unlisted if scan.sections and scan.path not in mistaken]
    check_patients([*scans, *_withdraw_dropped(cache, others, scans, datalists)])
    return cache, [list(views.get(cache.file_of(scan.path), ())) for scan in scans]


def _withdraw_dropped(
    cache: WritableCache, others: Sequence[Scan], scans: Sequence[Scan], datalists: Datalists
) -> list[Scan]:
    """Withdraw those of the cache's other scans that were taken off their datalists. Returns the rest."""
    known = {listing for scan in (*scans, *others) for listing in listings_of(scan)}
    dropped = {scan.path for scan in others if datalists.have_dropped(scan, known)}
    views = cache.views()
    for path in dropped:
        for file in views.get(cache.file_of(path), {}).values():
            cache.withdraw(file)
    kept = [scan for scan in others if scan.path not in dropped]
    gone = {scan.path for scan in kept if not os.path.exists(scan.path)}
    for paths, which in (
        (dropped, "that the datalist no longer lists, and no training takes"),
        (gone, "whose files are gone"),
    ):
        if paths:
            logger.warning(
                "The cache still holds %d scans %s, such as %s. See `monai-ext cache prune` to remove them.",
                len(paths),
                which,
                min(paths),
            )
    if len(kept) > len(gone):
        logger.info("The cache also holds %d scans that aren't among these inputs.", len(kept) - len(gone))
    return kept


def _read(
    cache: WritableCache,
    datalists: Datalists,
    preprocessing: Preprocessing,
    in_channels: int,
    scan: Scan,
    flips: Iterable[str],
    reserve: Reserve,
) -> Job:
    update = EntryUpdate(cache, scan, flips)
    with update.discarding_on_failure():
        if update.passes_over():
            return Job([], lambda _: _PASSED_OVER)
        check_contrasts(scan, in_channels)
        intensity_rules(scan.checked_modalities(), preprocessing.intensity_range, scan.path)
        update.compare(scan, datalists)
        if not update.missing:
            if update.updated:
                logger.info("Updated %s without encoding: new %s.", scan.path, " and ".join(sorted(update.updated)))
            return Job([], lambda _: "updated" if update.updated else "unchanged")
        reasons = sorted(set(update.missing.values()) - {"new"})
        if reasons:
            logger.info("Encoding %s again: %s.", scan.path, " and ".join(reasons))
        reserve(preprocessing.peak_memory(scan))
        image, geometry = preprocessing(scan)
        update.check_unmodified()
    geometries = []

    def volume(image: torch.Tensor, flip: str) -> torch.Tensor:
        view, its_geometry = flip_view(image, geometry, flip)
        geometries.append(its_geometry)
        return view

    def finish(latents: list[tuple[torch.Tensor, torch.Tensor]]) -> str:
        views = zip(update.missing, geometries, latents, strict=True)
        update.store({flip: (its_geometry, mu[0], sigma[0]) for flip, its_geometry, (mu, sigma) in views})
        return "encoded"

    # Each mirrored view is made when the network is ready for it, so that only one exists at a time.
    return Job(map(partial(volume, image), update.missing), finish, update.discard_stale)
