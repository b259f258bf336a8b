"""Checks that refuse a job before any of its work."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import locate
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.io.files import split_suffix
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import MULTIPLE, Preprocessing
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.parallel.budget import too_small
from monai_ext.workflows.pipeline import on_main
from monai_ext.workflows.runtime import Runtime

__all__ = ["check_budget", "image_shapes", "list_scans", "load_autoencoder", "output_paths"]

logger = logging.getLogger(__name__)


def list_scans(inputs: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None) -> list[Scan]:
    """The scans of a job. If none has a modality, that is one mistake in the call rather than one in each scan."""
    scans = find_scans(inputs, modality, dataset_dir)
    if not any(scan.modality for scan in scans):
        scans[0].checked_modality()
    if scans[0].datalist and not any(os.path.exists(scan.path) for scan in scans):
        logger.warning(
            "No scan in %s exists. Its relative paths start from %s, unless --dataset-dir names another folder.",
            scans[0].datalist,
            scans[0].dataset_dir,
        )
    return scans


def load_autoencoder(runtime: Runtime, weights: str | os.PathLike) -> AutoencoderKlMaisi:
    """An autoencoder that takes and gives scans."""
    vae = runtime.load(weights)
    form = [vae.config[name] for name in ("spatial_dims", "in_channels", "out_channels")]
    if form != [3, 1, 1]:
        raise ValueError(
            f"{weights} is a {form[0]}D autoencoder from {form[1]} to {form[2]} channels, but scans need a 3D one "
            "from 1 to 1."
        )
    if MULTIPLE % vae.downsampling:
        raise ValueError(f"{weights} downsamples by {vae.downsampling}, but scans are padded only to {MULTIPLE}.")
    return vae


def check_budget(
    runtime: Runtime,
    vae: AutoencoderKlMaisi,
    step: Literal["encode", "decode", "reconstruct"],
    shapes: Iterable[Sequence[int]],
) -> None:
    """Refuse a `max_memory` that is too small for any of these ``[C, X, Y, Z]``, with one that would do for all."""
    if runtime.max_memory is None:
        return
    distinct = on_main(runtime.layout, lambda: sorted({(1, *shape) for shape in shapes}))
    with runtime.autocast():
        needs = [(vae.estimate_memory(shape, step).minimum, shape) for shape in distinct]
    minimum, shape = max(runtime.layout.collect(max(needs, default=(0, ()))))
    if minimum > runtime.max_memory:
        raise too_small(runtime.max_memory, shape, minimum)


def image_shapes(preprocessing: Preprocessing, scans: Iterable[Scan]) -> Iterator[list[int]]:
    """From the headers. A scan that can't be opened is reported when its turn comes."""
    for scan in scans:
        with suppress(ScanError):
            yield [1, *preprocessing.padded_size(scan)]


def output_paths(
    scans: Sequence[Scan], names: Sequence[str], output_dir: str | os.PathLike, suffix: str = ".nii.gz"
) -> list[Path]:
    """Where each scan's output goes, unless two would clash or one would overwrite a scan. Makes the folder."""
    folder = Path(output_dir).expanduser().absolute()
    paths = [folder / f"{name}{suffix}" for name in names]
    sources = {identity: file for scan in scans for file in _images_of(scan) if (identity := _identity(file))}
    taken: dict[str, Path] = {}
    for scan, path in zip(scans, paths, strict=True):
        if source := sources.get(_identity(path)):
            raise ValueError(f"The output {path} would overwrite the input {source}. Choose another output folder.")
        # Names that differ only in case are one file on macOS and Windows, where the outputs may well be copied.
        key = unicodedata.normalize("NFC", str(path)).casefold()
        if key in taken:
            raise ValueError(f"{taken[key]} and {scan.path} would both be written to {path}. Rename one of them.")
        taken[key] = scan.path
    folder.mkdir(parents=True, exist_ok=True)
    return paths


def _images_of(scan: Scan) -> list[Path]:
    """The scan, and the label maps and such that its datalist entry names."""
    names = [value for value in scan.fields.values() if isinstance(value, str) and split_suffix(value)[1]]
    return [scan.path, *(locate(name, scan.dataset_dir or scan.root) for name in names)]


def _identity(path: Path) -> tuple[int, ...]:
    """Equal for two names of one file, whatever links lead to it, and empty if there is no file."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_dev, stat.st_ino
