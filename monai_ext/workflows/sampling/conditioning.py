"""What the denoiser is told about a scan: its modality, its body regions and the values of the user's conditions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_ext.data.modality import parse_modalities
from monai_ext.diffusion.conditions import read_values
from monai_ext.workflows.sampling.models import Models
from monai_ext.workflows.sampling.request import REGIONS, SampleRequest


@dataclass(frozen=True)
class Conditioning:
    """
    The conditions of a request, checked against its models. No scan or mask is read for them.

    Attributes:
        given: the modality of each contrast that the model is given. Most models have none.
        drawn: the modality of each contrast that it draws. Most models have one.
        regions: the body regions that were asked for.
        values: the value of each condition that the model declares, or None where it is unknown.
    """

    given: list[str]
    drawn: list[str]
    regions: dict[str, list[float]]
    values: dict[str, Any]

    @classmethod
    def of(cls, request: SampleRequest, models: Models) -> Conditioning:
        """Refuse what the models weren't trained to take."""
        model = models.diffusion
        if request.given_paths and not model.given_contrasts:
            raise ValueError(
                "given is set, but this model was trained without given_contrasts. To vary a real scan, use --init."
            )
        if model.label_codes and request.init_paths and not request.has_masks:
            raise ValueError("This model draws scans together with their label maps, so give that of --init as --mask.")
        if model.label_codes and (request.fill_body or request.lesion_labels or request.keep_background):
            raise ValueError(
                "fill_body, lesion_labels and keep_background are for a ControlNet, and this model needs none. It "
                "erases nothing. Leave them unset."
            )
        regions = {name: getattr(request, name) for name in REGIONS if getattr(request, name) is not None}
        for name in regions:
            if name not in model.vectors:
                raise ValueError(f"{name} is given, but this model was trained without body regions. Leave it unset.")
        modalities = _modalities(request, models)
        conditioning = cls(
            given=modalities[: model.given_contrasts],
            drawn=modalities[model.given_contrasts :],
            regions={name: np.asarray(value).tolist() for name, value in regions.items()},
            values=read_values(model.declared_conditions, request.conditions),
        )
        model.conditions([conditioning.item(models.defaults)])  # It refuses a malformed region, and an unknown class.
        return conditioning

    def item(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The item for `DiffusionModel.conditions`. The spacing, and regions that weren't asked for, are `defaults`."""
        return {**defaults, "modality": ", ".join(self.given + self.drawn), **self.regions, **self.values}


def _modalities(request: SampleRequest, models: Models) -> list[str]:
    """The modalities of all contrasts, the given ones first. The request may name all, or only those to draw."""
    model = models.diffusion
    trained = parse_modalities(models.defaults["modality"])
    modalities = trained if request.modality is None else parse_modalities(request.modality)
    drawn = trained[model.given_contrasts :]
    # The Decathlon's datalists say only "MRI", which a model of named contrasts has never seen.
    if modalities == ["mri"] and model.data and "mri" not in model.modalities and drawn[-1].startswith("mri_"):
        modalities = trained
    if len(modalities) == len(drawn):
        modalities = trained[: model.given_contrasts] + modalities
    if model.example and len(modalities) != len(trained):
        raise ValueError(
            f"modality is {request.modality!r}, but the model draws {len(drawn)} at a time, such as "
            f"{', '.join(drawn)!r}. For another modality, run it again."
        )

    # A one-channel autoencoder encodes each contrast alone, and their latents follow one another.
    weights = models.sources["weights"]
    channels = models.vae.config["out_channels"]
    if channels not in (1, len(modalities)):
        raise ValueError(f"{weights} gives {channels} contrasts. Name a modality for each, with commas between.")
    latents = len(modalities) // channels
    model.check_latents(models.ids["autoencoder_id"], latents * models.vae.latent_channels, weights)
    return modalities
