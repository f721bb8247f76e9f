"""Runs the main job, and tells how much of its wall-clock time the native kernels were at work.

    python -m bench.main_job [arguments of stagebench.run]

The job gets a process of its own, timed from its start to its exit. The last line of the output is JSON.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from stagebench_kernels.resources import usable_cores

# The command as a user starts it, but for a stopwatch around the call that takes the training steps.
_WATCHED = """
import os, runpy, sys, time
from stagebench_kernels import _native

log, train = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND), _native.train

def watched(*arguments):
    start = time.monotonic()
    steps = train(*arguments)
    os.write(log, b"%f %f\\n" % (start, time.monotonic()))
    return steps

_native.train = watched
runpy.run_module("stagebench.run", run_name="__main__")
"""


def measure(arguments: Sequence[str]) -> dict[str, float]:
    """`outside` is the share of the time with no kernel running; `outside_per_core` counts every core."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "calls")
        log.touch()
        start = time.monotonic()
        subprocess.run([sys.executable, "-c", _WATCHED, log, *arguments, "--out", folder], check=True)
        wall = time.monotonic() - start
        calls = sorted(tuple(map(float, line.split())) for line in log.read_text().splitlines())
    covered, reached = 0.0, start
    for begin, end in calls:
        covered += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    return {
        "wall_s": wall,
        "outside": 1 - covered / wall,
        "outside_per_core": 1 - sum(end - begin for begin, end in calls) / (usable_cores() * wall),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1:] or ["--compiled"])))
