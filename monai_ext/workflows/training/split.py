"""Holding labelled scans out of a run, so that `score` can test on scans that the generator has never seen."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from monai_ext import __version__
from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.scan import Scan
from monai_ext.training.checkpoints import checkpoint_path
from monai_ext.utils.files import write_atomically
from monai_ext.workflows.batch.output_folder import refuse_others

logger = logging.getLogger(__name__)

_LEAST_SCANS = 25
_HELD_OUT_EVERY = 5


def split_folders(scans: Sequence[Scan], run: Path) -> Path | None:
    """Write the run's own datalist if labelled scans come from folders, and none is held out. Returns its path."""
    path = run / "split.json"
    labelled = [scan for scan in scans if label_map_path(scan)]
    if any(scan.datalist for scan in scans) or any("training" not in scan.sections for scan in labelled):
        return None
    if not path.exists() and (len(labelled) < _LEAST_SCANS or checkpoint_path(run, "diffusion").exists()):
        return None

    refuse_others([path])
    held_out = {scan.path for scan in labelled if _is_held_out(scan)}
    sections: dict[str, list[dict[str, object]]] = {}
    for scan in scans:
        entry: dict[str, object] = {"image": list(map(str, scan.paths)), "modality": scan.modality}
        if label := label_map_path(scan):
            entry["label"] = str(label)
        for section in ["validation"] if scan.path in held_out else scan.sections:
            sections.setdefault(section, []).append(entry)
    write_atomically(path, json.dumps({"monai_ext": __version__, **sections}, indent=2).encode())
    logger.info(
        "Holding %d of %d labelled scans out, to judge the samples by: see %s. To choose, give a datalist.",
        len(held_out),
        len(labelled),
        path,
    )
    return path


def _is_held_out(scan: Scan) -> bool:
    """It follows from the scan's name alone, so that no scan changes sides when others are added or all are moved."""
    return int(hashlib.sha256(os.fsencode(scan.name(scan.dataset_dir))).hexdigest(), 16) % _HELD_OUT_EVERY == 0
