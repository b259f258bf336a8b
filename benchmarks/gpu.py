"""The GPU back end in float16, beside MONAI's best case. `python -m tests.cuda.model` counts the same cases."""

from __future__ import annotations

from typing import NamedTuple

LARGE, CUBE = (256, 256, 128), (128, 128, 128)


class Case(NamedTuple):
    """A piece of work, with the least speed-up and the largest share of MONAI's peak that it is held to."""

    step: str
    size: tuple[int, int, int]
    speed: float
    peak: float
    num_splits: int = 1
    triton: bool = True

    def __str__(self) -> str:
        splits = f", num_splits={self.num_splits}" if self.num_splits > 1 else ""
        return f"{self.step} {'×'.join(map(str, self.size))}{splits}{'' if self.triton else ', without Triton'}"


CASES = [
    Case("encode", LARGE, 2.2, 1.0),
    Case("decode", LARGE, 2.0, 0.65),
    Case("encode", LARGE, 1.7, 0.5, num_splits=4),
    Case("decode", LARGE, 1.7, 0.5, num_splits=4),
    Case("encode", LARGE, 1.7, 1.0, triton=False),
    Case("decode", LARGE, 1.3, 0.65, triton=False),
    Case("train", CUBE, 3.0, 0.35),
    Case("frozen", CUBE, 3.0, 0.4),
]
