import os
from importlib.util import find_spec

import pytest
import torch

from stagebench_kernels import _native
from stagebench_kernels.attention import backends, cpu, dense, pattern_table

if not torch.cuda.is_available():
    # Triton reads this when it is imported. test_triton.py compiles in a process without it.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=[*_native.supported_isas(), "dense", "triton"])
def device(request, monkeypatch):
    """Sends sparse_attention to each kernel in turn, and names the device that its tensors must be on."""
    if request.param == "triton":
        return request.getfixturevalue("triton_device")
    if request.param == "dense":
        monkeypatch.setattr(backends, "choose_backend", lambda call: dense if dense.accepts(call) else cpu)
    else:
        monkeypatch.setenv("STAGEBENCH_ISA", request.param)
        monkeypatch.setattr(backends, "choose_backend", lambda call: cpu)
    return "cpu"


@pytest.fixture
def triton_device(monkeypatch):
    """A real GPU if there is one, or else Triton's interpreter on CPU tensors."""
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return "cuda"
    from stagebench_kernels.attention import triton_backend

    monkeypatch.setattr(backends, "choose_backend", lambda call: triton_backend)
    mend_the_interpreter(monkeypatch)
    return "cpu"


def mend_the_interpreter(monkeypatch):
    """It would multiply the bits of bf16 values as integers, and patch the language anew on every call."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    multiply, call, seen = InterpreterBuilder.create_dot, InterpretedFunction.__call__, set()

    def create_dot(self, a, b, *others):
        if a.dtype.scalar == tl.bfloat16:
            a, b = (self.cast_impl(x, tl.float32) for x in (a, b))
        return multiply(self, a, b, *others)

    def call_helper(self, *arguments, **named):
        if self.fn not in seen:
            seen.add(self.fn)
            return call(self, *arguments, **named)
        return self.rewrite()(*arguments, **named)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_helper)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_tiles(monkeypatch):
    """Gives tiles to small patterns too, where they do not pay."""
    monkeypatch.setattr(pattern_table, "LEAST_TILED_PER_QUERY", 0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
