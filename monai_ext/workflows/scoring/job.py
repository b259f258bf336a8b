"""Judging samples: whether they are of use, follow their masks, look real, and copy a patient."""

from __future__ import annotations

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from monai_ext import __version__
from monai_ext.runtime.devices import choose_device
from monai_ext.settings.functions import job
from monai_ext.settings.scoring import ScoreSettings
from monai_ext.utils.files import write_atomically
from monai_ext.utils.status import changing_files
from monai_ext.utils.tables import write_csv
from monai_ext.workflows.batch.output_folder import prepare_output, refuse_others
from monai_ext.workflows.batch.report import FailedInputsError, Report
from monai_ext.workflows.scoring.comparison import Comparison
from monai_ext.workflows.scoring.copies import CopySearch
from monai_ext.workflows.scoring.features import extract_features, load_extractor
from monai_ext.workflows.scoring.inputs import kind_of, labelled_modalities, list_sets
from monai_ext.workflows.scoring.pictures import save_pictures
from monai_ext.workflows.scoring.realism import Realism
from monai_ext.workflows.scoring.results import as_document, as_rows
from monai_ext.workflows.scoring.segmenter import measure_use
from monai_ext.workflows.scoring.summaries import Summariser, typical_grids
from monai_ext.workflows.scoring.verdict import left_out, verdict

logger = logging.getLogger(__name__)


@job(ScoreSettings, "samples", "real", "output_dir")
def score(settings: ScoreSettings) -> dict[str, Any]:
    """
    Tell whether samples can train a segmenter, follow their masks, look real, and copy a real scan, by modality.

    `output_dir` gets `score.json`, `score.csv` with a row for each sample, and pictures. `features` may also be a
    callable from grey images `[N, 3, 224, 224]` on the device, with values from 0 to 1, to `[N, F]`. A module is moved
    to the device and put into evaluation mode.

    Returns:
        The content of `score.json`.

    Raises:
        FailedInputsError: some files couldn't be used. The results for all others are written.
    """
    features = settings.features
    device = choose_device(settings.device)
    sample_scans, earlier, real_scans = list_sets(
        settings.samples, settings.real, settings.modality, settings.dataset_dir
    )
    folder = Path(settings.output_dir).expanduser()
    outputs = [folder / "score.json", folder / "score.csv"]
    pictures = (file for kind in ("examples", "closest", "labels") for file in folder.glob(f"*_{kind}.png"))
    refuse_others([*outputs, *pictures])
    fields_of_view, grids = typical_grids(sample_scans, real_scans)
    extractor = load_extractor(features, device)
    prepare_output(folder, outputs)

    report = Report()
    labelled = labelled_modalities(sample_scans) & labelled_modalities(real_scans)
    summarise = Summariser(
        fields_of_view, settings.slices, partial(extract_features, extractor, device=device), labelled, report
    )
    with changing_files():
        searches = {kind: CopySearch(*grid) for kind, grid in grids.items()}
        known = summarise(real_scans, "Real scans", {kind: search.add for kind, search in searches.items()})
        if not known:
            raise FailedInputsError(report)
        drawn = summarise(sample_scans, "Samples", {kind: each.check for kind, each in searches.items() if each.real})
        if not drawn:
            raise FailedInputsError(report)
        for search in searches.values():
            search.close()
        comparisons = []
        for name, own in sorted(drawn.items()):
            others = known.get(name, [])
            realism = Realism(own, others, partial(summarise.blurred, name)) if others else None
            use = measure_use(own, others, settings.segmenter_steps, device)
            comparisons.append(Comparison(name, own, others, searches[kind_of(name)], realism, use))

        document = {
            "format_version": 1,
            "monai_ext": __version__,
            "features": getattr(features, "__name__", type(features).__name__) if callable(features) else str(features),
            "features_revision": getattr(extractor, "revision", None),
            "slices": settings.slices,
            "segmenter_steps": settings.segmenter_steps,
            **as_document(comparisons, [*sample_scans, *earlier]),
            "failed": report.failed,
        }
        write_atomically(outputs[0], (json.dumps(document, indent=2) + "\n").encode())
        write_csv(outputs[1], [row for comparison in comparisons for row in as_rows(comparison)])
        for comparison in comparisons:
            save_pictures(
                comparison, fields_of_view.get(comparison.modality, grids[kind_of(comparison.modality)][0]), folder
            )
            logger.info("%s", verdict(comparison))
    for line in left_out(document, earlier):
        logger.warning("%s", line)
    logger.info("The figures, the table and the pictures are in %s.", folder)
    if report.failed:
        raise FailedInputsError(report)
    return document
