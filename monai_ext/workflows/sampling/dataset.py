"""A synthetic dataset: several scans for each mask, in a folder that a rerun completes and a datalist describes."""

from __future__ import annotations

import logging
import math
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from monai.utils import ensure_tuple

from monai_ext.data.errors import ScanError
from monai_ext.data.io.reading import open_volume
from monai_ext.data.io.volume import in_millimetres
from monai_ext.utils.files import locked
from monai_ext.utils.status import changing_files
from monai_ext.workflows.batch.output_folder import prepare_output
from monai_ext.workflows.batch.pipeline import Job, Reserve, on_main, run_jobs
from monai_ext.workflows.batch.report import FailedInputsError
from monai_ext.workflows.sampling.conditioning import Conditioning
from monai_ext.workflows.sampling.datalist import read_datalist, update_datalist
from monai_ext.workflows.sampling.files import SCAN, find_samples, mask_path, prepare_samples, write_sample
from monai_ext.workflows.sampling.inputs import SampleInputs, mask_geometry
from monai_ext.workflows.sampling.records import file_digests, input_files, without_embeddings
from monai_ext.workflows.sampling.request import SampleRequest
from monai_ext.workflows.sampling.sampler import Sampler, seed_of

logger = logging.getLogger(__name__)

# While a scan waits to be written: the decoder's output and the scan in float32, and a few label maps.
_BYTES_PER_VOXEL = 12


def write_dataset(sampler: Sampler, requests: list[SampleRequest], output_dir: str | os.PathLike) -> list[Path]:
    """Draw the scans that the folder lacks, and list the pairs. Returns the paths of all the requests' scans."""
    folder = Path(output_dir).expanduser()
    runtime = sampler.runtime
    if sampler.draws_labels:
        modality = "+".join(sampler.conditioning.drawn)
        requests = [replace(sampler.request, mask_name=f"{modality}_seed{sampler.request.seed}")]
    numbers = range(sampler.request.count)
    sampler.check_budget(filter(None, (_drawn_size(sampler, request, 0) for request in requests)))
    on_main(runtime.layout, partial(_check_folder, sampler, folder))
    with ExitStack() as stack:
        busy = f"Another run is drawing into {folder}. Wait for it to end, or choose another output folder."
        on_main(runtime.layout, lambda: stack.enter_context(locked(folder / ".sample.lock", busy)))
        requests, present = on_main(runtime.layout, partial(_prepare, sampler, requests, folder))
        _draw_missing(sampler, requests, present, folder)
    return [folder / (_name(request.mask_name, number) + SCAN) for request in requests for number in numbers]


def _draw_missing(sampler: Sampler, requests: list[SampleRequest], present: set[str], folder: Path) -> None:
    layout = sampler.runtime.layout
    missing: dict[str, list[tuple[SampleRequest, int]]] = {}
    for request in requests:
        numbers = [number for number in range(request.count) if _name(request.mask_name, number) not in present]
        if sampler.draws_labels:
            missing |= {_name(request.mask_name, number): [(request, number)] for number in numbers}
        else:
            missing.setdefault(str(request.mask), []).extend((request, number) for number in numbers)
    own = layout.share(list(chain(*missing.values())))
    sampler.expect((request, number, _drawn_size(sampler, request, number) or ()) for request, number in own)
    readers = {name: [partial(_read, sampler, *scan, folder) for scan in scans] for name, scans in missing.items()}

    def write_datalist() -> None:
        update_datalist(folder, _pairs(folder))

    try:
        run_jobs("Sampling", readers, partial(_draw, sampler), sampler.runtime)
    except FailedInputsError:
        on_main(layout, write_datalist)
        raise
    except KeyboardInterrupt:
        if layout.is_main:  # The other ranks may have gone, so it doesn't wait for them.
            write_datalist()
        raise
    with changing_files():
        on_main(layout, write_datalist)


def _name(mask_name: str | None, number: int) -> str:
    return f"{mask_name}_{number:03d}"


def _check_folder(sampler: Sampler, folder: Path) -> None:
    for place in ensure_tuple(sampler.request.masks or ()):
        if folder.resolve().is_relative_to(Path(place).expanduser().resolve()):
            raise ValueError(f"The scans in {folder} would be taken for masks of {place}. Write them outside that.")
    prepare_output(folder)


def _prepare(sampler: Sampler, requests: list[SampleRequest], folder: Path) -> tuple[list[SampleRequest], set[str]]:
    """Refuse a folder that these scans don't belong in. Returns the requests as it names them, and the scans it has."""
    read_datalist(folder)
    pairs = list(_pairs(folder))
    described = {}
    for request in requests if pairs else ():
        with suppress(OSError, ValueError):  # A mask that can't be used is reported if it has scans to draw.
            described[request.mask_name] = _describe_inputs(sampler, request)
    earlier = _earlier_names(described, {record["mask_name"]: record for _, record in pairs})
    requests = [replace(request, mask_name=earlier.get(request.mask_name, request.mask_name)) for request in requests]
    expected = {earlier.get(name, name): inputs for name, inputs in described.items()}
    for path, record in pairs:
        _check_same(path, record, sampler.settings | expected.get(record["mask_name"], {}))

    present = {_name(record["mask_name"], record["number"]) for _, record in pairs}
    names = (_name(request.mask_name, number) for request in requests for number in range(request.count))
    inputs = [path for request in requests for paths in input_files(request).values() for path in paths]
    prepare_samples(folder, [folder / (name + SCAN) for name in names if name not in present], inputs)
    return requests, present


def _earlier_names(described: Mapping[Any, Mapping[str, Any]], records: Mapping[str, Any]) -> dict[Any, str]:
    """
    The names that some masks have in the set already, although today they would get others.

    A name starts from the masks' common folder, which moves as masks are added. So they are told by their content.
    """

    def key(inputs: Mapping[str, Any], name: str) -> str:
        return repr([PurePosixPath(name).name, inputs["file_digests"].get("mask")])

    free: dict[str, list[str]] = {}
    for name in sorted(records.keys() - described.keys()):
        free.setdefault(key(records[name], name), []).append(name)
    candidates = {name: free.get(key(inputs, name), []) for name, inputs in described.items() if name not in records}
    return {name: names.pop(0) for name, names in candidates.items() if names}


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
        "modality": ", ".join(conditioning.drawn),
        "conditions": without_embeddings(conditioning.values),
        "requested_size": request.size,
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


def _drawn_size(sampler: Sampler, request: SampleRequest, number: int) -> list[int] | None:
    """The size at which a mask's scans are drawn, from its header. A bad mask is reported when it is read."""
    if request.mask is None:
        return sampler.read(request, number).geometry.padded_size
    with suppress(ScanError):
        header = open_volume(Path(request.mask))
        affine = in_millimetres(header.affine, header.unit)
        return mask_geometry(request, sampler.models, affine, header.shape, header.unit).padded_size
    return None


def _read(sampler: Sampler, request: SampleRequest, number: int, folder: Path, reserve: Reserve) -> Job:
    contrasts = len(sampler.models.defaults["modality"].split(","))
    reserve(_BYTES_PER_VOXEL * contrasts * math.prod(_drawn_size(sampler, request, number) or [0]))
    inputs = sampler.read(request, number)
    record = sampler.describe(request, inputs, number) | _describe_inputs(sampler, request)
    record |= {"mask_name": request.mask_name, "section": request.section}

    def finish(results: list[tuple[torch.Tensor, SampleInputs]]) -> str:
        write_sample(folder / (_name(request.mask_name, number) + SCAN), *sampler.restore(*results.pop()), record)
        return "drawn"

    return Job([inputs.images], finish, options={"inputs": inputs, "seed": seed_of(request, number)})


def _draw(sampler: Sampler, images: torch.Tensor, inputs: SampleInputs, seed: int) -> tuple[torch.Tensor, SampleInputs]:
    return sampler.draw(sampler.encode(images), inputs, seed)
