import math

import pytest

from monai_ext.utils.sizes import format_size, parse_size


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
