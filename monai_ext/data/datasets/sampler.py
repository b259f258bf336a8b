"""Batches of latents that can be stacked."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Sampler, Subset


class ShapeBatchSampler(Sampler[list[int]]):
    """
    Batches whose latents have one shape, with the same number of batches for every rank.

    Every item comes up in every epoch, so a shape's last batch may be smaller. Where the batches don't divide evenly
    among the ranks, the first few are repeated. The order depends on the seed and on `set_epoch` alone.

    Args:
        dataset: one with ``shapes``, such as `LatentDataset`, or any `Subset` or `ConcatDataset` of such.
        batch_size: the most items in a batch.
        shuffle: whether to mix the items of a shape, and the batches.
        seed: decides the shuffling. It must be the same on every rank.
        num_replicas: how many share the batches; by default the world size.
        rank: which of them this is; by default the process's rank.

    Example:
        >>> from monai_ext.data import LatentDataset, ShapeBatchSampler
        >>> from torch.utils.data import DataLoader
        >>> dataset = LatentDataset("cache")
        >>> loader = DataLoader(dataset, batch_sampler=ShapeBatchSampler(dataset, batch_size=4))
        >>> latents = next(iter(loader))["image"]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if distributed else 1
        if rank is None:
            rank = dist.get_rank() if distributed else 0
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, but it is {batch_size}.")
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be from 0 to num_replicas - 1 = {num_replicas - 1}, but it is {rank}.")
        keys = shape_keys(dataset)
        if keys is None:
            raise TypeError(
                f"ShapeBatchSampler needs a dataset that lists its `shapes`, as LatentDataset does, or a Subset or "
                f"ConcatDataset of such, but this {type(dataset).__name__} isn't one."
            )
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.num_replicas = num_replicas
        self.rank = rank
        self.epoch = 0
        self._groups: dict[tuple[int, ...], list[int]] = {}
        for index, key in enumerate(keys):
            self._groups.setdefault(key, []).append(index)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, as with `DistributedSampler`."""
        self.epoch = epoch

    def __len__(self) -> int:
        batches = sum(math.ceil(len(group) / self.batch_size) for group in self._groups.values())
        return math.ceil(batches / self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)

        def ordered(items: list) -> list:
            return [items[i] for i in torch.randperm(len(items), generator=generator)] if self.shuffle else items

        groups = [ordered(group) for group in self._groups.values()]
        size = self.batch_size
        batches = ordered([group[start : start + size] for group in groups for start in range(0, len(group), size)])
        for step in range(len(self)):
            yield batches[(step * self.num_replicas + self.rank) % len(batches)]


def shape_keys(dataset: Any) -> list[tuple[int, ...]] | None:
    """Return a key for each item that is equal for items that can be stacked, or None if the shapes aren't known."""
    if hasattr(dataset, "shapes"):
        contrasts = getattr(dataset, "contrasts", None) or [1] * len(dataset.shapes)  # More mean more channels.
        return [(count, *shape) for count, shape in zip(contrasts, dataset.shapes, strict=True)]
    if isinstance(dataset, Subset):
        keys = shape_keys(dataset.dataset)
        return None if keys is None else [keys[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [shape_keys(part) for part in dataset.datasets]
        return None if None in parts else [key for part in parts for key in part or ()]
    return None


def parts_of(dataset: Any, indices: Sequence[int] | None = None) -> list[tuple[Any, Sequence[int]]]:
    """Return the datasets inside any `Subset` and `ConcatDataset`, each with the indices of its items that are used."""
    if indices is None:
        indices = range(len(dataset) if isinstance(dataset, Sized) else 0)
    if isinstance(dataset, Subset):
        return parts_of(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if isinstance(dataset, ConcatDataset):
        indices = [index % len(dataset) for index in indices]  # They may count from the end.
        return [
            found
            for part, (start, stop) in zip(dataset.datasets, pairwise([0, *dataset.cumulative_sizes]), strict=True)
            for found in parts_of(part, [index - start for index in indices if start <= index < stop])
        ]
    return [(dataset, indices)]
