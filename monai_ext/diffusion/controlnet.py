"""A ControlNet that makes a diffusion model follow a label map."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from typing import Any

import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.networks.utils import copy_model_state
from torch import nn

from monai_ext.diffusion.anatomy import PUBLISHED_LESIONS
from monai_ext.diffusion.definitions import (
    MAISI_DENOISER,
    Definition,
    build_network,
    check_definition,
    class_of,
    defaults_of,
    define,
    read_switches,
    without_unused_projections,
)
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.execution import modes
from monai_ext.networks.acceleration import embed_in_slabs
from monai_ext.networks.weights.folder import DATA_KEY, read_model, write_model
from monai_ext.networks.weights.hub import CONTROLNETS, known_as, locate, published_name
from monai_ext.networks.weights.runs import find_model
from monai_ext.networks.weights.state_dicts import StateDict, load_strictly, plain_key, unwrap

logger = logging.getLogger(__name__)

Residuals = tuple[list[torch.Tensor], torch.Tensor]  # for the denoiser's way down, and for its middle block

BITS = 8
# The channels of the layers that bring a label map down to the latent's size. Each after the first halves it.
_EMBEDDING_CHANNELS = (8, 32, 64)
_PUBLISHED_LABELS = (*range(133), 200)  # NVIDIA's 132 structures, and the rest of the body


def fits_in_bytes(mask: torch.Tensor) -> bool:
    """Whether every voxel is a label that the bit planes can hold."""
    mask = mask.as_subclass(torch.Tensor)
    return mask.dtype == torch.uint8 or bool((mask.to(torch.uint8) == mask).all())


def check_labels(mask: torch.Tensor, source: object = "The mask") -> None:
    """Raise unless the mask `fits_in_bytes`."""
    if not fits_in_bytes(mask):
        wrong = mask.to(torch.uint8) != mask
        raise ValueError(
            f"{source} has the value {mask[wrong][0].item():g}, but labels must be whole numbers from 0 to "
            f"{2**BITS - 1}. Renumber the labels, and resample label maps only by nearest neighbour."
        )


def bit_planes(mask: torch.Tensor) -> torch.Tensor:
    """Turn label maps `[N, 1, X, Y, Z]` into their bits `[N, 8, X, Y, Z]` in uint8, least significant first."""
    mask = mask.as_subclass(torch.Tensor)
    check_labels(mask)
    bits = torch.arange(BITS, dtype=torch.uint8, device=mask.device)
    # Channels-last, as the convolutions want them.
    return (mask.to(torch.uint8)[:, 0, ..., None] >> bits).bitwise_and_(1).movedim(-1, 1)


def define_controlnet(denoiser: Definition, downsampling: int) -> Definition:
    """
    Return the definition of the `ControlNetMaisi` that suits a denoiser.

    Args:
        denoiser: the denoiser's definition.
        downsampling: how many times shorter each axis of a latent is than that of its label map.
    """
    if downsampling < 1 or downsampling & (downsampling - 1):
        raise ValueError(f"Label maps are {downsampling} times the size of their latents, but it must be a power of 2.")
    arguments = defaults_of(class_of(denoiser)) | denoiser
    arguments.setdefault("num_channels", arguments.get("channels"))  # as MONAI's other U-Net calls it
    shared = inspect.signature(ControlNetMaisi).parameters.keys() - {"use_flash_attention"}
    levels = range(downsampling.bit_length())
    return define(
        "controlnet",
        functools.partial(
            ControlNetMaisi,
            **{name: value for name, value in arguments.items() if name in shared},
            conditioning_embedding_in_channels=BITS,
            conditioning_embedding_num_channels=[_EMBEDDING_CHANNELS[min(level, 2)] for level in levels],
        ),
    )


class ControlNetModel(nn.Module):
    """
    MONAI's `ControlNetMaisi` with what it was trained for. Pass it to a `DiffusionModel`'s methods.

    Get one from `from_pretrained`, `from_denoiser` or `monai_ext.workflows.build_controlnet`.

    Args:
        definition: the network's class as a dotted path under `_target_`, beside its arguments.
        device: where the network is built.

    Attributes:
        network: the `ControlNetMaisi`.
        autoencoder_id: the `weights_id` of the autoencoder whose latents it was trained on, if known.
        denoiser_id: the `denoiser_id` of the diffusion model that it was trained with, if known.
        labels: the labels that it was trained on, if known.
        lesion_labels: the labels that guidance pushes towards.
        data: what it remembers of its scans: their `spacing`, `fill_body`, and whether `zero_is_air`. It may be empty.
        published: its name, if it is one of NVIDIA's models.

    Example:
        A latent that follows a label map::

            import torch
            from monai_ext.diffusion import ControlNetModel, DiffusionModel

            model = DiffusionModel.from_pretrained("run/diffusion")
            controlnet = ControlNetModel.from_pretrained("run/controlnet", model)
            conditions = model.conditions([{"modality": "ct", "spacing": [1.5, 1.5, 2.0]}])
            mask = torch.zeros(1, 1, 32, 32, 32)
            mask[..., 8:24, 8:24, 8:24] = 1
            latent = model.sample([8, 8, 8], conditions, steps=10, controlnet=controlnet, mask=mask)
    """

    def __init__(self, definition: Definition, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self.definition = definition
        self.network = build_network(definition, torch.device(device))
        self.autoencoder_id: str | None = None
        self.denoiser_id: str | None = None
        self.labels: list[int] = []
        self.lesion_labels: list[int] = []
        self.data: dict[str, Any] = {}
        self.published: str | None = None
        # How many times shorter each axis of a latent must be than that of its label map.
        self.downsampling: int = 2 ** (len(self.network.controlnet_cond_embedding.blocks) // 2)

    @classmethod
    def from_denoiser(cls, model: DiffusionModel, downsampling: int) -> ControlNetModel:
        """
        Make a ControlNet with each of the denoiser's weights that fits it. Until it is trained, it has no effect.

        Args:
            model: the diffusion model that it is to steer.
            downsampling: how many times shorter each axis of a latent is than that of its label map.
        """
        controlnet = cls(define_controlnet(model.definitions["denoiser"], downsampling), model.scale_factor.device)
        copy_model_state(controlnet.network, model.denoiser.state_dict())
        controlnet.autoencoder_id = model.autoencoder_id
        controlnet.denoiser_id = model.denoiser_id()
        return controlnet

    @classmethod
    def from_pretrained(cls, weights: str | os.PathLike, model: DiffusionModel | None = None) -> ControlNetModel:
        """
        Open a published ControlNet by its name, a saved one, or a file in NVIDIA's layout.

        Args:
            weights: the name, the file, or the folder of the ControlNet or of its run.
            model: the diffusion model that it steers. That gives the device, and the architecture of a file in NVIDIA's
                layout. By default they are the CPU and NVIDIA's architecture.
        """
        denoiser = define("denoiser", MAISI_DENOISER) if model is None else model.definitions["denoiser"]
        device = "cpu" if model is None else model.scale_factor.device
        weights = find_model(weights, "controlnet")
        content, config = read_model(locate(weights, CONTROLNETS))
        state = unwrap(content, weights)
        name = known_as(weights, CONTROLNETS) if config is None else published_name(weights, CONTROLNETS)
        if config is None:
            config = {"controlnet": _describe_bare_file(state, denoiser, weights)}
            state = without_unused_projections(state, config["controlnet"], weights)
        elif "controlnet" not in config:
            raise ValueError(f"{weights} is not a ControlNet. Name a folder that train_controlnet wrote.")
        check_definition(config["controlnet"], state, weights)
        with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away.
            controlnet = cls(config["controlnet"], device)
        load_strictly(controlnet.network, state, weights)
        controlnet.autoencoder_id = config.get("autoencoder_id")
        controlnet.denoiser_id = config.get("denoiser_id")
        controlnet.data = config.get(DATA_KEY, {})
        controlnet.published = name
        controlnet.labels = list(_PUBLISHED_LABELS if controlnet.published else config.get("labels", []))
        controlnet.lesion_labels = list(PUBLISHED_LESIONS if controlnet.published else config.get("lesion_labels", []))
        return controlnet

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write a folder for `from_pretrained`."""
        write_model(folder, self.network, self.config)

    @property
    def config(self) -> dict[str, Any]:
        """All that is saved besides the weights."""
        return {
            "controlnet": self.definition,
            "autoencoder_id": self.autoencoder_id,
            "denoiser_id": self.denoiser_id,
            "labels": self.labels,
            "lesion_labels": self.lesion_labels,
            **({DATA_KEY: self.data} if self.data else {}),
        }

    def check_partner(self, model: DiffusionModel, downsampling: int) -> None:
        """Raise unless this can steer `model` with an autoencoder of this `downsampling`, and warn if it may not."""
        if model.label_codes:
            raise ValueError("This diffusion model follows label maps by itself, and takes no ControlNet.")
        if self.downsampling != downsampling:
            raise ValueError(
                f"The ControlNet is for an autoencoder that downsamples by {self.downsampling}, not by {downsampling}."
            )
        if self.autoencoder_id and model.autoencoder_id and self.autoencoder_id != model.autoencoder_id:
            raise ValueError(
                f"The ControlNet belongs to the autoencoder {self.autoencoder_id[:12]}, but the diffusion model to "
                f"{model.autoencoder_id[:12]}. Use the diffusion model that it was trained with."
            )
        for name in ("in_channels", "block_out_channels", "num_res_blocks"):
            own, other = (torch.tensor(getattr(each, name)).tolist() for each in (self.network, model.denoiser))
            # One that was trained before the denoiser got given contrasts sees only the noisy latent.
            if own != other and not (name == "in_channels" and own == model.denoiser.out_channels and not model.prior):
                raise ValueError(
                    f"The ControlNet has {name}={own}, but the denoiser has {other}. Use the diffusion model that it "
                    "was trained with."
                )
        if self.network.num_class_embeds and not model.denoiser.num_class_embeds:
            raise ValueError("The ControlNet needs a modality, but the denoiser takes none, so they aren't a pair.")
        is_other_name = self.published and model.published and self.published != model.published
        if is_other_name or (self.denoiser_id and self.denoiser_id != model.denoiser_id()):
            logger.warning("The ControlNet was trained with another denoiser, so the scans may not follow the mask.")

    def embed_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Bring label maps `[N, 1, X, Y, Z]` down to the size of their latents. One result serves all timesteps."""
        if mask.ndim != 5 or mask.shape[1] != 1 or any(length % self.downsampling for length in mask.shape[2:]):
            raise ValueError(
                f"The mask has the shape {list(mask.shape)}, but its latent needs [N, 1, X, Y, Z] with multiples of "
                f"{self.downsampling}."
            )
        embed = self.network.controlnet_cond_embedding
        weight = next(embed.parameters())

        labels = mask.as_subclass(torch.Tensor)
        check_labels(labels)
        precision = modes.precision(weight)
        return embed_in_slabs(embed, labels.to(weight.device, torch.uint8), lambda slab: bit_planes(slab).to(precision))

    def forward(
        self, x: torch.Tensor, timesteps: torch.Tensor, class_labels: torch.Tensor | None, embedded_mask: torch.Tensor
    ) -> Residuals:
        """Return what to add to the denoiser's activations, for its input `x` and the result of `embed_mask`."""
        if x.shape[2:] != embedded_mask.shape[2:]:
            found, needed = ([length * self.downsampling for length in each.shape[2:]] for each in (embedded_mask, x))
            raise ValueError(f"The mask has the size {found}, but its latent needs {needed}.")
        embed = self.network.controlnet_cond_embedding
        self.network.controlnet_cond_embedding = nn.Identity()  # MONAI's forward would embed the mask again.
        try:
            return self.network(x[:, : self.network.in_channels], timesteps, embedded_mask, class_labels=class_labels)
        finally:
            self.network.controlnet_cond_embedding = embed


def _describe_bare_file(state: StateDict, denoiser: Definition, source: object) -> Definition:
    """Return the denoiser's architecture, but with the options and the mask's embedding that these weights show."""
    shapes = {plain_key(key): value.shape for key, value in state.items() if value.ndim}
    first = "controlnet_cond_embedding.conv_in.weight"
    if first not in shapes:
        raise ValueError(f"{source} doesn't hold the weights of a ControlNet: {first} is missing.")
    # Every second block halves the size, and sets the channels of the next level.
    halving = (f"controlnet_cond_embedding.blocks.{index}.weight" for index in range(1, len(shapes), 2))
    channels = [shapes[first][0], *(shapes[key][0] for key in halving if key in shapes)]
    definition = define_controlnet(denoiser, 1)
    switches = read_switches(state, denoiser)
    return {
        **definition,
        "in_channels": shapes.get("conv_in.weight", [0, definition["in_channels"]])[1],
        "conditioning_embedding_num_channels": channels,
        "resblock_updown": switches["resblock_updown"],
        "num_class_embeds": switches["num_class_embeds"],
        "include_fc": switches["include_fc"] and definition.get("include_fc", False),
    }
