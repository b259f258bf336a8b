"""A CUDA graph for the pretend GPU. It records operators, and replays them on the same buffers.

As on a real GPU, Python's numbers are baked in, nothing has been computed after the capture, and waiting for the device
is refused. Unlike there, reading a buffer that has been freed raises.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Buffer:
    """Stands for a tensor without keeping it alive."""

    def __init__(self, tensor):
        self.tensor = weakref.ref(tensor)


class CUDAGraph(TorchDispatchMode):
    is_capturing = False
    replays = 0

    def capture_begin(self, capture_error_mode):
        self.calls, self.made = [], {}
        CUDAGraph.is_capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        CUDAGraph.is_capturing = False
        for func, _, results in self.calls:
            is_fresh = not (func.is_view or func._schema.is_mutable)
            for tensor in (result.tensor() for result in results if is_fresh):
                if tensor is not None and tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        inputs, outputs = tensors((args, kwargs)), tensors(out)
        if not any(tensor.is_cuda for tensor in inputs + outputs):
            return out
        waits = func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")
        if waits or any(t.is_cpu for t in outputs) or any(t.is_cpu and t.ndim for t in inputs):
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        arguments = tree_map_only(torch.Tensor, self.buffer, (args, kwargs or {}))
        self.calls.append((func, arguments, list(map(self.buffer, outputs))))
        return out

    def buffer(self, tensor):
        if tensor.is_cpu:
            return tensor.clone()
        if id(tensor) not in self.made or self.made[id(tensor)].tensor() is not tensor:
            self.made[id(tensor)] = Buffer(tensor)
        return self.made[id(tensor)]

    def replay(self):
        CUDAGraph.replays += 1
        values = {}

        def read(buffer):
            tensor = values.get(buffer, buffer.tensor())
            assert tensor is not None, "The graph reads a buffer that has been freed."
            return tensor

        with torch._C._DisableAutocast():
            for func, arguments, results in self.calls:
                args, kwargs = tree_map_only(Buffer, read, arguments)
                values.update(zip(results, tensors(func(*args, **kwargs)), strict=True))
            for buffer, value in values.items():
                if buffer.tensor() is not None and buffer.tensor() is not value:
                    buffer.tensor().copy_(value)
