"""The bound on the memory that scans take while they wait for the network, or to be written."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError


class MemoryQueue:
    """
    Admits numbered inputs to memory in their order, while they fit. One that would be alone is admitted at any size.

    Args:
        limit: gives the bytes that all admitted inputs may take together. It is asked anew for each decision.
    """

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self._held: dict[int, int] = {}
        self._decided: set[int] = set()
        self._turn = 0
        self._closed = False

    def reserve(self, number: int, size: int) -> None:
        """Wait until this input may take `size` bytes."""

        def may_enter() -> bool:
            # In order, or later inputs could fill the memory while the network waits for this one.
            return self._turn == number and (not self._held or sum(self._held.values()) + size <= self._limit())

        with self._changed:
            self._changed.wait_for(lambda: self._closed or may_enter())
            if self._closed:
                raise CancelledError
            self._held[number] = size
            self.pass_turn(number)

    def pass_turn(self, number: int) -> None:
        """This input won't reserve anything more, so later ones need not wait for it."""
        with self._changed:
            if number >= self._turn:
                self._decided.add(number)
            while self._turn in self._decided:
                self._decided.remove(self._turn)
                self._turn += 1
            self._changed.notify_all()

    def release(self, number: int) -> None:
        """This input's memory is free again."""
        with self._changed:
            self._held.pop(number, None)
            self._changed.notify_all()

    def close(self) -> None:
        """Cancel the inputs that are still waiting."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
