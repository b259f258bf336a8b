"""Giving a label to the part of the body that a label map leaves out."""

from __future__ import annotations

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation
from scipy import ndimage

from monai_ext.data.io.reading import MAX_VOXELS, open_volume
from monai_ext.data.io.volume import gather, in_millimetres
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.regrid import regrid_slabs

#: The label that NVIDIA's ControlNets know for the body outside all other labels.
BODY_LABEL = 200

_TISSUE_HU = -500
_SOFT_TISSUE_HU = (-200, 100)
_LUNG_HU = -920  # The median of a lung lies above this, and that of air, blankets and mattresses below.
_TABLE_MM = 3  # Half the thickness of what is too thin to be a body.
_SMALLEST_LIMB = 0.01  # of the largest part of the body


def fill_body(labels: np.ndarray, ct_in_hu: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """
    Return a copy of a label map in which the unlabelled body, found in its CT, has `BODY_LABEL`.

    The body is all tissue that is thicker than a table's shell, the air that this encloses in an axial slice, and the
    lungs where the field of view cuts them open.

    Args:
        labels: ``[X, Y, Z]``.
        ct_in_hu: on the same grid.
        affine: that grid's, in mm.
    """
    axis = int(io_orientation(affine)[:, 0].argmax())
    radius = max(round(_TABLE_MM / np.delete(voxel_sizes(affine), axis).max()), 1)
    planes = np.moveaxis(ct_in_hu, axis, 0)
    slices = zip(planes, np.moveaxis(labels, axis, 0), strict=True)
    body = _trunk_and_limbs(np.stack([_body_in_slice(ct, marked != 0, radius) for ct, marked in slices]), planes)
    return np.where(np.moveaxis(body, 0, axis) & (labels == 0), np.uint8(BODY_LABEL), labels)


def read_ct(scan: Scan) -> tuple[np.ndarray, np.ndarray, str] | None:
    """Return a scan's first CT contrast in HU, its affine in mm, and its header's unit, or None if it has no CT."""
    modalities = scan.checked_modalities()
    contrast = next((index for index, modality in enumerate(modalities) if is_ct(modality)), None)
    if contrast is None:
        return None
    channels = len(modalities) // len(scan.paths)
    volume = open_volume(scan.paths[contrast // channels], MAX_VOXELS, channels, uneven=True)
    ct = volume.read().reshape(*volume.shape[:3], channels)[..., contrast % channels]
    if volume.slice_positions is not None:
        slabs = regrid_slabs(ct, volume.affine, volume.affine, volume.grid_size, slice_positions=volume.slice_positions)
        ct = gather(slabs, np.empty(volume.grid_size, np.float32))
    return np.nan_to_num(ct, copy=False, nan=-1000), in_millimetres(volume.affine, volume.unit), volume.unit


def _body_in_slice(ct: np.ndarray, is_labelled: np.ndarray, radius: int) -> np.ndarray:
    ct = np.ascontiguousarray(ct)
    is_tissue = (ct > _TISSUE_HU) | is_labelled
    is_thick = _opened(is_tissue, radius)
    is_tissue = _parts_at(is_tissue, is_thick)  # This leaves out blankets, and the vessels in a lung.
    is_border = np.ones_like(is_tissue)
    is_border[1:-1, 1:-1] = False
    # A lung's wall may be thin, so the lungs join the tissue before the table is taken off.
    body = _opened(is_tissue | _air_in_body(ct, is_tissue, is_thick, is_border), radius)
    return ~_parts_at(~body, is_border)


def _air_in_body(ct: np.ndarray, is_tissue: np.ndarray, is_thick: np.ndarray, is_border: np.ndarray) -> np.ndarray:
    """Return the regions that thick tissue walls in. One that is wide open to the border must be as dense as a lung."""
    regions, count = ndimage.label(~is_tissue)

    def voxels(where: np.ndarray) -> np.ndarray:
        return np.bincount(regions[where & ~is_tissue], minlength=count + 1)

    rim = voxels(_dilated(is_tissue, 1))
    wall = voxels(_dilated(is_thick, 1))
    is_lung = voxels(ct > _LUNG_HU) > voxels(ct <= _LUNG_HU)
    # The body lies on at most one side of a table's hollow.
    return ((2 * wall > rim) & ((wall > 3 * voxels(is_border)) | is_lung)).take(regions)


def _parts_at(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected parts of a mask that hold one of the seeds."""
    parts, count = ndimage.label(mask)
    return (np.bincount(parts[seeds & mask], minlength=count + 1) > 0).take(parts)


def _opened(mask: np.ndarray, radius: int) -> np.ndarray:
    """Remove what is thinner than a square. The slice's border takes nothing away."""
    return _dilated(~_dilated(~mask, radius), radius)


def _dilated(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate by a square, one axis at a time. SciPy's filters take many times as long."""
    mask = mask.copy()
    for view in [mask, mask.T] * radius:
        before = view.copy("K")
        view[1:] |= before[:-1]
        view[:-1] |= before[1:]
    return mask


def _trunk_and_limbs(mask: np.ndarray, ct: np.ndarray) -> np.ndarray:
    """Keep the largest connected part, and the others that aren't tiny and are at least a quarter soft tissue."""
    parts, count = ndimage.label(mask)
    sizes, soft = np.zeros((2, count + 1))
    for plane, values in zip(parts, ct, strict=True):
        sizes += np.bincount(plane[plane > 0], minlength=count + 1)
        soft += np.bincount(plane[values.clip(*_SOFT_TISSUE_HU) == values], minlength=count + 1)
    is_limb = (sizes > _SMALLEST_LIMB * sizes.max()) & (4 * soft > sizes)
    return mask & (is_limb | (sizes == sizes.max()))[parts]
