"""Process groups, and what their ranks exchange and agree on while they share a volume."""

from monai_ext.parallel.budget import MemoryEstimate
from monai_ext.parallel.errors import RankError
from monai_ext.parallel.layout import Layout, init_layout

__all__ = ["Layout", "MemoryEstimate", "RankError", "init_layout"]
