"""Reading the real scans and the label maps that a scan is drawn from, onto one grid."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.orientations import apply_orientation, io_orientation

from monai_ext.data.errors import ScanError
from monai_ext.data.io.label_maps import LabelMap, read_label_map, whole_labels
from monai_ext.data.io.reading import MAX_VOXELS, open_contrasts
from monai_ext.data.io.volume import is_usable
from monai_ext.data.modality import is_ct
from monai_ext.data.record import usual_grid
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.body import BODY_LABEL, fill_body, read_ct
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.intensity import default_intensity_range, intensity_rules
from monai_ext.data.transforms.preprocessing import MULTIPLE, Preprocessing
from monai_ext.diffusion.anatomy import body_regions
from monai_ext.utils.arguments import per_axis
from monai_ext.workflows.sampling.conditioning import Conditioning
from monai_ext.workflows.sampling.grids import geometry_for, output_affine, ras_spacing
from monai_ext.workflows.sampling.models import Models
from monai_ext.workflows.sampling.request import REGIONS, SampleRequest, check_voxel_count

_LARGEST_LABEL = 255
NO_CT = (
    "--fill-body finds the body in a mask's own CT, but none is named. Give --masks a datalist whose entries have a CT "
    "as `image` beside their `label`."
)


@dataclass(frozen=True)
class SampleInputs:
    """
    All that the scans of one request are drawn from. Arrays lie on the grid on which the scans are written.

    Attributes:
        conditioning: the modalities and the user's conditions.
        geometry: leads from the decoder's output to that grid, and to the units of the drawn contrasts.
        images: the given contrasts and then those of `init`, as the encoder takes them. Mostly there are none.
        mask: the user's label map.
        steering: the labels that the ControlNet sees. They are those of `mask`, perhaps with the body filled.
        regions: the body regions, if the model takes them.
        inpaint: where to draw anew, if not everywhere.
        source: each contrast of `init` as it is in its file, for the voxels outside `inpaint`.
    """

    conditioning: Conditioning
    geometry: Geometry
    images: torch.Tensor
    mask: LabelMap | None
    steering: np.ndarray | None
    regions: dict[str, Any]
    inpaint: np.ndarray | None
    source: list[np.ndarray]

    @property
    def spacing(self) -> list[float]:
        """The voxel size at which the scans are drawn, without the noise of a header's float32."""
        return [round(step, 6) for step in self.geometry.spacing]


def read_inputs(request: SampleRequest, models: Models, seed: int = 0) -> SampleInputs:
    """
    Read the files of a request that has at most one mask, and refuse those that don't fit together.

    `seed` chooses the grid of a scan whose label map is drawn too.
    """
    conditioning = Conditioning.of(request, models)
    check_given(request, conditioning)
    fixed = _fixed_ranges(conditioning, models)
    given = _scan(request.given_paths, conditioning.given, "given")
    init = _scan(request.init_paths, conditioning.drawn, "init")
    scans = [scan for scan in (given, init) if scan]
    mask = None if request.mask is None else _read_labels(request.mask, "mask", _LARGEST_LABEL)

    images = geometry = None
    if scans:
        images, geometry = _read_scans(scans, fixed, request, models)
        mask = mask and _on_grid(mask, geometry, scans[-1])
    steering = mask.labels if mask else None
    codes = models.diffusion.label_codes
    if mask and codes:
        unknown = sorted(set(mask.present()) - set(codes.labels))
        if unknown:
            raise ValueError(f"{mask.source} has the labels {unknown}, but the model knows only {codes.labels}.")
    elif mask and ((is_needed := _needs_body(mask, request, models, conditioning)) or request.fill_body):
        mask, steering = _with_body(mask, request, scans, is_needed)
    if mask and request.inpaint is None and not np.any(steering) and erases(request, models):
        raise ValueError(f"{mask.source} is 0 everywhere, so there is nothing to draw. Give the body a label.")

    geometry = geometry or _new_geometry(request, models, mask, conditioning, seed)
    if not init:
        ranges = fixed[len(conditioning.given) :] or [list(default_intensity_range(m)) for m in conditioning.drawn]
        geometry = replace(geometry, window=ranges[0], other_intensity_ranges=ranges[1:])
    _check_noise(request, models, geometry)

    inpaint = None
    if init and request.inpaint is not None:
        inpaint = _read_region(request.inpaint, geometry, init)
    return SampleInputs(
        conditioning=conditioning,
        geometry=geometry,
        images=torch.empty(0, *geometry.padded_size) if images is None else images,
        mask=mask,
        steering=steering,
        regions=_regions(conditioning, models, mask),
        inpaint=inpaint,
        source=_read_unchanged(init, geometry) if init and inpaint is not None else [],
    )


def check_given(request: SampleRequest, conditioning: Conditioning) -> None:
    """Refuse a request that lacks the contrasts that its model is given."""
    if conditioning.given and not request.given_paths:
        raise ValueError(
            f"This model draws {', '.join(conditioning.drawn)} from a given {', '.join(conditioning.given)}. Name that "
            "scan with --given, or in the field `given` of a datalist's entry."
        )


def _scan(paths: list[Path], modalities: list[str], argument: str) -> Scan | None:
    if not paths:
        return None
    if len(paths) not in (1, len(modalities)):
        raise ValueError(
            f"{argument} has {len(paths)} files, but the model needs {len(modalities)}: {', '.join(modalities)}."
        )
    return Scan(paths[0], paths[0].parent, ", ".join(modalities), other_paths=tuple(paths[1:]))


def _fixed_ranges(conditioning: Conditioning, models: Models) -> list[Any]:
    """The intensity range of each contrast, the given ones first, if the model was trained with any."""
    numbers = models.diffusion.intensity_range
    return intensity_rules(conditioning.given + conditioning.drawn, numbers, "The sample") if numbers else []


def _read_scans(
    scans: list[Scan], ranges: list[Any], request: SampleRequest, models: Models
) -> tuple[torch.Tensor, Geometry]:
    """The contrasts of all the scans, and the geometry of the last."""
    # Padded as in training, because the padding changes a latent.
    pad_to = models.multiple if models.diffusion.data else math.lcm(MULTIPLE, models.multiple)
    own = None
    with suppress(ScanError):  # Uneven slices have no spacing of their own.
        own = Preprocessing().grid_of(scans[-1])[1]
    spacing = models.spacing_for(request, own)
    results = []
    for scan in scans:
        count = len(scan.checked_modalities())
        preprocessing = Preprocessing(spacing, intensity_range=ranges[:count] or None, pad_to=pad_to)
        check_voxel_count(preprocessing.padded_size(scan), f"{scan.path} would be drawn with")
        results.append(preprocessing(scan))
        ranges = ranges[count:]
    images, geometries = zip(*results, strict=True)
    first = geometries[0]
    last = geometries[-1]
    drift = np.abs(np.linalg.solve(first.affine, last.affine) - np.eye(4)) @ [*last.extent, 1]  # in voxels
    if first.extent != last.extent or drift.max() >= 0.1:
        raise ValueError(f"{scans[0].path} isn't on the grid of {scans[-1].path}. Resample one onto the other first.")
    return torch.cat(images) if len(images) > 1 else images[0], last


def _read_unchanged(scan: Scan, geometry: Geometry) -> list[np.ndarray]:
    contrasts = []
    for volume in open_contrasts(scan.paths, len(geometry.intensity_ranges), MAX_VOXELS, uneven=False):
        voxels = volume.read()
        contrasts += [voxels] if voxels.ndim == 3 else list(np.moveaxis(voxels, 3, 0))
    return contrasts


def _read_labels(labels: str | os.PathLike | MetaTensor, argument: str, largest: int | None = None) -> LabelMap:
    if isinstance(labels, str | os.PathLike):
        return read_label_map(Path(labels).expanduser().absolute(), largest)
    if not (isinstance(labels, MetaTensor) and labels.ndim >= 3 and labels.shape[:-3].numel() == 1):
        raise ValueError(
            f"{argument} is a {type(labels).__name__}, but it must be a file, or a MetaTensor [1, X, Y, Z] with its "
            "affine."
        )
    source = f"The argument `{argument}`"
    affine = labels.affine.reshape(4, 4).cpu().numpy()
    if not is_usable(affine):
        raise ValueError(f"{source} has an affine that doesn't span three dimensions: {affine[:3].tolist()}.")
    values = labels.as_tensor().detach().reshape(labels.shape[-3:]).cpu()
    values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16.
    return LabelMap(source, whole_labels(values.numpy(), source, largest), affine, "mm")


def _on_grid(labels: LabelMap, geometry: Geometry, scan: Scan) -> LabelMap:
    return labels.on_grid(output_affine(geometry), geometry.original_size, scan.path, geometry.unit)


def _read_region(inpaint: str | os.PathLike | MetaTensor, geometry: Geometry, init: Scan) -> np.ndarray:
    region = _on_grid(_read_labels(inpaint, "inpaint"), geometry, init)
    if not region.labels.any():
        raise ValueError(f"{region.source} is 0 everywhere, so there is nothing to inpaint. Mark what to draw anew.")
    return region.labels != 0


def erases(request: SampleRequest, models: Models) -> bool:
    """Whether what is drawn where the mask is 0 becomes air. Without a record, a ControlNet has NVIDIA's rule."""
    controlnet = models.controlnet
    is_air = controlnet is not None and controlnet.data.get("zero_is_air", not controlnet.data)
    return is_air and not request.keep_background


def _needs_body(mask: LabelMap, request: SampleRequest, models: Models, conditioning: Conditioning) -> bool:
    """Whether the mask's body isn't filled, though the ControlNet has seen only filled ones, or takes 0 for air."""
    controlnet = models.controlnet
    if controlnet is None or BODY_LABEL in mask.present() or not any(map(is_ct, conditioning.drawn)):
        return False
    is_empty = request.inpaint is None and not mask.labels.any()  # It is refused as such.
    is_air = BODY_LABEL in controlnet.labels and erases(request, models) and not is_empty
    return is_air or controlnet.data.get("fill_body", False)


def _with_body(
    mask: LabelMap, request: SampleRequest, scans: list[Scan], is_needed: bool
) -> tuple[LabelMap, np.ndarray]:
    """The mask, padded if it was cropped from its CT's grid, and its labels with the unlabelled body filled."""
    for scan in filter(None, [request.mask_scan, *scans]):
        ct = read_ct(scan)
        if ct is None:
            continue
        voxels, affine, unit = ct
        aligned = mask.on_grid(affine, voxels.shape, scan.path, unit)
        filled = fill_body(aligned.labels, voxels, affine)
        if mask.labels.size < filled.size:
            return aligned, filled
        return mask, apply_orientation(filled, io_orientation(np.linalg.solve(mask.affine, affine)))
    if is_needed:
        raise ValueError(
            f"The ControlNet needs the rest of the body labelled, but {mask.source} has neither the label {BODY_LABEL} "
            "nor a CT to find it in. Give --masks a datalist whose entries have a CT as `image` beside their `label`."
        )
    if request.mask_name is None:
        raise ValueError(NO_CT)
    return mask, mask.labels


def mask_geometry(request: SampleRequest, models: Models, affine: np.ndarray, size: Any, unit: str) -> Geometry:
    """The geometry of a scan that is written on a mask's grid, whose affine is in mm."""
    return geometry_for(affine, size, unit, models.spacing_for(request, ras_spacing(affine)), models.multiple)


def _new_geometry(
    request: SampleRequest, models: Models, mask: LabelMap | None, conditioning: Conditioning, seed: int
) -> Geometry:
    """The geometry of the mask, or else of the size and the spacing that were asked for."""
    size = request.size
    if mask:
        geometry = mask_geometry(request, models, mask.affine, mask.labels.shape, mask.unit)
        if size not in (None, geometry.extent, geometry.padded_size):
            raise ValueError(f"size is {size}, but the scan gets the grid of its mask. Leave the size unset.")
        check_voxel_count(geometry.extent, f"{mask.source} would be drawn with")
        return geometry
    if size is None and request.noise is not None:
        size = [length * models.vae.downsampling for length in request.noise.shape[2:]]
    grids = models.diffusion.data.get("grids")
    grid = usual_grid(grids, ", ".join(conditioning.given + conditioning.drawn)) if grids else models.defaults
    if grids and models.diffusion.label_codes:  # A set needs the variety of the real sizes.
        alike = [each for each in grids if each["modality"] == grid["modality"]]
        grid = alike[seed % len(alike)]
    size = size or per_axis("size", grid["size"], int)
    spacing = request.spacing or per_axis("spacing", grid["spacing"], float)
    return geometry_for(np.diag([*spacing, 1.0]), size, "mm", None, models.multiple)


def _check_noise(request: SampleRequest, models: Models, geometry: Geometry) -> None:
    size = geometry.padded_size
    shape = models.diffusion.noise_shape(models.latent_size(size))
    if request.noise is not None and list(request.noise.shape) != shape:
        raise ValueError(f"noise has the shape {list(request.noise.shape)}, but {size} voxels need {shape}.")


def _regions(conditioning: Conditioning, models: Models, mask: LabelMap | None) -> dict[str, Any]:
    """The regions that were asked for, or else those that the mask shows, or else the model's."""
    names = [name for name in REGIONS if name in models.diffusion.vectors]
    shown = body_regions(mask.present()) if names and mask and models.has_nvidias_labels else None
    regions = {**models.defaults, **(shown or {}), **conditioning.regions}
    return {name: regions[name] for name in names}
