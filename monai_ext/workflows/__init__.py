"""What the commands and the bundle configs call."""

from monai_ext.workflows.config import check_keys, run_job
from monai_ext.workflows.report import FailedInputsError, Report

__all__ = [
    "FailedInputsError",
    "Report",
    "check_keys",
    "run_job",
]
