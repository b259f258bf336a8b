"""Reading and preprocessing a scan as a MONAI transform."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform
from monai.utils import ImageMetaKey, MetaKeys, TraceKeys

from monai_ext.data.io.files import main_path
from monai_ext.data.modality import join_modalities, parse_modalities
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.preprocessing import Preprocessing

_Paths = str | os.PathLike | Sequence[str | os.PathLike]
_Modality = str | Sequence[str] | Mapping[str, str] | None


class LoadScan(InvertibleTransform):
    """
    Read a scan and preprocess it as `monai-ext encode` does. The result is a float32 `MetaTensor` ``[C, X, Y, Z]``.

    `inverse` brings that image, or a reconstruction of it, back to the source's grid and intensities.

    Args:
        modality: such as ``"ct"``, or one for each contrast, such as ``["mri_t1", "mri_t2"]``. It may be left out if
            each call gives it, or if the preprocessing has an `intensity_range`.
        preprocessing: by default ``Preprocessing()``.

    Example:
        >>> from monai_ext.data import LoadScan
        >>> load = LoadScan("ct")
        >>> image = load("scans/a.nii.gz")
        >>> hounsfield_units = load.inverse(image)
    """

    def __init__(self, modality: _Modality = None, preprocessing: Preprocessing | None = None) -> None:
        self.modality = join_modalities(modality)
        if self.modality:
            parse_modalities(self.modality)
        self.preprocessing = preprocessing or Preprocessing()

    def __call__(self, path: _Paths, modality: _Modality = None) -> MetaTensor:
        """
        Args:
            path: a file or the folder of a DICOM series, or a list with one for each contrast.
            modality: this scan's modality, in place of the transform's.
        """
        names = [path] if isinstance(path, str | os.PathLike) else path
        if not isinstance(names, Sequence) or not names or not all(isinstance(n, str | os.PathLike) for n in names):
            raise TypeError(f"LoadScan takes a path or a list of paths, not {path!r:.80}. It replaces LoadImage.")
        first, *others = (main_path(Path(name).expanduser().absolute()) for name in names)
        # With an intensity range, every modality gives the same image.
        any_modality = ",".join(["mri"] * (len(self.preprocessing.intensity_range or ()) // 2))
        chosen = join_modalities(modality) or self.modality or any_modality or None
        tensor, geometry = self.preprocessing(Scan(first, first.parent, chosen, other_paths=tuple(others)))

        meta = {
            ImageMetaKey.FILENAME_OR_OBJ: str(first),
            MetaKeys.ORIGINAL_AFFINE: geometry.source_affine,
            MetaKeys.SPATIAL_SHAPE: np.array(geometry.original_size),
            MetaKeys.ORIGINAL_CHANNEL_DIM: 0,
        }
        image = MetaTensor(tensor, meta=meta)
        image.affine = torch.tensor(geometry.affine, dtype=torch.float64)
        image.push_applied_operation({**self.get_transform_info(), TraceKeys.EXTRA_INFO: asdict(geometry)})
        return image

    def inverse(self, data: torch.Tensor) -> MetaTensor:
        """Return the image ``[C, *original_size]`` on the source's grid, in its intensities, with its affine in mm."""
        if not isinstance(data, MetaTensor):
            raise TypeError("Only a MetaTensor from LoadScan, or one computed from it, knows its source.")
        geometry = Geometry(**self.get_most_recent_transform(data)[TraceKeys.EXTRA_INFO])
        array = geometry.restore(data.as_tensor()).reshape(*geometry.original_size, -1)
        restored = MetaTensor(torch.from_numpy(array).movedim(3, 0).contiguous().to(data.device)).copy_meta_from(data)
        restored.applied_operations = list(data.applied_operations)
        self.pop_transform(restored)
        restored.affine = torch.from_numpy(geometry.source_affine)
        return restored


class LoadScand(MapTransform, InvertibleTransform):
    """
    `LoadScan` for dictionaries, such as the entries of a datalist. `Invertd` undoes it.

    Args:
        keys: the fields that hold a scan's path, or a list with the path of each contrast.
        modality: for the items that have no field ``"modality"``.
        preprocessing: by default ``Preprocessing()``.
        allow_missing_keys: pass over items without the field.

    Example:
        >>> from monai_ext.data import LoadScand
        >>> item = LoadScand("image")({"image": "scans/a.nii.gz", "modality": "ct"})
    """

    def __init__(
        self,
        keys: KeysCollection = "image",
        modality: _Modality = None,
        preprocessing: Preprocessing | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.loader = LoadScan(modality, preprocessing)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            item[key] = self.loader(item[key], item.get("modality"))
        return item

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Bring each key's image back to its source's grid and intensities."""
        item = dict(data)
        for key in self.key_iterator(item):
            item[key] = self.loader.inverse(item[key])
        return item
