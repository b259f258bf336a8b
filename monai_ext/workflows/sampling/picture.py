"""The picture that goes beside a sample."""

from __future__ import annotations

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation
from PIL import Image

from monai_ext.data.modality import is_ct
from monai_ext.utils.pictures import CENTRE, Planes, draw, image_planes, label_planes, point_inside
from monai_ext.workflows.sampling.inputs import SampleInputs

_SOFT_TISSUE = (-160, 240)  # in Hounsfield units


def sample_picture(scan: np.ndarray, inputs: SampleInputs) -> Image.Image:
    """The drawn contrasts `[C, X, Y, Z]` under the outlines of the mask or the inpainting, and no real scan."""
    geometry = inputs.geometry
    conditioning = inputs.conditioning
    orientation = io_orientation(np.array(geometry.original_affine))
    outlined = inputs.mask.labels if inputs.mask else inputs.inpaint
    focus = outlined if inputs.inpaint is None else inputs.inpaint
    through = point_inside(apply_orientation(focus, orientation)) if focus is not None and focus.any() else CENTRE

    rows = {}
    x, y, z = geometry.extent
    grid = f"{x}×{y}×{z} voxels of {'×'.join(f'{step:.3g}' for step in inputs.spacing)} mm"
    contrasts = zip(scan, conditioning.drawn, geometry.intensity_ranges, strict=True)
    for number, (voxels, modality, (low, high)) in enumerate(contrasts, 1):
        planes = image_planes(apply_orientation(voxels, orientation)[None], through)
        name = f"sample: {modality}" if number == 1 else f"contrast {number}: {modality}"
        rows[f"{name}, drawn with {grid}"] = _windowed(planes, low, high)
        if is_ct(modality):
            rows[f"{name}, soft-tissue window"] = _windowed(planes, *_SOFT_TISSUE)

    outlines = None if outlined is None else label_planes(apply_orientation(outlined, orientation)[None], through)
    return draw(rows, geometry.extent, inputs.spacing, outlines)


def _windowed(planes: Planes, black: float, white: float) -> Planes:
    return [(plane - black) / (white - black) for plane in planes]
