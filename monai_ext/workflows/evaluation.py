"""How well an autoencoder reconstructs scans, beside plain resampling by the same factor."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import interpolate

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import section_name
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.runtime.runtime import Runtime, is_finite
from monai_ext.settings.batch import EvaluateSettings
from monai_ext.settings.functions import job
from monai_ext.utils.files import printable
from monai_ext.utils.pictures import draw, error_planes, image_planes, save_picture
from monai_ext.utils.tables import write_csv
from monai_ext.workflows.batch.output_folder import refuse_others
from monai_ext.workflows.batch.pipeline import Job, Reserve, on_main, run_jobs
from monai_ext.workflows.batch.preflight import (
    check_budget,
    image_shapes,
    list_scans,
    load_autoencoder,
    output_paths,
    preprocessing_for,
)
from monai_ext.workflows.metrics import compare
from monai_ext.workflows.reconstruction import round_trip

logger = logging.getLogger(__name__)

# Beside the scan and its reconstruction, there are the resampled scan and the errors.
_MEMORY_FACTOR = 3
_ERROR_LIMIT = 0.2  # of the intensity range: where the error map's colours are full


@job(EvaluateSettings, "inputs", "weights", "output_dir")
def evaluate(
    settings: EvaluateSettings, *, preprocessing: Preprocessing | None = None, runtime: Runtime | None = None
) -> list[dict[str, Any]]:
    """
    Write `output_dir/evaluation/metrics.csv`, with a row and a picture for each scan or contrast. Returns the rows.

    Each figure compares the reconstruction from μ with the preprocessed scan, less its padding. So a CT counts as
    clipped to ±1000 HU. `psnr` and `ssim` take the intensity range as the range; `mae` and `bias` are in the source's
    units. The columns that begin with `trilinear_` are for trilinear resampling, down and up by the
    autoencoder's own factor.

    Raises:
        FailedInputsError: some scans couldn't be evaluated. All others are in the table.
    """
    runtime = runtime or Runtime()
    layout = runtime.layout
    folder = Path(settings.output_dir).expanduser() / "evaluation"
    listing = partial(list_scans, settings.inputs, settings.modality, settings.dataset_dir)
    scans = _select(on_main(layout, listing), settings.section)
    vae = load_autoencoder(runtime, settings.weights)
    preprocessing = preprocessing_for(vae, preprocessing, scans)
    check_budget(runtime, vae, "reconstruct", image_shapes(preprocessing, scans))
    names = [name for scan in scans for name in _contrast_names(scan)]
    owners = [scan for scan in scans for _ in _contrast_names(scan)]
    on_main(layout, partial(refuse_others, [folder / "metrics.csv"]))
    on_main(layout, partial(output_paths, owners, names, folder, ".png"))
    rows: list[dict[str, Any]] = []

    def read(scan: Scan, reserve: Reserve) -> Job:
        reserve(preprocessing.peak_memory(scan) * _MEMORY_FACTOR)
        image, geometry = preprocessing(scan)

        def finish(results: list[torch.Tensor]) -> str:
            rows.extend(_assess(scan, geometry, image, results[0][0], vae.downsampling, folder))
            return "evaluated"

        return Job([image], finish)

    def write_table() -> None:
        rows[:] = sorted(chain(*layout.collect(rows)), key=lambda row: row["scan"])
        if rows:
            on_main(layout, partial(_write_table, rows, folder / "metrics.csv"))

    readers = {str(scan.path): partial(read, scan) for scan in scans}
    run_jobs("Evaluating", readers, partial(round_trip, runtime, vae), runtime, then=write_table)
    return rows


def _select(scans: list[Scan], section: str | None) -> list[Scan]:
    """The scans of a section. By default those for validation, or else other held-out ones, or else all."""
    sections = sorted({name for scan in scans for name in scan.sections})
    held_out = [name for name in ("validation", "test", *sections) if name in sections and name != "training"]
    default = held_out[0] if held_out else "all"
    section = section_name(section) if section else default
    if section not in (*sections, "all"):
        raise ValueError(f"No scan is in the section {section!r}. Choose from: {', '.join(sections)}, all.")
    chosen = [scan for scan in scans if section in (*scan.sections, "all")]
    taken = [name for name in sections if section in (name, "all")]
    logger.info("Evaluating %d of %d scans: those in %s.", len(chosen), len(scans), " and ".join(taken))
    return chosen


def _contrast_names(scan: Scan) -> list[str]:
    """What each contrast's row and picture are called. The contrasts of a 4D file are numbered."""
    with suppress(ScanError):  # A wrong modality is reported when the scan's turn comes.
        count = len(scan.checked_modalities())
        if count > len(scan.paths):
            return [f"{scan.name()}_{channel}" for channel in range(count)]
    return scan.names()


def _assess(
    scan: Scan, geometry: Geometry, images: torch.Tensor, results: torch.Tensor, factor: int, folder: Path
) -> list[dict[str, Any]]:
    """Draw each contrast's picture, and return its row. `factor` is the autoencoder's downsampling."""
    if not is_finite(results):
        raise ValueError("the reconstruction has NaN or infinite values. Check the weights and the precision.")
    x, y, z = geometry.extent
    rows: list[dict[str, Any]] = []
    for channel, (name, modality) in enumerate(zip(_contrast_names(scan), scan.checked_modalities(), strict=True)):
        image = images[channel, None, :x, :y, :z]
        result = results[channel, None, :x, :y, :z]
        low, high = geometry.intensity_ranges[channel]
        width = high - low
        small = interpolate(image[None], [math.ceil(n / factor) for n in geometry.extent], mode="trilinear")
        trilinear = interpolate(small, geometry.extent, mode="trilinear")[0]
        ours = compare(result, image, width)
        theirs = compare(trilinear, image, width)

        limit = f"{_ERROR_LIMIT * width:.4g}{' HU' if is_ct(modality) else ''}"
        planes = {
            printable(name): image_planes(image),
            f"reconstruction: {ours['psnr']:.1f} dB": image_planes(result),
            f"its error, from blue at -{limit} to red at +{limit}": error_planes(result - image, _ERROR_LIMIT),
            f"trilinear, {factor}× down and up: {theirs['psnr']:.1f} dB": image_planes(trilinear),
            "its error": error_planes(trilinear - image, _ERROR_LIMIT),
        }
        save_picture(draw(planes, geometry.extent, geometry.spacing), folder / f"{name}.png")
        rows.append({"scan": name, "modality": modality})
        for metric in ours:
            rows[-1] |= {metric: ours[metric], f"trilinear_{metric}": theirs[metric]}
    return rows


def _write_table(rows: list[dict[str, Any]], path: Path) -> None:
    write_csv(path, rows)
    means = [fmean(row[name] for row in rows) for name in ("psnr", "trilinear_psnr", "ssim", "trilinear_ssim")]
    logger.info("Mean PSNR %.1f dB (trilinear %.1f), SSIM %.3f (trilinear %.3f). The table is %s", *means, path)
