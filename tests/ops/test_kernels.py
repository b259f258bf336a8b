"""Each fast kernel against its plain twin, and the twin against PyTorch on a whole volume."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from monai_ext.ops.direct import DirectKernel
from monai_ext.ops.geometry import ConvKind, cut, size_of
from monai_ext.ops.kernels import arithmetic, choose_kernel
from monai_ext.ops.narrow import NarrowKernel
from monai_ext.ops.winograd import WinogradKernel
from tests.reference import assert_equal

WHOLE = {
    ConvKind.POINT: F.conv3d,
    ConvKind.SAME: lambda x, w, b: F.conv3d(x, w, b, padding=1),
    ConvKind.DOWN: lambda x, w, b: F.conv3d(F.pad(x, (0, 1) * 3), w, b, stride=2),
    ConvKind.UP: lambda x, w, b: F.conv3d(F.interpolate(x, scale_factor=2.0, mode="trilinear"), w, b, padding=1),
    ConvKind.TRANSPOSED: lambda x, w, b: F.conv_transpose3d(x, w, b, stride=2, padding=1, output_padding=1),
}
KERNELS = [
    *((DirectKernel, kind, 6, 6) for kind in ConvKind),
    (WinogradKernel, ConvKind.SAME, 24, 10),
    (WinogradKernel, ConvKind.UP, 10, 24),
    (NarrowKernel, ConvKind.SAME, 16, 3),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("size", [(13, 9, 6), (2, 3, 17)])
@pytest.mark.parametrize(("kernel_class", "kind", "in_channels", "out_channels"), KERNELS)
def test_boxes_add_up_to_the_whole(kernel_class, kind, in_channels, out_channels, size, dtype, tolerance):
    torch.manual_seed(0)
    taps = [1 if kind is ConvKind.POINT else 3] * 3
    x = torch.randn(2, in_channels, *size, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(out_channels, in_channels, *taps, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(out_channels, dtype=torch.float64)
    expected = WHOLE[kind](x, weight, bias)
    grad = torch.randn_like(expected)
    expected.backward(grad)

    with torch.no_grad():
        kernel = kernel_class(kind, weight, bias, dtype)
        out, grad_x = torch.full_like(expected, torch.nan, dtype=dtype), torch.zeros_like(x)
        axes = [[kind.span(part, 0, n) for part in cut(kind.output_length(n), 3, 4)] for n in size]
        for spans in itertools.product(*axes):
            box, reads, borders = zip(*spans, strict=True)
            window = x[(..., *reads)].to(dtype).contiguous(memory_format=torch.channels_last_3d)
            kernel.forward(window, borders, out[(..., *box)])
            part = grad[(..., *box)].to(dtype)
            grad_x[(..., *reads)] += kernel.backward(window, borders, part, for_input=True, for_weight=True)
        assert_equal([out, grad_x, kernel.weight_grad()], [expected, x.grad, weight.grad], tolerance)


@pytest.mark.parametrize(
    ("length", "count", "sizes"), [(32, 4, [8] * 4), (30, 3, [12, 12, 6]), (9, 16, [4, 4, 1]), (0, 2, [])]
)
def test_cut(length, count, sizes):
    assert [size_of(part) for part in cut(length, count, 4)] == sizes


def test_own_kernels_run_only_where_they_were_measured():
    cpu, cuda, large = torch.device("cpu"), torch.device("cuda"), (1, 64, 32, 32, 32)
    assert choose_kernel(ConvKind.SAME, 64, large, torch.float32, cpu) is WinogradKernel
    assert choose_kernel(ConvKind.SAME, 64, (1, 1, 32, 32, 32), torch.float32, cpu) is NarrowKernel
    assert choose_kernel(ConvKind.SAME, 64, (1, 64, 4, 4, 4), torch.float32, cpu) is DirectKernel
    assert choose_kernel(ConvKind.SAME, 64, large, torch.bfloat16, cpu) is DirectKernel
    assert choose_kernel(ConvKind.SAME, 64, large, torch.float32, cuda) is DirectKernel
    assert arithmetic(torch.float16, cuda) == torch.float16


@pytest.mark.parametrize(("flags", "expected"), [({"amx_bf16"}, DirectKernel), ({"avx2"}, WinogradKernel)])
def test_rounded_matrix_products_never_reach_a_convolution(flags, expected, monkeypatch, request):
    monkeypatch.setattr("monai_ext.ops.kernels.cpu_flags", lambda: flags)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    assert choose_kernel(ConvKind.SAME, 64, (1, 64, 32, 32, 32), torch.float32, torch.device("cpu")) is expected


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_bfloat16_weight_gradient_of_a_thin_volume(depth):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 2, 32, depth, 9, 9).bfloat16()
    weight = torch.randn(32, 32, 3, 3, 3, dtype=torch.float64, requires_grad=True)
    F.conv3d(x.double(), weight, padding=1).backward(grad.double())
    kernel = DirectKernel(ConvKind.SAME, weight.detach(), torch.zeros(32), torch.bfloat16)
    kernel.backward(x, ((1, 1),) * 3, grad, for_input=False, for_weight=True)
    assert_equal(kernel.weight_grad(), weight.grad, 1e-2)
