"""What every back end must do: agree, box by box, with the reference on the whole volume in float64."""

import itertools

import torch

from monai_ext.ops.geometry import ConvKind, cut
from monai_ext.ops.memory import empty
from monai_ext.ops.norm import Norm, merge_moments
from monai_ext.ops.stage import Stage, Weights, reference
from tests.reference import assert_equal

STAGES = [
    Stage(ConvKind.SAME, 32, 16, 4, 1e-6, silu=True),
    Stage(ConvKind.SAME, 24, 10, 2, 1e-6, silu=True),
    Stage(ConvKind.SAME, 32, 1, 8, 1e-6),
    Stage(ConvKind.SAME, 1, 16),
    Stage(ConvKind.POINT, 6, 18, 3, 1e-6),
    Stage(ConvKind.POINT, 32, 16),
    Stage(ConvKind.DOWN, 16, 16),
    Stage(ConvKind.UP, 16, 16),
    Stage(ConvKind.UP, 10, 7),
    Stage(ConvKind.TRANSPOSED, 6, 16),
]


def stage_id(stage):
    return f"{stage.kind.value}-{stage.in_channels}-{stage.out_channels}"


def view(volume, region):
    return volume[(..., *(slice(planes.start, planes.stop) for planes in region))]


def boxes(lengths, count):
    return list(itertools.product(*(cut(range(length), count) for length in lengths)))


def group_moments(parts, groups):
    moments = torch.cat(parts, 3)
    return merge_moments(moments.reshape(3, moments.shape[1], groups, -1), 3)


def check_stage(backend, stage, size, tolerance, *, batch=2, count=2, outer=None, mean=0.0, seed=0):
    """Run `stage` forward and backward in `count` boxes along each axis, and compare every result."""
    generator, kind = torch.Generator().manual_seed(seed), stage.kind

    def draw(*shape, shift=0.0):  # Values that the back end's type holds exactly.
        return (torch.randn(shape, generator=generator) + shift).to(backend.dtype).double().requires_grad_()

    def stored(values):
        return empty(values.shape, backend.dtype, backend.device, outer).copy_(values.detach())

    channels = (stage.in_channels, stage.out_channels)
    taps = [1 if kind is ConvKind.POINT else 3] * len(size)
    weights = Weights(draw(*(channels if kind is ConvKind.TRANSPOSED else channels[::-1]), *taps), draw(channels[1]))
    if stage.groups:
        weights = weights._replace(norm_weight=draw(channels[0]), norm_bias=draw(channels[0]))
    x = draw(batch, channels[0], *size, shift=mean + torch.linspace(0, 2, size[-1]))
    shape = stage.output_shape(x.shape)
    residual, grad = draw(*shape), draw(*shape)
    expected = reference(stage, x, weights, residual)
    expected_grads = torch.autograd.grad(expected, [x, *(part for part in weights if part is not None)], grad)

    with torch.no_grad():
        weights = Weights(*(None if part is None else part.to(backend.device, backend.dtype) for part in weights))
        x, grad, out, norm = stored(x), stored(grad), stored(residual), None
        if stage.groups:
            parts = [backend.moments(view(x, box)) for box in boxes(size, count)]
            norm = Norm(stage, weights, group_moments(parts, stage.groups), backend.dtype)
        kernel, moments = backend.kernel(stage, weights.weight, weights.bias, shape), []
        bare, grad_x = stored(torch.full(shape, torch.nan)), stored(torch.zeros(x.shape))
        for index, box in enumerate(boxes(shape[2:], count)):
            region, borders = kind.window(box, size)
            window, place = view(x, region), view(out, box)
            moments.append(kernel.forward(window, borders, norm, place, place, True))
            assert kernel.forward(window, borders, norm, None, view(bare, box), False) is None
            kernel.backward_weights(window, borders, norm, view(grad, box))
            if index % 2:
                kernel.backward_input(view(grad, box), borders, window.shape, view(grad_x, region))
            else:
                view(grad_x, region).add_(kernel.backward_input(view(grad, box), borders, window.shape, None))
        grads = [grad_x, *kernel.weight_gradients()]
        if norm is not None:
            pairs = [(view(x, box), view(grad_x, box)) for box in boxes(size, count)]
            *of_norm, offset, slope = norm.backward(sum(backend.norm_sums_(*pair, norm).double() for pair in pairs))
            for pair in pairs:
                backend.norm_backward_(*pair, norm, offset, slope)
            grads += of_norm

        assert_equal([out, bare, *grads], [expected, expected - residual, *expected_grads], tolerance)
        voxels, measured, squares = group_moments(moments, channels[1])[..., 0].cpu()
        values = out.cpu().double().flatten(2)
        assert (voxels == values.shape[2]).all()
        assert (measured - values.mean(2)).abs().max() <= tolerance * values.abs().max()
        assert_equal(squares / voxels, values.var(2, correction=0), tolerance)
