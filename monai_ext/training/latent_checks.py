"""Making sure, before the first step, that a diffusion model can take the latents of its trainer's datasets."""

from __future__ import annotations

import copy
import math
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from monai_ext.data.datasets.sampler import parts_of
from monai_ext.diffusion.model import DiffusionModel
from monai_ext.training.batches import read_example, with_dataset


def use_unscaled_latents(trainer: Any, model: DiffusionModel) -> None:
    """Check the trainer's datasets, and give it copies of those that scale their latents, because the model does."""
    dataset = getattr(trainer.data_loader, "dataset", [])
    for each in () if model.data else (dataset, trainer.evaluator.dataset):  # A model with a record pads them itself.
        check_sizes(model, each)
    trainer.evaluator.dataset = unscaled(model, trainer.evaluator.dataset)
    replacement = unscaled(model, dataset)
    if replacement is not dataset:
        trainer.data_loader = with_dataset(trainer.data_loader, replacement)


def check_sizes(model: DiffusionModel, dataset: Any) -> None:
    """Raise unless the denoiser can take every latent, as far as the dataset tells."""
    for part, indices in parts_of(dataset):
        first_of_shape: dict[tuple[int, ...], int] = {}
        for index in indices if hasattr(part, "shapes") else ():
            first_of_shape.setdefault(part.shapes[index], index)
        for shape, index in first_of_shape.items():
            # The item itself has the last word, because the dataset's transform may crop or pad it.
            if any(length % model.multiple for length in shape):
                item = read_example(part, index, 0)[0]
                size = list(item["image"].shape[1:])
                if any(length % model.multiple for length in size):
                    raise ValueError(
                        f"The latent of {item['source']} has the size {size}, but the denoiser needs multiples of "
                        f"{model.multiple}. Give it fewer levels, or encode with a larger `--pad-to`."
                    )


def unscaled(model: DiffusionModel, dataset: Any) -> Any:
    """The dataset itself if it doesn't scale its latents, and otherwise a copy that doesn't."""
    if not _factors(dataset):
        return dataset
    result = copy.copy(dataset)
    if isinstance(dataset, Subset):
        result.dataset = unscaled(model, dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        result.datasets = [unscaled(model, each) for each in dataset.datasets]
    elif math.isclose(getattr(dataset, "scale_factor", 0), model.scale_factor.item(), rel_tol=1e-6):
        result.scale_factor = 1.0
    else:
        raise ValueError(
            f"The dataset scales its latents by {min(_factors(dataset)):g}, which conflicts with the model's "
            f"scale_factor, {model.scale_factor.item():g}. Give the dataset scale=False: the model scales them."
        )
    return result


def _factors(dataset: Any) -> set[float]:
    """The factors other than 1 of a dataset's parts, and of what MONAI's datasets wrap and may have cached."""
    found = set()
    for part, _ in parts_of(dataset):
        found.add(getattr(part, "scale_factor", 1.0))
        if isinstance(getattr(part, "data", None), Dataset):
            found |= _factors(part.data)
    return found - {1.0}
