"""Streams, events, graphs and pinned memory for the pretend GPU, which has none.

A copy on a side stream doesn't happen until something waits for it. So a missing wait gives wrong numbers here, as it
may on a real GPU.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.cuda.graphs import CUDAGraph


class Stream:
    def __init__(self, device=None):
        self.queue = []

    def run(self, count=None):
        for index in range(len(self.queue) if count is None else count):
            if copy := self.queue[index]:
                self.queue[index] = None
                copy()

    def wait_stream(self, other):
        other.run()


class Event:
    mark = None

    def record(self, stream):
        self.mark = stream, len(stream.queue)

    def synchronize(self):
        if self.mark is not None:
            self.mark[0].run(self.mark[1])


@contextmanager
def pretend_streams():
    compute, copy = Stream(), torch.Tensor.copy_

    @contextmanager
    def on(stream):
        def later(target, source, non_blocking=False):
            if CUDAGraph.is_capturing:
                return copy(target, source)
            assert non_blocking and target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
            stream.queue.append(lambda: copy(target, source))
            return target

        with mock.patch.object(torch.Tensor, "copy_", later):
            yield

    def pin(elements, dtype):
        return torch.full([elements], torch.nan, dtype=dtype)

    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple("torch.cuda", Stream=Stream, Event=Event, stream=on, CUDAGraph=CUDAGraph)
        )
        stack.enter_context(mock.patch("torch.cuda.current_stream", lambda device=None: compute))
        stack.enter_context(mock.patch("monai_ext.execution.running.offload.pinned_buffer", pin))
        yield
