"""What the labels of a mask mean: its lesions, and the regions of the body that it shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import max_pool3d

# Each of NVIDIA's lesions, and the organs that it may lie in. Bone lesions have none that could take their place.
_ORGANS_OF_LESION = {23: (28, 29, 30, 31, 32), 24: (4,), 26: (1,), 27: (62,), 116: (14,), 117: (5,), 176: (22,)}
PUBLISHED_LESIONS = sorted(_ORGANS_OF_LESION)
# NVIDIA's labels that show each region of the body: the head, the chest, the abdomen, and what lies below.
_REGIONS = ((22, 120), (28, 29, 30, 31, 32), (1, 2, 3, 4, 5, 14), (93, 94))
_NEIGHBOURS = np.ones((3, 3, 3), bool)
_GREATEST_CONTRAST = 2.0


def body_regions(labels: Any) -> dict[str, list[int]] | None:
    """Return `top_region_index` and `bottom_region_index` for a map with NVIDIA's labels, or None if it tells none."""
    found = set(torch.as_tensor(labels).unique().tolist())
    present = [index for index, organs in enumerate(_REGIONS) if found.intersection(organs)]
    if not present:
        return None
    one_hot = np.eye(len(_REGIONS), dtype=int).tolist()
    return {"top_region_index": one_hot[present[0]], "bottom_region_index": one_hot[present[-1]]}


def without_lesions(masks: torch.Tensor, lesion_labels: Sequence[int]) -> torch.Tensor:
    """
    Return label maps `[N, 1, X, Y, Z]` in uint8, on the CPU, in which each lesion has the commonest label around it.

    If `lesion_labels` are NVIDIA's, each becomes the organ that it belongs to.
    """
    result = masks.as_subclass(torch.Tensor).to("cpu", torch.uint8, copy=True)
    for labels in result.numpy()[:, 0]:
        if list(lesion_labels) == PUBLISHED_LESIONS:
            _remove_published_lesions(labels)
        else:
            _remove_own_lesions(labels, lesion_labels)
    return result


def region_contrastive_loss(
    prediction: torch.Tensor, healthy_prediction: torch.Tensor, target: torch.Tensor, lesions: torch.Tensor
) -> torch.Tensor:
    """
    Reward a prediction that differs inside the lesions from the one without them, while that stays right elsewhere.

    Args:
        prediction: the denoiser's prediction with the label maps, `[N, C, ...]`.
        healthy_prediction: its prediction from the same noisy latents with the result of `without_lesions`.
        target: what it is to predict.
        lesions: where the two sets of label maps differ, `[N, 1, ...]` at their own size.
    """
    stride = lesions.shape[-1] // prediction.shape[-1]
    inside = lesions[..., ::stride, ::stride, ::stride]
    # Thin lesions may all lie between those voxels.
    inside = torch.where(inside.any(), inside, max_pool3d(lesions.float(), stride) > 0)
    # It dilates only at the voxels that are kept.
    outside = (max_pool3d(lesions.float(), 3, stride, padding=1) == 0) & ~inside
    contrast = _mean_over((prediction - healthy_prediction).abs(), inside)
    return _mean_over((healthy_prediction - target).abs(), outside) - contrast.clamp(max=_GREATEST_CONTRAST)


def _mean_over(values: torch.Tensor, region: torch.Tensor) -> torch.Tensor:
    """Return the mean over a region and all channels, or 0 if the region is empty."""
    region = region.to(values.device).expand_as(values)
    return (values * region).sum() / region.sum().clamp(min=1)


def _remove_published_lesions(labels: np.ndarray) -> None:
    boxes = ndimage.find_objects(labels, max(PUBLISHED_LESIONS))
    for label, organs in _ORGANS_OF_LESION.items():
        if boxes[label - 1] is not None:
            nearby = labels[_with_margin(boxes[label - 1])]
            lesion = nearby == label
            nearby[lesion] = organs[_counts_around(lesion, nearby)[list(organs)].argmax()]


def _remove_own_lesions(labels: np.ndarray, lesion_labels: Sequence[int]) -> None:
    # Lesion labels that touch form one lesion, as a tumour and its oedema do.
    is_lesion = np.isin(np.arange(256), lesion_labels)[labels]
    for all_lesions in ndimage.find_objects(is_lesion.view(np.uint8)):  # Only the box around them is numbered.
        region = _with_margin(all_lesions)
        numbered, _ = ndimage.label(is_lesion[region], _NEIGHBOURS)
        for number, box in enumerate(ndimage.find_objects(numbered), start=1):
            nearby = labels[region][_with_margin(box)]
            lesion = numbered[_with_margin(box)] == number
            nearby[lesion] = _counts_around(lesion, nearby).argmax()


def _counts_around(lesion: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Count each label in the shell of one voxel around a lesion."""
    shell = ndimage.binary_dilation(lesion, _NEIGHBOURS) & ~lesion
    return np.bincount(labels[shell], minlength=256)


def _with_margin(box: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in box)
