"""How well an autoencoder reconstructs scans, beside plain resampling by the same factor."""

from __future__ import annotations

import csv
import logging
import math
import os
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import interpolate

from monai_ext.data.io.datalist import section_name
from monai_ext.data.io.discovery import Inputs
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.utils.files import atomic_path
from monai_ext.utils.pictures import draw, error_planes, image_planes, save_picture
from monai_ext.workflows.metrics import compare
from monai_ext.workflows.pipeline import Job, on_main, run_jobs
from monai_ext.workflows.preflight import check_budget, image_shapes, list_scans, load_autoencoder, output_paths
from monai_ext.workflows.report import FailedInputsError
from monai_ext.workflows.runtime import Runtime

__all__ = ["evaluate"]

logger = logging.getLogger(__name__)

_TRILINEAR_FACTOR = 4
_ERROR_LIMIT = 0.2  # of the intensity window: where the error map's colours are full


def evaluate(
    inputs: Inputs,
    weights: str | os.PathLike,
    output_dir: str | os.PathLike,
    *,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    section: str | None = None,
    preprocessing: Preprocessing | None = None,
    runtime: Runtime | None = None,
) -> list[dict[str, Any]]:
    """
    Write `output_dir/evaluation/metrics.csv`, with a row and a picture for each scan. Returns the rows.

    Each figure compares the reconstruction from μ with the preprocessed scan, less its padding. So a CT counts as
    clipped to ±1000 HU. `psnr` and `ssim` take the intensity window as the range; `mae` and `bias` are in the source's
    units. The columns that begin with `trilinear_` are for trilinear resampling, 4× down and up.

    Args:
        section: of the datalist, or `"all"`. By default `"validation"` if there is one, and else all.
        inputs, weights, output_dir, modality, dataset_dir, preprocessing, runtime: as for `reconstruct`.

    Raises:
        FailedInputsError: some scans couldn't be evaluated. All others are in the table.
    """
    runtime, preprocessing = runtime or Runtime(), preprocessing or Preprocessing()
    layout, folder = runtime.layout, Path(output_dir).expanduser() / "evaluation"
    scans = _select(on_main(layout, partial(list_scans, inputs, modality, dataset_dir)), section)
    vae = load_autoencoder(runtime, weights)
    check_budget(runtime, vae, "reconstruct", image_shapes(preprocessing, scans))
    pictures = on_main(layout, partial(output_paths, scans, [scan.name() for scan in scans], folder, ".png"))
    mine: list[dict[str, Any]] = []

    def read(scan: Scan, picture: Path) -> Job:
        image, geometry = preprocessing(scan)

        def finish(results: list[torch.Tensor]) -> str:
            mine.append(_assess(scan, geometry, image, results[0][0], picture))
            return "evaluated"

        return Job([image], finish)

    readers = {str(scan.path): partial(read, scan, picture) for scan, picture in zip(scans, pictures, strict=True)}
    failure = None
    try:
        run_jobs(readers, lambda image: runtime.decode(vae, runtime.encode(vae, image)[0]), layout, "Evaluating")
    except FailedInputsError as error:
        failure = error
    rows = sorted((row for of_rank in layout.collect(mine) for row in of_rank), key=lambda row: row["scan"])
    if rows:
        on_main(layout, partial(_write_table, rows, folder / "metrics.csv"))
    if failure:
        raise failure
    return rows


def _select(scans: list[Scan], section: str | None) -> list[Scan]:
    sections = sorted({name for scan in scans for name in scan.sections})
    section = section_name(section) if section else "validation" if "validation" in sections else "all"
    if section not in (*sections, "all"):
        raise ValueError(f"No scan is in the section {section!r}. Choose from: {', '.join(sections)}, all.")
    return [scan for scan in scans if section in (*scan.sections, "all")]


def _assess(scan: Scan, geometry: Geometry, image: torch.Tensor, result: torch.Tensor, picture: Path) -> dict[str, Any]:
    if not result.isfinite().all():
        raise ValueError("the reconstruction has NaN or infinite values. Check the weights and the precision.")
    x, y, z = geometry.extent
    image, result = image[:, :x, :y, :z], result[:, :x, :y, :z]
    small = interpolate(image[None], [math.ceil(n / _TRILINEAR_FACTOR) for n in geometry.extent], mode="trilinear")
    trilinear = interpolate(small, geometry.extent, mode="trilinear")[0]
    width, modality = geometry.window[1] - geometry.window[0], scan.checked_modality()
    ours, theirs = compare(result, image, width), compare(trilinear, image, width)

    limit = f"{_ERROR_LIMIT * width:.4g}{' HU' if is_ct(modality) else ''}"
    planes = {
        scan.name(): image_planes(image),
        f"reconstruction: {ours['psnr']:.1f} dB": image_planes(result),
        f"its error, from blue at -{limit} to red at +{limit}": error_planes(result - image, _ERROR_LIMIT),
        f"trilinear, {_TRILINEAR_FACTOR}× down and up: {theirs['psnr']:.1f} dB": image_planes(trilinear),
        "its error": error_planes(trilinear - image, _ERROR_LIMIT),
    }
    save_picture(draw(planes, geometry.extent, geometry.spacing), picture)
    row: dict[str, Any] = {"scan": scan.name(), "modality": modality}
    for name in ours:
        row |= {name: ours[name], f"trilinear_{name}": theirs[name]}
    return row


def _write_table(rows: list[dict[str, Any]], path: Path) -> None:
    with atomic_path(path) as partial_path, partial_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({k: f"{v:.6g}" if isinstance(v, float) else v for k, v in row.items()} for row in rows)
    means = [fmean(row[name] for row in rows) for name in ("psnr", "trilinear_psnr", "ssim", "trilinear_ssim")]
    logger.info("Mean PSNR %.1f dB (trilinear %.1f), SSIM %.3f (trilinear %.3f). The table is %s", *means, path)
