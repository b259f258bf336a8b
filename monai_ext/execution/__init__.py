"""How one pass through the encoder or the decoder runs: its plan, its boxes, recomputation and offloading. Internal."""

from monai_ext.execution.progress import report_progress

__all__ = ["report_progress"]
