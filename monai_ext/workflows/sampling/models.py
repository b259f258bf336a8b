"""Finding and loading the networks that draw a scan: by a published name, from a training's folder, or one by one."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.record import SAME_SPACING
from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks.weights.folder import read_config
from monai_ext.networks.weights.hub import AUTOENCODERS, CONTROLNETS, DENOISERS, known_as, published_name, revision_of
from monai_ext.networks.weights.loading import Autoencoder
from monai_ext.networks.weights.runs import find_copy, find_model, run_folder
from monai_ext.networks.weights.state_dicts import digest, weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.workflows.batch.preflight import load_autoencoder
from monai_ext.workflows.sampling.request import SampleRequest

logger = logging.getLogger(__name__)

# For a saved model that doesn't say what it was trained on: a small CT of the abdomen.
_FALLBACK = {
    "size": [256, 256, 128],
    "spacing": [1.5, 1.5, 2.0],
    "modality": "ct",
    "top_region_index": [0, 0, 1, 0],
    "bottom_region_index": [0, 0, 1, 0],
}


@dataclass(frozen=True)
class Models:
    """
    The networks of a request, ready to run.

    Attributes:
        vae: the autoencoder.
        diffusion: the diffusion model.
        controlnet: the ControlNet, if there is a mask to follow.
        sources: the name or the absolute path of each, by its argument of `sample`.
        ids: the digest of each one's weights.
        revisions: the commit from which each published one was downloaded.
    """

    vae: Autoencoder
    diffusion: DiffusionModel
    controlnet: ControlNetModel | None
    sources: dict[str, str]
    ids: dict[str, str]
    revisions: dict[str, str]

    @property
    def defaults(self) -> dict[str, Any]:
        """The size, spacing, modality and body regions that are drawn unless others are asked for."""
        return {**_FALLBACK, **self.diffusion.example}

    @property
    def multiple(self) -> int:
        """What the size of an image is padded to a multiple of."""
        return math.lcm(
            self.vae.downsampling, self.diffusion.data.get("pad_to", self.vae.downsampling * self.diffusion.multiple)
        )

    def latent_size(self, size: Sequence[int]) -> list[int]:
        return [length // self.vae.downsampling for length in size]

    def spacing_for(self, request: SampleRequest, own: Sequence[float] | None) -> list[float] | None:
        """The spacing at which to draw a scan that gets an input's grid. None stands for its `own`."""
        steering = self.controlnet.data if self.controlnet else {}
        recorded = steering.get("spacing") or self.diffusion.data.get("spacing")
        is_own = recorded and own and np.allclose(own, recorded, rtol=SAME_SPACING)
        return request.spacing or (None if is_own else recorded)

    @property
    def takes_conditions(self) -> bool:
        """Whether guidance has a modality or a user's condition to push towards."""
        return bool(self.diffusion.denoiser.num_class_embeds or self.diffusion.declared_conditions)

    @property
    def has_nvidias_labels(self) -> bool:
        """Whether masks number the organs as NVIDIA does: for a published model, or a ControlNet not trained here."""
        return self.controlnet is not None and bool(self.diffusion.published or not self.controlnet.denoiser_id)


def load_models(request: SampleRequest, runtime: Runtime, named: bool = False) -> Models:
    """
    Load the networks. One that is missing, or is the wrong partner by its name, is refused before any download.

    `named` says that each of the request's masks is listed with its modality.
    """
    run = run_folder(request.diffusion_weights)
    weights = request.weights if run else _named_autoencoder(request)
    draws_labels = read_config(find_model(request.diffusion_weights, "diffusion")).get("label_codes")
    needs_controlnet = request.has_masks and (request.controlnet_weights or not draws_labels)
    controlnet_weights = _controlnet_weights(request, run) if needs_controlnet else None
    partner = read_config(controlnet_weights).get("denoiser_id") if controlnet_weights else None
    diffusion_weights = find_model(request.diffusion_weights, "diffusion", partner)

    diffusion = DiffusionModel.from_pretrained(
        diffusion_weights, denoiser=request.denoiser, scheduler=request.scheduler, device=runtime.device
    ).eval()
    is_bare = not (diffusion.example or diffusion.autoencoder_id or Path(diffusion_weights).expanduser().is_dir())
    if is_bare and not diffusion.modalities and request.modality is None and not named:
        raise ValueError(
            f"{diffusion_weights} doesn't say what it was trained on. Give --modality, such as ct or mri_t1."
        )
    if run and not weights and not find_copy(run, "autoencoder", diffusion.autoencoder_id):
        raise ValueError(
            f"{run} doesn't hold the autoencoder that its diffusion model was trained with. Give it as --weights, such "
            "as --weights maisi-v1."
        )
    weights = find_model(weights or run, "autoencoder", diffusion.autoencoder_id)
    vae = load_autoencoder(runtime, weights)
    sources = {
        "diffusion_weights": diffusion.published or _absolute(diffusion_weights),
        "weights": published_name(weights, AUTOENCODERS) or _absolute(weights),
    }
    ids = {"denoiser_id": diffusion.denoiser_id(), "autoencoder_id": weights_id(vae)}

    controlnet = None
    if controlnet_weights is not None:
        controlnet = ControlNetModel.from_pretrained(controlnet_weights, diffusion).eval()
        controlnet.check_partner(diffusion, vae.downsampling)
        if controlnet.denoiser_id != ids["denoiser_id"]:
            kept = find_copy(Path(diffusion_weights).parent, "diffusion", controlnet.denoiser_id)
            if kept:
                logger.warning("The ControlNet's own denoiser is kept in %s. Name it as --model.", kept)
        sources["controlnet_weights"] = controlnet.published or _absolute(controlnet_weights)
        ids["controlnet_id"] = digest(controlnet.network.state_dict())
    revisions = {
        "weights": revision_of(weights, AUTOENCODERS),
        "diffusion_weights": revision_of(diffusion_weights, DENOISERS),
        "controlnet_weights": revision_of(controlnet_weights, CONTROLNETS),
    }
    return Models(vae, diffusion, controlnet, sources, ids, {key: each for key, each in revisions.items() if each})


def _named_autoencoder(request: SampleRequest) -> str | os.PathLike:
    """`weights`, or the autoencoder of the published model."""
    name = known_as(request.diffusion_weights, DENOISERS)
    own = DENOISERS[name].autoencoder if name else None
    if own and published_name(request.weights, AUTOENCODERS) not in (None, own):
        raise ValueError(f"{name} models the latents of {own}, not of {request.weights}. Leave --weights unset.")
    weights = request.weights or own
    if not weights:
        raise ValueError(
            f"{request.diffusion_weights} is neither a training's folder nor one of {', '.join(DENOISERS)}, so its "
            f"autoencoder is needed: give it as --weights.{_suggest(request.diffusion_weights, 'autoencoder')}"
        )
    return weights


def _controlnet_weights(request: SampleRequest, run: Path | None) -> str | os.PathLike:
    """`controlnet_weights`, or the ControlNet of the training's folder or of the published model."""
    if run and (run / "controlnet").is_dir():
        return find_model(request.controlnet_weights or run, "controlnet")
    weights = request.controlnet_weights or published_name(known_as(request.diffusion_weights, DENOISERS), CONTROLNETS)
    if not weights:
        raise ValueError(
            f"A mask needs a ControlNet, and only {' and '.join(CONTROLNETS)} bring their own. Train one for "
            f"{request.diffusion_weights} with `monai-ext train controlnet`, or give it as --controlnet-weights."
            f"{_suggest(request.diffusion_weights, 'controlnet')}"
        )
    return find_model(weights, "controlnet")


def _suggest(diffusion_weights: str | os.PathLike, name: str) -> str:
    """The trainings leave their models side by side."""
    neighbour = Path(diffusion_weights).expanduser().parent / name
    return f" Is it {neighbour}?" if neighbour.is_dir() else ""


def _absolute(weights: str | os.PathLike) -> str:
    return str(Path(weights).expanduser().absolute())
