"""Reading and preprocessing scans, the latent cache, and datasets of latents."""

from monai_ext.data.cache import LatentCache
from monai_ext.data.dataset import LatentDataset, OnTheFlyDataset
from monai_ext.data.errors import CacheError, ScanError
from monai_ext.data.labels import LoadAlignedLabeld
from monai_ext.data.modality import MODALITIES
from monai_ext.data.preprocessing import Preprocessing
from monai_ext.data.sampler import ShapeBatchSampler

__all__ = [
    "MODALITIES",
    "CacheError",
    "LatentCache",
    "LatentDataset",
    "LoadAlignedLabeld",
    "OnTheFlyDataset",
    "Preprocessing",
    "ScanError",
    "ShapeBatchSampler",
]
