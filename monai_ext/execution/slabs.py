"""Running a chain of convolutions without norms in overlapping slabs, so that none of its activations is held whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from monai_ext.execution import modes
from monai_ext.execution.graph import Node
from monai_ext.execution.joining import join
from monai_ext.ops.geometry import ceil_div, cut
from monai_ext.ops.stage import Weights

SLAB_VOXELS = 1 << 24
"""How many voxels of the input a slab has over the whole batch, without its halo."""


def run_in_slabs(
    compute: Callable[[Tensor], Tensor], nodes: Sequence[Node], weights: Sequence[Weights], x: Tensor
) -> Tensor:
    """`compute(x)`, where `compute` runs these nodes. Each reads the one before, and keeps or halves the size."""
    factor = 1
    reach = 0
    for node in nodes:
        reach += factor * max(node.conv.halo)
        factor *= node.conv.stride
    halo = ceil_div(reach, factor) * factor
    length = max(x.shape[2:])
    dim = x.shape.index(length, 2)
    needs_grad = modes.needs_grad(x, (tensor for own in weights for tensor in own if tensor is not None))
    # On a CPU, one slab leaves its pages to the next. With gradients, slabs would have to be computed twice.
    most = SLAB_VOXELS // 4 if x.is_cpu and not needs_grad else SLAB_VOXELS
    count = min(ceil_div(len(x) * math.prod(x.shape[2:]), most), length // (2 * halo))
    if count <= 1:
        return compute(x)
    results = []
    for planes in cut(range(length), count, factor):
        start = max(planes.start - halo, 0)
        slab = x.narrow(dim, start, min(planes.stop + halo, length) - start)
        result = checkpoint(compute, slab, use_reentrant=False) if needs_grad else compute(slab)
        results.append(result.narrow(dim, (planes.start - start) // factor, ceil_div(len(planes), factor)))
    return join(results, dim)
