"""Patches of scans, for training the autoencoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from monai.transforms import CenterSpatialCrop, Compose, DivisiblePad, RandSpatialCrop, SpatialPad
from monai.utils import MAX_SEED

from monai_ext.data import Preprocessing
from monai_ext.data.modality import is_ct
from monai_ext.data.scan import Scan
from monai_ext.training.recipe import Item

__all__: list[str] = []


class _Scans:
    """
    Scans as `encode` gives them to the autoencoder. The first `keep` are read once and stay in memory.

    The padding stays, because it shifts the statistics of every norm, and the network must learn to cope with that.
    """

    def __init__(self, scans: Sequence[Scan], preprocessing: Preprocessing, keep: int) -> None:
        for scan in scans:  # a scan that can't be used should say so now, not after hours
            scan.checked_modality()
            preprocessing.padded_size(scan)
        self.scans, self.preprocessing = scans, preprocessing
        self._kept = [self._read(scan) for scan in scans[:keep]]

    def __len__(self) -> int:
        return len(self.scans)

    def _whole(self, index: int) -> Item:
        return self._kept[index] if index < len(self._kept) else self._read(self.scans[index])

    def _read(self, scan: Scan) -> Item:
        image, geometry = self.preprocessing(scan)
        return {"image": image, "spacing": geometry.spacing, "source": str(scan.path)}


class RandomPatches(_Scans):
    """A patch from a random place in each scan, augmented. MR first goes through `mr_augmentation`."""

    def __init__(
        self,
        scans: Sequence[Scan],
        preprocessing: Preprocessing,
        keep: int,
        size: Sequence[int],
        augmentation: Sequence[Callable],
        mr_augmentation: Sequence[Callable],
    ) -> None:
        super().__init__(scans, preprocessing, keep)
        self.shapes = [tuple(size)] * len(scans)
        # The copy keeps a transform that works in place away from the scan in memory.
        crop: list[Callable] = [RandSpatialCrop(size), SpatialPad(size, method="end"), torch.clone]
        self._for_ct = Compose([*crop, *augmentation])
        self._for_mr = Compose([*crop, *mr_augmentation, *augmentation])

    def __getitem__(self, index: int) -> Item:
        item = self._whole(index)
        transform = self._for_ct if is_ct(self.scans[index].checked_modality()) else self._for_mr
        patch = transform.set_random_state(int(torch.randint(MAX_SEED, ())))(item["image"])
        if patch.shape[1:] != self.shapes[index]:
            raise ValueError(
                f"The augmentation must keep patch_size, {list(self.shapes[index])}, but gave {list(patch.shape[1:])}."
            )
        return {**item, "image": patch.as_subclass(torch.Tensor).float()}


class CentralPatches(_Scans):
    """The middle of each scan, of at most `size`, padded to a multiple of `multiple`."""

    def __init__(
        self, scans: Sequence[Scan], preprocessing: Preprocessing, keep: int, size: Sequence[int], multiple: int
    ) -> None:
        super().__init__(scans, preprocessing, keep)
        self._crop = Compose([CenterSpatialCrop(size), DivisiblePad(multiple, method="end")])

    def __getitem__(self, index: int) -> Item:
        item = self._whole(index)
        return {**item, "image": self._crop(item["image"]).as_subclass(torch.Tensor)}
