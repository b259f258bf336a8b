"""Running the network over many inputs: read ahead, compute, write behind, and carry on past a bad one."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from monai_ext.parallel import Layout
from monai_ext.workflows.report import FailedInputsError, Report

__all__ = ["Job", "attempt", "conclude", "on_main", "run_jobs"]

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Job:
    """
    The work for one input, once it has been read.

    Attributes:
        volumes: what the network must run on, each ``[C, X, Y, Z]``. There may be none.
        finish: writes the network's results, and returns a word for the report.
        abandon: tidies up if the network or `finish` fails.
    """

    volumes: Iterable[torch.Tensor]
    finish: Callable[[list[Any]], str]
    abandon: Callable[[], None] = lambda: None


def run_jobs(
    readers: Mapping[str, Callable[[], Job]], network: Callable[[torch.Tensor], Any], layout: Layout, title: str
) -> Report:
    """
    Deal the inputs over the groups of ranks, and do them all. Raises `FailedInputsError` on every rank if any failed.

    Only a group's leader touches files. It hands each volume to the other ranks, so they can't disagree about one.

    Args:
        readers: by each input's path, a function that reads it. The same inputs on every rank.
        network: takes a batch of one volume.
        layout: of the processes.
        title: of the progress bar.
    """
    report = Report()
    if layout.is_leader:
        _lead({name: readers[name] for name in layout.share(list(readers))}, network, layout, title, report)
    else:
        while (volume := layout.from_leader(None)) is not None:
            with suppress(ValueError):  # A refused volume is refused on all ranks, and the leader reports it.
                network(volume[None])

    total = Report()
    for part in layout.collect(report):
        total.done |= part.done
        total.failed |= part.failed
    try:
        return conclude(total, title, layout.is_main)
    finally:  # torchrun stops all ranks once one exits with an error, which must not cut the summary off.
        layout.collect(None)


def conclude(report: Report, title: str, log: bool = True) -> Report:
    """Sum up a job, and raise if any of its inputs failed."""
    if log:
        logger.info("%s: %s.", title, report)
    if report.failed:
        raise FailedInputsError(report)
    return report


@contextmanager
def attempt(name: str, report: Report, kind: type[Exception] = Exception) -> Iterator[None]:
    """Whatever goes wrong with one input must not cost the thousands after it."""
    try:
        yield
    except kind as error:
        reason = str(error) or repr(error)
        report.failed[name] = reason if name in reason else f"{name}: {reason}"
        logger.error("%s", report.failed[name])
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


def _lead(
    readers: Mapping[str, Callable[[], Job]],
    network: Callable[[torch.Tensor], Any],
    layout: Layout,
    title: str,
    report: Report,
) -> None:
    disk_full = False

    def write(name: str, job: Job, results: list[Any]) -> None:
        nonlocal disk_full
        with attempt(name, report), _abandoning(job):
            try:
                report.done[name] = job.finish(results)
            except OSError as error:
                disk_full |= error.errno in (errno.ENOSPC, errno.EDQUOT)
                raise

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        written: Future | None = None
        jobs = tqdm(_ahead(reader, readers), title, len(readers), unit="scan", disable=not layout.is_main)
        for name, reading in jobs:
            with attempt(name, report):
                job = reading.result()
            if name in report.failed:
                continue
            # Any other error may have left the group's ranks out of step, and must end them all.
            with attempt(name, report, Exception if layout.group is None else ValueError):
                with _abandoning(job):
                    results = [network(layout.from_leader(volume)[None]) for volume in job.volumes]
                if written:  # At most one result waits, so memory doesn't grow when the disk is slow.
                    written.result()
                written = writer.submit(write, name, job, results)
            if disk_full:
                break
    layout.from_leader(None)

    if left := [name for name in readers if name not in report.done and name not in report.failed]:
        logger.error("The disk is full, so %d more were not tried. Make room and run the command again.", len(left))
        report.failed |= {name: f"{name} was not tried, because the disk is full." for name in left}


def _ahead(pool: ThreadPoolExecutor, readers: Mapping[str, Callable[[], Job]]) -> Iterator[tuple[str, Future[Job]]]:
    """Each input, while the next one is being read."""
    previous = None
    for name, read in readers.items():
        current = name, pool.submit(read)
        if previous:
            yield previous
        previous = current
    if previous:
        yield previous


@contextmanager
def _abandoning(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception:
        job.abandon()
        raise
