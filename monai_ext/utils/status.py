"""The exit status for an error: 2 if a job was refused before it did anything, and 1 if it failed part-way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

__all__: list[str] = []

_MARK = "_monai_ext_work_under_way"


@contextmanager
def work_under_way() -> Iterator[None]:
    """Surround the part of a job that changes things. An error that leaves it keeps its type, but means status 1."""
    try:
        yield
    except Exception as error:
        setattr(error, _MARK, True)
        raise


def exit_status(error: BaseException) -> int:
    """1 if the error, or one that it was raised in place of, interrupted `work_under_way`. Otherwise 2."""
    if getattr(error, _MARK, False):
        return 1
    earlier = error.__cause__ or error.__context__
    return exit_status(earlier) if earlier else 2
