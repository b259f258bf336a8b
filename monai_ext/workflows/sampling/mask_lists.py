"""From a request for a set of masks to one request for each mask, with what its datalist entry brings."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from monai_ext.data.datasets.latents import datalist_fields
from monai_ext.data.io.datalist import locate
from monai_ext.data.io.label_lists import ListedLabelMap, find_label_maps
from monai_ext.data.modality import is_ct
from monai_ext.diffusion.conditions import is_missing
from monai_ext.utils.fields import field_named
from monai_ext.workflows.sampling.conditioning import Conditioning
from monai_ext.workflows.sampling.inputs import NO_CT, check_given
from monai_ext.workflows.sampling.models import Models
from monai_ext.workflows.sampling.request import MAX_SCANS, REGIONS, SampleRequest

logger = logging.getLogger(__name__)


def list_masks(request: SampleRequest) -> list[ListedLabelMap]:
    """The masks of a request. This needs no model, so a wrong path is refused before one is downloaded."""
    masks = find_label_maps(request.masks or (), request.dataset_dir, inherit_modality=request.modality is None)
    if len(masks) * request.count > MAX_SCANS:
        raise ValueError(
            f"count is {request.count:,} for each of {len(masks):,} masks, but one run draws at most {MAX_SCANS:,} "
            "scans. Ask for fewer."
        )
    return masks


def requests_for(masks: list[ListedLabelMap], request: SampleRequest, models: Models) -> list[SampleRequest]:
    """A request for each mask. What is wrong with all the entries is refused, as one mistake in the call."""
    conditioning = Conditioning.of(request, models)
    requests = [_request_for(mask, request, models, conditioning) for mask in masks]
    _check_one_is_usable(requests, models)
    if request.fill_body and not any(_has_ct(each, conditioning) for each in requests):
        raise ValueError(NO_CT)

    defaults = [name for name in ("modality", "given", *REGIONS) if getattr(request, name) is not None]
    for name in (*defaults, *(request.conditions or ())):
        if all(_has_own(mask, name) for mask in masks):
            logger.warning("Every entry of the datalist has its own %s, so the one in the call isn't used.", name)
    return requests


def _has_own(mask: ListedLabelMap, name: str) -> bool:
    if name in ("modality", "given"):
        return bool(getattr(mask, name))
    return not is_missing(field_named(datalist_fields(mask), name))


def _check_one_is_usable(requests: list[SampleRequest], models: Models) -> None:
    errors = []
    for request in requests:
        try:
            check_given(request, Conditioning.of(request, models))
        except ValueError as error:
            errors.append(f"{request.mask}: {error}")
        else:
            return
    raise ValueError(errors[0])


def _has_ct(request: SampleRequest, conditioning: Conditioning) -> bool:
    modalities = conditioning.given + (conditioning.drawn if request.init_paths else [])
    if request.mask_scan:
        with suppress(ValueError):  # A bad entry is reported when it is read.
            modalities += request.mask_scan.checked_modalities()
    return any(map(is_ct, modalities))


def _request_for(
    mask: ListedLabelMap, request: SampleRequest, models: Models, conditioning: Conditioning
) -> SampleRequest:
    model = models.diffusion
    modalities = conditioning.given + conditioning.drawn
    given = mask.given
    if not given and not request.given_paths and len(mask.images) == len(modalities):
        given = mask.images[: model.given_contrasts]  # The entry lists all its contrasts, as for training.
    fields = {name: value for name, value in datalist_fields(mask).items() if not is_missing(value)}
    own = {name: field_named(fields, name) for name in model.declared_conditions}
    values = {name: _located(value, mask) for name, value in own.items() if value is not None}
    image_modalities = modalities if len(mask.images) == len(modalities) else conditioning.drawn
    regions = {name: fields[name] for name in REGIONS if name in fields and name in model.vectors}
    return replace(
        request,
        masks=None,
        dataset_dir=None,
        mask=mask.path,
        mask_name=mask.name,
        section=mask.section,
        mask_scan=mask.scan(", ".join(image_modalities)),
        modality=mask.modality or request.modality,
        given=given if given and model.given_contrasts else request.given,
        conditions={**(request.conditions or {}), **values},
        **regions,
    )


def _located(value: Any, mask: ListedLabelMap) -> Any:
    """The path of an embedding starts from the datalist's folder."""
    is_file = isinstance(value, str) and value.strip().lower().endswith(".npy")
    return str(locate(value, mask.dataset_dir)) if is_file and mask.dataset_dir else value
