"""A pytest plugin that sends the executor's work to server.cpp, started by the command in --server."""

import shlex
import struct
import subprocess
import threading

import numpy as np
import pytest

from stagebench_kernels import _native


def pytest_addoption(parser):
    parser.addoption("--server", required=True)


def encode(item, arrays):
    if item is None:
        return struct.pack("q", -1)
    if isinstance(item, int):
        return struct.pack("qQ", 1, item % 2**64)
    if isinstance(item, float):
        return struct.pack("qd", 1, item)
    if isinstance(item, str):
        return struct.pack("q", len(item)) + item.encode()
    if isinstance(item, np.ndarray):
        contents = b"" if id(item) in arrays else item.tobytes()
        number, _ = arrays.setdefault(id(item), (len(arrays), item))
        return struct.pack("q", item.size) + encode(item.shape, arrays) + encode(number, arrays) + contents
    return struct.pack("q", len(item)) + b"".join(encode(each, arrays) for each in item)


class Plan(tuple):
    """The fields, for the server."""

    on_this_machine = _native.Plan

    def __new__(cls, fields, foreign=None):
        if foreign:
            pytest.skip("the server cannot call PyTorch")
        return super().__new__(cls, fields)

    @property
    def useful_threads(self):
        return self.on_this_machine(tuple(self)).useful_threads


@pytest.fixture(scope="session", autouse=True)
def emulated_executor(request):
    command, calls, lock = shlex.split(request.config.getoption("--server")), [], threading.Lock()

    def call(name, arguments):
        arrays = {}
        with lock:
            server.stdin.write(encode(name, arrays) + encode(arguments, arrays))
            server.stdin.flush()
            (result,) = struct.unpack("d", server.stdout.read(8))
            for _, array in arrays.values():
                if (reply := server.stdout.read(array.nbytes)) != array.tobytes():
                    array[...] = np.frombuffer(reply, array.dtype).reshape(array.shape)
        calls.append(name)
        return result

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(_native, "Plan", Plan)
        patch.setattr(_native, "multiplies_pairs", lambda: False)
        patch.setattr(_native, "train", lambda *arguments: int(call("train", (*arguments, 1)[:6])))
        patch.setattr(_native, "differentiate", lambda *arguments: call("differentiate", arguments))
        patch.setattr(_native, "evaluate", lambda *arguments: call("evaluate", arguments))
        yield
    assert set(calls) >= {"train", "differentiate"}
