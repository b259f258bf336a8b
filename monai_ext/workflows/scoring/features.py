"""The network that turns a slice into a vector of features."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from monai_ext.workflows.scoring.slices import SLICE_SIZE

_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}

FeatureExtractor = Callable[[Tensor], Tensor]

_BATCH_SIZE = 8


class HubFeatures(nn.Module):
    """
    The pooled features of an image model of `transformers`, for RGB images with values from 0 to 1.

    Attributes:
        revision: the commit on the Hub that it was loaded from, or None for a folder.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            from huggingface_hub import hf_hub_download
            from transformers import AutoModel, ImageProcessingMixin
        except ImportError as error:
            raise ValueError(
                f"The features of {name} need the extra [score] of this package. Run `pip install transformers`."
            ) from error
        try:
            self.revision = None
            if not os.path.isdir(name):
                self.revision = Path(hf_hub_download(name, "config.json", revision=_REVISIONS.get(name))).parent.name
            model, loading = AutoModel.from_pretrained(
                name, revision=self.revision, trust_remote_code=False, output_loading_info=True
            )
            # Only the processor's settings are read, because the processor itself needs torchvision.
            settings, _ = ImageProcessingMixin.get_image_processor_dict(name, revision=self.revision)
            self.mean = settings["image_mean"]
            self.std = settings["image_std"]
        except Exception as error:  # The errors of the hub and of the models share no base class.
            raise OSError(
                f"{name} could not be loaded as an image model. Check its name. Without a connection, run "
                f"`hf download {name} --local-dir DIR` on another machine, copy DIR here, and give --features DIR. "
                f"The cause: {str(error).strip().splitlines()[0] if str(error) else repr(error)}"
            ) from error
        # The library fills in missing weights at random. A classifier's checkpoint has no pooler, and needs none.
        missing = sorted(loading["missing_keys"])
        if not all("pooler" in key for key in missing):
            raise ValueError(f"{name} lacks weights such as {missing[0]}. Give --features another model.")
        self.has_pooler = not missing
        self.model = getattr(model, "vision_model", model).float()

    def forward(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        output = self.model(pixel_values=(images - mean) / std)
        pooled = output.get("pooler_output") if self.has_pooler else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled


def load_extractor(features: str | os.PathLike | FeatureExtractor, device: torch.device) -> FeatureExtractor:
    """Return the extractor that `features` names, after trying it once."""
    extractor = features if callable(features) else HubFeatures(os.path.expanduser(features))
    if isinstance(extractor, nn.Module):
        extractor.to(device).eval()
    extract_features(extractor, torch.linspace(0, 1, SLICE_SIZE).expand(2, SLICE_SIZE, -1), device)
    return extractor


@torch.no_grad()
def extract_features(extractor: FeatureExtractor, slices: Tensor, device: torch.device) -> Tensor:
    """Return the features `[..., F]` of grey slices `[..., SLICE_SIZE, SLICE_SIZE]`, in float32 on the CPU."""
    results = []
    for batch in slices.reshape(-1, 1, SLICE_SIZE, SLICE_SIZE).split(_BATCH_SIZE):
        result = torch.as_tensor(extractor(batch.to(device).repeat(1, 3, 1, 1)))
        if result.ndim < 2 or len(result) != len(batch) or not result.isfinite().all():
            raise ValueError(
                f"features must give a vector of finite numbers for each image, but for {len(batch)} images it gave "
                f"a tensor of shape {list(result.shape)}, with {int((~result.isfinite()).sum())} that aren't finite."
            )
        results.append(result.flatten(1).float().cpu())
    return torch.cat(results).unflatten(0, slices.shape[:-2])
