"""The arguments of `sample` and `generate`, and the mistakes in them that show before a model is loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from monai_ext.data.io.files import main_path
from monai_ext.data.scan import Scan
from monai_ext.settings.sampling import GenerateSettings

REGIONS = ("top_region_index", "bottom_region_index")

# Far above what anyone draws, so that only a slip of the keyboard is refused.
MAX_SCANS = 1_000_000
_MAX_VOXELS = 2**31
_FINEST_SPACING = 1e-5
_COARSEST_SPACING = 1000.0


@dataclass(eq=False, kw_only=True)
class SampleRequest(GenerateSettings):
    """
    What the user asked for.

    A request with `masks` stands for one request for each of them, which has a `mask` and three more fields.

    Attributes:
        mask_name: the mask's name in its set.
        mask_scan: the real scan that the mask belongs to, if it is listed with one.
        section: the section of the datalist that lists the mask.
    """

    mask_name: str | None = None
    mask_scan: Scan | None = None
    section: str = "training"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_values()
        self._check_combinations()

    @classmethod
    def of(cls, settings: GenerateSettings) -> SampleRequest:
        return cls(**{name: getattr(settings, name) for name in cls.declared()})

    @property
    def has_masks(self) -> bool:
        """Whether there are label maps to follow."""
        return self.mask is not None or self.masks is not None

    @property
    def given_paths(self) -> list[Path]:
        """The files or DICOM folders of `given`."""
        return _scan_paths("given", self.given)

    @property
    def init_paths(self) -> list[Path]:
        """The files or DICOM folders of `init`."""
        return _scan_paths("init", self.init)

    def _check_values(self) -> None:
        if self.count > MAX_SCANS:
            raise ValueError(f"count is {self.count:,}, but one run draws at most {MAX_SCANS:,} scans. Ask for fewer.")
        if self.size:
            check_voxel_count(self.size, "size asks for")
        if not all(_FINEST_SPACING <= step <= _COARSEST_SPACING for step in self.spacing or ()):
            raise ValueError(
                f"spacing is {self.spacing}, but it must be from {_FINEST_SPACING:.5f} to {_COARSEST_SPACING:g} mm."
            )
        if self.strength is not None and not (isinstance(self.strength, int | float) and 0 < self.strength <= 1):
            raise ValueError(f"strength is {self.strength!r}, but it must be a number above 0 and at most 1.")
        noise = self.noise
        if noise is not None and not (isinstance(noise, torch.Tensor) and noise.ndim == 5 and noise.isfinite().all()):
            raise ValueError("noise must be a tensor of finite numbers with the latent's shape, [1, C, X, Y, Z].")

    def _check_combinations(self) -> None:
        if self.mask is not None and self.masks is not None:
            raise ValueError("Both --mask and --masks are given. Use --mask for one label map, or --masks for a set.")
        if self.noise is not None and (self.count > 1 or self.masks is not None):
            raise ValueError("Several scans are asked for, but one `noise` gives one scan. Call again for each.")
        if self.size is not None and (self.given_paths or self.init_paths or self.masks is not None):
            raise ValueError(f"size is {self.size}, but the scan gets the grid of its input. Leave the size unset.")
        if self.dataset_dir is not None and self.masks is None:
            raise ValueError("dataset_dir is given, but no datalist whose paths start there. Name one with --masks.")
        if not self.init_paths:
            for name in ("strength", "inpaint"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} is given, but no real scan to start from. Name one with --init.")
        if not self.has_masks:
            for name in ("controlnet_weights", "lesion_labels", "fill_body", "keep_background"):
                if getattr(self, name) not in (None, False):
                    raise ValueError(f"{name} is given, but no mask to follow. Name one with --mask or --masks.")


def check_voxel_count(size: Sequence[int], subject: str) -> None:
    """Refuse a scan that is too large to draw. The message starts with `subject`."""
    if math.prod(size) > _MAX_VOXELS:
        raise ValueError(
            f"{subject} {'×'.join(map(str, size))} voxels, but a scan may have at most as many as 1024×1024×2048. Ask "
            "for a smaller size, or for a coarser spacing."
        )


def _scan_paths(name: str, value: Any) -> list[Path]:
    if value is None:
        return []
    files = value if isinstance(value, list | tuple) else [value]
    for file in files:
        if not isinstance(file, str | os.PathLike):
            raise ValueError(f"{name} has a {type(file).__name__}, but it must be a scan's path, or a list of paths.")
    return [main_path(Path(file).expanduser().absolute()) for file in files]
