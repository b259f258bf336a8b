"""NVIDIA's published models: where their files are, what goes with them, and how they are downloaded."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_ext.networks.weights.folder import WEIGHTS_FILE

logger = logging.getLogger(__name__)

_REVISIONS: dict[str, str] = {}
_CT = "nvidia/NV-Generate-CT"
_MR = "nvidia/NV-Generate-MR"
_BRAIN = "nvidia/NV-Generate-MR-Brain"


@dataclass(frozen=True)
class HubFile:
    """A weights file in a repository of the Hugging Face Hub."""

    repository: str
    file: str


@dataclass(frozen=True)
class Grids:
    """
    The sizes and spacings that a published denoiser is meant for.

    Attributes:
        sizes: the sizes in voxels.
        finest: the least spacing along any axis, in mm.
        coarsest: the greatest spacing along each axis, in mm.
        text: the same in words.
    """

    sizes: Sequence[tuple[int, ...]]
    finest: float
    coarsest: tuple[float, float, float]
    text: str

    def contain(self, size: Sequence[int], spacing: Sequence[float]) -> bool:
        steps = zip(spacing, self.coarsest, strict=True)
        return tuple(size) in self.sizes and all(self.finest <= step <= coarsest for step, coarsest in steps)


_CT_GRIDS = Grids(
    [(width, width, slices) for width in (256, 384, 512) for slices in range(128, 769, 128)],
    finest=0.5,
    coarsest=(3, 3, 5),
    text="128 to 768 square slices, in steps of 128, of 256, 384 or 512 voxels; 0.5 to 3 mm within a slice, and 0.5 "
    "to 5 mm between slices",
)
_MR_GRIDS = Grids(
    [*((width, width, 128) for width in (128, 256, 384, 512)), (128, 256, 256), (256, 128, 256), (256, 256, 256)],
    finest=0.4,
    coarsest=(5, 5, 5),
    text="128 square slices of 128, 256, 384 or 512 voxels, or 256 slices of 128×256, 256×128 or 256×256; 0.4 to 5 mm",
)
_BRAIN_GRIDS = Grids(
    list(itertools.product((128, 256, 384, 512), (128, 256, 384, 512), (128, 256))),
    finest=0.4,
    coarsest=(5, 5, 5),
    text="multiples of 128 up to 512×512×256 voxels; 0.4 to 5 mm",
)


@dataclass(frozen=True)
class PublishedDenoiser(HubFile):
    """
    A denoiser's file, and what goes with it.

    Attributes:
        autoencoder: the name of the autoencoder whose latents it models.
        scheduler: `"rflow"` or `"ddpm"`.
        guidance_scale: the strength of classifier-free guidance that NVIDIA samples it with.
        grids: the sizes and spacings that it is meant for.
        defaults: the size and conditions that NVIDIA samples it with.
    """

    autoencoder: str
    scheduler: str
    guidance_scale: float
    grids: Grids
    defaults: Mapping[str, Any]


AUTOENCODERS = {
    "maisi-v1": HubFile(_CT, "models/autoencoder_v1.pt"),
    "maisi-mask": HubFile(_CT, "models/mask_generation_autoencoder.pt"),
    "maisi-v2": HubFile(_MR, "models/autoencoder_v2.pt"),
}
DENOISERS = {
    "rflow-ct": PublishedDenoiser(
        _CT,
        "models/diff_unet_3d_rflow-ct.pt",
        autoencoder="maisi-v1",
        scheduler="rflow",
        guidance_scale=0.0,
        grids=_CT_GRIDS,
        defaults={"modality": "ct", "size": [256, 256, 128], "spacing": [1.7, 1.7, 2.0]},
    ),
    "ddpm-ct": PublishedDenoiser(
        _CT,
        "models/diff_unet_3d_ddpm-ct.pt",
        autoencoder="maisi-v1",
        scheduler="ddpm",
        guidance_scale=0.0,
        grids=_CT_GRIDS,
        defaults={
            "modality": "ct",
            "size": [256, 256, 128],
            "spacing": [1.0, 1.0, 0.75],
            "top_region_index": [0, 1, 0, 0],
            "bottom_region_index": [0, 0, 1, 0],
        },
    ),
    "rflow-mr": PublishedDenoiser(
        _MR,
        "models/diff_unet_3d_rflow-mr.pt",
        autoencoder="maisi-v2",
        scheduler="rflow",
        guidance_scale=15.0,
        grids=_MR_GRIDS,
        defaults={"modality": "mri_t1", "size": [128, 256, 256], "spacing": [1.25, 1.0, 1.0]},
    ),
    "rflow-mr-brain": PublishedDenoiser(
        _BRAIN,
        "models/diff_unet_3d_rflow-mr-brain_v1.pt",
        autoencoder="maisi-v1",
        scheduler="rflow",
        guidance_scale=2.0,
        grids=_BRAIN_GRIDS,
        defaults={"modality": "mri_t1", "size": [256, 256, 128], "spacing": [0.94, 0.94, 1.36]},
    ),
}
#: Each has the name of the denoiser that it steers.
CONTROLNETS = {name: HubFile(_CT, f"models/controlnet_3d_{name}.pt") for name in ("rflow-ct", "ddpm-ct")}


def published_name(weights: object, published: Mapping[str, HubFile]) -> str | None:
    """The key of `published` that `weights` stands for, if any. A file or saved model of that name comes first."""
    name = str(weights).lower()
    path = Path(str(weights))
    return name if name in published and not path.is_file() and not (path / WEIGHTS_FILE).exists() else None


def known_as(weights: object, published: Mapping[str, HubFile]) -> str | None:
    """As `published_name`, but a file that has a published file's name counts too."""
    by_file = {Path(model.file).name.lower(): name for name, model in published.items()}
    return published_name(weights, published) or by_file.get(Path(str(weights)).name.lower())


def revision_of(weights: object, published: Mapping[str, HubFile]) -> str | None:
    """The commit of the repository from which a published model was downloaded."""
    return _REVISIONS.get(published[name].file) if (name := published_name(weights, published)) else None


def locate(weights: str | os.PathLike, published: Mapping[str, HubFile]) -> Path:
    """The path of a folder, of a file, or of one of the `published` models, which is downloaded if need be."""
    if not isinstance(weights, str | os.PathLike) or weights == "":
        raise ValueError(f"weights must be a folder, a file or one of {', '.join(published)}, but is {weights!r}.")
    name = published_name(weights, published)
    if name:
        return _download(name, published[name])
    path = Path(weights).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{weights} is not a file, a folder or one of {', '.join(published)}.")
    return path


def _download(name: str, model: HubFile) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    page = f"https://huggingface.co/{model.repository}"
    if model.repository == _MR:
        logger.warning("%s is NVIDIA's, under a non-commercial licence: see %s", name, page)
    else:
        logger.info("%s is NVIDIA's, under the NVIDIA Open Model License: see %s", name, page)
    try:
        path = Path(hf_hub_download(model.repository, model.file))
    except Exception as error:  # the hub's errors share no base class
        raise OSError(
            f"{name} could not be downloaded ({type(error).__name__}). Fetch {model.file} from {page} another way, "
            "and give its path instead."
        ) from error
    _REVISIONS[model.file] = revision = path.parents[model.file.count("/")].name  # The hub's cache names its folder so.
    logger.info("%s is of the revision %s.", name, revision)
    return path
