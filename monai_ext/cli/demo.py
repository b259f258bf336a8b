"""The whole path in a few minutes: train an autoencoder, encode, decode, train a diffusion model, sample."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import torch

from monai_ext.data import LatentCache, Preprocessing
from monai_ext.data.cache.entry import Entry
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.reading import open_volume
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.intensity import scale_intensity
from monai_ext.runtime.runtime import Runtime
from monai_ext.utils.pictures import draw, image_planes, latent_planes, save_picture
from monai_ext.utils.status import changing_files
from monai_ext.workflows.decoding import decode
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.sampling.jobs import sample
from monai_ext.workflows.training.jobs import train, train_diffusion

logger = logging.getLogger(__name__)

NIBABEL_SCAN = Path(nibabel.__file__).parent / "tests" / "data" / "anatomical.nii"

_AUTOENCODER_STEPS = 100
_DIFFUSION_STEPS = 400
_MOST_SCANS = 4
_NOTICE = "These are demonstration models, trained for a minute or two. They show the workflow, not MAISI's quality."
_NOTICE_FILE = "DEMO.txt"
_LIST_TITLE = "The next demo in this folder replaces these files, unless one was changed or added:"


def demo(inputs: Sequence[str | os.PathLike], output_dir: str | os.PathLike, modality: str | None = None) -> None:
    """
    Train small models on a few scans, and draw what they do.

    Args:
        inputs: files, folders and datalists. Without any, it takes the T1 scan of a head that nibabel ships.
        output_dir: gets everything. It may hold an earlier demo's unchanged files, which are replaced, but no others.
        modality: that of the scans. By default one is CT if it has values as low as those of air, and else MR.
    """
    folder = Path(output_dir).expanduser().resolve()
    runtime = Runtime()
    scans = find_scans(inputs, modality) if inputs else find_scans(NIBABEL_SCAN, "mri_t1")
    scans = [scan for scan in scans if not scan.path.is_relative_to(folder)]
    if not scans:
        raise ValueError(
            f"The demo replaces its results in {folder}, so they can't be its input. Use another --output."
        )
    if len(scans) > _MOST_SCANS:
        logger.info("To be quick, the demo takes only the first %d of the %d scans.", _MOST_SCANS, len(scans))
    scans = [replace(scan, modality=_modality_of(scan)) for scan in scans[:_MOST_SCANS]]
    spacing = _coarse_spacing(scans)
    _clear(folder)
    try:
        with changing_files():
            _run(scans, Preprocessing(spacing), runtime, folder)
    finally:
        lines = [_NOTICE, _LIST_TITLE, *sorted(line for _, line in _listing(folder))]
        (folder / _NOTICE_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _run(scans: list[Scan], preprocessing: Preprocessing, runtime: Runtime, folder: Path) -> None:
    datalist = folder / "demo_datalist.json"
    cache = folder / "cache"
    entries = [{"image": str(scan.path), "modality": scan.modality} for scan in scans]
    datalist.write_text(json.dumps({"training": entries}, indent=2), encoding="utf-8")

    logger.info("%s\n\n1. Train a small autoencoder", _NOTICE)
    weights = train(
        datalist, folder, small=True, max_steps=_AUTOENCODER_STEPS, preprocessing=preprocessing, runtime=runtime
    )
    logger.info("\n2. Encode into a latent cache, and decode")
    encode(datalist, weights, cache, runtime=runtime)
    decode(weights, cache, folder / "decoded", runtime=runtime)
    pictures = _draw_reconstructions(LatentCache(cache), weights, preprocessing, runtime, folder / "pictures")

    logger.info("\n3. Train a tiny diffusion model on the cache, and draw a sample")
    model = train_diffusion(folder, cache_dir=cache, small=True, max_steps=_DIFFUSION_STEPS, runtime=runtime)
    sample(weights, model, folder / "samples", runtime=runtime)
    pictures += (folder / "samples").glob("*.png")
    logger.info("\nLook at:\n  %s\n%s", "\n  ".join(map(str, pictures)), _NOTICE)


def _modality_of(scan: Scan) -> str:
    if len(scan.paths) > 1 or (scan.modality and len(scan.checked_modalities()) > 1):
        raise ValueError(f"The demo takes scans with one contrast, but {scan.path} has several. Give it only one.")
    if scan.modality:
        return scan.checked_modality()
    modality = "ct" if np.nanmin(open_volume(scan.path).read()) < -500 else "mri"
    logger.info("Taking %s for %s. If that is wrong, give --modality.", scan.path.name, modality.upper())
    return modality


def _coarse_spacing(scans: Sequence[Scan]) -> list[float]:
    """The spacing of a small box that holds each scan, and that the largest fills without padding."""
    geometries = [Preprocessing()(scan)[1] for scan in scans]
    size = np.where(np.max([each.extent for each in geometries], axis=0) < 48, 32, 64)
    spacing = np.max([np.multiply(each.extent, each.spacing) for each in geometries], axis=0) / size
    logger.info("To be quick, the demo resamples to %s voxels.", "×".join(map(str, size)))
    return spacing.tolist()


def _listing(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each file, with a line that tells it from a changed one. Hidden files, as a file browser leaves, don't count."""
    for path in folder.rglob("[!.]*"):
        if not path.is_dir() and path != folder / _NOTICE_FILE:
            stat = path.lstat()
            yield path, f"{path.relative_to(folder).as_posix()!r}, {stat.st_size} bytes, written at {stat.st_mtime_ns}"


def _clear(folder: Path) -> None:
    """Remove the files that an earlier demo has listed as its own, and refuse a folder that has any other."""
    notice = folder / _NOTICE_FILE
    own = notice.read_text(encoding="utf-8").splitlines() if notice.exists() else [_NOTICE]
    if _NOTICE not in own:
        raise FileExistsError(f"{notice} is not from a demo. Use another --output.")
    for path, line in _listing(folder):
        if line not in own:
            raise FileExistsError(f"{path} is not from a demo, or has changed since. Use another --output.")
    for path, _ in list(_listing(folder)):
        path.unlink()
        with suppress(OSError):  # Its folder goes with the last file.
            path.parent.rmdir()
    folder.mkdir(parents=True, exist_ok=True)


def _draw_reconstructions(
    cache: LatentCache, weights: Path, preprocessing: Preprocessing, runtime: Runtime, folder: Path
) -> list[Path]:
    vae = runtime.load(weights)
    paths = []
    for file in cache.entries():
        entry, mu, _ = cache.read(file)
        result = runtime.decode(vae, mu[None])[0]
        psnr = _psnr(entry, result)
        x, y, z = entry.geometry.extent
        i, j, k = (math.ceil(length / vae.downsampling) for length in entry.geometry.extent)
        logger.info("%s: PSNR %.1f dB", entry.scan.name(), psnr)
        rows = {
            f"original: {entry.scan.name()}": image_planes(preprocessing(entry.scan)[0][:, :x, :y, :z]),
            "latent, three of its four channels as colours": latent_planes(mu[:, :i, :j, :k]),
            f"reconstruction by a demonstration model: PSNR {psnr:.1f} dB": image_planes(result[:, :x, :y, :z]),
        }
        paths.append(folder / f"{entry.scan.name()}.png")
        save_picture(draw(rows, (x, y, z), entry.geometry.spacing), paths[-1])
    return paths


def _psnr(entry: Entry, result: torch.Tensor) -> float:
    """On the source's own grid, so that what the resampling lost counts too."""
    source = open_volume(entry.scan.path).read()
    low, high = scale_intensity(source, entry.scan.checked_modality(), entry.scan.path)
    error = (entry.geometry.restore(result) - low) / (high - low) - source
    return float(-10 * np.log10(np.mean(error**2)))
