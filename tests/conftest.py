import math
import signal
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from stagebench_kernels import _native

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def in_process():
    """However slow the machine, a study trains in the test's own process, unless the test says otherwise."""
    with mock.patch("stagebench.runner.pool.scheduler.PATIENCE_S", math.inf):
        yield


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    """Runs the test once on each instruction set that this machine has."""
    monkeypatch.setenv("STAGEBENCH_ISA", request.param)
    return request.param
