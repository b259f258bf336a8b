"""Judging samples: whether they look real, copy a patient, and follow their masks."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monai_ext import __version__
from monai_ext.data.io.discovery import Inputs
from monai_ext.runtime.devices import choose_device
from monai_ext.utils.arguments import integer
from monai_ext.utils.files import write_atomically
from monai_ext.utils.status import changing_files
from monai_ext.utils.tables import write_csv
from monai_ext.workflows.batch.output_folder import prepare_output
from monai_ext.workflows.batch.report import FailedInputsError, Report
from monai_ext.workflows.scoring.comparison import Comparison
from monai_ext.workflows.scoring.features import DEFAULT_MODEL, FeatureExtractor, extract_features, load_extractor
from monai_ext.workflows.scoring.inputs import labelled_modalities, list_sets
from monai_ext.workflows.scoring.pictures import save_pictures
from monai_ext.workflows.scoring.results import as_document, as_rows
from monai_ext.workflows.scoring.segmenter import measure_use
from monai_ext.workflows.scoring.summaries import Summariser, common_fields_of_view
from monai_ext.workflows.scoring.verdict import verdict

__all__ = ["score"]

logger = logging.getLogger(__name__)

_MOST_SLICES = 256


def score(
    samples: Inputs,
    real: Inputs,
    output_dir: str | os.PathLike,
    *,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    features: str | os.PathLike | FeatureExtractor = DEFAULT_MODEL,
    slices: int = 8,
    segmenter_steps: int = 400,
    device: torch.device | str | None = None,
) -> dict[str, Any]:
    """
    Tell whether samples look real, copy a real scan, and follow their masks. Each modality is judged by itself.

    Args:
        samples: a folder that `sample` wrote, or any files, folders and datalists.
        real: the scans that the model was trained on, as files, folders and datalists. A datalist's held-out scans
            give the figures for real against real. Without any, two halves of the real scans do.
        output_dir: gets `score.json`, `score.csv` with a row for each sample, and pictures.
        modality: for every scan whose datalist entry or record names none.
        dataset_dir: the folder that the relative paths of the real scans' datalist start from; by default its own.
        features: an image model of the Hugging Face Hub, by its name or its folder, which needs the extra `[score]`.
            Or a callable from grey images `[N, 3, 224, 224]` on the device, with values from 0 to 1, to `[N, F]`.
            A module is moved to the device and put into evaluation mode.
        slices: how many slices to take from each scan in each of the three planes.
        segmenter_steps: how long to train each of the two segmenters, where both sets have label maps. 0 skips them.
        device: where the networks run; by default a GPU if there is one.

    Returns:
        The content of `score.json`.

    Raises:
        FailedInputsError: some files couldn't be used. The results for all others are written.
    """
    if not 2 <= integer("slices", slices, None) <= _MOST_SLICES:
        raise ValueError(f"slices is {slices}, but it must be from 2 to {_MOST_SLICES}.")
    segmenter_steps = integer("segmenter_steps", segmenter_steps, 0)
    device = choose_device(device)
    sample_scans, real_scans = list_sets(samples, real, modality, dataset_dir)
    folder = Path(output_dir).expanduser()
    outputs = [folder / "score.json", folder / "score.csv"]
    datalists = {scan.datalist for scan in (*sample_scans, *real_scans) if scan.datalist}
    for output in outputs:
        if output.exists() and any(output.samefile(datalist) for datalist in datalists):
            raise ValueError(f"The output {output} would overwrite that datalist. Choose another output folder.")
    fields_of_view = common_fields_of_view(sample_scans, real_scans)
    extractor = load_extractor(features, device)
    prepare_output(folder, outputs)

    report = Report()
    labelled = labelled_modalities(sample_scans) & labelled_modalities(real_scans)
    summarise = Summariser(
        fields_of_view, slices, partial(extract_features, extractor, device=device), labelled, report
    )
    with changing_files():
        real_summaries = summarise(real_scans, "Real scans")
        if not real_summaries:
            raise FailedInputsError(report)
        usable = {name: fields_of_view[name] for name in real_summaries}
        sample_summaries = replace(summarise, fields_of_view=usable)(sample_scans, "Samples")
        if not sample_summaries:
            raise FailedInputsError(report)
        comparisons = [
            Comparison(name, own, real_summaries[name], measure_use(own, real_summaries[name], segmenter_steps, device))
            for name, own in sorted(sample_summaries.items())
        ]

        document = {
            "format_version": 1,
            "monai_ext": __version__,
            "features": getattr(features, "__name__", type(features).__name__) if callable(features) else str(features),
            "slices": int(slices),
            "segmenter_steps": segmenter_steps,
            **as_document(comparisons),
            "failed": report.failed,
        }
        write_atomically(outputs[0], (json.dumps(document, indent=2) + "\n").encode())
        write_csv(outputs[1], [row for comparison in comparisons for row in as_rows(comparison)])
        for comparison in comparisons:
            save_pictures(comparison, fields_of_view[comparison.modality], folder)
            logger.info("%s", verdict(comparison))
    logger.info("The figures, the table and the pictures are in %s.", folder)
    if report.failed:
        raise FailedInputsError(report)
    return document
