"""The figures against their definitions, written out."""

import itertools

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from monai_ext.workflows.scoring import distributions
from monai_ext.workflows.scoring.distributions import compare_sets


def pairs_within(scans):
    """For each slice, the slices of its set that it may be compared with."""
    places = list(itertools.product(*map(range, scans.shape[:2])))
    for here in places:
        others = [scans[there] for there in places if (there[0] != here[0] if len(scans) > 1 else there != here)]
        yield scans[here], others


def reference(first, second):
    def kernel(x, y):
        return (x @ y / len(x) + 1) ** 3

    def covered(points, by):
        balls = [(x, sorted(np.linalg.norm(x - y) for y in others)[2]) for x, others in pairs_within(by)]
        return np.mean([any(np.linalg.norm(point - x) <= radius for x, radius in balls) for point in points])

    a, b = (scans.reshape(-1, scans.shape[-1]) for scans in (first, second))
    spreads = np.cov(a.T) + np.cov(b.T) - 2 * sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    within = [np.mean([kernel(x, y) for x, others in pairs_within(s) for y in others]) for s in (first, second)]
    return {
        "fid": np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(spreads),
        "kid": sum(within) - 2 * np.mean([kernel(x, y) for x in a for y in b]),
        "precision": covered(a, second),
        "recall": covered(b, first),
    }


@pytest.mark.parametrize(("counts", "features"), [((5, 7), 3), ((1, 4), 3), ((2, 3), 40)])
def test_the_figures_are_the_means_of_each_planes_own(counts, features):
    first = 1.5 * torch.randn(counts[0], 3, 5, features, dtype=torch.float64) + 0.3
    second = torch.randn(counts[1], 3, 5, features, dtype=torch.float64)
    planes = [reference(first[:, plane].numpy(), second[:, plane].numpy()) for plane in range(3)]
    result = compare_sets(first, second)
    for name in planes[0]:
        assert result[name] == pytest.approx(np.mean([plane[name] for plane in planes]), rel=1e-6)


def test_alike_slices_within_a_scan_do_not_make_equal_sets_differ():
    def scans(shift):
        return torch.randn(12, 1, 1, 4) + shift + 0.01 * torch.randn(12, 1, 6, 4)

    results = [compare_sets(scans(0), scans(0)) for _ in range(40)]
    kids = torch.tensor([result["kid"] for result in results])
    assert kids.mean().abs() < 3 * kids.std() / len(kids) ** 0.5
    assert sum(result["p_value"] < 0.05 for result in results) <= 6
    assert np.mean([result["precision"] for result in results]) > 0.5
    assert compare_sets(scans(2), scans(0))["p_value"] < 0.01


def test_the_scatter_is_the_variance_of_the_real_scans_in_the_kernels_space():
    real = torch.randn(6, 1, 5, 2, dtype=torch.float64)
    lifted = torch.cat([real[:, 0] / 2**0.5, torch.ones(6, 5, 1)], dim=-1)
    means = torch.einsum("nsa,nsb,nsc->nsabc", lifted, lifted, lifted).flatten(2).mean(dim=1)
    assert compare_sets(real + 1, real)["scatter"] == pytest.approx(means.var(dim=0).sum().item())


def test_a_patients_second_scan_changes_neither_the_kid_nor_its_test():
    first, second = torch.randn(2, 9, 1, 4, 3, dtype=torch.float64)
    twice = compare_sets(first, torch.cat([second, second[:5]]), (range(9), [*range(9), *range(5)]))
    once = compare_sets(first, second)
    assert [twice[name] for name in ("kid", "p_value")] == pytest.approx([once[name] for name in ("kid", "p_value")])


def test_sets_larger_than_a_chunk_give_the_same_figures(monkeypatch):
    first, second = torch.randn(2, 7, 2, 3, 4)
    expected = compare_sets(first, second)
    monkeypatch.setattr(distributions, "_CHUNK", 8)
    assert compare_sets(first, second) == pytest.approx(expected)
