import time

import pytest
import torch
from matplotlib import pyplot

import d2l_parallel as dp
from d2l_parallel.clocks import history


class FakeClock:
    """Time that passes only when a job says so."""

    now = 0.0

    def job(self, seconds, answer=1):
        def run():
            self.now += seconds() if callable(seconds) else seconds
            return answer

        return run


@pytest.fixture
def clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(time, "perf_counter", lambda: fake.now)
    monkeypatch.setattr("d2l_parallel.clocks.synchronize", lambda: None)
    return fake


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def delay():
    """Hold up the current stream for tens of milliseconds, so that a missing wait shows."""
    return lambda: torch.cuda._sleep(60_000_000)


@pytest.fixture
def small_sweep(clock):
    def make(size, jobs):
        if size == 1024 and jobs == 4:
            raise torch.OutOfMemoryError("no room")
        return {"serial": clock.job(size * jobs * 1e-5), "parallel": clock.job(size * 1e-5)}

    return dp.sweep(make, {"size": [64, 1024], "jobs": [2, 4]}, repeats=6)


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    history.clear()
    torch.manual_seed(0)
    yield
    pyplot.close("all")
