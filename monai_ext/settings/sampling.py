"""The settings of `sample` and `generate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai_ext.settings import kinds
from monai_ext.settings.declaration import REQUIRED, Settings, redeclared, setting
from monai_ext.settings.kinds import Kind
from monai_ext.settings.shared import Inputs, ListingSettings, Location, OutputSettings, RuntimeSettings

_what = partial(setting, group="what to draw (default: what the model was made for)")
_real = partial(setting, group="starting from real scans; the result gets their grid")
_masks = partial(setting, group="following label maps")
_denoising = partial(setting, group="denoising")

_REGION = Kind("0|1", read=kinds.numbers, nargs=4)
_SCANS = Kind("SCAN", read=list, nargs="+")


@dataclass(eq=False, kw_only=True)
class GenerateSettings(Settings):
    diffusion_weights: Location = setting(
        REQUIRED,
        kinds.MODEL,
        "rflow-ct, ddpm-ct, rflow-mr, rflow-mr-brain, a run's folder, a saved model, or a file in NVIDIA's layout",
        flags="--model --diffusion-weights",
    )
    weights: Location | None = setting(
        None, kinds.MODEL, "the autoencoder (default: that of the published model or the run)"
    )
    count: int = setting(1, kinds.COUNT, "how many scans to draw, for each mask")
    seed: int = setting(0, kinds.NATURAL, "each scan depends only on this, its number, and its mask's name")

    size: list[int] | None = _what(None, kinds.VOXELS, "in voxels, along RAS: one number or three")
    spacing: list[float] | None = _what(
        None, kinds.MILLIMETRES, "the voxel size; a scan that gets an input's grid is drawn at this, and resampled"
    )
    modality: str | None = _what(None, kinds.MODALITY, "the kind of scan, such as ct or mri_t1")
    top_region_index: Sequence[float] | None = _what(
        None, _REGION, "the body region at the top: a 1 for head and neck, chest, abdomen or below"
    )
    bottom_region_index: Sequence[float] | None = _what(None, _REGION, "the body region at the bottom, likewise")
    conditions: Mapping[str, Any] | None = _what(
        None,
        kinds.named_values("NAME=VALUE", "age=70"),
        "values for the model's own conditions, such as age=70 sex=F report=e.npy; the others are unknown",
        flags="--set",
    )

    given: Inputs | None = _real(None, _SCANS, "the contrasts that the model was trained to be given")
    init: Inputs | None = _real(None, _SCANS, "a scan to add noise to and denoise again; one for each contrast")
    strength: float | None = _real(
        None,
        Kind("S", read=kinds.numbers),
        "how much of init becomes noise: above 0, up to 1 (default: 0.5, or 1 with inpaint)",
    )
    inpaint: Any = _real(None, Kind("MASK"), "a label map; where it is 0, the voxels of init are kept")

    mask: Any = _masks(None, Kind("FILE"), "a label map for the scans to follow; they get its grid")
    masks: Inputs | None = _masks(
        None,
        kinds.INPUTS,
        "folders of label maps, or datalists with labels. The pairs are listed in datalist.json, and a rerun draws "
        "only what is missing",
    )
    dataset_dir: Location | None = redeclared(ListingSettings, "dataset_dir", group="following label maps")
    controlnet_weights: Location | None = _masks(
        None,
        kinds.MODEL,
        "the ControlNet: a name, a folder or a file (default: that of the published model or the run)",
        flags="--controlnet-weights --controlnet",
    )
    fill_body: bool = _masks(
        False,
        kinds.SWITCH,
        "draw the unlabelled body as label 200, as a ControlNet that was trained so does by itself. It is found in the "
        "entry's CT, or in given or init",
    )
    lesion_labels: list[int] | None = _masks(
        None, kinds.LESIONS, "the labels that guidance pushes towards, or none (default: the ControlNet's own)"
    )
    keep_background: bool = _masks(
        False, kinds.SWITCH, "keep what is drawn where the mask is 0, although that was air in training"
    )

    inference_steps: int | None = _denoising(
        None,
        kinds.COUNT,
        "how many steps to take (default: 10 with multistep, 30 with euler, and all timesteps for DDPM)",
        flags="--inference-steps --steps",
    )
    sampler: str | None = _denoising(
        None, kinds.SAMPLER, "for rectified flow: of first or of second order (default: the model's)"
    )
    guidance_scale: float | None = _denoising(
        None,
        kinds.AMOUNT,
        "the strength of classifier-free guidance; 0 turns it off (default: that of the published model, or 0)",
    )
    scheduler: Any = _denoising(
        None, Kind("rflow|ddpm"), "for a file in NVIDIA's layout (default: told from its weights)"
    )
    denoiser: Any = setting(
        None, kinds.OBJECT, "the class of a model that isn't MONAI's, or the architecture of a file in NVIDIA's layout"
    )
    noise: Any = setting(None, kinds.OBJECT, "the latent [1, C, X, Y, Z] to start from; it also sets the size")


@dataclass(eq=False, kw_only=True)
class SampleSettings(GenerateSettings, OutputSettings):
    shared = RuntimeSettings.only()
