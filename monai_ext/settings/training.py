"""The settings of the three trainers, and of the trainings that are assembled around them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from monai_ext.settings import kinds
from monai_ext.settings.batch import EncodeSettings
from monai_ext.settings.declaration import REQUIRED, Settings, redeclared, setting
from monai_ext.settings.kinds import Kind
from monai_ext.settings.shared import (
    Inputs,
    ListingSettings,
    Location,
    OutputSettings,
    PreprocessingSettings,
    RuntimeSettings,
)
from monai_ext.utils.arguments import probability

_loop = partial(setting, group="the loop")
_losses = partial(setting, group="the losses")
_patches = partial(setting, group="the patches")
#: A block of the config, in whose place Python gives the object.
_block = partial(setting, None, kinds.OBJECT)


def _decay(name: str, value: Any) -> float:
    if probability(name, value) == 1:
        raise ValueError(f"{name} is 1, but it must be below 1, such as 0.999.")
    return float(value)


@dataclass(eq=False, kw_only=True)
class TrainerSettings(Settings):
    max_steps: int = _loop(100_000, kinds.COUNT, "the optimiser steps of the whole run, also if it is resumed")
    warmup_steps: int = _loop(0, kinds.NATURAL, "the steps over which the learning rate rises linearly")
    lr_schedule: Callable[[int], float] | None = _loop(
        None, kinds.SCHEDULE, "a step's factor on the learning rate, such as '$lambda step: 0.5 ** (step / 20000)'"
    )
    lr_decay: float | None = _loop(
        None,
        kinds.AMOUNT,
        "the power with which the learning rate falls to 0 at max_steps; an lr_schedule takes its place",
        kept=True,
        new_run=0.0,
    )
    ema_decay: float | None = _loop(
        None,
        Kind("X", _decay, kinds.numbers),
        "validate and save an average of the weights with this decay, such as 0.999; 0 turns it off",
        kept=True,
        new_run=0.0,
    )
    accumulation_steps: int = _loop(1, kinds.COUNT, "the batches whose gradients are averaged for one step")
    checkpoint_every: int | None = _loop(
        None, kinds.COUNT, "steps between validations and checkpoints (default: 1000, or a quarter of a shorter run)"
    )
    seed: int = _loop(0, kinds.SEED, "decides the initial weights, the order, the augmentation and the noise")
    gradient_checkpointing: bool = _loop(
        False, kinds.SWITCH, "recompute each block in the backward pass, to save memory"
    )


@dataclass(eq=False, kw_only=True)
class DiffusionTrainerSettings(TrainerSettings):
    lr_decay: float | None = redeclared(TrainerSettings, "lr_decay", new_run=2.0)
    label_dropout: float | None = setting(
        None,
        kinds.PROBABILITY,
        "how often the modality and the conditions are withheld, so that the model can be guided",
        kept=True,
        new_run=0.1,
    )
    scale_factor: float | None = setting(
        None,
        Kind("X", read=kinds.numbers),
        "what latents are multiplied by (default: that of diffusion_weights, or 1 / std of the latents)",
    )


@dataclass(eq=False, kw_only=True)
class ControlNetTrainerSettings(TrainerSettings):
    lr_decay: float | None = redeclared(TrainerSettings, "lr_decay", new_run=2.0)
    weighted_loss_label: Sequence[int] = _losses(
        (), kinds.LABELS, "labels whose voxels count more in the loss, such as those of small tumours"
    )
    weighted_loss: float = _losses(100, kinds.AMOUNT, "how many times more they count; 1 or less turns that off")
    lesion_labels: list[int] | None = _losses(
        None, kinds.LESIONS, "labels that guidance pushes towards; at first those of controlnet_weights", kept=True
    )
    contrastive_weight: float = _losses(
        0, kinds.AMOUNT, "the weight of a loss that sets those lesions off from healthy tissue; NVIDIA's is 0.01"
    )


@dataclass(eq=False, kw_only=True)
class LoopSettings(TrainerSettings):
    learning_rate: float = _loop(1e-5, kinds.AMOUNT, "the rate after the warm-up")
    batch_size: int | None = _loop(None, kinds.COUNT, "the examples in a batch, on each replica (default: planned)")
    num_workers: int = _loop(4, kinds.NATURAL, "the processes that load batches")
    optimizer: Any = _block("builds an optimiser from the parameters and `lr` (default: Adam; AdamW for a ControlNet)")
    handlers: Any = _block("MONAI or ignite handlers for the trainer")
    val_handlers: Any = _block("such handlers for the evaluator")


@dataclass(eq=False, kw_only=True)
class Training(LoopSettings, OutputSettings):
    """The keys of a training's config. All but `small` and `overlays` stand in that file with the same defaults."""

    #: The name of the model's folder in a run.
    model: ClassVar[str]
    config: ClassVar[str]

    small: bool = setting(False, kinds.SWITCH, "small networks that learn in minutes on a CPU")
    overlays: Sequence[Location] = setting(
        (),
        Kind("OVERLAY", read=list, repeats=True),
        "a YAML or JSON file whose keys replace the packaged ones; may be repeated",
        flags="--config",
    )
    quick_start: bool = setting(False, kinds.SWITCH, "initial weights for a training of a few hundred steps")
    runtime: Any = _block("a `Runtime`, in place of the settings for running the networks")


@dataclass(eq=False, kw_only=True)
class AutoencoderTraining(ListingSettings, Training):
    model = "autoencoder"
    config = "train.yaml"
    shared = (
        *PreprocessingSettings.only(),
        *RuntimeSettings.only("num_splits", "dim_split", "ranks_per_volume", "precision", "device"),
    )

    datalist: Inputs = setting(REQUIRED, kinds.INPUTS, "scans, folders of scans, or datalists", flags="INPUT")
    weights: Location | None = setting(None, kinds.MODEL, "an autoencoder to fine-tune; it brings its architecture")
    learning_rate: float = redeclared(LoopSettings, "learning_rate", default=1e-4)
    warmup_steps: int = redeclared(LoopSettings, "warmup_steps", default=1000)

    kl_weight: float = _losses(1e-7, kinds.AMOUNT, "the weight of the divergence from a standard normal")
    perceptual_weight: float | None = _losses(
        None, kinds.AMOUNT, "needs lpips and torchvision unless it is 0 (default: 0.3, or 0 for a small preset)"
    )
    adversarial_weight: float | None = _losses(
        None, kinds.AMOUNT, "that of the loss that the discriminator gives (default: 0.1, or 0 for a small preset)"
    )
    adversarial_start: int | None = _losses(
        None, kinds.NATURAL, "the steps in which only the discriminator learns from it (default: warmup_steps)"
    )

    patch_size: int | Sequence[int] = _patches(64, kinds.VOXELS, "one number or three; smaller scans are padded")
    validation_size: int | Sequence[int] = _patches(128, kinds.VOXELS, "the box in the middle of each validation scan")
    quarter_turns: float | None = _patches(
        None, kinds.PROBABILITY, "how often a patch is turned about each axis (default: 0.5 for a cube, or else 0)"
    )
    preprocessed_dir: Location | None = _patches(
        None, kinds.FOLDER, "keeps the preprocessed scans; null keeps none (default: preprocessed, in the output)"
    )
    scans_in_memory: int = _patches(0, kinds.NATURAL, "how many scans are kept in memory instead")

    autoencoder: Any = _block("the class with its arguments, as from `from_preset` (default: MAISI's)")
    losses: Any = _block("an `AutoencoderLosses`, in place of the settings of the losses")
    augmentation: Any = _block("MONAI array transforms for each patch (default: flips, turns, zoom and intensity)")
    mr_augmentation: Any = _block("those that come first in MR (default: bias field, ringing and contrast)")
    preprocessing: Any = _block("a `Preprocessing`, in place of the settings for that")


@dataclass(eq=False, kw_only=True)
class _OnLatents(Training):
    weights: Location | None = setting(
        None, kinds.MODEL, "the autoencoder, which decodes the pictures (default: that of the run)"
    )
    scheduler: Any = setting(
        None, Kind("NAME"), "rflow, ddpm, rflow_small, or a class (default: that of diffusion_weights, or rflow)"
    )
    denoiser: Any = _block("the class with its arguments, as from `from_preset` (default: MAISI's)")
    loss: Any = _block("compares the prediction with its target (default: L1)")


@dataclass(eq=False, kw_only=True)
class DiffusionTraining(ListingSettings, DiffusionTrainerSettings, _OnLatents):
    model = "diffusion"
    config = "train_diffusion.yaml"
    shared = (*PreprocessingSettings.only(), *RuntimeSettings.only())

    cache_dir: Location | None = setting(
        None, kinds.FOLDER, "the latent cache; without one, give datalist and weights", flags="CACHE"
    )
    datalist: Inputs | None = setting(None, Kind("INPUT"), "scans to encode on the fly")
    flips: Sequence[str] = redeclared(
        EncodeSettings, "flips", kind=Kind("AXES", read=list, nargs="*"), flags="", help="their mirrored views, as x"
    )
    diffusion_weights: Location | None = setting(
        None, kinds.MODEL, "a model to fine-tune: a name such as rflow-ct, a folder, or a file in NVIDIA's layout"
    )
    lr_decay: float | None = redeclared(DiffusionTrainerSettings, "lr_decay")
    conditions: Mapping[str, str] | None = setting(
        None,
        kinds.named_values("NAME=KIND", "age=number"),
        "datalist fields to learn from, each as a number, category or embedding, such as age=number",
    )
    given_contrasts: int | None = setting(
        None, kinds.NATURAL, "how many of each scan's first contrasts are given (default: as diffusion_weights, or 0)"
    )
    with_labels: bool | None = setting(
        None, kinds.SWITCH, "learn the label maps too, so as to draw new ones and to follow given ones"
    )
    levels: int | None = setting(None, kinds.whole(1, 4), "those of the denoiser of small (default: planned)")
    body_region: bool | None = setting(
        None, kinds.SWITCH, "learn from top_region_index and bottom_region_index (default: as diffusion_weights)"
    )
    preprocessing: Any = redeclared(AutoencoderTraining, "preprocessing")


@dataclass(eq=False, kw_only=True)
class ControlNetTraining(ControlNetTrainerSettings, _OnLatents):
    model = "controlnet"
    config = "train_controlnet.yaml"
    shared = RuntimeSettings.only("precision", "device")

    cache_dir: Location = setting(REQUIRED, kinds.FOLDER, "the latent cache; each scan needs a label", flags="CACHE")
    diffusion_weights: Location = setting(
        REQUIRED,
        kinds.MODEL,
        "the diffusion model to steer: its folder or its run's, a name such as rflow-ct, or a weights file",
        flags="--model --diffusion-weights",
    )
    controlnet_weights: Location | None = setting(
        None, kinds.MODEL, "a ControlNet to fine-tune (default: it starts from the denoiser's weights)"
    )
    dataset_dir: Location | None = setting(
        None, kinds.FOLDER, "where the label maps' relative paths start, if they have moved since encoding"
    )
    lr_decay: float | None = redeclared(ControlNetTrainerSettings, "lr_decay")
    fill_body: bool | None = setting(
        None, kinds.SWITCH, "give the unlabelled body of each CT the label 200 (default: as the run or the weights did)"
    )


@dataclass(eq=False, kw_only=True)
class WholeTraining(OutputSettings):
    """The settings of `train all`: those of the two trainings, which pass through a cache in the output folder."""

    shared = tuple(
        each
        for name, each in (DiffusionTraining.keys() | AutoencoderTraining.keys()).items()
        if name not in ("cache_dir", "runtime", "preprocessing")
    )

    weights: Location | None = setting(None, kinds.MODEL, "an autoencoder to use as it is (default: one is trained)")
    with_labels: bool | None = redeclared(
        DiffusionTraining, "with_labels", help="learn the label maps too (default: if the scans have them)"
    )
    learning_rate: float | None = redeclared(LoopSettings, "learning_rate", default=None)
    warmup_steps: int | None = redeclared(LoopSettings, "warmup_steps", default=None)
    lr_decay: float | None = redeclared(LoopSettings, "lr_decay", new_run=None)


TRAININGS = {each.model: each for each in (AutoencoderTraining, DiffusionTraining, ControlNetTraining)}
