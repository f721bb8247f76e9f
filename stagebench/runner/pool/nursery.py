"""The process from which workers are forked. It imports PyTorch once, and never computes or opens a GPU.

It lasts as long as the process that started it, so only the first study of a notebook waits for it.
multiprocessing's own fork server would run the user's script again in each worker, and there is only one
for the whole process, which the user may have set up.
"""

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import warnings
import weakref
from multiprocessing.connection import Connection, wait
from pathlib import Path

from stagebench.runner.pool import keeper

_FORK, _ANSWER, _IMPORT = b"f", b"a", b"i"
_NAME_BYTES = 64
_START = f"from {__name__} import main; main()"  # not as `__main__`, which in a worker is the user's
_OPTIMIZERS_IMPORT = "torch._dynamo"  # by the first optimiser that is built; it takes as long as torch
# As it is before a study's folder joins it, whose files may be named like any package.
_OWN_PATH = os.pathsep.join(map(os.path.abspath, sys.path))
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # else asking whether there is a GPU spoils it for every fork
    # glibc hands large blocks back at once, and faulting them in again doubles a model's evaluation time.
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}

_nurseries: dict[int, "Nursery"] = {}  # by the id of the process that started it
_ancestor: list["Nursery"] = []  # the one that this process descends from, if any


class Nursery:
    """As its descendants see it, which may want workers too. Its methods raise OSError if it has failed."""

    def __init__(self, control: socket.socket, folder: Path) -> None:
        self._control, self.folder = control, folder

    @property
    def is_alive(self) -> bool:
        return True

    @property
    def is_ready(self) -> bool:
        return True

    def fork(self, theirs: Connection, cores_file: int, for_scripts: bool) -> None:
        """Starts a keeper on that end of a connection. Its first message must be `surroundings()`."""
        if for_scripts or _OPTIMIZERS_IMPORT in sys.modules:
            self.preload(_OPTIMIZERS_IMPORT)
        socket.send_fds(self._control, [_FORK], [theirs.fileno(), cores_file, 2])

    def preload(self, module: str) -> None:
        """Later workers have it imported already."""
        self._control.send(_IMPORT + module.encode().ljust(_NAME_BYTES))


class _Started(Nursery):
    """One that this process has started."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="stagebench-"))  # which goes when the nursery does
        self._control, theirs = socket.socketpair()
        keeper.private(self._control)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(self.folder)],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": _OWN_PATH},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        weakref.finalize(self, _end, os.getpid(), self._process, self.folder)
        if _OPTIMIZERS_IMPORT in sys.modules:
            self.preload(_OPTIMIZERS_IMPORT)
        self._control.send(_ANSWER)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_ready(self) -> bool:
        """Or dead: either way, nobody need wait for it."""
        return bool(wait([self._control], 0))


def nursery() -> Nursery:
    """The call returns before the process is ready."""
    if _ancestor:
        return _ancestor[0]
    if os.getpid() not in _nurseries or not _nurseries[os.getpid()].is_alive:
        _nurseries[os.getpid()] = _Started()
    return _nurseries[os.getpid()]


def surroundings() -> bytes:
    """What a process that started now would inherit, and Python's own counterparts of that."""
    filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
    os.umask(mask := os.umask(0o077))
    return pickle.dumps((dict(os.environ), os.getcwd(), mask, sys.path, sys.argv, filters))


def _end(owner: int, process: subprocess.Popen[bytes], folder: Path) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _keep(connection_file: int, cores_file: int, stderr: int) -> None:
    os.dup2(stderr, 2)
    os.close(stderr)
    connection = Connection(connection_file)
    try:
        environment, folder, mask, sys.path[:], sys.argv, filters = pickle.loads(connection.recv_bytes())
    except (EOFError, OSError):  # the study is over already
        return
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.umask(mask)
    importlib.invalidate_caches()
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    keeper.keep(connection, cores_file)


def _serve(control: socket.socket, folder: Path) -> None:
    importlib.import_module("stagebench.runner.pool.tasks")
    of_descendants, theirs = socket.socketpair()
    _ancestor.append(Nursery(theirs, folder))
    sockets = [control, keeper.private(of_descendants)]
    while True:
        asking = next(filter(wait(sockets).__contains__, sockets))
        request, files, _, _ = socket.recv_fds(asking, 1, 3)
        if request == _FORK:
            gc.freeze()  # or each worker's collector would copy every page of the imports
            keeper.forked(_keep, *files)
            for file in files:
                os.close(file)
        elif request == _IMPORT:
            importlib.import_module(asking.recv(_NAME_BYTES, socket.MSG_WAITALL).decode().strip())
        elif request == _ANSWER:
            control.send(_ANSWER)
        else:
            return


def main() -> None:
    with contextlib.suppress(OSError):
        _serve(keeper.private(socket.socket(fileno=int(sys.argv[1]))), Path(sys.argv[2]))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)
