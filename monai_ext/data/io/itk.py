"""MetaImage and NRRD files, through SimpleITK."""

from __future__ import annotations

import gzip
import math
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from monai.utils import optional_import

from monai_ext.data.errors import ChannelError, MissingLibraryError, ScanError, too_few_voxels
from monai_ext.data.io.files import parts_of, split_suffix
from monai_ext.data.io.volume import LPS_TO_RAS, Volume, read_slabs, slabs_of

_NRRD_SUFFIXES = (".nrrd", ".nhdr")
_ORIENTATION_KEYS = {"transformmatrix", "orientation", "rotation", "spacedirections"}
_MILLIMETRES = {
    **dict.fromkeys(["", "???", "mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["m", "meter", "metre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}
_GZIP = ("gz", "gzip")
CHUNK = 1 << 20


def open_itk(path: Path) -> Volume:
    """Read the header of a MetaImage or NRRD file."""
    image_io = "NrrdImageIO" if split_suffix(path.name)[1] in _NRRD_SUFFIXES else "MetaImageIO"
    with _reader(path, image_io) as reader:
        reader.ReadImageInformation()
    sitk = require_simpleitk(path)
    if reader.GetPixelID() in (sitk.sitkComplexFloat32, sitk.sitkComplexFloat64):
        raise ScanError(f"{path} has complex voxels, but real ones are needed. Save their magnitude first.")
    count = reader.GetNumberOfComponents()
    if count > 1:
        raise ChannelError(
            f"{path} is a vector or RGB image with {count} values per voxel, but one is needed. Save the one you mean.",
            count,
        )
    shape = (*reader.GetSize(), 1)[: max(reader.GetDimension(), 3)]
    if shape[3:] == (1,):
        shape = shape[:3]
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    fields, header_size = _read_fields(path)

    def slabs() -> Iterator[np.ndarray]:
        if _is_plain(fields):  # ITK would hold all voxels at once, beside the image that is made of them.
            with _open_data(path, fields, header_size) as read:
                yield from read_slabs(path, read, shape, dtype.newbyteorder("<"))
        else:
            with read_with_itk(path, image_io) as array:
                yield from (slab.copy("K") for slab in slabs_of(array.T.reshape(shape)))

    affine = _affine(reader)
    warnings = []
    if not _ORIENTATION_KEYS & fields.keys():
        warnings.append("has no orientation. It is taken to be LPS, so left and right may be swapped.")
    # ITK ignores units. "space units" are those of the coordinates, and the older "units" those of each axis' spacing.
    affine[:3] *= _unit_lengths(fields.get("spaceunits") or fields.get("units", ""), warnings)[:, None]
    check = partial(_check_data, path, fields, header_size, shape, dtype.itemsize)
    return Volume(shape, affine, slabs, check, warnings=tuple(warnings))


@contextmanager
def read_with_itk(path: Path, image_io: str) -> Iterator[np.ndarray]:
    """Yield a file's voxels as ``[Z, Y, X]``. The memory is ITK's, so no view of it may outlive the block."""
    with _reader(path, image_io) as reader:
        image = reader.Execute()
    yield require_simpleitk(path).GetArrayViewFromImage(image)


def require_simpleitk(path: Path) -> Any:
    """Import SimpleITK, which the file at `path` needs."""
    sitk, installed = optional_import("SimpleITK")
    if not installed:
        raise MissingLibraryError(f"{path} can't be read without SimpleITK. Run `pip install SimpleITK`.")
    return sitk


@contextmanager
def _reader(path: Path, image_io: str) -> Iterator[Any]:
    reader = require_simpleitk(path).ImageFileReader()
    reader.SetImageIO(image_io)
    if not re.search("[\ud800-\udfff]", str(path)):
        reader.SetFileName(str(path))
        yield reader
        return
    # A name that isn't UTF-8 makes SimpleITK abort the process, so it gets a link with a plain name.
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"linked-scan{split_suffix(path.name)[1]}")
        link.symlink_to(path.absolute())
        for part in parts_of(path)[1:]:
            Path(folder, part.name).symlink_to(part.absolute())
        reader.SetFileName(str(link))
        yield reader


def _affine(reader: Any) -> np.ndarray:
    dims = reader.GetDimension()
    kept = min(dims, 3)
    affine = np.eye(4)
    affine[:kept, :kept] = (np.reshape(reader.GetDirection(), (dims, dims)) * reader.GetSpacing())[:kept, :kept]
    affine[:kept, 3] = reader.GetOrigin()[:kept]
    return LPS_TO_RAS @ affine


def _read_fields(path: Path) -> tuple[dict[str, str], int]:
    """Return the header's fields, with their names in lower case and without spaces, and the header's size in bytes."""
    fields = {}
    with path.open("rb") as file:
        for line in file:
            name, value = (*re.split(r":(?!=)|=", line.decode(errors="replace"), maxsplit=1), "")[:2]
            name = name.replace(" ", "").lower().strip()
            fields[name] = value.strip()
            # A NRRD header ends with an empty line, and a MetaImage header with the name of its data.
            if name == ("" if split_suffix(path.name)[1] in _NRRD_SUFFIXES else "elementdatafile"):
                break
        return fields, file.tell()


def _unit_lengths(text: str, warnings: list[str]) -> np.ndarray:
    """Return the lengths in mm of three units such as ``"um" "um" "um"``. An unknown unit adds to the warnings."""
    names = [name.strip().lower().removesuffix("s") for name in re.findall(r'"([^"]*)"', text)[:3]]
    if not _MILLIMETRES.keys() >= set(names):
        warnings.append(f"has the units {text}, of which not all are known lengths. Those are taken to be millimetres.")
    return np.array([_MILLIMETRES.get(name, 1.0) for name in [*names, "", "", ""][:3]])


def _is_plain(fields: dict[str, str]) -> bool:
    """Return whether the data is nothing but little-endian voxels, compressed or not, as is usual."""
    big_endian = _is_true(fields, "binarydatabyteordermsb") or _is_true(fields, "elementbyteordermsb")
    return not (
        _is_text(fields)
        or fields.get("encoding", "raw").lower() not in ("raw", *_GZIP)
        or big_endian
        or fields.get("endian", "little").lower() != "little"
        or fields.keys() & {"lineskip", "byteskip", "headersize"}
    )


def _is_true(fields: dict[str, str], name: str, default: str = "false") -> bool:
    return fields.get(name, default).lower().startswith(("t", "1"))


def _is_text(fields: dict[str, str]) -> bool:
    return fields.get("encoding", "").lower() in ("txt", "text", "ascii") or not _is_true(fields, "binarydata", "true")


def _check_data(path: Path, fields: dict[str, str], header_size: int, shape: tuple[int, ...], itemsize: int) -> None:
    """ITK allocates whatever the header claims, and passes a damaged compressed stream as sound."""
    if fields.get("encoding", "").lower() in _GZIP or _is_true(fields, "compresseddata"):
        with _open_data(path, fields, header_size) as read:
            size = sum(map(len, iter(partial(read, CHUNK), b"")))
    else:
        source = parts_of(path)[-1]
        size = source.stat().st_size - (header_size if source == path else 0)
    if size < math.prod(shape) * (1 if _is_text(fields) else itemsize):
        raise too_few_voxels(path, shape)


@contextmanager
def _open_data(path: Path, fields: dict[str, str], header_size: int) -> Iterator[Callable[[int], bytes]]:
    """Yield a function that returns the data's next bytes. A compressed stream raises unless its checksum is right."""
    source = parts_of(path)[-1]
    with source.open("rb") as file:
        file.seek(header_size if source == path else 0)
        if fields.get("encoding", "").lower() in _GZIP:
            for _ in range(int(fields.get("lineskip", 0))):
                file.readline()
            yield gzip.GzipFile(fileobj=file).read
        elif _is_true(fields, "compresseddata"):
            offset = int(fields.get("headersize", 0))
            if offset > 0:
                file.seek(offset)
            yield partial(_inflate, file, zlib.decompressobj(zlib.MAX_WBITS | 32))
        else:
            yield file.read


def _inflate(file: BinaryIO, stream: Any, length: int) -> bytes:
    """Return the next bytes of a zlib or gzip stream."""
    chunks = []
    while length and not stream.eof:
        packed = stream.unconsumed_tail or file.read(CHUNK)
        chunk = stream.decompress(packed, length)
        if not (packed or chunk or stream.eof):
            raise EOFError
        chunks.append(chunk)
        length -= len(chunk)
    return b"".join(chunks)
