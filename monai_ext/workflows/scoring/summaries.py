"""Reading scans one at a time, and keeping of each only what the scores need."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation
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
from monai_ext.workflows.batch.pipeline import attempt
from monai_ext.workflows.batch.report import Report
from monai_ext.workflows.scoring.fingerprints import fingerprint
from monai_ext.workflows.scoring.labels import median_by_label
from monai_ext.workflows.scoring.slices import cut_slices

__all__: list[str] = []


@dataclass(frozen=True)
class Summary:
    """
    What is kept of one contrast of a scan. Its size doesn't depend on the scan's.

    Attributes:
        scan: the scan.
        channel: the contrast's place among the scan's.
        geometry: where its voxels lie.
        features: those of its slices, `[planes, slices, F]`.
        fingerprint: the few numbers by which its copies are found.
        medians: the median intensity under each label, if its label map was read.
    """

    scan: Scan
    channel: int
    geometry: Geometry
    features: Tensor
    fingerprint: Tensor
    medians: dict[int, float]

    @property
    def path(self) -> str:
        """The file that holds the contrast."""
        return str(self.scan.paths[self.channel] if self.scan.other_paths else self.scan.path)

    @property
    def patient(self) -> str:
        """Whose scan it is. A scan that names nobody is a patient of its own."""
        patient = self.scan.fields.get("patient")
        return str(self.scan.path if patient in (None, "") else patient)


@dataclass(frozen=True)
class Summariser:
    """
    Summarises the contrasts whose modality has a field of view, and names in `report` the files that can't be used.

    Attributes:
        fields_of_view: by modality, the lengths in mm along the RAS axes that slices cover.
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

    def __call__(self, scans: Sequence[Scan], title: str) -> dict[str, list[Summary]]:
        """Return the summaries by modality."""
        summaries = defaultdict(list)
        for scan in tqdm(scans, title, unit="scan"):
            with attempt(str(scan.path), self.report, lambda error: isinstance(error, ScanError)):
                for modality, summary in self._summarise(scan):
                    summaries[modality].append(summary)
                self.report.done[str(scan.path)] = "scored"
        return dict(summaries)

    def _summarise(self, scan: Scan) -> list[tuple[str, Summary]]:
        modalities = scan.checked_modalities()
        image, geometry = read_image(scan)
        if not self.fields_of_view.keys() & modalities:
            raise ScanError(f"{scan.path} is {scan.checked_modality()}, but the other set has no such scan to use.")
        labels = self._read_labels(scan, geometry) if set(modalities).intersection(self.labelled) else None
        summaries = []
        for channel, modality in enumerate(modalities):
            if modality not in self.fields_of_view:
                continue
            contrast = image[channel]
            medians = {} if labels is None else median_by_label(contrast, labels, default_intensity_range(modality))
            contrast.clamp_(0, 1)
            slices = cut_slices(contrast, geometry.spacing, self.fields_of_view[modality], self.slices)
            summary = Summary(scan, channel, geometry, self.extract(slices), fingerprint(contrast), medians)
            summaries.append((modality, summary))
        return summaries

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
    patients = list(dict.fromkeys(summary.patient for summary in real))
    chosen = set(random.Random(0).sample(patients, len(patients))[1::every])
    return (
        [each for each in real if each.patient not in chosen],
        [each for each in real if each.patient in chosen],
        False,
    )


def read_image(scan: Scan, spacing: Sequence[float] | None = None) -> tuple[Tensor, Geometry]:
    """Read a scan `[contrasts, X, Y, Z]` in RAS, scaled as for encoding, by default on its own voxels."""
    volume = _open(scan)
    if spacing is None and volume.slice_positions is not None:
        spacing = _along_ras_axes(volume, _voxel_size(volume))
    return Preprocessing(spacing=spacing, pad_to=1)(scan)


def common_fields_of_view(samples: Sequence[Scan], real: Sequence[Scan]) -> dict[str, list[float]]:
    """Return for each modality of both sets the lengths in mm along the RAS axes that their typical scans cover."""
    drawn = _median_lengths(samples)
    known = _median_lengths(real)
    if not drawn.keys() & known.keys():
        for scan in (samples[0], real[0]):
            _open(scan)  # This names the fault that is likely to be that of a whole set.
    return {modality: list(map(min, drawn[modality], known[modality])) for modality in drawn.keys() & known.keys()}


def _median_lengths(scans: Sequence[Scan]) -> dict[str, list[float]]:
    """Return for each modality the scans' median lengths in mm along the RAS axes, from their headers."""
    lengths = defaultdict(list)
    for scan in scans:
        with suppress(ScanError):  # The scan is reported when its turn comes.
            volume = _open(scan)
            for modality in scan.checked_modalities():
                lengths[modality].append(_along_ras_axes(volume, _voxel_size(volume) * volume.grid_size))
    return {modality: np.median(each, axis=0).tolist() for modality, each in lengths.items()}


def _open(scan: Scan) -> Volume:
    return open_contrasts(scan.paths, len(scan.checked_modalities()), MAX_VOXELS, uneven=True)[0]


def _voxel_size(volume: Volume) -> np.ndarray:
    return voxel_sizes(in_millimetres(volume.affine, volume.unit))


def _along_ras_axes(volume: Volume, values: np.ndarray) -> list[float]:
    return values[io_orientation(volume.affine)[:, 0].argsort()].tolist()
