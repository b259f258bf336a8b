"""What became of each input of a job."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """
    What became of each input of a job.

    Attributes:
        done: by each input's path, what was done for it, such as ``"encoded"``, ``"updated"`` or ``"unchanged"``.
        failed: by each input's path, why nothing could be done.

    Example:
        >>> print(Report(done={"a.nii.gz": "encoded", "b.nii.gz": "unchanged"}))
        1 encoded, 1 unchanged
    """

    done: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = Counter(self.done.values()) + Counter(failed=len(self.failed))
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "nothing to do"


class FailedInputsError(RuntimeError):
    """
    Some inputs failed, and all others are done. `report` says which and why.

    Example:
        >>> error = FailedInputsError(Report(failed={"a.nii.gz": "a.nii.gz is empty (0 bytes)."}))
        >>> list(error.report.failed)
        ['a.nii.gz']
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        paths = sorted(self.report.failed)
        shown = paths if len(paths) <= 20 else [*paths[:20], "…"]
        return "\n  ".join([f"{len(paths)} of {len(paths) + len(self.report.done)} inputs failed:", *shown])
