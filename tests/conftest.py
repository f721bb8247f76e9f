import signal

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


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    """Runs the test once on each instruction set that this machine has."""
    monkeypatch.setenv("STAGEBENCH_ISA", request.param)
    return request.param
