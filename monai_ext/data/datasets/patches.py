"""Datasets of patches of scans, for training the autoencoder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import Dataset
from monai.transforms import CenterSpatialCrop, Compose, DivisiblePad, RandSpatialCrop, SpatialPad
from monai.utils import MAX_SEED

from monai_ext.data.datasets.latents import check_contrasts
from monai_ext.data.datasets.store import ScanStore
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.utils.arguments import integer, per_axis


class _Patches(Dataset):
    """
    Cuts patches from scans as `encode` gives them to the autoencoder.

    The padding stays, because it shifts the statistics of every norm, and the network must learn to cope with that.
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        section: str,
        preprocessing: Preprocessing | None,
        channels: int,
        scans_in_memory: int,
        preprocessed_dir: str | os.PathLike | None,
        transform: Callable | None,
    ) -> None:
        self.scans = [scan for scan in scans if section in scan.sections]
        self.preprocessing = preprocessing = preprocessing or Preprocessing()
        examples = []
        for number, scan in enumerate(self.scans):  # A scan that can't be used should say so now, not after hours.
            check_contrasts(scan, channels)
            preprocessing.padded_size(scan)
            count = len(scan.checked_modalities())
            examples += [(number, slice(first, first + channels)) for first in range(0, count, channels)]
        super().__init__(examples, transform)
        self._store = ScanStore(preprocessing, preprocessed_dir)
        kept = self.scans[: integer("scans_in_memory", scans_in_memory, 0)]
        self._in_memory = [self._store.preprocess(scan) for scan in kept]

    def _cut(self, image: torch.Tensor, has_ct: bool) -> torch.Tensor:
        raise NotImplementedError

    def _transform(self, index: int) -> Any:
        number, contrasts = self.data[index]
        scan = self.scans[number]
        whole = self._in_memory[number] if number < len(self._in_memory) else self._store(scan)
        patch = self._cut(whole["image"][contrasts], any(map(is_ct, scan.checked_modalities()[contrasts])))
        item: dict[str, Any] = {
            "image": patch.as_subclass(torch.Tensor).float(),
            "spacing": whole["spacing"],
            "source": str(scan.path),
        }
        return self.transform(item)


class RandomPatches(_Patches):
    """
    An augmented patch from a random place in each scan, as a dict with `image`, `spacing` and `source`.

    Args:
        scans: the result of `monai_ext.workflows.list_training_scans`. Those in the section `training` are used.
        patch_size: the size in voxels, as one number or three. Smaller scans are padded.
        preprocessing: what makes a scan's image. By default it is `Preprocessing()`.
        augmentation: MONAI array transforms for each patch.
        mr_augmentation: transforms that come before those, for patches without a CT among their channels.
        channels: the autoencoder's `in_channels`. With 1, each contrast of a scan is an example of its own.
        scans_in_memory: how many scans are preprocessed now and kept in memory.
        preprocessed_dir: a folder that keeps the other scans once they are preprocessed, at 4 bytes a voxel. Without
            it, every patch reads its whole scan.
        transform: MONAI dictionary transforms for each item.

    Example:
        >>> import nibabel
        >>> from monai_ext.workflows import list_training_scans
        >>> scans = list_training_scans(f"{nibabel.__path__[0]}/tests/data/anatomical.nii", "mri_t1")
        >>> RandomPatches(scans, 16)[0]["image"].shape
        torch.Size([1, 16, 16, 16])
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        patch_size: int | Sequence[int] = 64,
        *,
        preprocessing: Preprocessing | None = None,
        augmentation: Sequence[Callable] = (),
        mr_augmentation: Sequence[Callable] = (),
        channels: int = 1,
        scans_in_memory: int = 0,
        preprocessed_dir: str | os.PathLike | None = None,
        transform: Callable | None = None,
    ) -> None:
        self.patch_size = size = per_axis("patch_size", patch_size, int)
        for name, transforms in (("augmentation", augmentation), ("mr_augmentation", mr_augmentation)):
            if not isinstance(transforms, Sequence) or not all(map(callable, transforms)):
                raise ValueError(f"{name} is {transforms!r}, but it must be a list of transforms, or [] for none.")
        super().__init__(scans, "training", preprocessing, channels, scans_in_memory, preprocessed_dir, transform)
        self.shapes = [tuple(size)] * len(self)
        # The copy keeps a transform that works in place away from the whole scan.
        crop: list[Callable] = [RandSpatialCrop(size), SpatialPad(size, method="end"), torch.clone]
        self._for_ct = Compose([*crop, *augmentation])
        self._for_mr = Compose([*crop, *mr_augmentation, *augmentation])

    def _cut(self, image: torch.Tensor, has_ct: bool) -> torch.Tensor:
        transform = self._for_ct if has_ct else self._for_mr
        patch = transform.set_random_state(int(torch.randint(MAX_SEED, ())))(image)
        if list(patch.shape[1:]) != self.patch_size:
            raise ValueError(
                f"The augmentation must keep patch_size, {self.patch_size}, but gave {[*patch.shape[1:]]}."
            )
        return patch


class CentralPatches(_Patches):
    """
    The middle of each scan in the section `validation`. The arguments that aren't listed are those of `RandomPatches`.

    Args:
        size: the largest size of a patch, in voxels, as one number or three.
        multiple: what each axis of a patch is padded to a multiple of. It is the autoencoder's `downsampling`.

    Example:
        >>> import nibabel
        >>> from monai_ext.workflows import list_training_scans
        >>> scans = list_training_scans(f"{nibabel.__path__[0]}/tests/data/anatomical.nii", "mri_t1")
        >>> len(CentralPatches(scans))  # This scan isn't held out.
        0
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        size: int | Sequence[int] = 128,
        *,
        multiple: int = 4,
        preprocessing: Preprocessing | None = None,
        channels: int = 1,
        scans_in_memory: int = 0,
        preprocessed_dir: str | os.PathLike | None = None,
        transform: Callable | None = None,
    ) -> None:
        box = per_axis("validation_size", size, int)
        super().__init__(scans, "validation", preprocessing, channels, scans_in_memory, preprocessed_dir, transform)
        self._crop = Compose([CenterSpatialCrop(box), DivisiblePad(multiple, method="end"), torch.clone])

    def _cut(self, image: torch.Tensor, has_ct: bool) -> torch.Tensor:
        return self._crop(image)
