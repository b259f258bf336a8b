"""What the models can draw, but weren't trained for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from monai_ext.data.io.label_maps import labels_in
from monai_ext.data.modality import is_ct
from monai_ext.data.transforms.body import BODY_LABEL
from monai_ext.diffusion.anatomy import body_regions
from monai_ext.diffusion.conditions import value_warnings
from monai_ext.networks.weights.hub import DENOISERS
from monai_ext.workflows.sampling.inputs import SampleInputs
from monai_ext.workflows.sampling.models import Models
from monai_ext.workflows.sampling.request import SampleRequest

_LEAST_CT_FIELD_OF_VIEW = 256  # in mm, across a slice


def input_warnings(request: SampleRequest, models: Models, inputs: SampleInputs, settings: Mapping) -> Iterator[str]:
    """Every reason why the scans of these inputs may be poor. `settings` are those of the `Sampler`."""
    model = models.diffusion
    modalities = inputs.conditioning.given + inputs.conditioning.drawn
    modality = ", ".join(modalities)
    if model.modalities and modality not in model.modalities and not set(modalities) <= set(model.modalities):
        yield f"The model has never seen {modality}, only {'; '.join(model.modalities)}."
    yield from value_warnings(model.declared_conditions, inputs.conditioning.values)
    if model.published:
        yield from _published_warnings(model.published, modality, inputs.geometry.padded_size, inputs.spacing)
    elif request.spacing is None and not model.data and _is_far(inputs.spacing, model.example.get("spacing")):
        own = " ".join(f"{step:g}" for step in model.example["spacing"])
        yield (
            f"The scan is drawn at its input's spacing, {inputs.spacing} mm, which is far from that of the model's "
            f"first training scan. If its cache was encoded at one spacing, give --spacing {own}."
        )
    yield from _mask_warnings(request, models, inputs, settings)


def _is_far(spacing: list[float], other: list[float] | None) -> bool:
    """Whether the voxels' edges differ by more than a factor of 2, on average over the three axes."""
    return other is not None and not 1 / 8 <= math.prod(spacing) / math.prod(other) <= 8


def _published_warnings(name: str, modality: str, size: list[int], spacing: list[float]) -> Iterator[str]:
    published = DENOISERS[name]
    is_for_ct = is_ct(published.defaults["modality"])
    if is_ct(modality) != is_for_ct:
        yield f"{name} has never seen {modality}. It is for {'CT' if is_for_ct else 'MR'}."
    poor = f"{size} voxels of {spacing} mm may give a poor scan."
    if not published.grids.contain(size, spacing):
        yield f"{poor} {name} knows {published.grids.text}."
    elif is_for_ct and not math.isclose(spacing[0], spacing[1], rel_tol=1e-3):
        yield f"{poor} {name} knows only equal spacings within a slice."
    elif is_for_ct and size[0] * spacing[0] < _LEAST_CT_FIELD_OF_VIEW:
        yield f"{poor} {name} knows only a field of view of at least {_LEAST_CT_FIELD_OF_VIEW} mm across a slice."


def _mask_warnings(request: SampleRequest, models: Models, inputs: SampleInputs, settings: Mapping) -> Iterator[str]:
    mask = inputs.mask
    if mask is None or inputs.steering is None or models.controlnet is None:
        return
    labels = labels_in(inputs.steering)
    seen = models.controlnet.labels
    unseen = [label for label in labels if label and label not in seen]
    if seen and unseen:
        yield f"{mask.source}: the ControlNet has never seen the labels {unseen}."
    if request.fill_body and inputs.steering is mask.labels:
        yield f"{mask.source} is listed without a CT, so its body isn't filled."
    elif BODY_LABEL in seen and BODY_LABEL not in labels and not request.fill_body:
        yield (
            f"{mask.source}: ControlNets such as this one need the label {BODY_LABEL} for the rest of the body, and "
            "the mask has none. --fill-body adds it from the mask's CT."
        )
    lesions = settings["lesion_labels"]
    if settings["guidance_scale"] and not models.takes_conditions and set(lesions).isdisjoint(labels):
        yield f"{mask.source} has none of the lesions {lesions}, so it isn't guided."
    unset = [name for name in inputs.regions if name not in inputs.conditioning.regions]
    if unset and not (models.has_nvidias_labels and body_regions(labels)):
        yield f"{mask.source}: its body regions can't be told from its labels. Set {' and '.join(unset)}."
