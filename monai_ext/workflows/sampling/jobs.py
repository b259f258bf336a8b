"""New scans from a diffusion model, as files or as tensors."""

from __future__ import annotations

import logging
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor

from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.functions import job
from monai_ext.settings.sampling import GenerateSettings, SampleSettings
from monai_ext.utils.status import changing_files
from monai_ext.workflows.batch.pipeline import on_main
from monai_ext.workflows.sampling.dataset import write_dataset
from monai_ext.workflows.sampling.files import SCAN, prepare_samples, write_sample
from monai_ext.workflows.sampling.grids import output_affine
from monai_ext.workflows.sampling.mask_lists import list_masks, requests_for
from monai_ext.workflows.sampling.records import input_files, origin_of
from monai_ext.workflows.sampling.request import SampleRequest
from monai_ext.workflows.sampling.sampler import Sampler

logger = logging.getLogger(__name__)


@job(SampleSettings, "weights", "diffusion_weights", "output_dir")
def sample(settings: SampleSettings, *, runtime: Runtime | None = None) -> list[Path]:
    """
    Draw scans, and write each as a `.nii.gz` file with a name such as `ct_seed0_000`. Returns those files' paths.

    Beside each scan go a picture, a JSON file that says how it was made, and its mask if it has one. A different scan
    that already has its name is renamed. CT is in Hounsfield units from -1000 to 1000. MR starts at 0 and has its
    99.5th percentile near 1000. `mask` and `inpaint` may be a `MetaTensor`. The caller's random state is left alone.

    Raises:
        FailedInputsError: some of the `masks` couldn't be used. The scans of all others are written and listed.
    """
    sampler, requests = _prepare(SampleRequest.of(settings), runtime or Runtime())
    if sampler.runtime.layout.is_main:
        _say_whose(requests)
    if settings.masks is not None or sampler.draws_labels:
        return write_dataset(sampler, requests, settings.output_dir)
    return _write_scans(sampler, Path(settings.output_dir).expanduser())


@job(GenerateSettings, "weights", "diffusion_weights")
def generate(settings: GenerateSettings, *, runtime: Runtime | None = None) -> list[MetaTensor]:
    """
    Draw the scans that `sample` would, and write nothing.

    Returns:
        `count` scans, each a float32 `MetaTensor` `[1, X, Y, Z]` on the CPU with its affine. A model of several
        contrasts gives a channel for each. With `masks`, there are `count` for each mask, in the order of the masks'
        names, and a bad mask raises at once. Under `torchrun`, every rank gets all the scans. A label map that was
        drawn too is the scan's `meta["label"]`.
    """
    sampler, requests = _prepare(SampleRequest.of(settings), runtime or Runtime())
    return [scan for each in requests for scan in _tensors(sampler, each)]


def _prepare(request: SampleRequest, runtime: Runtime) -> tuple[Sampler, list[SampleRequest]]:
    """The loaded models, and a request for each of the masks. Without a set of masks, the request itself."""
    if request.masks is None:
        return Sampler(request, runtime), [request]
    masks = on_main(runtime.layout, partial(list_masks, request))
    sampler = Sampler(request, runtime, named=all(mask.modality for mask in masks))
    return sampler, on_main(runtime.layout, partial(requests_for, masks, request, sampler.models))


def _say_whose(requests: list[SampleRequest]) -> None:
    origins = set(map(origin_of, requests))
    if origins != {"synthetic"}:
        source = "begin from a real scan" if "real_scan" in origins else "follow a real label map"
        logger.warning("These samples %s, so they are still a patient's data. Share them only as such.", source)


def _write_scans(sampler: Sampler, folder: Path) -> list[Path]:
    request = sampler.request
    layout = sampler.runtime.layout
    inputs = sampler.read(request)
    sampler.check_budget([inputs.geometry.padded_size])
    name = f"{'+'.join(inputs.conditioning.drawn)}_seed{request.seed}"
    paths = [folder / f"{name}_{number:03d}{SCAN}" for number in range(request.count)]
    on_main(layout, partial(prepare_samples, folder, paths, list(chain(*input_files(request).values()))))
    with changing_files():
        for number, scan, _ in sampler.scans(request, inputs):
            write_sample(paths[number], scan, inputs, sampler.describe(request, inputs, number))
            logger.info("Wrote %s", paths[number])
            del scan  # It would stay in memory while the next one is drawn.
        layout.collect(None)
    return paths


def _tensors(sampler: Sampler, request: SampleRequest) -> list[MetaTensor]:
    inputs = sampler.read(request)
    sampler.check_budget([inputs.geometry.padded_size])
    by_rank = sampler.runtime.layout.collect(list(sampler.scans(request, inputs)))
    tensors = {}
    for number, scan, own in chain(*by_rank):
        meta: dict[str, Any] = {"modality": ", ".join(own.conditioning.drawn)}
        if own.mask and sampler.draws_labels:
            meta["label"] = torch.from_numpy(own.mask.labels[None].copy())
        affine = torch.tensor(output_affine(own.geometry))
        tensors[number] = MetaTensor(torch.from_numpy(scan).contiguous(), affine=affine, meta=meta)
    return [tensors[number] for number in sorted(tensors)]
