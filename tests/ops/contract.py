"""What every back end must do: agree, box by box, with the reference on the whole volume in float64."""

import itertools
import math

import torch

from monai_ext.networks.lowering.table import NEAREST_UP, POOL, REPEAT, STRIDED, TRANSPOSED_BY_2
from monai_ext.ops.geometry import DOWN, POINT, SAME, TRANSPOSED, UP, cut, footprint_of
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import finish_norm_backward, merge_moments
from monai_ext.ops.resampling import make_kernel
from monai_ext.ops.stage import Stage, Weights, reference
from tests.reference import assert_equal

STAGES = [
    Stage(SAME, 32, 16, 4, 1e-6, silu=True),
    Stage(SAME, 24, 10, 2, 1e-6, silu=True),
    Stage(SAME, 32, 1, 8, 1e-6),
    Stage(SAME, 1, 16),
    Stage(POINT, 6, 18, 3, 1e-6),
    Stage(POINT, 32, 16),
    Stage(DOWN, 16, 16),
    Stage(UP, 16, 16),
    Stage(UP, 10, 7),
    Stage(TRANSPOSED, 6, 16),
    Stage(TRANSPOSED_BY_2, 6, 5),
    Stage(STRIDED, 6, 16, 2, 1e-6, silu=True),
    Stage(NEAREST_UP, 16, 7, 4, 1e-6, silu=True),
    Stage(POOL, 6, 6, 3, 1e-6, silu=True),
    Stage(REPEAT, 16, 16),
]


def stage_id(stage):
    conv = stage.conv
    geometry = f"{conv.resampling}{'transposed' * conv.transposed}{conv.kernel}s{conv.stride}p{conv.padding[0]}"
    return f"{geometry}-{stage.in_channels}-{stage.out_channels}"


def view(volume, region):
    return volume[(..., *(slice(planes.start, planes.stop) for planes in region))]


def boxes(lengths, count):
    return list(itertools.product(*(cut(range(length), count) for length in lengths)))


def check_stage(backend, stage, size, tolerance, *, batch=2, count=2, outer=None, mean=0.0, seed=0):
    """Run `stage` forward and backward in `count` boxes along each axis, and compare every result."""
    generator, kind = torch.Generator().manual_seed(seed), stage.conv

    def draw(*shape, shift=0.0):  # Values that the back end's type holds exactly.
        return (torch.randn(shape, generator=generator) + shift).to(backend.dtype).double().requires_grad_()

    def stored(values):
        return empty(values.shape, backend.dtype, backend.device, outer).copy_(values.detach())

    channels = (stage.in_channels, stage.out_channels)
    weights = Weights()
    if kind.kernel:
        taps = [kind.kernel] * len(size)
        weights = Weights(draw(*(channels if kind.transposed else channels[::-1]), *taps), draw(channels[1]))
    if stage.groups:
        weights = weights._replace(
            norm_weight=draw(channels[0]), norm_bias=draw(channels[0]), embedding=draw(batch, channels[0])
        )
    x = draw(batch, channels[0], *size, shift=mean + torch.linspace(0, 2, size[-1]))
    shape = stage.output_shape(x.shape)
    residual, grad = draw(*shape), draw(*shape)
    expected = reference(stage, x, weights, residual)
    expected_grads = torch.autograd.grad(expected, [x, *(part for part in weights[:4] if part is not None)], grad)

    with torch.no_grad():
        weights = Weights(*(None if part is None else part.to(backend.device, backend.dtype) for part in weights))
        x, grad, out, norm = stored(x), stored(grad), stored(residual), None
        if stage.groups:
            parts = [backend.moments(view(x, box)) for box in boxes(size, count)]
            norm = backend.norm(stage, weights, torch.cat(parts, 3))
        kernel, moments = make_kernel(backend, stage, weights, shape), []
        bare, grad_x = stored(torch.full(shape, torch.nan)), stored(torch.zeros(x.shape))
        for index, box in enumerate(boxes(shape[2:], count)):
            region, borders = footprint_of(kind, box, tuple(size))
            footprint, place = view(x, region), view(out, box)
            moments.append(kernel.forward(footprint, borders, norm, place, place, True))
            assert kernel.forward(footprint, borders, norm, None, view(bare, box), False) is None
            if kind.kernel:
                kernel.backward_weights(footprint, borders, norm, view(grad, box))
            if index % 2:
                kernel.backward_input(view(grad, box), borders, footprint.shape, view(grad_x, region))
            else:
                view(grad_x, region).add_(kernel.backward_input(view(grad, box), borders, footprint.shape, None))
        grads = [grad_x, *(kernel.weight_gradients() if kind.kernel else ())]
        if norm is not None:
            pairs = [(view(x, box), view(grad_x, box)) for box in boxes(size, count)]
            sums = sum(backend.norm_sums_(*pair, norm).double() for pair in pairs)
            *of_norm, offset, slope = finish_norm_backward(norm, stage.groups, math.prod(size), sums)
            for pair in pairs:
                backend.norm_backward_(*pair, norm, offset, slope)
            grads += of_norm

        assert_equal([out, bare, *grads], [expected, expected - residual, *expected_grads], tolerance)
        region, borders = footprint_of(kind, boxes(shape[2:], 1)[0], tuple(size))
        if kind.kernel and region == boxes(size, 1)[0] and count == 1:
            grads = [*make_kernel(backend, stage, weights, shape).backward_whole(x, borders, norm, grad)]
            grads += backend.norm_backward_whole_(x, grads[0], norm, stage.groups) if stage.groups else ()
            assert_equal(grads, expected_grads, tolerance)
        voxels, measured, squares = merge_moments(torch.cat(moments, 3), 3)[..., 0].cpu()
        values = out.cpu().double().flatten(2)
        assert (voxels == values.shape[2]).all()
        assert (measured - values.mean(2)).abs().max() <= tolerance * values.abs().max()
        assert_equal(squares / voxels, values.var(2, correction=0), tolerance)
