import math

import pytest
import torch
from monai_ext.parallel.plan import Plan

from monai_ext.ops.geometry import ConvKind
from monai_ext.parallel.ranks import deal
from monai_ext.utils.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("length", "ranks", "shares"), [(32, 2, [16, 16]), (31, 3, [12, 8, 11]), (11, 4, [4, 7, 0, 0]), (4, 2, [4, 0])]
)
def test_shares_start_on_the_grain(length, ranks, shares):
    assert deal(length, ranks, 4) == shares


@pytest.mark.parametrize(("length", "slabs", "expected"), [(240, 8, 8), (155, 2, 2), (100, 7, 7), (12, 16, 3)])
def test_there_are_as_many_slabs_as_asked_or_as_fit(length, slabs, expected):
    plan = Plan(torch.float32, torch.device("cuda"), dim=1, slabs=slabs)
    assert [len(spans) for spans in plan.tiling(ConvKind.SAME, (1, 8, 16, length, 16), 8).spans] == [1, expected, 1]


@pytest.mark.parametrize("kind", ConvKind)
def test_a_gpu_convolves_less_than_2_to_the_31_elements_at_a_time(kind):
    tiling = Plan(torch.float16, torch.device("cuda")).tiling(kind, (2, 128, 512, 512, 768), 128)
    assert max(2 * 128 * math.prod(n + 4 for n in shape) for shape in tiling.largest) < 2**31


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * 10**9),
        ("512MiB", 2**29),
        (" 1.5 gb ", 15 * 10**8),
        ("2G", 2 * 10**9),
        ("100", 100),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert size < parse_size(format_size(size + 1)) <= size + 10**6


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "0", "8 GBs", "1,5GB", 0, -5, True, math.inf, math.nan])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="max_memory"):
        parse_size(text)
