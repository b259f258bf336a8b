"""A synthetic dataset: several scans for each mask, in a folder that a rerun completes and a datalist describes."""

from __future__ import annotations

import json
import logging
import math
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from monai.utils import ensure_tuple

from monai_ext import __version__
from monai_ext.data.errors import ScanError
from monai_ext.data.io.reading import open_volume
from monai_ext.data.io.volume import in_millimetres
from monai_ext.data.scan import Scan
from monai_ext.utils.files import write_atomically
from monai_ext.utils.status import changing_files
from monai_ext.workflows.batch.pipeline import Job, Reader, Reserve, on_main, run_jobs
from monai_ext.workflows.batch.preflight import output_paths
from monai_ext.workflows.batch.report import FailedInputsError
from monai_ext.workflows.sampling.conditioning import Conditioning
from monai_ext.workflows.sampling.files import SCAN, find_samples, mask_path, write_sample
from monai_ext.workflows.sampling.grids import geometry_for
from monai_ext.workflows.sampling.inputs import SampleInputs
from monai_ext.workflows.sampling.records import file_digests, without_embeddings
from monai_ext.workflows.sampling.request import SampleRequest
from monai_ext.workflows.sampling.sampler import Sampler, seed_of

__all__: list[str] = []

logger = logging.getLogger(__name__)

_DATALIST = "datalist.json"
# While a scan waits to be written: the decoder's output and the scan in float32, and a few label maps.
_BYTES_PER_VOXEL = 12


def write_dataset(sampler: Sampler, requests: list[SampleRequest], output_dir: str | os.PathLike) -> list[Path]:
    """Draw the scans that the folder lacks, and list the pairs. Returns the paths of all the requests' scans."""
    folder = Path(output_dir).expanduser()
    runtime = sampler.runtime
    sampler.check_budget(filter(None, (_drawn_size(sampler, request) for request in requests)))
    present = on_main(runtime.layout, partial(_prepare, sampler, requests, folder))

    numbers = range(sampler.request.count)
    readers: dict[str, list[Reader]] = {}
    for request in requests:
        missing = [number for number in numbers if _name(request.mask_name, number) not in present]
        readers.setdefault(str(request.mask), []).extend(partial(_read, sampler, request, n, folder) for n in missing)
    try:
        run_jobs("Sampling", readers, partial(_draw, sampler), runtime)
    except FailedInputsError:
        on_main(runtime.layout, partial(_write_datalist, folder))
        raise
    except KeyboardInterrupt:
        if runtime.layout.is_main:  # The other ranks may have gone, so it doesn't wait for them.
            _write_datalist(folder)
        raise
    with changing_files():
        on_main(runtime.layout, partial(_write_datalist, folder))
    return [folder / (_name(request.mask_name, number) + SCAN) for request in requests for number in numbers]


def _name(mask_name: str | None, number: int) -> str:
    return f"{mask_name}_{number:03d}"


def _prepare(sampler: Sampler, requests: list[SampleRequest], folder: Path) -> set[str]:
    """Refuse a folder that these scans don't belong in. Returns the names of those that it has already."""
    for place in ensure_tuple(sampler.request.masks):
        if folder.resolve().is_relative_to(Path(place).expanduser().resolve()):
            raise ValueError(f"The scans in {folder} would be taken for masks of {place}. Write them outside that.")
    if (folder / _DATALIST).exists() and not _is_own_datalist(folder / _DATALIST):
        raise FileExistsError(f"{folder / _DATALIST} would be overwritten. Move it, or choose another output folder.")

    by_name = {request.mask_name: request for request in requests}
    present = set()
    for mask_name, samples in groupby(_pairs(folder), key=lambda sample: sample[1]["mask_name"]):
        expected = dict(sampler.settings)
        if mask_name in by_name:
            with suppress(OSError, ValueError):  # A mask that can't be used is reported if it has scans to draw.
                expected |= _describe_inputs(sampler, by_name[mask_name])
        for path, record in samples:
            _check_same(path, record, expected)
            present.add(_name(mask_name, record["number"]))

    wanted = [(request, number) for request in requests for number in range(sampler.request.count)]
    masks = [Scan(Path(str(request.mask)), folder) for request, _ in wanted]
    output_paths(masks, [_name(request.mask_name, number) for request, number in wanted], folder)
    return present


def _pairs(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The finished samples of the folder's own dataset."""
    for path, record in find_samples(folder):
        is_own = "mask_name" in record and path == folder / (_name(record["mask_name"], record["number"]) + SCAN)
        if is_own and mask_path(path).exists():
            yield path, record


def _describe_inputs(sampler: Sampler, request: SampleRequest) -> dict[str, Any]:
    """What decides the scans of one mask, besides the sampler's settings. Files count by their content."""
    conditioning = Conditioning.of(request, sampler.models)
    return {
        "mask_name": request.mask_name,
        "modality": ", ".join(conditioning.drawn),
        "conditions": without_embeddings(conditioning.values),
        "requested_spacing": request.spacing,
        "requested_regions": conditioning.regions,
        "file_digests": file_digests(request),
    }


def _check_same(path: Path, record: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for key, value in expected.items():
        earlier: Any = record.get(key)
        if earlier == value:
            continue
        if key == "file_digests":
            changed = sorted(name for name in {*earlier, *value} if earlier.get(name) != value.get(name))
            raise ValueError(
                f"{path} was drawn from another {' and '.join(changed)} than {record['mask_name']} has now. Delete its "
                "scans to have them drawn again, or choose another output folder."
            )
        difference = f"{key} {reprlib.repr(earlier)}, not {reprlib.repr(value)}"
        raise ValueError(
            f"{path} was drawn with {f'another model ({difference})' if key.endswith('_id') else difference}. A rerun "
            "only adds to a set: use the same models and settings, or choose another output folder."
        )


def _drawn_size(sampler: Sampler, request: SampleRequest) -> list[int] | None:
    """The size at which a mask's scans are drawn, from its header. A bad mask is reported when it is read."""
    with suppress(ScanError):
        header = open_volume(Path(str(request.mask)))
        affine = in_millimetres(header.affine, header.unit)
        return geometry_for(affine, header.shape, "mm", request.spacing, sampler.models.multiple).padded_size
    return None


def _read(sampler: Sampler, request: SampleRequest, number: int, folder: Path, reserve: Reserve) -> Job:
    contrasts = len(sampler.models.defaults["modality"].split(","))
    reserve(_BYTES_PER_VOXEL * contrasts * math.prod(_drawn_size(sampler, request) or [0]))
    inputs = sampler.read(request)
    record = sampler.describe(request, inputs, number) | _describe_inputs(sampler, request)

    def finish(images: list[torch.Tensor]) -> str:
        scan = sampler.restore(images.pop(), inputs)
        write_sample(folder / (_name(request.mask_name, number) + SCAN), scan, inputs, record)
        return "drawn"

    return Job([inputs.images], finish, options={"inputs": inputs, "seed": seed_of(request, number)})


def _draw(sampler: Sampler, images: torch.Tensor, inputs: SampleInputs, seed: int) -> torch.Tensor:
    return sampler.draw(sampler.encode(images), inputs, seed)


def _is_own_datalist(path: Path) -> bool:
    with suppress(ValueError):
        document = json.loads(path.read_bytes())
        return isinstance(document, dict) and "monai_ext" in document
    return False


def _write_datalist(folder: Path) -> None:
    entries = [
        {
            # An embedding's digest is of no use as a condition.
            **{name: value for name, value in record["conditions"].items() if not isinstance(value, dict | None)},
            "image": path.relative_to(folder).as_posix(),
            "label": mask_path(path).relative_to(folder).as_posix(),
            "modality": record["modality"],
        }
        for path, record in _pairs(folder)
    ]
    document = {"description": "Synthetic scans", "monai_ext": __version__, "training": entries}
    write_atomically(folder / _DATALIST, (json.dumps(document, indent=2) + "\n").encode())
    logger.info("%s lists %d pairs of a scan and its mask.", folder / _DATALIST, len(entries))
