"""Real processes that run test functions together, over NCCL if there is a GPU for each and over gloo otherwise."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

SECONDS = 60


def device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _serve(rank, size, store, connection):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if on_gpus := torch.cuda.device_count() >= size:
        torch.cuda.set_device(rank)
    backend, timeout = "nccl" if on_gpus else "gloo", timedelta(seconds=2 * SECONDS)
    dist.init_process_group(backend, store, timeout, world_size=size, rank=rank)
    while True:
        function, args = connection.recv()
        try:
            connection.send((True, function(*args)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class World:
    """`size` ranks. They stay up between calls, because starting them takes longer than most tests."""

    def __init__(self, size):
        self.size, self.processes, self.connections = size, [], []

    def _start(self):
        self.folder = TemporaryDirectory()
        context, store = multiprocessing.get_context("spawn"), Path(self.folder.name, "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, store, theirs), daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)

    def run(self, function, *args, ranks=None):
        """Call `function` on every rank, and return what `ranks` (by default, all) give back."""
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, args))
        results, waiting = {}, {self.connections[rank]: rank for rank in ranks or range(self.size)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), SECONDS)
            succeeded, result = ready[0].recv() if ready else (False, f"ranks {list(waiting.values())} hang")
            if not succeeded:
                self.stop()
                raise AssertionError(result)
            results[waiting.pop(ready[0])] = result
        return [results[rank] for rank in sorted(results)]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.connections = [], []
