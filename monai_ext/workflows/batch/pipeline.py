"""Running the network over many inputs: read ahead, compute, write behind, and carry on past a bad one."""

from __future__ import annotations

import errno
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from monai_ext.data.transforms.geometry import Geometry
from monai_ext.parallel import Layout, RankError
from monai_ext.runtime.runtime import Runtime
from monai_ext.utils.hardware import free_memory
from monai_ext.utils.status import changing_files
from monai_ext.workflows.batch.read_ahead import MemoryQueue
from monai_ext.workflows.batch.report import FailedInputsError, Report

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_THREADS = 8
# For the scans that are read ahead. A network on the CPU takes up to 0.7 besides.
_FRACTION_OF_FREE_MEMORY = 0.2


@dataclass
class Job:
    """
    The work for one input, once it has been read.

    Attributes:
        volumes: what the network must run on, each ``[C, X, Y, Z]``. There may be none.
        finish: writes the network's results, and returns a word for the report.
        abandon: tidies up if the network or `finish` fails.
        options: further arguments for the network, by keyword.
    """

    volumes: Iterable[torch.Tensor]
    finish: Callable[[list[Any]], str]
    abandon: Callable[[], None] = lambda: None
    options: dict[str, Any] = field(default_factory=dict)


#: Takes the bytes that an input will need until it is written, and waits until there is room for them.
Reserve = Callable[[int], None]
#: Reads one input. It calls `Reserve` once, before it reads anything large.
Reader = Callable[[Reserve], Job]


def run_jobs(
    title: str,
    readers: Mapping[str, Reader | Sequence[Reader]],
    network: Callable[..., Any] = lambda batch: batch,
    runtime: Runtime | None = None,
    then: Callable[[], None] = lambda: None,
) -> Report:
    """
    Share the inputs among the groups of ranks, and do them all. Raises `FailedInputsError` on every rank if any failed.

    Only a group's leader touches files. It hands each volume to the other ranks, so they can't disagree about one.

    Args:
        title: of the progress bar.
        readers: by each input's path, a function that reads it. The same inputs on every rank. An input with several
            outputs may have a list with a function for each. If that list is empty, the input is `unchanged`.
        network: takes a batch of one volume.
        runtime: that of the network. Without one, this process does all the inputs.
        then: is called on every rank after the last input, also if some failed.
    """
    layout = runtime.layout if runtime else Layout()
    report = Report()
    tasks = [(name, reader) for name, own in readers.items() for reader in ([own] if callable(own) else own)]
    with changing_files():
        if layout.is_leader:
            memory = MemoryQueue(partial(_memory_for_inputs, runtime))
            _Leader(network, layout, memory, report).run(layout.share(tasks), title)
        else:
            _follow(network, layout)

    total = Report(done={name: "unchanged" for name, own in readers.items() if not own})
    for part in layout.collect(report):
        total.done |= dict(sorted(part.done.items()))
        total.failed |= part.failed
    total.done = {name: outcome for name, outcome in total.done.items() if name not in total.failed}
    if layout.is_main:
        logger.info("%s: %s.", title, total)
    then()
    layout.collect(None)  # torchrun stops all ranks once one exits with an error, which must not cut the summary off.
    if total.failed:
        raise FailedInputsError(total)
    return total


def failing(error: Exception) -> Reader:
    """The reader of an input that is already known to be unusable."""

    def read(_: Reserve) -> Job:
        raise error

    return read


def image_memory(geometry: Geometry) -> int:
    """The bytes to reserve for an image that is brought from one of its grids to the other: two float32 copies."""
    voxels = max(math.prod(geometry.padded_size), math.prod(geometry.original_size))
    return 2 * 4 * voxels * len(geometry.intensity_ranges)


@contextmanager
def attempt(name: str, report: Report, survivable: Callable[[Exception], bool] = lambda _: True) -> Iterator[None]:
    """Record an error in the report, so that one input's failure doesn't stop the others."""
    try:
        yield
    except Exception as error:
        if not survivable(error):
            raise
        reason = str(error) or repr(error)
        message = reason if name in reason else f"{name}: {reason}"
        if report.failed.get(name) != message:
            logger.error("%s", message)
        report.failed[name] = message
        logger.debug("It was raised here:", exc_info=True)


def on_main(layout: Layout, function: Callable[[], T]) -> T:
    """Call a function on one rank of the world. Every rank gets its result, or its refusal."""
    outcome: Any = None
    if layout.is_main:
        try:
            outcome = function()
        except (ValueError, OSError) as error:
            outcome = error
    outcome = layout.collect(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def io_threads() -> int:
    """How many threads read, and how many write: one for each of this process's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), _MOST_THREADS)


def _memory_for_inputs(runtime: Runtime | None) -> int:
    if runtime and runtime.max_memory and runtime.device.type == "cpu":
        return 0  # The user has said that this very memory is short, so inputs go through one at a time.
    return int((free_memory(torch.device("cpu")) or 0) * _FRACTION_OF_FREE_MEMORY)


class _Leader:
    """Runs the network in the calling thread, while other threads read the next inputs and write the last results."""

    def __init__(self, network: Callable[..., Any], layout: Layout, memory: MemoryQueue, report: Report) -> None:
        self.network = network
        self.layout = layout
        self.memory = memory
        self.report = report
        self.disk_is_full = False

    def run(self, tasks: Sequence[tuple[str, Reader]], title: str) -> None:
        threads = io_threads()
        tried = 0
        writes: deque[Future] = deque()
        with ThreadPoolExecutor(threads) as reading, ThreadPoolExecutor(threads) as writing, closing(self.memory):
            upcoming = (reading.submit(self._read, number, reader) for number, (_, reader) in enumerate(tasks))
            reads = deque(islice(upcoming, threads))
            for number, (name, _) in enumerate(tqdm(tasks, title, unit="scan", disable=not self.layout.is_main)):
                reads.extend(islice(upcoming, 1))
                computed = self._compute(name, reads.popleft())
                tried += 1
                if computed:
                    if len(writes) == threads:
                        writes.popleft().result()
                    writes.append(writing.submit(self._write, number, name, *computed))
                    del computed  # It would keep the scan alive while the next one is read.
                else:
                    self.memory.release(number)
                if self.disk_is_full:
                    break
        self.layout.from_leader(None)

        left = {name for name, _ in tasks[tried:]} - self.report.failed.keys()
        if left:
            logger.error("The disk is full, so %d more were not tried. Make room and run the command again.", len(left))
            self.report.failed |= {name: f"{name} was not tried, because the disk is full." for name in left}

    def _read(self, number: int, reader: Reader) -> Job:
        try:
            return reader(partial(self.memory.reserve, number))
        finally:
            self.memory.pass_turn(number)

    def _compute(self, name: str, reading: Future[Job]) -> tuple[Job, list[Any]] | None:
        job = None
        with attempt(name, self.report):
            job = reading.result()
        if job is None:
            return None
        with attempt(name, self.report, lambda error: self.layout.group is None or _is_refusal(error)):
            volumes = job.volumes
            job.volumes = ()  # So that they are freed before the results are written.
            with _abandoning(job):
                return job, list(map(partial(self._call_network, job.options), volumes))
        return None

    def _call_network(self, options: dict[str, Any], volume: torch.Tensor) -> Any:
        self.layout.from_leader((volume, options))
        return self.network(volume[None], **options)

    def _write(self, number: int, name: str, job: Job, results: list[Any]) -> None:
        with attempt(name, self.report), _abandoning(job):
            try:
                self.report.done[name] = job.finish(results)
            except OSError as error:
                self.disk_is_full |= error.errno in (errno.ENOSPC, errno.EDQUOT)
                raise
            finally:
                results.clear()
                self.memory.release(number)


def _follow(network: Callable[..., Any], layout: Layout) -> None:
    """Take part in each of the leader's calls of the network."""
    while True:
        call: Any = layout.from_leader(None)
        if call is None:
            return
        volume, options = call
        try:
            network(volume[None], **options)
        except Exception as error:
            if not _is_refusal(error):
                raise
            if isinstance(error, OSError):  # The leader reports the volume, but can't know about this rank's disk.
                logger.warning("%s", error)


def _is_refusal(error: Exception) -> bool:
    """Whether all ranks of a group turned a volume down together. After any other error they may be out of step."""
    return isinstance(error, ValueError | RankError) or (isinstance(error, OSError) and error.errno is None)


@contextmanager
def _abandoning(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception:
        job.abandon()
        raise
