"""Writing a cache's latents in NVIDIA's ``_emb.nii.gz`` layout, with the datalists that its scripts read."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from monai_ext import __version__
from monai_ext.data.cache import nvidia
from monai_ext.data.cache.entry import Entry
from monai_ext.data.cache.noise import draw_latent, noise_seed
from monai_ext.data.cache.store import LatentCache, read_headers
from monai_ext.data.datasets.latents import describe_entry
from monai_ext.data.errors import CacheError
from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.scan import common_root
from monai_ext.data.transforms.labels import LoadAlignedLabeld
from monai_ext.settings.batch import ExportSettings
from monai_ext.settings.functions import job
from monai_ext.utils.fields import is_blank
from monai_ext.utils.files import write_atomically
from monai_ext.workflows.batch.output_folder import refuse_others
from monai_ext.workflows.batch.pipeline import Job, Reserve, failing, image_memory, run_jobs
from monai_ext.workflows.batch.preflight import output_paths
from monai_ext.workflows.batch.report import Report

logger = logging.getLogger(__name__)


@dataclass
class _Export:
    """One entry on its way out, and which of its files have been written."""

    entry: Entry
    name: str
    path: Path
    seed: int | None
    has_latent: bool = False
    has_label: bool = False


@job(ExportSettings, "cache_dir", "output_dir")
def export_cache(settings: ExportSettings) -> Report:
    """
    Write each entry's unscaled μ as ``NAME_emb.nii.gz`` with its sidecar, and list them in ``datalist_emb.json``.

    Where an entry's ``label`` names a label map, that is written on the encoded image's grid as ``NAME_label.nii.gz``.
    ``datalist_controlnet.json`` lists those entries with their fields, for NVIDIA's ControlNet training, and
    ``datalist_controlnet_ddpm.json`` does so without their modality.

    Raises:
        FailedInputsError: some entries or label maps can't be used. All others are written.
    """
    cache = LatentCache(settings.cache_dir)
    folder = Path(settings.output_dir).expanduser()
    sound, damaged = read_headers(cache)
    entries = {file: entry for file, entry in sound.items() if entry.scan.sections}  # Others left their datalist.
    if not entries:
        raise CacheError(f"The cache {cache.folder} has no entry that can be read.")
    scans = [entry.scan for entry in entries.values()]
    root = common_root(scans)
    names = [
        entry.scan.name(root).removesuffix("_emb" if entry.frozen else "") + (entry.flip and f"_flip-{entry.flip}")
        for entry in entries.values()
    ]
    seeds = [noise_seed(settings.sample, settings.seed, name) for name in names]
    lists = [folder / f"datalist_{name}.json" for name in ("emb", "controlnet", "controlnet_ddpm")]
    refuse_others([*lists, *(folder / f"{name}{nvidia.SUFFIX}.json" for name in names)])
    if any(map(label_map_path, scans)):
        output_paths(scans, names, folder, nvidia.LABEL_SUFFIX)
    paths = output_paths(scans, names, folder, nvidia.SUFFIX)
    exports = dict(zip(entries, map(_Export, entries.values(), names, paths, seeds), strict=True))

    readers = {str(file): failing(error) for file, error in damaged.items()}
    readers |= {str(file): partial(_read, cache, file, export) for file, export in exports.items()}
    return run_jobs("Exporting", readers, then=partial(_write_datalists, folder, list(exports.values())))


def _read(cache: LatentCache, file: Path, export: _Export, reserve: Reserve) -> Job:
    label_map = label_map_path(export.entry.scan)
    reserve(image_memory(export.entry.geometry) if label_map else 2 * file.stat().st_size)
    entry, mu, sigma = cache.read(file)

    def finish(_: list) -> str:
        nvidia.write_embedding(export.path, entry, cache.settings, draw_latent(mu, sigma, export.seed))
        export.has_latent = True
        if label_map and label_map.exists():  # A copied cache has no sources, and its latents are still of use.
            labels = LoadAlignedLabeld().load(describe_entry(entry) | {"label": label_map}, "label")
            nvidia.write_label(export.path, labels, entry.geometry)
            export.has_label = True
        return "written"

    return Job([], finish)


def _write_datalists(folder: Path, exports: list[_Export]) -> None:
    diffusion = defaultdict(list)
    for export in exports:
        for section in export.entry.scan.sections if export.has_latent else ():
            # NVIDIA's diffusion training finds a latent by its scan's name.
            diffusion[section].append({"image": f"{export.name}.nii.gz", "modality": export.entry.scan.modality})
    datalists = {"datalist_emb.json": dict(diffusion)}
    controlnet = _controlnet_datalist([export for export in exports if export.has_label])
    if controlnet:
        datalists["datalist_controlnet.json"] = controlnet
        # NVIDIA's training needs the modality for rectified flow, and fails on it for DDPM.
        datalists["datalist_controlnet_ddpm.json"] = {
            section: [{key: value for key, value in entry.items() if key != "modality"} for entry in entries]
            for section, entries in controlnet.items()
        }
    for name, datalist in datalists.items():
        write_atomically(folder / name, json.dumps({"monai_ext": __version__, **datalist}, indent=2).encode())

    left_out = [label_map_path(export.entry.scan) for export in exports if export.has_latent and not export.has_label]
    missing = [path for path in left_out if path and not path.exists()]
    if missing:
        logger.warning(
            "%d entries aren't listed for ControlNet training, because their label maps are missing, such as %s.",
            len(missing),
            missing[0],
        )
    if controlnet and None in left_out:
        logger.info("%d entries have no label map, so datalist_controlnet.json leaves them out.", left_out.count(None))
    if any(len(export.entry.scan.checked_modalities()) > 1 for export in exports):
        logger.warning("Some latents hold several contrasts. NVIDIA's scripts take only one modality for a scan.")


def _controlnet_datalist(exports: list[_Export]) -> dict[str, list[dict[str, Any]]]:
    """NVIDIA's ControlNet training reads only the section ``training``, and validates on its fold 0."""
    scans = [export.entry.scan for export in exports]
    has_validation = any("validation" in scan.sections for scan in scans)
    folds = [scan.fields.get("fold") for scan in scans]
    unused_fold = 1 + int(max((fold for fold in folds if isinstance(fold, int | float) and fold > 0), default=0))
    datalist = defaultdict(list)
    for export, scan, fold in zip(exports, scans, folds, strict=True):
        own = {
            "image": export.name + nvidia.SUFFIX,
            "label": export.name + nvidia.LABEL_SUFFIX,
            "dim": export.entry.geometry.padded_size,
            "spacing": export.entry.spacing,
            "modality": scan.modality,
        }
        entry = own | {key: value for key, value in scan.fields.items() if key not in own}
        if "validation" in scan.sections:
            datalist["training"].append(entry | {"fold": 0})
        elif "training" in scan.sections:
            needs_fold = is_blank(fold) or (has_validation and fold in (0, "0"))
            datalist["training"].append(entry | {"fold": unused_fold if needs_fold else fold})
        else:
            datalist[scan.sections[0]].append(entry)
    return dict(datalist)
