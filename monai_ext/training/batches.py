"""
Which examples and which random numbers each batch gets.

Both follow from the seed and the batch's number alone. So a resumed run needs no saved random state, and neither the
number of loader workers nor the way a step is divided between ranks and accumulation changes the result.
"""

from __future__ import annotations

import copy
import math
import os
import signal
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch
from monai.data import decollate_batch, list_data_collate
from monai.data.utils import set_rnd
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from monai_ext.data import OnTheFlyDataset, ShapeBatchSampler
from monai_ext.data.datasets.sampler import shape_keys
from monai_ext.diffusion.controlnet import fits_in_bytes
from monai_ext.parallel import Layout
from monai_ext.settings.kinds import SEED
from monai_ext.training.task import Item
from monai_ext.utils.arguments import flag, integer
from monai_ext.utils.sizes import format_size
from monai_ext.utils.torch_compat import shut_down_workers

_MOST_WORKERS_PER_CORE = 16
_LEAST_EXAMPLE_BYTES = 4096

Batch = tuple[list[Item], int]  # The examples, and a seed for their forward pass.


def set_seed(seed: Any) -> None:
    """As `torch.manual_seed`, but a value that is no seed is named."""
    torch.manual_seed(SEED.check("seed", seed))


def derive_seed(*numbers: int) -> int:
    """A seed that is unrelated to that of any other numbers."""
    # The length comes first, because SeedSequence ignores trailing zeros.
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


def as_items(example: Any, name: str) -> list[Item]:
    """What a dataset gave, as a list of dicts with a plain `image` and a `source`, which is `name` if none is known."""
    if isinstance(example, list | tuple):  # MONAI's crops give several patches of one scan.
        return [item for each in example for item in as_items(each, name)]
    item = dict(example) if isinstance(example, Mapping) else {"image": example}
    if not isinstance(item.get("image"), torch.Tensor | np.ndarray):
        raise ValueError(f"The dataset must give dicts whose `image` is a tensor, but {name} is {example!r:.200}.")
    item.setdefault("source", str(getattr(item["image"], "meta", {}).get("filename_or_obj", name)))
    item["image"] = torch.as_tensor(item["image"]).as_subclass(torch.Tensor).float()
    return [item]


def read_example(dataset: Any, index: int, seed: int) -> list[Item]:
    """One example, with the same random numbers whenever it is read with the same seed."""
    _seed(dataset, seed)
    return as_items(dataset[index], f"item {index}")


class ResumableLoader(DataLoader):
    """
    A data loader with which a trainer resumes exactly, because it can start at any batch.

    A batch holds examples of one shape, and is filled up with repeats. So that all examples are seen equally often, a
    shuffled epoch now and then takes another batch in place of one of a rare shape. A trainer divides the batches among
    its replicas. Iterating over the loader yourself gives one epoch, collated as in MONAI.

    Args:
        dataset: gives dicts with an `image`, or lists of them. If their sizes differ, it must list them in `shapes`.
            Its random numbers must come from torch's generator or from MONAI's random transforms.
        batch_size: the number of examples in a batch.
        num_workers: the number of processes that load batches. With 0, the calling process loads them.
        seed: decides the order of the examples and their random numbers.
        shuffle: whether each epoch has an order of its own.
        prefetch_factor: how many batches each worker loads ahead, as in PyTorch.
        pin_memory: whether batches are put into page-locked memory, as in PyTorch.

    Example:
        >>> loader = ResumableLoader([{"image": torch.rand(1, 8, 8, 8)} for _ in range(3)], batch_size=2)
        >>> [len(batch["image"]) for batch in loader]
        [2, 2]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        num_workers: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        self._batch_size = integer("batch_size", batch_size)
        if integer("num_workers", num_workers, 0) > _MOST_WORKERS_PER_CORE * (os.cpu_count() or 1):
            raise ValueError(f"num_workers is {num_workers}, but this machine has {os.cpu_count()} cores. Lower it.")
        if isinstance(dataset, OnTheFlyDataset):
            num_workers = 0  # Its autoencoder lives in this process.
        if len(dataset) == 0:
            raise ValueError('The dataset is empty. In a datalist, the scans for training belong under "training".')
        options = {"num_workers": num_workers, "prefetch_factor": prefetch_factor, "pin_memory": pin_memory}
        super().__init__(dataset, batch_size, **options)  # type: ignore[arg-type]
        self._options: dict[str, Any] = options
        self._batches = _NumberedBatches(dataset, batch_size, integer("seed", seed, 0), flag("shuffle", shuffle))
        self._epoch = 0

    def __len__(self) -> int:
        return self._batches.per_epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        start = self._epoch * len(self)
        self._epoch += 1
        return (list_data_collate(items) for items, _ in self._load(range(start, start + len(self))))

    def _check_memory(self, accumulation_steps: int) -> None:
        """Raise if the examples of one step can't possibly be held at once."""
        shape = max(getattr(self.dataset, "shapes", [()]), key=math.prod)
        needed = accumulation_steps * self._batch_size * max(4 * math.prod(shape), _LEAST_EXAMPLE_BYTES)
        if needed > psutil.virtual_memory().total:
            size = f" of {list(shape)} voxels" if shape else ""
            keys = "patch_size or those" if hasattr(self.dataset, "patch_size") else "those"
            raise ValueError(
                f"With batch_size={self._batch_size} and accumulation_steps={accumulation_steps}, a step's examples"
                f"{size} take at least {format_size(needed)}, which is more than this machine has. Lower {keys}."
            )

    def _load(self, numbers: Sequence[int], pack: Callable = tuple) -> Generator[Batch]:
        loader: Any = iter(
            DataLoader(
                self._batches, None, sampler=numbers, collate_fn=pack, worker_init_fn=_outlive_sigterm, **self._options
            )
        )
        try:
            yield from loader
        finally:
            # A traceback may keep the loader alive until Python exits, which then sends SIGTERM and waits for ever.
            if self.num_workers:
                shut_down_workers(loader)


def with_dataset(loader: Any, dataset: Any) -> Any:
    """A copy of a loader that reads another dataset of the same length."""
    result = copy.copy(loader)
    vars(result)["dataset"] = dataset  # A `DataLoader` refuses the plain assignment.
    if isinstance(result, ResumableLoader):
        result._batches = copy.copy(loader._batches)
        result._batches.examples = dataset
    return result


def load_batches(loader: Iterable, numbers: range, seed: int, layout: Layout) -> Generator[Batch]:
    """The batches with these numbers. Any other loader than a `ResumableLoader` is read from its start."""
    if isinstance(loader, ResumableLoader):
        yield from loader._load(numbers, _with_labels_as_bytes)
        return
    remaining = iter(numbers)
    for epoch in range(numbers.start // numbers.step, numbers.stop):
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(epoch)
        torch.default_generator.manual_seed(derive_seed(seed, epoch, layout.replica, 2))
        for batch, number in zip(loader, remaining, strict=False):
            # The ranks of a group must pass the same patch, whatever their own loaders give.
            items = layout.from_leader(as_items(decollate_batch(batch), f"batch {number}"))
            yield items, derive_seed(seed, number, 1)
    raise ValueError("The data loader has run out of batches. It must give some each time that it is iterated over.")


class _NumberedBatches(Dataset):
    """An endless sequence of batches."""

    def __init__(self, examples: Any, batch_size: int, seed: int, shuffle: bool) -> None:
        self.examples = examples
        self.batch_size = batch_size
        self.seed = seed
        shapes = examples if shape_keys(examples) is not None else SimpleNamespace(shapes=[()] * len(examples))
        self._sampler = ShapeBatchSampler(shapes, batch_size, shuffle, derive_seed(seed), num_replicas=1, rank=0)
        self._chances = _chances(shape_keys(shapes) or [], batch_size)
        self._order = list(self._sampler)
        self.per_epoch = len(self._order)

    def __getitem__(self, number: int) -> Batch:
        epoch, position = divmod(number, self.per_epoch)
        if epoch != self._sampler.epoch:
            self._sampler.set_epoch(epoch)
            self._order = list(self._sampler)
        dice = np.random.default_rng(derive_seed(self.seed, number, 3))
        while self._sampler.shuffle and dice.random() >= self._chances[self._order[position][0]]:
            position = int(dice.integers(self.per_epoch))
        indices = np.resize(self._order[position], self.batch_size).tolist()
        _seed(self.examples, derive_seed(self.seed, number, 0))
        items = [item for index in indices for item in as_items(self.examples[index], f"item {index}")]
        return items, derive_seed(self.seed, number, 1)


def _chances(shapes: Sequence[tuple[int, ...]], batch_size: int) -> np.ndarray:
    """How likely each example's batch is to be kept. A model would learn by heart the scans that are often repeated."""
    counts = Counter(shapes)
    filled = np.array([counts[shape] / math.ceil(counts[shape] / batch_size) for shape in shapes])
    return filled / filled.max()


def _with_labels_as_bytes(batch: Batch) -> Batch:
    """In a worker, so that a quarter of the memory is shared. Maps with other values stay, for the trainer to judge."""
    for item in batch[0]:
        if isinstance(item.get("label"), torch.Tensor) and fits_in_bytes(item["label"]):
            item["label"] = item["label"].to(torch.uint8)
    return batch


def _seed(dataset: Any, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    # MONAI's transforms have generators of their own. Searching all of a large dataset for them would be slow.
    set_rnd(getattr(dataset, "transform", None) if hasattr(dataset, "shapes") else dataset, seed)


def _outlive_sigterm(worker: int) -> None:
    """A cluster's scheduler signals all processes of a job, and the step that is under way still needs the workers."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
