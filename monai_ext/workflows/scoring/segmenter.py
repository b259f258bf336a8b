"""What samples are good for: a small segmenter learns from each set in the same way, and is tested by its Dice."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from monai.data.utils import dense_patch_slices
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm.auto import trange

from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.io.label_maps import read_label_map
from monai_ext.workflows.scoring.summaries import Summary, read_image, split_real

DICE_KEYS = ("trained_on_real", "trained_on_samples", "samples_to_masks")

_HELD_OUT_EVERY = 5
# Larger scans are coarsened to this many voxels, so that a patch shows enough of the body to tell organs apart.
_MOST_VOXELS = 128**3
_LONGEST_PATCH = 48
_WINDOW = 64
_MULTIPLE = 4
_BATCH_SIZE = 4
# The patches of this many steps are in memory at a time.
_SHUFFLED_STEPS = 32


@dataclass(frozen=True)
class Use:
    """
    What the two segmenters reached.

    Attributes:
        dice: by the names in `DICE_KEYS`.
        tested_on: how many real scans were kept from the first segmenter.
        held_out: whether the user had held those out, so that the generator hasn't seen them either.
    """

    dice: dict[str, float]
    tested_on: int
    held_out: bool


def measure_use(samples: Sequence[Summary], real: Sequence[Summary], steps: int, device: torch.device) -> Use | str:
    """Train and test a segmenter for each set, or return the reason why that isn't done."""
    samples = [summary for summary in samples if summary.medians]
    real = [summary for summary in real if summary.medians]
    if not samples or not real:
        return "both sets need label maps that aren't empty"
    training, test, held_out = split_real(real, _HELD_OUT_EVERY)
    if not test:
        return "it takes the label maps of two real patients"
    if not _labels_of(samples) & _labels_of(training) or not _labels_of(test) & _labels_of(training):
        return "the label maps have no label in common"
    if not steps:
        return "--segmenter-steps is 0"

    recipe = _Recipe(training, steps, device)
    on_real = recipe.train(training, "Segmenter of real scans")
    on_samples = recipe.train(samples, "Segmenter of samples")
    values = [recipe.dice(on_real, test), recipe.dice(on_samples, test), recipe.dice(on_real, samples)]
    return Use(dict(zip(DICE_KEYS, values, strict=True)), len(test), held_out)


class _Recipe:
    """All that the two segmenters share. The labels, the spacing and the patch's size are the real training scans'."""

    def __init__(self, real: Sequence[Summary], steps: int, device: torch.device) -> None:
        self.steps = steps
        self.device = device
        self.labels = np.array(sorted(_labels_of(real)))
        spacing = np.median([summary.geometry.spacing for summary in real], axis=0)
        lengths = np.median([np.multiply(each.geometry.spacing, each.geometry.extent) for each in real], axis=0)
        self.spacing = np.maximum(spacing, (lengths.prod() / _MOST_VOXELS) ** (1 / 3)).tolist()
        self.patch = _rounded_up((lengths / self.spacing).round().clip(2 * _MULTIPLE, _LONGEST_PATCH))

    @torch.enable_grad()
    def train(self, scans: Sequence[Summary], title: str) -> nn.Module:
        """Return a segmenter that has learnt from these scans."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network = UNet(3, 1, len(self.labels) + 1, channels=(16, 32, 64), strides=(2, 2), norm="batch")
        network.to(self.device)
        optimizer = torch.optim.Adam(network.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
        for _, (images, classes) in zip(trange(self.steps, desc=title), self._batches(scans), strict=False):
            optimizer.zero_grad()
            loss(network(images.to(self.device)), classes.to(self.device)).backward()
            optimizer.step()
            schedule.step()
        return network.eval()

    @torch.no_grad()
    def dice(self, network: nn.Module, scans: Sequence[Summary]) -> float:
        """Return the mean over the labels of each label's mean Dice in the scans that have it."""
        by_class = defaultdict(list)
        for summary in scans:
            image, truth = self._read(summary)
            padded = _padded(image, _rounded_up(image.shape))
            found = torch.empty_like(padded, dtype=truth.dtype)
            # Each window is reduced to its classes at once, since a whole scan's scores for many labels are huge.
            for window in dense_patch_slices(padded.shape, [_WINDOW] * 3, [_WINDOW] * 3):
                found[window] = network(padded[window][None, None].to(self.device))[0].argmax(dim=0).cpu()
            found = found[tuple(map(slice, image.shape))]
            in_truth, in_found, in_both = (
                each.flatten().bincount(minlength=len(self.labels) + 1)
                for each in (truth, found, truth[truth == found])
            )
            for index in in_truth[1:].nonzero()[:, 0] + 1:
                by_class[int(index)].append(float(2 * in_both[index] / (in_truth[index] + in_found[index])))
        return fmean(map(fmean, by_class.values())) if by_class else 0.0

    def _batches(self, scans: Sequence[Summary]) -> Iterator[tuple[Tensor, Tensor]]:
        random = np.random.default_rng(0)
        order = itertools.chain.from_iterable(random.permutation(len(scans)) for _ in itertools.count())
        patches = itertools.chain.from_iterable(self._patches(scans[index], random) for index in order)
        while True:
            pool = list(itertools.islice(patches, _BATCH_SIZE * min(self.steps, _SHUFFLED_STEPS)))
            for batch in random.permutation(len(pool)).reshape(-1, _BATCH_SIZE):
                images, classes = zip(*(pool[index] for index in batch), strict=True)
                yield torch.stack(images)[:, None], torch.stack(classes)[:, None]

    def _patches(self, summary: Summary, random: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Cut about as many patches as would fill the scan. Every other one holds a labelled voxel."""
        image, classes = (_padded(volume, self.patch) for volume in self._read(summary))
        labelled = classes.nonzero().numpy()
        room = np.subtract(image.shape, self.patch)
        for number in range(1 + math.ceil(image.numel() / math.prod(self.patch))):
            corner = random.integers(room + 1)
            if number % 2 and len(labelled):
                corner = (random.choice(labelled) - random.integers(self.patch)).clip(0, room)
            box = tuple(map(slice, corner, corner + self.patch))
            yield image[box].clone(), classes[box].clone()

    def _read(self, summary: Summary) -> tuple[Tensor, Tensor]:
        """Return an image and its classes, which number the labels from 1. Other labels are background."""
        image, geometry = read_image(summary.scan, self.spacing)
        labels = read_label_map(str(label_map_path(summary.scan))).on_image(geometry, summary.scan.path)
        classes = np.where(np.isin(labels, self.labels), np.searchsorted(self.labels, labels) + 1, 0)
        return image[summary.channel].clamp_(0, 1), torch.from_numpy(classes).int()


def _labels_of(summaries: Sequence[Summary]) -> set[int]:
    return {label for summary in summaries for label in summary.medians}


def _rounded_up(size: Sequence[float]) -> list[int]:
    return [math.ceil(length / _MULTIPLE) * _MULTIPLE for length in size]


def _padded(volume: Tensor, least: Sequence[int]) -> Tensor:
    x, y, z = (max(wanted - length, 0) for wanted, length in zip(least, volume.shape, strict=True))
    return pad(volume, (0, z, 0, y, 0, x))
