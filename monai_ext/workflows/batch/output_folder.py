"""The folder that a job writes to: checked before the work, and cleared of what a killed job left unfinished."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from monai_ext.data.io.nifti import description_of
from monai_ext.utils.files import MARK, PARTIAL, leftovers

# A table has no place for a mark, so the first columns of `evaluate` and of `score` stand for one.
_OWN_COLUMNS = (b"scan,modality,psnr,", b"sample,modality,nearest_real,")


def is_own(file: Path) -> bool:
    """Whether a scan, a picture, a table or a JSON file has the mark that this package writes."""
    with suppress(OSError, ValueError, TypeError):
        if file.suffix == ".png":
            with Image.open(file) as picture:
                return picture.info.get("Software") == MARK
        if file.suffix == ".csv":
            return file.read_bytes().startswith(_OWN_COLUMNS)
        if file.suffix == ".json":
            return "monai_ext" in json.loads(file.read_bytes())
        return description_of(file).startswith(MARK)
    return False


def refuse_others(files: Iterable[Path]) -> None:
    """Refuse to replace a file that this package didn't write."""
    others = [file for file in files if file.is_file() and not is_own(file)]
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        raise ValueError(
            f"The output would overwrite {others[0]}{more}, which this release of monai-ext didn't write. Choose "
            "another output folder."
        )


def prepare_output(output_dir: str | os.PathLike, files: Iterable[Path] = ()) -> None:
    """Make a folder, refuse it unless these `files` can be written in it, and delete the unfinished files there."""
    root = Path(output_dir).expanduser().absolute()
    folders = {root}
    for file in map(Path.absolute, files):
        if file.is_dir():
            raise IsADirectoryError(f"The output {file} is a folder. Move it, or choose another output folder.")
        folders.add(next((parent for parent in file.parents if os.path.lexists(parent) or parent == root), root))
    for folder in sorted(folders):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Only trying tells: permissions don't show a read-only mount, a quota or a full disk.
            with tempfile.TemporaryFile(prefix=PARTIAL, dir=folder) as probe:
                probe.write(b"0")
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise type(error)(f"Nothing can be written to {folder}: {reason}. Choose another output folder.") from None
        for leftover in leftovers(folder):
            if leftover.is_dir():
                shutil.rmtree(leftover, ignore_errors=True)
            else:
                leftover.unlink(missing_ok=True)


def write_again_if_cleared(write: Callable[[], None]) -> None:
    """Call `write`, and again if another job that starts in the same folder deletes its unfinished files."""
    for _ in range(3):
        with suppress(FileNotFoundError):
            return write()
    return write()
