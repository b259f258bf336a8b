"""Reading scans one at a time, and keeping of each only what the scores need."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation
from scipy.ndimage import gaussian_filter
from torch import Tensor
from tqdm.auto import tqdm

from monai_ext.data.errors import ScanError
from monai_ext.data.io.datalist import label_map_path
from monai_ext.data.io.label_maps import read_label_map
from monai_ext.data.io.reading import MAX_VOXELS, open_contrasts
from monai_ext.data.io.volume import Volume, in_millimetres
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.geometry import Geometry
from monai_ext.data.transforms.intensity import default_intensity_range
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.ops.memory import trim_heap
from monai_ext.workflows.batch.pipeline import attempt
from monai_ext.workflows.batch.report import Report
from monai_ext.workflows.scoring.inputs import kind_of
from monai_ext.workflows.scoring.labels import median_by_label
from monai_ext.workflows.scoring.slices import SLICE_SIZE, cut_slices


@dataclass(frozen=True, eq=False)
class Summary:
    """
    What is kept of one contrast of a scan. Its size doesn't depend on the scan's.

    Attributes:
        scan: the scan.
        channel: the contrast's place among the scan's.
        geometry: where its voxels lie.
        features: those of its slices, `[planes, slices, F]`. It is empty unless both sets have its modality.
        medians: the median intensity under each label, if its label map was read.
    """

    scan: Scan
    channel: int
    geometry: Geometry
    features: Tensor
    medians: dict[int, float]

    @property
    def path(self) -> str:
        """The file that holds the contrast."""
        return str(self.scan.paths[self.channel] if self.scan.other_paths else self.scan.path)


Inspector = Callable[[Summary, Tensor], None]


@dataclass(frozen=True)
class Summariser:
    """
    Summarises scans, and names in `report` the files that can't be used.

    Attributes:
        fields_of_view: for each modality of both sets, the lengths in mm along the RAS axes that slices cover.
        slices: how many slices to cut in each plane.
        extract: gives the features of slices.
        labelled: the modalities whose label maps are read.
        report: what became of each file.
    """

    fields_of_view: Mapping[str, Sequence[float]]
    slices: int
    extract: Callable[[Tensor], Tensor]
    labelled: Collection[str]
    report: Report

    def __call__(
        self, scans: Sequence[Scan], title: str, searches: Mapping[str, Inspector]
    ) -> dict[str, list[Summary]]:
        """Return by modality the summaries of the contrasts whose kind is in `searches`, which are shown each image."""
        summaries = defaultdict(list)
        for scan in tqdm(scans, title, unit="scan"):
            with attempt(str(scan.path), self.report, lambda error: isinstance(error, ScanError)):
                for modality, summary in self._summarise(scan, searches):
                    summaries[modality].append(summary)
                self.report.done[str(scan.path)] = "scored"
            trim_heap()  # What is kept of each scan would otherwise pin the megabytes that were freed around it.
        return dict(summaries)

    def blurred(self, modality: str, summary: Summary) -> Summary:
        """Return the summary of the scan after a Gaussian blur of one voxel, or of one pixel if that is larger."""
        image, geometry = read_image(summary.scan)
        width = max(min(geometry.spacing), max(self.fields_of_view[modality]) / SLICE_SIZE)
        blurred = gaussian_filter(image[summary.channel].clamp_(0, 1).numpy(), width / np.array(geometry.spacing))
        return replace(summary, features=self._features(torch.from_numpy(blurred), geometry, modality))

    def _summarise(self, scan: Scan, searches: Mapping[str, Inspector]) -> list[tuple[str, Summary]]:
        modalities = scan.checked_modalities()
        image, geometry = read_image(scan)
        if searches.keys().isdisjoint(map(kind_of, modalities)):
            raise ScanError(f"{scan.path} is {scan.checked_modality()}, but the other set has no such scan to use.")
        labels = self._read_labels(scan, geometry) if set(modalities).intersection(self.labelled) else None
        summaries = []
        for channel, modality in enumerate(modalities):
            if kind_of(modality) not in searches:
                continue
            contrast = image[channel]
            medians = {} if labels is None else median_by_label(contrast, labels, default_intensity_range(modality))
            summary = Summary(
                scan, channel, geometry, self._features(contrast.clamp_(0, 1), geometry, modality), medians
            )
            searches[kind_of(modality)](summary, contrast)
            summaries.append((modality, summary))
        return summaries

    def _features(self, image: Tensor, geometry: Geometry, modality: str) -> Tensor:
        if modality not in self.fields_of_view:
            return torch.empty(0)
        return self.extract(cut_slices(image, geometry.spacing, self.fields_of_view[modality], self.slices))

    def _read_labels(self, scan: Scan, geometry: Geometry) -> np.ndarray | None:
        path = label_map_path(scan)
        if path:
            with attempt(str(path), self.report, lambda error: isinstance(error, ScanError)):
                return read_label_map(path).on_image(geometry, scan.path)
        return None


def split_real(real: Sequence[Summary], every: int) -> tuple[list[Summary], list[Summary], bool]:
    """Return the training scans, the held-out ones, and whether the user chose those. If not, one in `every` is."""
    training = [summary for summary in real if "training" in summary.scan.sections]
    if 0 < len(training) < len(real):
        return training, [summary for summary in real if "training" not in summary.scan.sections], True
    patients = list(dict.fromkeys(summary.scan.patient for summary in real))
    chosen = set(random.Random(0).sample(patients, len(patients))[1::every])
    return (
        [each for each in real if each.scan.patient not in chosen],
        [each for each in real if each.scan.patient in chosen],
        False,
    )


def read_image(scan: Scan, spacing: Sequence[float] | None = None) -> tuple[Tensor, Geometry]:
    """Read a scan `[contrasts, X, Y, Z]` in RAS, scaled as for encoding, by default on its own voxels."""
    volume = _open(scan)
    if spacing is None and volume.slice_positions is not None:
        spacing = _along_ras_axes(volume, _voxel_size(volume))
    return Preprocessing(spacing=spacing, pad_to=1)(scan, strict=False)


def typical_grids(samples: Sequence[Scan], real: Sequence[Scan]) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """
    Return two measures from the scans' headers, in mm along the RAS axes.

    The first is, for each modality of both sets, the lengths that their typical scans cover. The second is, for each
    kind of both sets, the median lengths and the median spacing of the real scans.
    """
    drawn = _grids(samples)
    known = _grids(real)
    kinds: dict[str, list] = defaultdict(list)
    for modality, grids in known.items():
        if kind_of(modality) in map(kind_of, drawn):
            kinds[kind_of(modality)] += grids
    if not kinds:
        for scan in (samples[0], real[0]):
            _open(scan)  # This names the fault that is likely to be that of a whole set.
    fields_of_view = {
        modality: np.minimum(np.median(drawn[modality], axis=0), np.median(known[modality], axis=0))[0].tolist()
        for modality in drawn.keys() & known.keys()
    }
    return fields_of_view, {kind: np.median(grids, axis=0).tolist() for kind, grids in kinds.items()}


def _grids(scans: Sequence[Scan]) -> dict[str, list]:
    """Return for each modality the lengths and the spacing of each of its scans."""
    grids = defaultdict(list)
    for scan in scans:
        with suppress(ScanError):  # The scan is reported when its turn comes.
            volume = _open(scan)
            spacing = _voxel_size(volume)
            for modality in scan.checked_modalities():
                grids[modality].append(
                    [_along_ras_axes(volume, each) for each in (spacing * volume.grid_size, spacing)]
                )
    return grids


def _open(scan: Scan) -> Volume:
    return open_contrasts(scan.paths, len(scan.checked_modalities()), MAX_VOXELS, uneven=True)[0]


def _voxel_size(volume: Volume) -> np.ndarray:
    return voxel_sizes(in_millimetres(volume.affine, volume.unit))


def _along_ras_axes(volume: Volume, values: np.ndarray) -> list[float]:
    return values[io_orientation(volume.affine)[:, 0].argsort()].tolist()
