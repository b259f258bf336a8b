"""Writing a model in the layout that NVIDIA's scripts load."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from monai_ext.diffusion.controlnet import ControlNetModel
from monai_ext.diffusion.definitions import Definition, takes_flash_attention
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.weights.folder import DATA_KEY, read_model, with_config
from monai_ext.networks.weights.hub import AUTOENCODERS, DENOISERS, locate
from monai_ext.networks.weights.pretrained import SavedAutoencoder
from monai_ext.networks.weights.state_dicts import PLAIN, plain_key, unwrap
from monai_ext.settings.functions import job
from monai_ext.settings.tools import ModelExportSettings
from monai_ext.utils.files import atomic_path

logger = logging.getLogger(__name__)

Exported = tuple[Any, dict[str, Any]]  # what goes into the weights file, and what goes into the JSON file

_MONAI_AUTOENCODER = "monai.apps.generation.maisi.networks.autoencoderkl_maisi.AutoencoderKlMaisi"
# With these, MONAI's class computes what ours does, on a CPU as on a GPU. Its own defaults split the volume.
_WHOLE_VOLUME = {"num_splits": 1, "dim_split": 1, "norm_float16": False}


@job(ModelExportSettings, "model", "output")
def export_model(settings: ModelExportSettings) -> Path:
    """
    Write an autoencoder, a diffusion model or a ControlNet as NVIDIA's scripts load it. Returns the weights file.

    Beside it goes a JSON file of the same name with the network's definition, under the keys of NVIDIA's
    `config_network_*.json`.
    """
    output = Path(settings.output).expanduser()
    if output.suffix.lower() not in (".pt", ".pth") or output.is_dir():
        raise ValueError(f"The output is {output}, but it must be a file whose name ends in .pt.")
    path = locate(settings.model, {**AUTOENCODERS, **DENOISERS})
    if output.exists() and output.samefile(path):
        raise ValueError(f"The output {output} is the model itself. Choose another name.")

    content, definitions = _choose_exporter(path)(path)
    beside = output.with_suffix(".json")
    if output.exists() and not (beside.exists() and _carries_config(output)):
        raise ValueError(
            f"The output {output} exists and is no earlier export, so it may be the only copy of a model. Choose "
            "another name."
        )
    if beside.exists() and not _defines_the_same_kind(beside, definitions):
        raise ValueError(f"The definition would overwrite {beside}, which holds something else. Choose another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(beside) as json_file, atomic_path(output) as weights_file, weights_file.open("wb") as stream:
        json_file.write_text(json.dumps(definitions, indent=2) + "\n", encoding="utf-8")
        torch.save(content, stream)
    logger.info("Wrote %s, and its definition to %s.", output, beside)
    return output


def _choose_exporter(path: Path) -> Any:
    modules = {plain_key(key).partition(".")[0] for key in unwrap(read_model(path)[0], path)}
    if "controlnet_cond_embedding" in modules:
        return _controlnet
    return _autoencoder if "encoder" in modules else _denoiser


def _autoencoder(path: Path) -> Exported:
    if SavedAutoencoder.read(path).class_name == PLAIN:
        raise ValueError(
            f"{path} is a plain AutoencoderKL, but NVIDIA's scripts are for AutoencoderKlMaisi. It needs no export for "
            "MONAI's AutoencoderKL: load the saved model.safetensors into that class with load_state_dict."
        )
    vae = AutoencoderKlMaisi.from_pretrained(path)
    config = vae.config
    record = {DATA_KEY: vae.data} if vae.data else {}
    # Bare, because some of NVIDIA's scripts look for no wrapper.
    return with_config(vae.state_dict(), config | record), {
        "spatial_dims": config["spatial_dims"],
        "image_channels": config["in_channels"],
        "latent_channels": config["latent_channels"],
        "autoencoder_def": {"_target_": _MONAI_AUTOENCODER, **config, **_WHOLE_VOLUME},
    }


def _denoiser(path: Path) -> Exported:
    model = DiffusionModel.from_pretrained(path)
    if model.declared_conditions or model.given_contrasts:
        needs = f"the conditions {', '.join(model.declared_conditions)}" if model.declared_conditions else "given scans"
        raise ValueError(
            f"{path} takes {needs}, which NVIDIA's scripts can't supply, so they would run it wrongly. Draw its scans "
            "with `monai-ext sample`, or train a model without `conditions` and `given_contrasts`."
        )
    if model.label_codes or model.prior:
        raise ValueError(
            f"{path} was trained with --small or --with-labels, and takes inputs that NVIDIA's scripts can't supply. "
            "Draw its scans with `monai-ext sample`, or train a model without those two."
        )
    levels = len(model.denoiser.block_out_channels)
    if levels != 4:
        logger.warning(
            "This denoiser has %d levels. NVIDIA's scripts derive a latent's size from that number, and are right only "
            "for 4: with this model they would draw scans of another size than they are asked for.",
            levels,
        )
    timesteps = model.scheduler.num_train_timesteps
    scheduler = {**model.definitions["scheduler"], "num_train_timesteps": timesteps}
    if hasattr(model.scheduler, "clip_sample"):  # MONAI's schedulers clip unless they are told not to.
        scheduler["clip_sample"] = model.scheduler.clip_sample
    content = {
        "num_train_timesteps": timesteps,
        "scale_factor": model.scale_factor,  # as a tensor, because their scripts move it to the device
        "unet_state_dict": with_config(model.denoiser.state_dict(), model.config),
    }
    return content, {
        "include_body_region": "top_region_index" in model.vectors,
        "diffusion_unet_def": _with_flash_attention(model.definitions["denoiser"]),
        "noise_scheduler": scheduler,
    }


def _controlnet(path: Path) -> Exported:
    controlnet = ControlNetModel.from_pretrained(path)
    content = {"controlnet_state_dict": with_config(controlnet.network.state_dict(), controlnet.config)}
    return content, {"controlnet_def": _with_flash_attention(controlnet.definition)}


def _with_flash_attention(definition: Definition) -> Definition:
    """Large scans need it, but MONAI refuses it without a GPU. So it is an expression for MONAI's config parser."""
    flash = {"use_flash_attention": "$torch.cuda.is_available()"} if takes_flash_attention(definition) else {}
    return {**definition, **flash}


def _carries_config(path: Path) -> bool:
    """Return whether a weights file describes itself as an export does. A program that trains it on drops that."""
    try:
        return read_model(path)[1] is not None
    except ValueError:
        return False


def _defines_the_same_kind(path: Path, definitions: Mapping[str, Any]) -> bool:
    try:
        return set(json.loads(path.read_bytes())) == definitions.keys()
    except (ValueError, TypeError):
        return False
