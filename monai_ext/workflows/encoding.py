"""Scans into a latent cache."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from monai_ext.data.cache.entry import Settings
from monai_ext.data.cache.moves import follow_moves
from monai_ext.data.cache.refresh import Refresh
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.io.discovery import Inputs
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing, flip_view, parse_flips
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.utils.arguments import flag
from monai_ext.workflows.pipeline import Job, on_main, run_jobs
from monai_ext.workflows.preflight import check_budget, image_shapes, list_scans, load_autoencoder
from monai_ext.workflows.report import Report
from monai_ext.workflows.runtime import Runtime

__all__ = ["encode", "open_for_writing"]

logger = logging.getLogger(__name__)


def encode(
    inputs: Inputs,
    weights: str | os.PathLike,
    cache_dir: str | os.PathLike,
    *,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    preprocessing: Preprocessing | None = None,
    flips: Sequence[str] = (),
    replace: bool = False,
    runtime: Runtime | None = None,
) -> Report:
    """
    Bring a latent cache up to date with some scans, encoding only those that are new, changed or damaged.

    Args:
        inputs: files, folders and datalists.
        weights: the autoencoder, as `from_pretrained` takes it.
        cache_dir: the cache, which is made if need be.
        modality: for every scan whose datalist entry names none.
        dataset_dir: the folder that a datalist's relative paths start from; by default the datalist's own.
        preprocessing: by default ``Preprocessing()``.
        flips: further views of each scan, mirrored along axes of the RAS image: ``["x"]`` swaps left and right.
        replace: discard the cache's latents if they were made with other weights or settings.
        runtime: how to run the network; by default ``Runtime()``.

    Raises:
        FailedInputsError: some scans couldn't be encoded. All others are in the cache.
        CacheError: the cache was made with other weights or settings.
    """
    runtime, preprocessing = runtime or Runtime(), preprocessing or Preprocessing()
    views = parse_flips(flips)
    scans = on_main(runtime.layout, partial(list_scans, inputs, modality, dataset_dir))
    vae = load_autoencoder(runtime, weights)
    if flag("replace", replace):  # It may discard everything, and must not do so for a job that is then refused.
        check_budget(runtime, vae, "encode", image_shapes(preprocessing, scans))
    settings = Settings(weights_id(vae), preprocessing.describe(), runtime.precision)
    cache, present = on_main(runtime.layout, partial(open_for_writing, cache_dir, settings, scans, replace))
    new = [scan for scan, flips_present in zip(scans, present, strict=True) if not flips_present]
    check_budget(runtime, vae, "encode", image_shapes(preprocessing, new))
    readers = {
        str(scan.path): partial(_read, cache, scan, {*views, *flips_present}, preprocessing)
        for scan, flips_present in zip(scans, present, strict=True)
    }
    return run_jobs(readers, partial(runtime.encode, vae), runtime.layout, "Encoding")


def open_for_writing(
    cache_dir: str | os.PathLike, settings: Settings, scans: Sequence[Scan], replace: bool
) -> tuple[WritableCache, list[list[str]]]:
    """Get a cache ready for these scans. Returns it, and for each scan the views that it has there."""
    cache = WritableCache.claim(cache_dir, settings, replace)
    for file in cache.leftovers():
        file.unlink(missing_ok=True)
    _warn_of_unlisted([entry.scan for entry in follow_moves(cache, scans)], scans)
    views = cache.views()
    return cache, [list(views.get(cache.file_of(scan.path), ())) for scan in scans]


def _warn_of_unlisted(unlisted: Sequence[Scan], scans: Sequence[Scan]) -> None:
    """Entries that this run leaves alone would still be trained on, perhaps beside a newer version of their scan."""
    datalists = {scan.datalist for scan in scans if scan.datalist}
    dropped = [scan.path for scan in unlisted if scan.datalist in datalists]
    gone = [scan.path for scan in unlisted if scan.datalist not in datalists and not os.path.exists(scan.path)]
    for paths, which in ((dropped, "that the datalist no longer lists"), (gone, "whose files are gone")):
        if paths:
            logger.warning(
                "The cache still holds %d scans %s, such as %s. `monai-ext cache prune` removes them.",
                len(paths),
                which,
                paths[0],
            )
    if others := len(unlisted) - len(dropped) - len(gone):
        logger.info("The cache also holds %d scans that aren't among these inputs.", others)


def _read(cache: WritableCache, scan: Scan, flips: Iterable[str], preprocessing: Preprocessing) -> Job:
    refresh = Refresh(cache, scan, flips)
    if not refresh.missing:
        if refresh.updated:
            logger.info("Updated %s without encoding: new %s.", scan.path, " and ".join(sorted(refresh.updated)))
        return Job([], lambda _: "updated" if refresh.updated else "unchanged")
    if reasons := sorted(set(refresh.missing.values()) - {"new"}):
        logger.info("Encoding %s again: %s.", scan.path, " and ".join(reasons))
    try:
        image, geometry = preprocessing(scan)
        refresh.check_untouched()
    except ValueError:
        refresh.abandon()
        raise
    geometries = {}

    def volumes(image: torch.Tensor) -> Iterator[torch.Tensor]:
        for flip in refresh.missing:
            view, geometries[flip] = flip_view(image, geometry, flip)
            yield view

    def finish(latents: list[tuple[torch.Tensor, torch.Tensor]]) -> str:
        pairs = zip(geometries.items(), latents, strict=True)
        refresh.store({flip: (view, mu[0], sigma[0]) for (flip, view), (mu, sigma) in pairs})
        return "encoded"

    return Job(volumes(image), finish, refresh.abandon)
