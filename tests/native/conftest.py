import pytest

from stagebench_kernels.compiler.cpu import plan


@pytest.fixture
def always_divided(monkeypatch):
    """Threads divide even the smallest instruction."""
    monkeypatch.setattr(plan, "_WORK_PER_PART", 1.0)
