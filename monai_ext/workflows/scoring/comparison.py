"""All that was found about the samples of one modality."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from monai_ext.workflows.scoring.copies import CopySearch, Finding
from monai_ext.workflows.scoring.labels import LabelScore, compare_labels
from monai_ext.workflows.scoring.realism import Realism
from monai_ext.workflows.scoring.segmenter import Use
from monai_ext.workflows.scoring.summaries import Summary


@dataclass(frozen=True)
class Comparison:
    """
    The samples of one modality beside the real scans.

    Attributes:
        modality: its name.
        samples: its samples.
        real: its real scans. There may be none, and yet others of its kind to search for copies.
        search: that for copies, among all real scans of its kind.
        realism: how far apart the two sets are, if it has real scans.
        use: what the segmenters reached, or why none was trained.
    """

    modality: str
    samples: Sequence[Summary]
    real: Sequence[Summary]
    search: CopySearch
    realism: Realism | None
    use: Use | str

    @cached_property
    def labels(self) -> dict[int, LabelScore]:
        """The intensities under each label, if both sets have label maps."""
        known = [each.medians for each in self.real]
        return compare_labels([each.medians for each in self.samples], known) if any(known) else {}

    def closest_first(self) -> list[tuple[Summary, Finding]]:
        """Return each sample with its finding: the copies first, and all by how far they are from being one."""

        def order(sample: Summary) -> tuple[bool, float]:
            finding = self.search.findings[sample]
            return not finding.is_copy, finding.match.distance / finding.threshold

        return [(sample, self.search.findings[sample]) for sample in sorted(self.samples, key=order)]

    def paths_found(self, is_copy: bool | None) -> list[str]:
        """Return the paths of the samples that are copies, that aren't, or for None that were not checked."""
        return sorted({sample.path for sample in self.samples if self.search.findings[sample].is_copy is is_copy})
