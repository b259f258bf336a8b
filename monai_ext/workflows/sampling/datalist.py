"""The datalist of a synthetic set. A rerun adds to it, and keeps what the user has changed there."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_ext import __version__
from monai_ext.utils.files import write_atomically
from monai_ext.workflows.sampling.files import mask_path

logger = logging.getLogger(__name__)

DATALIST = "datalist.json"
# The key of the scans that were ever listed, so that one which the user has taken off stays off.
_LISTED = "monai_ext_listed"


def read_datalist(folder: Path) -> dict[str, Any]:
    """The folder's datalist, or a new one. It raises if there is one that `sample` didn't write."""
    path = folder / DATALIST
    if not path.exists():
        return {"description": "Synthetic scans", "monai_ext": __version__, "training": []}
    with suppress(ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and "monai_ext" in document:
            return document
    raise FileExistsError(f"{path} would be overwritten. Move it, or choose another output folder.")


def update_datalist(folder: Path, pairs: Iterable[tuple[Path, Mapping[str, Any]]]) -> None:
    """List each of the folder's scans that never was, in its section, and drop those that were deleted."""
    document = read_datalist(folder)
    records = {path.relative_to(folder).as_posix(): (path, record) for path, record in pairs}
    sections = {name: each for name, each in document.items() if isinstance(each, list)}
    before = document.get(_LISTED, {}).get("scans", ())  # In a dict, because a list there would be a section.
    listed = {*before, *(_image(entry) for entries in sections.values() for entry in entries)}
    deleted = set(before) - records.keys()
    for name, entries in sections.items():
        document[name] = [entry for entry in entries if _image(entry) not in deleted]
    for image, (path, record) in records.items():
        if image not in listed:
            # An embedding's digest is of no use as a condition.
            values = {name: value for name, value in record["conditions"].items() if not isinstance(value, dict | None)}
            label = mask_path(path).relative_to(folder).as_posix()
            entry = {**values, "image": image, "label": label, "modality": record["modality"]}
            document.setdefault(record.get("section", "training"), []).append(entry)
    document[_LISTED] = {"scans": list(records)}
    write_atomically(folder / DATALIST, (json.dumps(document, indent=2) + "\n").encode())
    logger.info("%s lists the pairs of a scan and its mask, %d in all.", folder / DATALIST, len(records))


def _image(entry: Any) -> str:
    return str(entry.get("image") if isinstance(entry, dict) else entry)
