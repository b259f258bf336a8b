"""How the native code is compiled. `setup.py` runs this file too, so it imports only the standard library."""

from __future__ import annotations

import hashlib
import platform
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCE = FOLDER / "kernels.cpp"
HEADERS = sorted(FOLDER.glob("*.h"))

FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"]
INSTRUCTION_SETS = {"portable": [], "avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx2", "-mfma"]}
"""The flags for each library, slowest first. One library for each set keeps its instructions out of the others."""


def instruction_sets() -> list[str]:
    """The libraries to build on this kind of machine, whatever its own processor can do."""
    return list(INSTRUCTION_SETS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]


def library_name(instructions: str) -> str:
    """The name holds a digest of the sources, so a library that was built from other sources is never loaded."""
    sources = "".join(path.read_text(encoding="utf-8") for path in (SOURCE, *HEADERS))
    return f"{instructions}.{hashlib.sha256(sources.encode()).hexdigest()[:12]}.so"
