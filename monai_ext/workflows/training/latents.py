"""Where the latents of a training come from."""

from __future__ import annotations

import copy
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from monai.transforms import Compose

from monai_ext.data import LatentCache, LatentDataset, LoadAlignedLabeld, OnTheFlyDataset, Preprocessing
from monai_ext.data.io.discovery import Inputs
from monai_ext.data.record import as_for_denoiser, preprocessing_record
from monai_ext.networks.weights.folder import read_config
from monai_ext.networks.weights.runs import find_copy, find_model, run_folder
from monai_ext.networks.weights.state_dicts import weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.training.checkpoints import checkpoint_path, read_checkpoint
from monai_ext.training.diffusion import DiffusionTask
from monai_ext.training.label_maps import check_training_labels
from monai_ext.workflows.batch.preflight import list_scans, load_autoencoder, preprocessing_for

logger = logging.getLogger(__name__)

_MOST_EXAMPLES = 24


class TrainingLatents:
    """
    The latents of a cache, or of scans that are encoded on the fly. The arguments are those of `train_diffusion`.

    Attributes:
        scans: the scans of the sections `training` and `validation`.
        autoencoder_id: the `weights_id` of the autoencoder that makes the latents.
        intensity_range: the intensities that became 0 and 1, unless the modality's rule chose them.
        decode: turns a latent into an image. It is None unless `weights` or a run's folder has the autoencoder.
        source: the cache or the autoencoder, for messages.
        grids: the modality, size and spacing of each scan for training.
        record: how the scans were prepared.

    Example:
        >>> latents = TrainingLatents("cache")
        >>> latent = latents.dataset("training")[0]["image"]
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike | None = None,
        *,
        inputs: Inputs | None = None,
        weights: str | os.PathLike | None = None,
        modality: str | None = None,
        dataset_dir: str | os.PathLike | None = None,
        preprocessing: Preprocessing | None = None,
        flips: Sequence[str] = (),
        output_dir: str | os.PathLike | None = None,
        runtime: Runtime | None = None,
        diffusion_weights: str | os.PathLike | None = None,
    ) -> None:
        self.runtime = runtime or Runtime()
        run = run_folder(diffusion_weights)
        if run and not (cache_dir or weights):
            weights = find_model(run, "autoencoder", read_config(find_model(run, "diffusion")).get("autoencoder_id"))
        self.source = cache_dir or weights
        self.dataset_dir = dataset_dir
        self.output_dir = output_dir
        # Whether the autoencoder takes several contrasts at once. A cache doesn't tell, so it may stay unknown.
        self.encoded_together: bool | None = None
        self.decode: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._open: Callable[..., Any]
        if cache_dir:
            cache = LatentCache(cache_dir)
            entries = cache.entries().values()
            scans = [entry.scan for entry in entries]
            grids = [(each.scan, each.geometry.extent, each.spacing) for each in entries if not each.flip]
            self._open = partial(LatentDataset, cache)
            self.autoencoder_id = cache.settings.weights
            described = cache.settings.preprocessing
            vae = self._find_autoencoder(weights, [output_dir, run])
        elif inputs and weights:
            saved = self.checkpoint(DiffusionTask.name)
            if saved:
                self.runtime = self.runtime.continuing(saved["settings"]["precision"])
            scans = list_scans(inputs, modality, dataset_dir)
            vae = load_autoencoder(self.runtime, weights)
            tuned = read_config(find_model(diffusion_weights, "diffusion")) if diffusion_weights else {}
            preprocessing = as_for_denoiser(preprocessing or Preprocessing(), saved.get("model") or tuned)
            preprocessing = preprocessing_for(vae, preprocessing, scans)
            self._open = partial(
                OnTheFlyDataset,
                inputs,
                partial(self.runtime.encode, vae),
                modality=modality,
                dataset_dir=dataset_dir,
                preprocessing=preprocessing,
                flips=flips,
                downsampling=vae.downsampling,
            )
            self.autoencoder_id = weights_id(vae)
            described = preprocessing.describe()
            grids = [(scan, *preprocessing.grid_of(scan)) for scan in scans if "training" in scan.sections]
        else:
            raise ValueError("The training needs a cache_dir, or else scans and the autoencoder's weights.")
        if vae is not None:
            self.decode = partial(self.runtime.decode, vae)
            self.encoded_together = vae.config["in_channels"] > 1
        self.intensity_range: list[float] | None = described.get("intensity_range")
        self.scans = [scan for scan in scans if {"training", "validation"} & {*scan.sections}]
        self._datasets = {"training": self._open(section="training", scale=False)}
        self.record = preprocessing_record(described, self.scans)
        self.grids = [
            {"modality": scan.checked_modality(), "size": list(size), "spacing": [round(step, 6) for step in spacing]}
            for scan, size, spacing in grids
            if "training" in scan.sections
        ]
        by_contrasts = {len(scan.checked_modalities()): scan.path for scan in self.scans}
        if len(by_contrasts) > 1:
            examples = " and ".join(f"{path} has {count}" for count, path in by_contrasts.items())
            raise ValueError(f"One model can't learn from scans with different numbers of contrasts: {examples}.")
        if self.runtime.layout.is_main:
            counts = [len(self.dataset(section)) for section in ("training", "validation")]
            logger.info("Latents for training: %d, for validation: %d.", *counts)

    def dataset(self, section: str = "training", transform: Callable | None = None) -> Any:
        """
        The unscaled latents of a section, as a `LatentDataset` or an `OnTheFlyDataset`.

        Args:
            section: the section of the datalist. If there is no section `validation`, the result is an empty list.
            transform: MONAI dictionary transforms for each item.
        """
        if section == "validation" and section not in self._datasets["training"].sections:
            return []
        if section not in self._datasets:
            self._datasets[section] = self._open(section=section, scale=False)
        dataset = copy.copy(self._datasets[section])  # Opening it again would read the header of every entry.
        if transform is not None:
            dataset.transform = Compose(transform)
        return dataset

    def checkpoint(self, name: str) -> dict[str, Any]:
        """The checkpoint of the run that is resumed, without its tensors. It is empty for a new run."""
        saved = read_checkpoint(checkpoint_path(self.output_dir, name)) if self.output_dir else None
        return {key: saved[key] for key in ("identity", "model", "settings")} if saved else {}

    def examples(self, transform: Callable | None = None) -> Iterator[dict[str, Any]]:
        """A few items for training, from all over the dataset. They are the same on every call."""
        dataset = self.dataset("training", transform)
        dataset.sample = False
        return (dataset[index] for index in range(0, len(dataset), math.ceil(len(dataset) / _MOST_EXAMPLES)))

    @property
    def downsampling(self) -> int:
        """How many times shorter each axis of a latent is than that of its image."""
        return int(self.first["padded_size"][0]) // self.first["image"].shape[1]

    def scale_factor(self) -> float:
        """1 / std over all the latents. Without a cache, this encodes every scan."""
        return self._open(scale=True).scale_factor

    @cached_property
    def labels(self) -> list[int]:
        """The labels in the maps for training. It raises unless every scan has a map that can be used."""
        if not isinstance(self._datasets["training"], LatentDataset):
            raise ValueError("with_labels needs a cache. Run `monai-ext encode` first, or `monai-ext train all`.")
        training, validation = (self.dataset(name, LoadAlignedLabeld()) for name in ("training", "validation"))
        return check_training_labels(training, validation, self.runtime.layout.is_main)

    @cached_property
    def first(self) -> dict[str, Any]:
        """The first item for training."""
        return self._datasets["training"][0]

    def _find_autoencoder(self, weights: Any, runs: Sequence[Any]) -> Any:
        """A cache's autoencoder is needed only for the pictures, so the training goes on without it."""
        vae = self.runtime.load(find_model(weights, "autoencoder", self.autoencoder_id)) if weights else None
        if vae is not None and weights_id(vae) != self.autoencoder_id:
            logger.warning("%s didn't encode %s, so it can't decode the pictures.", weights, self.source)
            vae = None
        if vae is None:
            copies = (find_copy(run, "autoencoder", self.autoencoder_id) for run in runs if run)
            vae = next((self.runtime.load(folder) for folder in copies if folder), None)
        if vae is None and self.runtime.layout.is_main:
            logger.info("The pictures show latents. For scans, set weights to the autoencoder that encoded them.")
        return vae
