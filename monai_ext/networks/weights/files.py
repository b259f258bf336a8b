"""Reading a weights file without running any code that it holds."""

from __future__ import annotations

import os
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, SpaceKeys, TraceKeys

# What NVIDIA's checkpoints hold besides tensors: their `scale_factor` is a MetaTensor with the header of a latent's
# file, and their `loss` may be a NumPy scalar. NumPy 1 and 2 pickle the same two functions under different names.
_ALLOWED: list[Any] = [
    *(MetaTensor, MetaKeys, SpaceKeys, TraceKeys, np.ndarray, np.dtype),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
        for function in (np.float32().__reduce__()[0], np.empty(0).__reduce__()[0])
        for core in ("core", "_core")
    ),
]


def is_safetensors(path: Path) -> bool:
    """Tell by the content: files in a hub cache have no extension."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_file(path: str | os.PathLike, device: str = "cpu") -> Any:
    """Read a safetensors or PyTorch file. The latter's tensors go to this device."""
    path = Path(path)
    try:
        if is_safetensors(path):
            return safetensors.torch.load(path.read_bytes())
        # On leaving, `safe_globals` forbids all that it was given, even what MONAI or the caller had allowed before.
        added = [each for each in _ALLOWED if each not in torch.serialization.get_safe_globals()]
        with path.open("rb") as file, torch.serialization.safe_globals(added):
            return torch.load(file, map_location=device, weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        refused = re.search(r"(?:GLOBAL |got <class ')([\w.]+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise ValueError(
                f"{path} holds a pickled {refused[1]}, and loading it could run code. "
                "If you trust the file, load it yourself and save only its state dict."
            ) from error
        raise ValueError(f"{path} is not a weights file, or is damaged. Download or save it again.") from error
