"""Calls that are replayed from a CUDA graph give what they give without one."""

import itertools

import pytest
import torch
from torch import nn

from monai_ext.execution import replay
from monai_ext.execution.replay import replayed
from tests.conftest import PRETENDS
from tests.reference import assert_equal

pytestmark = pytest.mark.filterwarnings("error:The denoising step")


@pytest.fixture(autouse=True)
def host_is_the_limit(monkeypatch):
    monkeypatch.setattr(replay, "_DEVICE_LAG", 1e9)
    monkeypatch.setattr(replay._Replay, "has_failed", False)


def calls_in_python(function, device, lengths=(3,) * 5, networks=()):
    """Check the results of several calls, once all have been made."""
    calls = []

    def counted(**inputs):
        calls.append(None)
        return function(**inputs)

    step = replayed(counted, networks)
    inputs = [{"x": torch.randn(n).to(device), "t": torch.tensor([i + 1.0]).to(device)} for i, n in enumerate(lengths)]
    assert_equal([step(**each) for each in inputs], [each["x"].sin() * each["t"] for each in inputs])
    return len(calls)


def plain(x, t):
    return x.sin() * t


def test_python_runs_twice_and_for_the_capture(cuda):
    assert calls_in_python(plain, cuda) == 3


def test_another_shape_runs_eagerly(cuda):
    assert calls_in_python(plain, cuda, (2, 3, 3, 1, 3)) == 5  # Four calls, and the capture.


def test_nothing_is_replayed_on_a_cpu():
    assert calls_in_python(plain, "cpu") == 5


def test_nothing_is_replayed_where_the_device_is_the_limit(cuda, monkeypatch):
    monkeypatch.setattr(replay, "_DEVICE_LAG", 0.5)
    monkeypatch.setattr(replay, "perf_counter", itertools.count().__next__)
    assert calls_in_python(plain, cuda) == 5


def test_a_hook_runs_in_every_call(cuda):
    network = nn.Sequential(nn.Identity())
    network[0].register_forward_hook(lambda *_: None)
    assert calls_in_python(plain, cuda, networks=[network]) == 5


def baked_timestep():
    timesteps = iter([1, 2, 1, 3, 4, 5])  # The third call is the capture.
    return lambda x, t: x.sin() * next(timesteps)


def synchronisation():
    return lambda x, t: x.sin() * t.item()


@pytest.mark.parametrize(("make", "cause"), [(baked_timestep, "result differs"), (synchronisation, "capturing")])
def test_a_failure_gives_one_warning_and_the_right_results(make, cause, cuda):
    if make is synchronisation and not PRETENDS:
        pytest.skip("a broken capture can spoil the process for the tests that follow")
    with pytest.warns(UserWarning, match=cause) as caught:
        assert calls_in_python(make(), cuda) == 6
        assert calls_in_python(plain, cuda) == 5
    assert len(caught) == 1


@pytest.mark.stand_ins
def test_the_stand_in_notices_a_freed_buffer(cuda):
    held = [torch.ones(1, device=cuda)]
    step = replayed(lambda x: x * held[0], [])
    for _ in range(2):
        step(x=torch.randn(3).to(cuda))
    held.clear()
    with pytest.raises(AssertionError, match="freed"):
        step(x=torch.randn(3).to(cuda))
