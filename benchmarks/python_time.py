"""The host's time for a step, which a GPU has to wait for."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.harness import Row

_WORKS = {
    "sample": ("denoiser, a step of a sample that isn't replayed", 1.0),
    "forward": ("denoiser, forward", 1.0),
    "train": ("denoiser, training step", 1.2),
    "control": ("ControlNet, forward", 1.0),
    "autoencoder": ("autoencoder, training step", 1.2),
}


@cache
def host_seconds() -> dict[str, list[float]]:
    """Ours and MONAI's, for each step."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = sys.executable, "-m", "benchmarks.without_kernels"
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))


def run(device: str) -> Iterator[Row]:
    for step, (work, share) in _WORKS.items():
        ours, peer = host_seconds()[step]
        yield Row(work, "the host's time", 1e3 * ours, 1e3 * peer, "ms", at_most=share)
