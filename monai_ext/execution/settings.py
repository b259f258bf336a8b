"""The settings that say how the network runs. They never change its result."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from monai_ext.utils.arguments import flag, integer
from monai_ext.utils.sizes import parse_size


@dataclass
class Settings:
    """Shared by the autoencoder, its encoder and its decoder. `AutoencoderKlMaisi` describes each attribute."""

    spatial_dims: int
    num_splits: int = 1
    dim_split: int = 0
    spatial_group: dist.ProcessGroup | None = None
    max_memory: Any = None
    scratch_dir: str | os.PathLike | None = None
    use_checkpoint: bool = False
    print_info: bool = False

    def __post_init__(self) -> None:
        self.check_group()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_splits":
            value = integer(name, value, None)
        elif name == "dim_split":
            value = integer(name, value, 0)
            if value >= self.spatial_dims:
                raise ValueError(f"dim_split is {value}, but it must be a spatial axis, 0 to {self.spatial_dims - 1}.")
        elif name == "spatial_group" and value is not None and not isinstance(value, dist.ProcessGroup):
            raise ValueError(f"spatial_group is {value!r}, but it must be a process group that this rank is part of.")
        elif name == "max_memory" and value is not None:
            value = parse_size(value)
        elif name in ("use_checkpoint", "print_info"):
            value = flag(name, value)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict) -> Settings:
        twin = copy.copy(self)
        twin.spatial_group = self.spatial_group  # A group is a connection: copies share it, and files leave it out.
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "spatial_group": None}

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The group to split volumes over, if there is anything to split."""
        group = self.spatial_group
        return group if group is not None and self.num_splits > 1 and group.size() > 1 else None

    def check_group(self) -> None:
        if self.group is not None and self.num_splits < self.group.size():
            raise ValueError(
                f"num_splits is {self.num_splits}, but spatial_group has {self.group.size()} ranks, which leaves some "
                f"without a slab. Use num_splits={self.group.size()} or more, or 1 to run each rank on its own."
            )
