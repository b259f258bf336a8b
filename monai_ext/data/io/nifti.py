"""NIfTI-1, NIfTI-2 and Analyze files."""

from __future__ import annotations

import gzip
import math
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_ext.data.errors import ScanError
from monai_ext.data.io.files import parts_of
from monai_ext.data.io.volume import Volume, is_usable
from monai_ext.utils.files import write_atomically

__all__ = ["DEFLATE_RATIO", "open_nifti", "write_nifti"]

#: No byte of a gzip or zlib stream stands for more bytes than this.
DEFLATE_RATIO = 1032

_UNITS = {1: "meter", 3: "micron"}


def open_nifti(path: Path) -> Volume:
    """Read the header. The shape has three axes, or more if the file really has more."""
    header = _read_header(path)
    dtype, shape = header.get_data_dtype(), tuple(map(int, header.get_data_shape()))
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
    affine, doubts = _choose_affine(header)
    unit = _UNITS.get(int(header["xyzt_units"]) & 7, "mm") if "xyzt_units" in header else "mm"
    return Volume(shape, affine, partial(_read_voxels, voxels, header, shape, offset), unit, doubts)


def write_nifti(path: Path, array: np.ndarray, affine: np.ndarray, unit: str = "mm") -> None:
    """Write a ``.nii.gz`` file, whole or not at all."""
    image = (nib.Nifti1Image if max(array.shape) < 2**15 else nib.Nifti2Image)(array, affine)
    image.header.set_xyzt_units(unit)
    # Some viewers read only the qform, but it can't express shear, and must not contradict the sform.
    if _agree(image.header.get_qform(), affine):
        image.set_qform(affine, code="aligned")
    write_atomically(path, gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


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
        doubt = "has no orientation (neither qform nor sform). It is taken to be LAS, so left and right may be swapped."
        return header.get_base_affine(), (doubt,)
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


def _read_voxels(path: Path, header: Any, shape: tuple[int, ...], offset: int) -> np.ndarray:
    dtype, count, compressed = header.get_data_dtype(), math.prod(shape), _is_gzip(path)
    needed = offset + count * dtype.itemsize
    data = bytearray()
    if needed <= path.stat().st_size * (DEFLATE_RATIO if compressed else 1):
        # nibabel allocates whatever the header claims, and stops short of gzip's checksum at the end of the file.
        with (gzip.open if compressed else open)(path, "rb") as file:
            while chunk := file.read(1 << 20):
                data += chunk[: needed - len(data)]
    if len(data) < needed:
        raise ScanError(
            f"{path} is truncated, or its header is wrong: it claims {'×'.join(map(str, shape))} voxels, which is "
            "more than the file holds. Copy or convert it again."
        )
    stored = np.frombuffer(data, dtype, count, offset).reshape(shape, order="F")
    with np.errstate(over="ignore"):  # Values beyond float32 turn infinite, and are reported as such.
        return nib.volumeutils.apply_read_scaling(stored, *header.get_slope_inter()).astype(np.float32)
