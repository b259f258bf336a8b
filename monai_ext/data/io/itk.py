"""MetaImage and NRRD files, through SimpleITK."""

from __future__ import annotations

import gzip
import math
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from monai.utils import optional_import

from monai_ext.data.errors import MissingLibraryError, ScanError, too_few_voxels
from monai_ext.data.io.files import parts_of, split_suffix
from monai_ext.data.io.volume import LPS_TO_RAS, Volume, slabs_of

__all__ = ["open_itk", "read_with_itk", "require_simpleitk"]

_NRRD_SUFFIXES = (".nrrd", ".nhdr")
_ORIENTATION_KEYS = {"transformmatrix", "orientation", "rotation", "spacedirections"}
_MILLIMETRES = {
    **dict.fromkeys(["", "???", "mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["m", "meter", "metre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}
_CHUNK = 1 << 20


def open_itk(path: Path) -> Volume:
    """Read the header of a MetaImage or NRRD file."""
    image_io = "NrrdImageIO" if split_suffix(path.name)[1] in _NRRD_SUFFIXES else "MetaImageIO"
    with _reader(path, image_io) as reader:
        reader.ReadImageInformation()
    if (count := reader.GetNumberOfComponents()) > 1:
        raise ScanError(
            f"{path} is a vector or RGB image with {count} values per voxel, but one is needed. Save the one you mean."
        )
    shape = (*reader.GetSize(), 1)[: max(reader.GetDimension(), 3)]
    if shape[3:] == (1,):
        shape = shape[:3]
    sitk = require_simpleitk(path)
    itemsize = sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).itemsize
    fields, header_size = _read_fields(path)

    def slabs() -> Iterator[np.ndarray]:
        with read_with_itk(path, image_io) as array:
            yield from (slab.copy("K") for slab in slabs_of(array.T.reshape(shape)))

    affine, warnings = _affine(reader), []
    if not _ORIENTATION_KEYS & fields.keys():
        warnings.append("has no orientation. It is taken to be LPS, so left and right may be swapped.")
    # ITK ignores units. "space units" are those of the coordinates, and the older "units" those of each axis' spacing.
    affine[:3] *= _unit_lengths(fields.get("spaceunits") or fields.get("units", ""), warnings)[:, None]
    check = partial(_check_data, path, fields, header_size, shape, itemsize)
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
    """The header's fields, with their names in lower case and without spaces, and the header's size in bytes."""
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
    """The lengths in mm of three units such as ``"um" "um" "um"``. An unknown unit adds to the warnings."""
    names = [name.strip().lower().removesuffix("s") for name in re.findall(r'"([^"]*)"', text)[:3]]
    if not _MILLIMETRES.keys() >= set(names):
        warnings.append(f"has the units {text}, of which not all are known lengths. Those are taken to be millimetres.")
    return np.array([_MILLIMETRES.get(name, 1.0) for name in [*names, "", "", ""][:3]])


def _check_data(path: Path, fields: dict[str, str], header_size: int, shape: tuple[int, ...], itemsize: int) -> None:
    """ITK allocates whatever the header claims, and passes a damaged compressed stream as sound."""
    source, encoding = parts_of(path)[-1], fields.get("encoding", "raw").lower()
    with source.open("rb") as file:
        file.seek(header_size if source == path else 0)
        if encoding in ("gz", "gzip"):
            for _ in range(int(fields.get("lineskip", 0))):
                file.readline()
            with gzip.open(file) as stream:
                size = sum(map(len, iter(partial(stream.read, _CHUNK), b"")))
        elif fields.get("compresseddata", "").lower().startswith(("t", "1")):
            if (offset := int(fields.get("headersize", 0))) > 0:
                file.seek(offset)
            size = _inflated_size(file)
        else:
            size = source.stat().st_size - file.tell()
    is_text = encoding in ("txt", "text", "ascii") or fields.get("binarydata", "").lower().startswith(("f", "0"))
    if size < math.prod(shape) * (1 if is_text else itemsize):
        raise too_few_voxels(path, shape)


def _inflated_size(file: BinaryIO) -> int:
    """The length of the data in a zlib or gzip stream. Raises unless the stream ends with the right checksum."""
    stream, size = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(_CHUNK)
        length = len(stream.decompress(data, _CHUNK))
        if not (data or length or stream.eof):
            raise EOFError
        size += length
    return size
