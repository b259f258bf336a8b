"""Checks that refuse a job before any of its work."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from monai_ext.data.datasets.latents import check_contrasts
from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import locate
from monai_ext.data.io.discovery import Inputs, find_scans
from monai_ext.data.io.files import split_suffix
from monai_ext.data.io.stray_labels import without_label_maps
from monai_ext.data.record import as_recorded
from monai_ext.data.scan import Scan, common_root
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.loading import Autoencoder
from monai_ext.parallel.budget import too_small
from monai_ext.runtime.runtime import Runtime
from monai_ext.workflows.batch.output_folder import is_own, prepare_output, refuse_others
from monai_ext.workflows.batch.pipeline import on_main

logger = logging.getLogger(__name__)


def list_scans(
    inputs: Inputs, modality: str | None, dataset_dir: str | os.PathLike | None, keep_label_maps: bool = False
) -> list[Scan]:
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
    return scans if keep_label_maps else without_label_maps(scans)


def load_autoencoder(runtime: Runtime, weights: str | os.PathLike) -> Autoencoder:
    """An autoencoder that takes and gives scans."""
    vae = runtime.load(weights)
    dims = vae.config["spatial_dims"]
    inputs = vae.config["in_channels"]
    outputs = vae.config["out_channels"]
    if dims != 3 or inputs != outputs:
        raise ValueError(
            f"{weights} is a {dims}D autoencoder from {inputs} to {outputs} channels, but scans need a 3D one with as "
            "many output channels as input channels."
        )
    if runtime.windows:
        runtime.windows.check(vae.downsampling)
    return vae


def preprocessing_for(vae: Autoencoder, given: Preprocessing | None, scans: Sequence[Scan]) -> Preprocessing:
    """The preprocessing that was given, and otherwise the autoencoder's. It is checked to suit that and the scans."""
    preprocessing = as_recorded(given or Preprocessing(), vae.data, scans)
    if preprocessing.grid == "pad" and preprocessing.pad_to % vae.downsampling:
        raise ValueError(
            f"The autoencoder downsamples by {vae.downsampling}, but scans are padded to multiples of "
            f"{preprocessing.pad_to}. Give --pad-to a multiple of {vae.downsampling}."
        )
    channels = vae.config["in_channels"]
    if channels > 1 and scans and not any(_has_contrasts(scan, channels) for scan in scans):
        check_contrasts(scans[0], channels)
    return preprocessing


def check_budget(
    runtime: Runtime,
    vae: Autoencoder,
    step: Literal["encode", "decode", "reconstruct"],
    shapes: Iterable[Sequence[int]],
) -> None:
    """Refuse a `max_memory` that is too small for any of these ``[C, X, Y, Z]``, with one that would do for all."""
    if runtime.max_memory is None:
        return

    def least(size: Sequence[int]) -> int:
        if step != "reconstruct":
            return runtime.least_memory(vae, step, size)
        latent_size = [length // vae.downsampling for length in size]
        return max(runtime.least_memory(vae, "encode", size), runtime.least_memory(vae, "decode", latent_size))

    distinct = on_main(runtime.layout, lambda: sorted({(1, *shape) for shape in shapes}))
    needs = [(least(shape[2:]), shape) for shape in distinct]
    minimum, shape = max(runtime.layout.collect(max(needs, default=(0, ()))))
    if minimum > runtime.max_memory:
        raise too_small(runtime.max_memory, shape, minimum)


def image_shapes(preprocessing: Preprocessing, scans: Iterable[Scan]) -> Iterator[list[int]]:
    """Each scan's preprocessed shape, from its headers. A scan that can't be opened is reported when its turn comes."""
    for scan in scans:
        with suppress(ScanError):
            yield [1, *preprocessing.padded_size(scan)]


def output_paths(
    scans: Sequence[Scan], names: Sequence[str], output_dir: str | os.PathLike, suffix: str = ".nii.gz"
) -> list[Path]:
    """Where each scan's output goes, unless two would clash or one is a file of the user's. Prepares the folder."""
    folder = Path(output_dir).expanduser().absolute()
    paths = [folder / f"{name}{suffix}" for name in names]
    sources = {_identity(file): file for scan in scans for file in _images_of(scan)}
    taken: dict[str, Path] = {}
    for scan, path in zip(scans, paths, strict=True):
        identity = _identity(path)
        if identity and identity in sources:
            source = sources[identity]
            raise ValueError(f"The output {path} would overwrite the input {source}. Choose another output folder.")
        # Names that differ only in case are one file on macOS and Windows, where the outputs may well be copied.
        key = unicodedata.normalize("NFC", str(path)).casefold()
        if key in taken:
            raise ValueError(f"{taken[key]} and {scan.path} would both be written to {path}. Rename one of them.")
        taken[key] = scan.path
    refuse_others(paths)
    prepare_output(folder, paths)
    return paths


def scan_outputs(scans: Sequence[Scan], output_dir: str | os.PathLike) -> list[list[Path]]:
    """For each scan, the ``.nii.gz`` output of each of its files, as `output_paths` checks them."""
    root = common_root(scans)
    owners = [scan for scan in scans for _ in scan.paths]
    paths = output_paths(owners, [name for scan in scans for name in scan.names(root)], output_dir)
    for path in paths:
        if path.is_file() and is_own(path.with_suffix("").with_suffix(".json")):  # Only a sample has a record.
            raise ValueError(f"The output {path} would overwrite a sample. Choose another output folder.")
    return [[paths.pop(0) for _ in scan.paths] for scan in scans]


def _has_contrasts(scan: Scan, count: int) -> bool:
    with suppress(ScanError):
        return len(scan.checked_modalities()) == count
    return False


def _images_of(scan: Scan) -> list[Path]:
    """The scan's files, and the label maps and other images that its datalist entry names."""
    names = [value for value in scan.fields.values() if isinstance(value, str) and split_suffix(value)[1]]
    return [*scan.paths, *(locate(name, scan.dataset_dir or scan.root) for name in names)]


def _identity(path: Path) -> tuple[int, ...]:
    """Equal for two names of one file, whatever links lead to it, and empty if there is no file."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_dev, stat.st_ino
