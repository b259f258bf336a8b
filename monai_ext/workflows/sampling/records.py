"""What a sample's record may say. It is shared with the sample, so it holds digests of what belongs to a patient."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.data.io.files import Content
from monai_ext.workflows.sampling.request import SampleRequest

FORMAT_VERSION = 2

#: The values of a record's `origin`, each with the words for it in the scan's header.
ORIGINS = {
    "synthetic": "synthetic",
    "real_label_map": "follows a real label map: a patient's data",
    "real_scan": "began from a real scan: a patient's data",
}


def origin_of(request: SampleRequest) -> str:
    """How much of a patient the scans of a request start from."""
    if request.init_paths or request.given_paths:
        return "real_scan"
    return "real_label_map" if request.has_masks else "synthetic"


def input_names(request: SampleRequest) -> dict[str, Any]:
    """The name of each input without its folder, or a list of names for several contrasts."""
    names: dict[str, Any] = {}
    for key, labels in (("mask", request.mask), ("inpaint", request.inpaint)):
        names[key] = (
            Path(labels).name if isinstance(labels, str | os.PathLike) else None if labels is None else "tensor"
        )
    names["given"] = [path.name for path in request.given_paths] or None
    init = [path.name for path in request.init_paths]
    names["init"] = init[0] if len(init) == 1 else init or None
    return names


def input_files(request: SampleRequest) -> dict[str, list[Path]]:
    """The files of each input."""
    files = {"given": request.given_paths, "init": request.init_paths}
    for key, labels in (("mask", request.mask), ("inpaint", request.inpaint)):
        if isinstance(labels, str | os.PathLike):
            files[key] = [Path(labels).expanduser().absolute()]
    if request.fill_body and request.mask_scan:
        files["image"] = list(request.mask_scan.paths)
    return files


def file_digests(request: SampleRequest) -> dict[str, str]:
    """The digest of each input's files."""
    return {key: Content.of(paths).sha256 for key, paths in input_files(request).items() if paths}


def without_embeddings(conditions: Mapping[str, Any]) -> dict[str, Any]:
    """The conditions, with a digest in the place of each embedding."""
    return {
        name: {"sha256": hashlib.sha256(json.dumps(value).encode()).hexdigest()} if isinstance(value, list) else value
        for name, value in conditions.items()
    }


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A record of any version, with the `origin` and the `conditions` of today's. Version 1 held the embeddings."""
    record = {"sampler": "euler", **record}
    if record.get("format_version") != 1:
        return record
    is_scan = record.get("init") or record.get("given")
    origin = "real_scan" if is_scan else "real_label_map" if record.get("controlnet_id") else "synthetic"
    return {**record, "origin": origin, "conditions": without_embeddings(record.get("conditions", {}))}
