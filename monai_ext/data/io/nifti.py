"""NIfTI-1, NIfTI-2 and Analyze files."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_ext.data.errors import ScanError, too_few_voxels
from monai_ext.data.io.files import parts_of
from monai_ext.data.io.volume import Volume, is_usable, read_slabs, slabs_of
from monai_ext.utils.files import MARK, atomic_path

# No byte of a gzip stream stands for more bytes than this.
_DEFLATE_RATIO = 1032

_UNITS = {1: "meter", 3: "micron"}


def open_nifti(path: Path) -> Volume:
    """Read the header. The shape has three axes, or more if the file really has more."""
    header = _read_header(path)
    dtype = header.get_data_dtype()
    shape = tuple(map(int, header.get_data_shape()))
    if dtype.names:
        raise ScanError(f"{path} is an RGB image, but one value per voxel is needed. Convert the original scan again.")
    if dtype.kind == "c":
        raise ScanError(f"{path} has complex voxels, but real ones are needed. Save their magnitude first.")
    shape += (1,) * (3 - len(shape))
    while len(shape) > 3 and shape[-1] == 1:
        shape = shape[:-1]

    voxels = parts_of(path)[-1]
    offset = header.get_data_offset()
    if voxels == path:
        offset = max(offset, header.sizeof_hdr + 4)
    affine, warnings = _choose_affine(header)
    unit = _UNITS.get(int(header["xyzt_units"]) & 7, "mm") if "xyzt_units" in header else "mm"
    slabs = partial(_read_slabs, voxels, header, shape, offset)
    check = partial(_check_length, voxels, shape, offset + math.prod(shape) * dtype.itemsize)
    slope = header.get_slope_inter()[0] if dtype.kind in "iu" else None
    return Volume(shape, affine, slabs, check, unit, warnings, value_step=abs(slope or 0.0))


def write_nifti(path: Path, array: np.ndarray, affine: np.ndarray, unit: str = "mm", description: str = "") -> None:
    """Write an array ``[X, Y, Z]`` or ``[X, Y, Z, C]`` as a ``.nii.gz`` file, whole or not at all."""
    write_nifti_slabs(path, slabs_of(array), array.shape, array.dtype, affine, unit, description)


def write_nifti_slabs(
    path: Path,
    slabs: Iterable[np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    affine: np.ndarray,
    unit: str,
    description: str = "",
) -> None:
    """Write an array that is never held whole. Its slabs come in the order of `slabs_of`."""
    kind = nib.Nifti1Image if max(shape) < 2**15 else nib.Nifti2Image
    header = kind(np.broadcast_to(np.zeros((), dtype), shape), affine, dtype=dtype).header
    header.set_xyzt_units(unit)
    header.set_slope_inter(1, 0)
    header["descrip"] = f"{MARK} {description}".strip()
    # Some viewers read only the qform, but it can't express shear, and must not contradict the sform.
    if _agree(header.get_qform(), affine):
        header.set_qform(affine, code="aligned")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as unfinished, unfinished.open("wb") as file, gzip.GzipFile("", "wb", 1, file, 0) as stream:
        header.write_to(stream)
        for slab in slabs:
            stream.write(np.ascontiguousarray(slab.T, header.get_data_dtype()).data.cast("B"))


def description_of(path: Path) -> str:
    """Return the text in a file's header. In one that this package wrote, it starts with `MARK`."""
    return bytes(_read_header(path)["descrip"]).decode("latin-1")


def _is_gzip(path: Path) -> bool:
    """Going by the content, since browsers and archivers unpack files without renaming them."""
    with path.open("rb") as file:
        start = file.read(3)
    return start == b"\x1f\x8b\x08"


def _read_header(path: Path) -> Any:
    with (gzip.open if _is_gzip(path) else open)(path, "rb") as file:
        block = file.read(nib.Nifti2Header.sizeof_hdr)
    for kind in (nib.Nifti2Header, nib.Nifti1Header, nib.Spm2AnalyzeHeader):
        if kind.may_contain_header(block):
            return kind(block[: kind.sizeof_hdr])
    raise ScanError(f"{path} has no NIfTI header: it is truncated, or another kind of file. Copy or convert it again.")


def _choose_affine(header: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    sform: Any = None
    qform: Any = None
    if isinstance(header, nib.Nifti1Header):
        sform = header.get_sform(coded=True)[0]
        try:
            qform = header.get_qform(coded=True)[0]
        except ValueError:
            if sform is None:
                raise
            return sform, ("has a qform that is no rotation. Its sform is used.",)
    if sform is None and qform is None:
        return header.get_base_affine(), (
            "has no orientation (neither qform nor sform). It is taken to be LAS, so left and right may be swapped.",
        )
    if sform is None or qform is None:
        return (qform if sform is None else sform), ()
    if not is_usable(sform):
        return qform, ("has an sform that gives no orientation. Its qform is used.",)
    if not _agree(qform, sform):
        codes = ["".join(map(str, nib.aff2axcodes(form))) for form in (qform, sform)]
        return sform, (
            f"has contradictory orientations: qform ({codes[0]}) and sform ({codes[1]}) differ. The sform is used.",
        )
    return sform, ()


def _agree(qform: np.ndarray, sform: np.ndarray) -> bool:
    """Within a hundredth of a voxel per step, and half a voxel at the origin."""
    difference = np.abs(np.linalg.solve(sform, qform) - np.eye(4))
    return bool(difference[:3, :3].max() < 0.01 and difference[:3, 3].max() < 0.5)


def _check_length(path: Path, shape: tuple[int, ...], needed: int) -> None:
    length = path.stat().st_size
    if _is_gzip(path) and needed <= length * _DEFLATE_RATIO:
        # A gzip file ends with the length of its content. Only if that is unexpected does the content need counting.
        with path.open("rb") as file:
            file.seek(-4, os.SEEK_END)
            if int.from_bytes(file.read(), "little") == needed % 2**32:
                return
        with gzip.open(path) as stream:
            length = stream.seek(0, os.SEEK_END)
    if length < needed:
        raise too_few_voxels(path, shape)


def _read_slabs(path: Path, header: Any, shape: tuple[int, ...], offset: int) -> Iterator[np.ndarray]:
    with (gzip.open if _is_gzip(path) else open)(path, "rb") as file:
        file.seek(offset)
        for stored in read_slabs(path, file.read, shape, header.get_data_dtype()):
            yield nib.volumeutils.apply_read_scaling(stored, *header.get_slope_inter())
        file.seek(0, os.SEEK_END)  # gzip tests its checksum only at the end, which nibabel's readers stop short of.
