"""Measuring what a diffusion model remembers of its training data."""

from __future__ import annotations

from typing import Any

import torch

from monai_ext.data.datasets.latents import datalist_fields
from monai_ext.data.record import grids_record, usual_grid
from monai_ext.diffusion.label_codes import LabelCodes
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.diffusion.prior import Prior, inside_scan
from monai_ext.workflows.training.latents import TrainingLatents


def remember_scans(model: DiffusionModel, latents: TrainingLatents) -> None:
    """Give the model its record, and a usual scan as its `example`."""
    padding = torch.cat([item["image"][:, ~_is_inside(item, latents)] for item in latents.examples()], dim=1)
    is_padded = any(length % latents.record["pad_to"] for grid in latents.grids for length in grid["size"])
    model.data = {
        **grids_record(latents.grids),
        "grid": latents.record["grid"],
        "pad_to": latents.record["pad_to"],
        "downsampling": latents.downsampling,
        # The latent of padding, if the scans have any.
        "padding": padding.mean(dim=1).nan_to_num().tolist() if is_padded else None,
    }
    usual = usual_grid(model.data["grids"])
    training = [scan for scan in latents.scans if "training" in scan.sections]
    fields = [datalist_fields(scan) for scan in training if scan.checked_modality() == usual["modality"]]
    regions = {name: [each[name] for each in fields] for name in model.vectors if name != "spacing"}
    model.example = {**usual, **{name: max(values, key=values.count) for name, values in regions.items()}}


def measure_prior(
    latents: TrainingLatents, drawn: int, scale_factor: float, codes: LabelCodes | None, load_label: Any
) -> Prior:
    """The moments of the `drawn` last channels of the scaled latents, and of the label maps' channels."""
    values = []
    for item in latents.examples(load_label if codes else None):
        parts = [item["image"][-drawn:] * scale_factor]
        if codes:
            parts.append(codes.encode(item["label"].as_subclass(torch.Tensor)[None])[0])
        voxels = torch.cat(parts)[:, _is_inside(item, latents)]
        values.append(torch.stack([voxels.mean(dim=1), voxels.square().mean(dim=1)]))
    mean, square = torch.stack(values).mean(dim=0)
    variance = square - mean.square()
    variance[drawn:] = variance[drawn:].mean()  # A few examples may lack some labels.
    return Prior(mean.tolist(), variance.clamp(min=1e-3).tolist())


def _is_inside(item: dict[str, Any], latents: TrainingLatents) -> torch.Tensor:
    return inside_scan(item["extent"][None] / latents.downsampling, item["image"].shape[1:])[0, 0] > 0
