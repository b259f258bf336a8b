"""
Which examples and which random numbers each batch gets.

Both follow from the seed and the batch's number alone. So a resumed run needs no saved random state, and neither the
number of loader workers nor the way a step is divided between ranks and accumulation changes the result.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from monai_ext.data import ShapeBatchSampler
from monai_ext.training.recipe import Item

__all__: list[str] = []


def derive_seed(*numbers: int) -> int:
    """A seed that is unrelated to that of any other numbers."""
    # The length comes first, because SeedSequence ignores trailing zeros.
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


class Batches(Dataset):
    """
    An endless, numbered sequence of batches, each given with a seed for its forward pass.

    Every example comes up in every epoch. A batch holds examples of one shape, and is filled up with repeats.

    Args:
        examples: a dataset with `shapes`, which draws its random numbers from torch's generator.
    """

    def __init__(self, examples: Any, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        self._sampler = ShapeBatchSampler(examples, batch_size, seed=derive_seed(seed), num_replicas=1, rank=0)
        self._order = list(self._sampler)

    def __getitem__(self, number: int) -> tuple[list[Item], int]:
        epoch, position = divmod(number, len(self._order))
        if epoch != self._sampler.epoch:
            self._sampler.set_epoch(epoch)
            self._order = list(self._sampler)
        indices = np.resize(self._order[position], self.batch_size).tolist()
        torch.default_generator.manual_seed(derive_seed(self.seed, number, 0))
        return [self.examples[index] for index in indices], derive_seed(self.seed, number, 1)
