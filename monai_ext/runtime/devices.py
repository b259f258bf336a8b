"""Choosing a device."""

from __future__ import annotations

import os

import torch


def choose_device(name: torch.device | str | None) -> torch.device:
    """Return the device of this name, or without one this rank's GPU if there is one, and else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {name!r}, but it must be like 'cpu', 'cuda' or 'cuda:1'.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator is not None and accelerator.type == device.type else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= count:
        raise ValueError(
            f"The device {device.type}:{index} is needed, but PyTorch sees {count} of that kind. Start no more "
            "processes on a machine than it has GPUs, or use the device 'cpu'."
        )
    return torch.device(device.type, index)
