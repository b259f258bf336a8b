"""The whole path in a few minutes: train an autoencoder, encode, decode, train a diffusion model, sample."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
from monai.bundle import ConfigParser
from monai.transforms import RandFlip

from monai_ext.data import LatentCache, Preprocessing
from monai_ext.data.discovery import find_scans
from monai_ext.data.reading import open_volume
from monai_ext.data.scan import Scan
from monai_ext.data.volume import in_millimetres
from monai_ext.workflows.autoencoder_training import train
from monai_ext.workflows.config import BUNDLE
from monai_ext.workflows.decoding import decode
from monai_ext.workflows.diffusion_training import train_diffusion
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.metrics import compare
from monai_ext.workflows.pictures import draw, image_planes, latent_planes, save_picture
from monai_ext.workflows.runtime import Runtime
from monai_ext.workflows.sampling import sample
from monai_ext.workflows.training.loop import TrainingLoop

__all__: list[str] = []

logger = logging.getLogger(__name__)

NIBABEL_SCAN = Path(nibabel.__file__).parent / "tests" / "data" / "anatomical.nii"

_AUTOENCODER_STEPS, _DIFFUSION_STEPS = 200, 400
_MOST_SCANS, _MOST_VOXELS_ALONG_AN_AXIS = 4, 64
_NOTICE = "These are demonstration models, trained for a minute or two. They show the workflow, not MAISI's quality."
_NOTICE_FILE = "DEMO.txt"
_PRODUCTS = ("autoencoder", "diffusion", "cache", "checkpoints", "tensorboard", "decoded", "samples", "pictures")


def demo(inputs: Sequence[str | os.PathLike], output_dir: str | os.PathLike, modality: str | None = None) -> None:
    """
    Args:
        inputs: files, folders and datalists. Without any, the T1 of a head that nibabel ships.
        output_dir: gets everything. What an earlier demo left there is replaced.
        modality: by default a scan counts as CT if it has values as low as those of air, and else as MR.
    """
    folder, runtime = Path(output_dir).expanduser().resolve(), Runtime()
    scans = find_scans(inputs, modality) if inputs else find_scans(NIBABEL_SCAN, "mri_t1")
    scans = [scan for scan in scans if not any(scan.path.is_relative_to(folder / name) for name in _PRODUCTS)]
    if not scans:
        raise ValueError(
            f"The demo replaces its results in {folder}, so they can't be its input. Use another --output."
        )
    if len(scans) > _MOST_SCANS:
        logger.info("To be quick, the demo takes only the first %d of the %d scans.", _MOST_SCANS, len(scans))
    entries = [{"image": str(scan.path), "modality": _modality_of(scan)} for scan in scans[:_MOST_SCANS]]
    preprocessing = Preprocessing(spacing=_coarse_spacing(scans[:_MOST_SCANS]))
    _clear(folder)
    datalist, cache = folder / "demo_datalist.json", folder / "cache"
    datalist.write_text(json.dumps({"training": entries}, indent=2), encoding="utf-8")
    small = ConfigParser(ConfigParser.load_config_file(BUNDLE / "configs" / "small.yaml"))

    def loop(steps: int) -> TrainingLoop:
        return TrainingLoop(
            max_steps=steps, learning_rate=3e-3, warmup_steps=10, lr_schedule=lambda step: 1 - (step / steps) ** 2
        )

    logger.info("%s\n\n1. Train a small autoencoder", _NOTICE)
    weights = train(
        datalist,
        folder,
        loop(_AUTOENCODER_STEPS),
        autoencoder=small.get_parsed_content("autoencoder"),
        patch_size=32,
        augmentation=[RandFlip(0.5, spatial_axis=0)],
        scans_in_memory=_MOST_SCANS,
        preprocessing=preprocessing,
        runtime=runtime,
    )
    logger.info("\n2. Encode into a latent cache, and decode")
    encode(datalist, weights, cache, preprocessing=preprocessing, runtime=runtime)
    decode(weights, cache, folder / "decoded", runtime=runtime)
    pictures = _draw_reconstructions(LatentCache(cache), weights, preprocessing, runtime, folder / "pictures")

    logger.info("\n3. Train a tiny diffusion model on the cache, and draw a sample")
    denoiser = small.get_parsed_content("denoiser")
    model = train_diffusion(folder, loop(_DIFFUSION_STEPS), cache_dir=cache, denoiser=denoiser, runtime=runtime)
    sample(weights, model, folder / "samples", runtime=runtime)
    pictures += (folder / "samples").glob("*.png")
    logger.info("\nLook at:\n  %s\n%s", "\n  ".join(map(str, pictures)), _NOTICE)


def _modality_of(scan: Scan) -> str:
    if scan.modality:
        return scan.checked_modality()
    modality = "ct" if np.nanmin(open_volume(scan.path).read()) < -500 else "mri"
    logger.info("Taking %s for %s. If that is wrong, give --modality.", scan.path.name, modality.upper())
    return modality


def _coarse_spacing(scans: Sequence[Scan]) -> float | None:
    """A spacing at which every scan is small enough, or None if they are as they come."""
    volumes = [open_volume(scan.path) for scan in scans]
    if max(max(volume.shape) for volume in volumes) <= _MOST_VOXELS_ALONG_AN_AXIS:
        return None
    sides = [nibabel.affines.voxel_sizes(in_millimetres(each.affine, each.unit)) * each.shape for each in volumes]
    spacing = float(np.max(sides)) / _MOST_VOXELS_ALONG_AN_AXIS
    logger.info("To be quick, the demo resamples to voxels of %.2g mm.", spacing)
    return spacing


def _clear(folder: Path) -> None:
    """Make room for a new demo, but never at the cost of a real run."""
    present = [folder / name for name in _PRODUCTS if (folder / name).exists()]
    if present and not (folder / _NOTICE_FILE).is_file():
        raise FileExistsError(f"{present[0]} is not from a demo, and would be replaced. Use another --output.")
    for path in present:
        shutil.rmtree(path)
    folder.mkdir(parents=True, exist_ok=True)
    warning = f"The next demo in this folder replaces: {', '.join(_PRODUCTS)}."
    (folder / _NOTICE_FILE).write_text(f"{_NOTICE}\n{warning}\n", encoding="utf-8")


def _draw_reconstructions(
    cache: LatentCache, weights: Path, preprocessing: Preprocessing, runtime: Runtime, folder: Path
) -> list[Path]:
    vae, paths = runtime.load(weights), []
    for file in cache.entries():
        entry, mu, _ = cache.read(file)
        (x, y, z), (i, j, k) = entry.geometry.extent, (-(-n // vae.downsampling) for n in entry.geometry.extent)
        image, result = preprocessing(entry.scan)[0][:, :x, :y, :z], runtime.decode(vae, mu[None])[0, :, :x, :y, :z]
        psnr = compare(result, image, width=1.0)["psnr"]
        logger.info("%s: PSNR %.1f dB", entry.scan.name(), psnr)
        rows = {
            f"original: {entry.scan.name()}": image_planes(image),
            "latent, three of its four channels as colours": latent_planes(mu[:, :i, :j, :k]),
            f"reconstruction by a demonstration model: PSNR {psnr:.1f} dB": image_planes(result),
        }
        paths.append(folder / f"{entry.scan.name()}.png")
        save_picture(draw(rows, (x, y, z), entry.geometry.spacing), paths[-1])
    return paths
