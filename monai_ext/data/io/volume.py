"""A volume on disk whose header has been read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_ext.data.errors import too_few_voxels

#: From the coordinates of DICOM and ITK to those of NIfTI.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

#: NIfTI's units of length.
MILLIMETRES = {"mm": 1.0, "meter": 1000.0, "micron": 0.001}

# Volumes are worked on in slabs of about this many voxels, so that no step needs a second copy of one.
SLAB_VOXELS = 2**21


@dataclass(frozen=True)
class Volume:
    """
    What every reader returns.

    Attributes:
        shape: its number of voxels along each axis.
        affine: from voxel indices to RAS coordinates, in `unit`.
        slabs: yields the voxels as arrays ``[X, Y, some slices]``, in order, with slope and intercept applied.
        check: raises `ScanError` if the file holds fewer voxels than the header claims. It allocates none of them.
        unit: a key of `MILLIMETRES`.
        warnings: what the user should be told about the header, each as the rest of a sentence about the file.
        slice_positions: only if the slices are unevenly spaced, the third coordinate that `affine` takes for each.
            The affine's third axis is then the smallest step between two slices.
        value_step: if integers are stored with a slope, the distance between the values that they can stand for.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    slabs: Callable[[], Iterator[np.ndarray]]
    check: Callable[[], None] = lambda: None
    unit: str = "mm"
    warnings: tuple[str, ...] = ()
    slice_positions: np.ndarray | None = None
    value_step: float = 0.0

    @property
    def grid_size(self) -> tuple[int, ...]:
        """The size of the even 3D grid that `affine` describes. Uneven slices are fewer than that grid's."""
        if self.slice_positions is None:
            return self.shape[:3]
        return (*self.shape[:2], round(float(self.slice_positions[-1])) + 1)

    def read(self) -> np.ndarray:
        """Return all voxels, as a new float32 array."""
        self.check()
        return gather(self.slabs(), np.empty(self.shape, np.float32, order="F"))


def slab_ranges(shape: Sequence[int], weight: float = 1.0) -> list[slice]:
    """Divide the third axis of a shape into slabs. They are thinner if each voxel stands for `weight` others."""
    thickness = max(int(SLAB_VOXELS / (math.prod(shape[:2]) * max(weight, 1.0))), 1)
    return [slice(start, min(start + thickness, shape[2])) for start in range(0, shape[2], thickness)]


def slabs_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """Return views ``[X, Y, some slices]`` that cover ``[X, Y, Z]`` or ``[X, Y, Z, C]``, one channel at a time."""
    for channel in _channels(array):
        for slices in slab_ranges(array.shape):
            yield channel[:, :, slices]


def read_slabs(path: Path, read: Callable[[int], bytes], shape: Sequence[int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield a file's plain voxels in the order of `slabs_of`. `read` returns its next bytes, decompressed."""
    for slices in slab_ranges(shape) * math.prod(shape[3:]):
        size = (*shape[:2], slices.stop - slices.start)
        length = math.prod(size) * dtype.itemsize
        data = read(length)
        if len(data) < length:
            raise too_few_voxels(path, shape)
        yield np.frombuffer(data, dtype).reshape(size, order="F")


def gather(slabs: Iterable[np.ndarray], out: np.ndarray) -> np.ndarray:
    """Copy slabs, in the order of `slabs_of` but of any thickness, into `out`. Returns `out`."""
    channels = _channels(out)
    done = 0
    for slab in slabs:
        channel, start = divmod(done, out.shape[2])
        with np.errstate(over="ignore"):  # Values beyond float32 turn infinite, and are reported as such.
            channels[channel][:, :, start : start + slab.shape[2]] = slab
        done += slab.shape[2]
    return out


def in_millimetres(affine: np.ndarray, unit: str) -> np.ndarray:
    """Convert an affine from `unit` to millimetres."""
    return np.diag([MILLIMETRES[unit]] * 3 + [1.0]) @ affine


def is_usable(affine: np.ndarray) -> bool:
    """Return whether an affine spans three dimensions."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _channels(array: np.ndarray) -> np.ndarray:
    return array[None] if array.ndim == 3 else np.moveaxis(array, 3, 0)
