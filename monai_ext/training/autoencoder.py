"""The autoencoder's trainer and losses."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from monai.losses import PatchAdversarialLoss
from PIL import Image
from torch import nn
from torch.func import functional_call
from torch.nn.functional import l1_loss
from torch.optim import Optimizer

from monai_ext.data.datasets.patches import RandomPatches
from monai_ext.data.record import preprocessing_record
from monai_ext.networks.weights.loading import Autoencoder
from monai_ext.runtime.runtime import Runtime
from monai_ext.training.task import Item, TrainingTask
from monai_ext.training.trainer import ResumableTrainer
from monai_ext.utils.arguments import amount, integer
from monai_ext.utils.hardware import free_memory
from monai_ext.utils.pictures import draw, image_planes, latent_planes
from monai_ext.utils.sizes import format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class AutoencoderLosses:
    """
    The terms of the autoencoder's loss. A term of weight 0 is neither built nor computed.

    Args:
        reconstruction: compares the reconstruction with the image.
        kl_weight: the weight of the divergence from a standard normal, which is summed over the latent.
        perceptual_weight: the weight of the perceptual loss.
        perceptual: builds that loss.
        adversarial_weight: the weight of the adversarial loss.
        adversarial_start: the number of steps for which only the discriminator learns from it.
        adversarial: a loss that is called as MONAI's `PatchAdversarialLoss` is. By default it is least squares.
        discriminator: builds a network that returns its logits, or a list that ends in them.

    Example:
        >>> losses = AutoencoderLosses(reconstruction=torch.nn.MSELoss(), kl_weight=1e-6)
        >>> losses.adversarial_weight
        0.0
    """

    reconstruction: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = l1_loss
    kl_weight: float = 1e-7
    perceptual_weight: float = 0.0
    perceptual: Callable[[], nn.Module] | None = None
    adversarial_weight: float = 0.0
    adversarial_start: int = 0
    adversarial: Callable[..., Any] | None = None
    discriminator: Callable[[], nn.Module] | None = None

    def __post_init__(self) -> None:
        for name in ("kl_weight", "perceptual_weight", "adversarial_weight"):
            amount(name, getattr(self, name))
        if not callable(self.reconstruction):
            raise ValueError(f"The reconstruction loss is {self.reconstruction!r}, but it must be a loss function.")
        integer("adversarial_start", self.adversarial_start, minimum=0)
        for weight, part in (("perceptual_weight", "perceptual"), ("adversarial_weight", "discriminator")):
            if getattr(self, weight) and getattr(self, part) is None:
                raise ValueError(
                    f"{weight} is {getattr(self, weight)}, but {part} isn't set. Set it, or the weight to 0."
                )

    def check_packages(self) -> None:
        """Raise if the perceptual loss has a weight, but lacks a package or its pretrained weights."""
        if self.perceptual_weight:
            with torch.random.fork_rng(devices=[]):
                _build_perceptual(self.perceptual)


class AutoencoderTrainer(ResumableTrainer):
    """
    Trains the autoencoder, and its discriminator if it has one, into `output_dir/autoencoder`.

    The arguments that aren't listed are those of `ResumableTrainer`.

    Args:
        network: the autoencoder. It gets the runtime's device and group, and its `num_splits` and `dim_split` if set.
        optimizer: the optimiser of `network`.
        train_data_loader: gives dicts whose `image` is a patch, scaled as `Preprocessing` scales it.
        losses: the terms of the loss. By default they are L1 and KL alone.
        discriminator: the network that `losses.discriminator` builds, if the adversarial loss has a weight.
        discriminator_optimizer: the optimiser of `discriminator`.
        options: `evaluator`, `train_handlers`, `epoch_length`, and the config's settings, such as `max_steps`.

    Example:
        >>> from monai_ext.training import ResumableLoader
        >>> from monai_ext.workflows import Runtime, from_preset
        >>> network = from_preset("small_autoencoder")()
        >>> optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
        >>> loader = ResumableLoader([{"image": torch.rand(1, 8, 8, 8)}])
        >>> trainer = AutoencoderTrainer(network, optimizer, loader, "run", Runtime(), max_steps=1)
        >>> trainer.run().name
        'autoencoder'
    """

    def __init__(
        self,
        network: Autoencoder,
        optimizer: Optimizer,
        train_data_loader: Iterable,
        output_dir: str | os.PathLike,
        runtime: Runtime,
        *,
        losses: AutoencoderLosses | None = None,
        discriminator: nn.Module | None = None,
        discriminator_optimizer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        losses = losses or AutoencoderLosses()
        _apply_split(check_autoencoder(network), runtime)
        optimizers = {AutoencoderTask.name: optimizer}
        if losses.adversarial_weight:
            if discriminator is None or discriminator_optimizer is None:
                raise ValueError("The adversarial loss needs a discriminator and a discriminator_optimizer.")
            optimizers["discriminator"] = discriminator_optimizer
        recipe = AutoencoderTask(network, losses, discriminator if losses.adversarial_weight else None)
        super().__init__(recipe, optimizers, train_data_loader, output_dir, runtime, **options)
        if self.settings.gradient_checkpointing:
            network.enable_gradient_checkpointing()
        dataset = getattr(train_data_loader, "dataset", None)
        if isinstance(dataset, RandomPatches):
            if runtime.layout.is_main:
                logger.info("%s", dataset.preprocessing.in_words())
            record = preprocessing_record(dataset.preprocessing.describe(), dataset.scans)
            ranges = network.data.get("intensity_ranges", {}) | record["intensity_ranges"]
            pad_to = math.lcm(record["pad_to"], network.downsampling)
            network.data = {**record, "pad_to": pad_to, "intensity_ranges": ranges}
        size = getattr(dataset, "patch_size", None)
        if size:
            _check_memory(network, size, getattr(train_data_loader, "batch_size", None) or 1, runtime)
            recipe.check_patch_size(size)


class AutoencoderTask(TrainingTask):
    """Trains the autoencoder and its discriminator on the same forward pass."""

    name = "autoencoder"

    def __init__(self, autoencoder: Autoencoder, losses: AutoencoderLosses, discriminator: nn.Module | None) -> None:
        super().__init__()
        self.autoencoder = autoencoder
        self.losses = losses
        self.reconstruction = losses.reconstruction
        self.adversarial = losses.adversarial or PatchAdversarialLoss(criterion="least_squares")
        self.discriminator = discriminator
        self.perceptual = _build_perceptual(losses.perceptual) if losses.perceptual_weight else None

    def trained(self) -> dict[str, nn.Module]:
        if self.discriminator is None:
            return {self.name: self.autoencoder}
        return {self.name: self.autoencoder, "discriminator": self.discriminator}

    def identity(self) -> dict[str, Any]:
        return dict(self.autoencoder.config)

    @torch.no_grad()
    def check_patch_size(self, size: Sequence[int]) -> None:
        """Raise unless every network can take patches of this size."""
        factor = self.autoencoder.downsampling
        if any(length % factor for length in size):
            raise ValueError(f"patch_size is {list(size)}, but the autoencoder needs multiples of {factor}.")
        patch = torch.zeros(1, self.autoencoder.config["in_channels"], *size, device=self._device)
        for name, weight, network, inputs in (
            ("discriminator", "adversarial_weight", self.discriminator, [patch]),
            ("perceptual loss", "perceptual_weight", self.perceptual, [patch, patch]),
        ):
            try:
                if network is not None:
                    network.eval()(*inputs)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"The {name} can't take patches of {list(patch.shape[1:])} ({error}). Enlarge patch_size, give it "
                    f"as many channels as the autoencoder, or set {weight} to 0."
                ) from error

    def forward(self, batch: list[Item], step: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = torch.stack([item["image"] for item in batch]).to(self._device)
        result, mu, sigma = (tensor.float() for tensor in self.autoencoder(image))
        figures = {
            "reconstruction": self.reconstruction(result, image),
            "kl": (0.5 * (mu.square() + sigma.square() - 1) - sigma.log()).sum() / len(batch),
        }
        loss = figures["reconstruction"] + self.losses.kl_weight * figures["kl"]
        if self.perceptual is not None:
            figures["perceptual"] = self.perceptual(result, image)
            loss = loss + self.losses.perceptual_weight * figures["perceptual"]
        if self.discriminator is None:
            return loss, {"loss": loss, **figures}

        if step > self.losses.adversarial_start:
            # With its weights detached, the discriminator gets no gradient from the loss that is meant to fool it.
            frozen = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
            verdict = _logits(functional_call(self.discriminator, frozen, result))
            figures["adversarial"] = self.adversarial(verdict, target_is_real=True, for_discriminator=False)
            loss = loss + self.losses.adversarial_weight * figures["adversarial"]
        figures["discriminator"] = 0.5 * sum(
            self.adversarial(_logits(self.discriminator(volume)), target_is_real=is_real, for_discriminator=True)
            for volume, is_real in ((result.detach(), False), (image, True))
        )
        return loss + figures["discriminator"], {"loss": loss, **figures}

    def validate(self, item: Item) -> float:
        image = item["image"][None].to(self._device)
        return self.reconstruction(self.autoencoder.reconstruct(image).float(), image).item()

    def draw(self, item: Item) -> Image.Image:
        image = item["image"]
        mu, _ = self.autoencoder.encode(image[None].to(self._device))
        rows = {
            Path(item["source"]).name: image_planes(image),
            "latent": latent_planes(mu[0]),
            "reconstruction": image_planes(self.autoencoder.decode(mu)[0]),
        }
        return draw(rows, image.shape[1:], item.get("spacing", [1, 1, 1]))

    @property
    def _device(self) -> torch.device:
        return next(self.autoencoder.parameters()).device


def check_autoencoder(network: Any) -> Autoencoder:
    """The network, unless it can't be trained to reconstruct its input."""
    if not isinstance(network, Autoencoder):
        raise ValueError(
            f"The autoencoder must be an AutoencoderKlMaisi or AutoencoderKL of monai_ext.networks, "
            f"but is a {type(network)}."
        )
    if network.config["in_channels"] != network.config["out_channels"]:
        raise ValueError(
            f"The autoencoder has in_channels={network.config['in_channels']} and "
            f"out_channels={network.config['out_channels']}, but to reconstruct scans they must be equal."
        )
    return network


def conflict(name: str, own: Any, key: Any) -> ValueError:
    """The error for a network that has another value than the runtime."""
    return ValueError(f"The autoencoder has {name}={own}, which conflicts with the key {name}={key}. Set only one.")


def _check_memory(network: Autoencoder, size: Sequence[int], batch_size: int, runtime: Runtime) -> None:
    """Raise if not even the first layer's output and its gradient fit, in 16 bits."""
    channels = (network.config.get("num_channels") or network.config["channels"])[0]
    needed = 2 * 2 * batch_size * channels * math.prod(size) // runtime.layout.ranks_per_volume
    free = free_memory(runtime.device)
    if free is not None and needed > free:
        raise ValueError(
            f"With patch_size={list(size)} and batch_size={batch_size}, a step takes more than {format_size(needed)}, "
            f"but {runtime.device} has {format_size(free)} free. Lower one of them."
        )


def _apply_split(network: Autoencoder, runtime: Runtime) -> None:
    """Give the network the split that the runtime asks for. Where that asks for none, the network keeps its own."""
    for name, unset, default in (("num_splits", 1, 1), ("dim_split", None, 0)):
        key = getattr(runtime, name)
        own = getattr(network, name)
        if key != unset:
            if own not in (key, default, unset):
                raise conflict(name, own, key)
            setattr(network, name, key)
    if runtime.layout.group is not None:
        network.spatial_group = runtime.layout.group


def build(name: str, builder: Any) -> Any:
    """Call what a config gave for a network, which is built only once the seed is set and it is known to be needed."""
    if isinstance(builder, nn.Module) or not callable(builder):
        raise ValueError(
            f"{name} must build a network when called, but is a {type(builder).__name__}. "
            "In a config, put `_mode_: callable` beside its `_target_`."
        )
    return builder()


def _build_perceptual(builder: Callable[[], nn.Module] | None) -> nn.Module:
    try:
        return build("perceptual", builder).requires_grad_(False).eval()
    except ImportError as error:
        raise ValueError(
            f"The perceptual loss lacks a package ({str(error).splitlines()[0]}). "
            "Run `pip install lpips torchvision`, or train without it: set perceptual_weight 0."
        ) from error
    except OSError as error:
        raise OSError(
            f"The perceptual loss can't get its weights ({error}). Run once with a network connection, or copy them "
            f"into {torch.hub.get_dir()}/checkpoints, or train without it: set perceptual_weight 0."
        ) from error


def _logits(output: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    return (output if isinstance(output, torch.Tensor) else output[-1]).float()
