"""Classifier-free guidance, and the dropping of class labels in training that makes it possible."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from monai_ext.diffusion.condition_embedding import FEATURES
from monai_ext.utils.hardware import is_out_of_memory
from monai_ext.utils.modalities import MODALITIES

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

#: The class label that stands for no modality in particular.
UNKNOWN = 0


def drop_labels(conditions: Tensors, count: int, probability: float) -> dict[str, torch.Tensor]:
    """
    Make the class labels of `count` items vaguer at random, as NVIDIA's training does.

    With `probability`, a kind of CT becomes `ct` and a kind of MR becomes `mri`. Then, with the same probability, the
    label and all of the user's conditions become unknown together. At 0, no random number is drawn.
    """
    result = dict(conditions)
    if not probability or not unconditional(conditions):
        return result
    is_vaguer, is_dropped = torch.rand(2, count) < probability
    if "class_labels" in result:
        labels = result["class_labels"]
        family = torch.where(labels < MODALITIES["mri"], labels.clamp(max=MODALITIES["ct"]), MODALITIES["mri"])
        family = torch.where(labels < MODALITIES["pet"], family, labels)  # PET and CBCT are kinds of nothing else.
        result["class_labels"] = torch.where(is_dropped, UNKNOWN, torch.where(is_vaguer, family, labels))
    if FEATURES in result:
        result[FEATURES] = torch.where(is_dropped[:, None], 0, result[FEATURES])
    return result


def unconditional(conditions: Tensors) -> dict[str, torch.Tensor]:
    """Return "unknown" for those of the conditions that guidance pushes towards. It is 0 for all of them."""
    return {name: torch.zeros_like(conditions[name]) for name in ("class_labels", FEATURES) if name in conditions}


@dataclass
class Guidance:
    """
    Predicts `u + scale · (c - u)`, where c is the prediction from the arguments of a call.

    Attributes:
        predict: a function whose keyword arguments are batches.
        replacements: the arguments that differ for u.
        scale: the strength. At 1 the result is c.
        one_batch: whether to compute c and u in one call. It is turned off when that runs out of memory.
    """

    predict: Callable[..., torch.Tensor]
    replacements: Tensors
    scale: float
    one_batch: bool

    def __call__(self, **arguments: torch.Tensor) -> torch.Tensor:
        c, u = self._predict_both(arguments, {**arguments, **self.replacements})
        return u + self.scale * (c - u)

    def _predict_both(self, first: Tensors, second: Tensors) -> tuple[torch.Tensor, ...]:
        if self.one_batch:
            try:
                batch = {name: torch.cat([first[name], second[name]]) for name in first}
                return self.predict(**batch).chunk(2)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                logger.info("The two halves of guidance don't fit in memory together, so they run one after the other.")
                self.one_batch = False
        return self.predict(**first), self.predict(**second)
