"""What the commands and the bundle configs call."""

from monai_ext.workflows.config import check_keys, copy_bundle, run_job
from monai_ext.workflows.decoding import decode, reconstruct
from monai_ext.workflows.encoding import encode
from monai_ext.workflows.exchange import export_cache, import_cache
from monai_ext.workflows.report import FailedInputsError, Report
from monai_ext.workflows.runtime import Runtime
from monai_ext.workflows.single_output import reconstructor
from monai_ext.workflows.upkeep import describe_cache, prune_cache, verify_cache

__all__ = [
    "FailedInputsError",
    "Report",
    "Runtime",
    "check_keys",
    "copy_bundle",
    "decode",
    "describe_cache",
    "encode",
    "export_cache",
    "import_cache",
    "prune_cache",
    "reconstruct",
    "reconstructor",
    "run_job",
    "verify_cache",
]
