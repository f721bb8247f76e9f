"""Polars' threads do not survive a fork, and a child that uses them waits for ever."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from stagebench.training.process import is_forked
from stagebench_kernels.errors import InputError

Result = TypeVar("Result")


def fork_safe(call: Callable[[], Result]) -> Result:
    """A forked process leaves the call to a fresh one, which multiprocessing forbids a pool's worker."""
    if not is_forked():
        return call()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    sent = subprocess.check_output(
        [sys.executable, "-m", __name__], input=pickle.dumps(call), env=environment
    )
    if isinstance(result := pickle.loads(sent), InputError):
        raise result
    return result


if __name__ == "__main__":
    try:
        outcome = pickle.load(sys.stdin.buffer)()
    except InputError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
