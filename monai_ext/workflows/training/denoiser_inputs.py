"""What a denoiser that is trained takes besides the noisy latent: users' conditions, given contrasts and labels."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from monai_ext.data.datasets.latents import OWN_FIELDS, datalist_fields
from monai_ext.data.scan import Scan
from monai_ext.diffusion.conditions import Condition, fit_conditions, kinds_of, restore_conditions
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.training.checkpoints import check_identity, checkpoint_path
from monai_ext.utils.arguments import integer
from monai_ext.workflows.training.latents import TrainingLatents

logger = logging.getLogger(__name__)

_USUAL_LATENT_CHANNELS = 4


def learn_conditions(
    latents: TrainingLatents, kinds: Mapping[str, str], known: Mapping[str, Condition], saved: Mapping[str, Any]
) -> dict[str, Condition]:
    """
    Describe the conditions from the training scans.

    Args:
        latents: those scans.
        kinds: the user's declaration.
        known: the conditions of a model that is fine-tuned.
        saved: the identity in the checkpoint, if any. A run keeps the description that it began with.
    """
    reserved = sorted(OWN_FIELDS.intersection(kinds)) if isinstance(kinds, Mapping) else []
    if reserved:
        raise ValueError(
            f"conditions names {reserved[0]!r}, which every latent has of its own. If you mean a field of the "
            f"datalist, declare it as datalist_{reserved[0]}."
        )
    items = [fields_of(scan) for scan in latents.scans if "training" in scan.sections]
    conditions = fit_conditions(kinds, items, known)
    if not saved:
        return conditions
    path = checkpoint_path(latents.output_dir or "", "diffusion")
    check_identity(path, {"conditions": saved.get("conditions", {})}, {"conditions": kinds_of(conditions)})
    first = restore_conditions(saved.get("condition_statistics", {}), path)
    return {name: replace(first[name], knows_unknown=each.knows_unknown) for name, each in conditions.items()}


def drawn_channels(latents: TrainingLatents, given_contrasts: int) -> int:
    """Return the channels of the latents that the denoiser draws when so many contrasts are given."""
    channels = len(latents.first["image"])
    if not integer("given_contrasts", given_contrasts, 0):
        return channels
    contrasts = len(latents.scans[0].checked_modalities())
    if given_contrasts >= contrasts:
        raise ValueError(
            f"given_contrasts is {given_contrasts}, but each scan has only {contrasts}, so none is left to learn. List "
            "each scan as several files, the given ones first, with a modality for each."
        )
    if channels % contrasts or latents.encoded_together:
        raise ValueError(
            f"given_contrasts needs a latent for each contrast, but the autoencoder of {latents.source} encodes them "
            "together. Encode with an autoencoder that has one input channel."
        )
    if latents.encoded_together is None and channels // contrasts < _USUAL_LATENT_CHANNELS:
        logger.warning("given_contrasts is right only if each contrast was encoded alone. Set weights to check that.")
    return channels // contrasts * (contrasts - given_contrasts)


def learn_labels(latents: TrainingLatents) -> LabelCodes:
    """Return the codes for the labels of the training scans."""
    if len(latents.labels) < 2:
        raise ValueError("with_labels is set, but the label maps for training are 0 everywhere. Check their files.")
    return LabelCodes.of(latents.labels, latents.downsampling)


def check_labels_are_known(latents: TrainingLatents, codes: LabelCodes) -> None:
    """Raise unless a model that is fine-tuned or resumed has a code for every label of the training scans."""
    new = sorted(set(latents.labels) - set(codes.labels))
    if new:
        raise ValueError(f"The label maps have {new}, but the model knows only {codes.labels}. Train a new one.")


def check_fields(latents: TrainingLatents, model: DiffusionModel) -> None:
    """Raise now, rather than at the step that draws the scan, unless the model can take the fields of every scan."""
    for section in ("training", "validation"):
        dataset = latents.dataset(section)
        if dataset:
            dataset.require(*model.vectors)
    for scan in latents.scans:
        model.conditions([{**fields_of(scan), "spacing": [1, 1, 1], "modality": scan.checked_modality()}])


def fields_of(scan: Scan) -> dict[str, Any]:
    """Return what a model's conditions read of a scan."""
    return {**datalist_fields(scan), "source": scan.path, "dataset_dir": scan.dataset_dir}
