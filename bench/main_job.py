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

# The command as a user starts it, but for stopwatches around the kernels' calls and PyTorch's audit.
_WATCHED = """
import os, runpy, sys, time
from stagebench.training.checks import audit
from stagebench_kernels import _native

log = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND)

def watch(owner, name, kind):
    def watched(*arguments, call=getattr(owner, name)):
        start = time.monotonic()
        try:
            return call(*arguments)
        finally:
            os.write(log, b"%s %f %f\\n" % (kind, start, time.monotonic()))

    setattr(owner, name, watched)

for name in ("train", "differentiate"):
    watch(_native, name, b"kernels")
for name in ("before_steps", "before_update", "after_stage"):
    watch(audit.Audit, name, b"audit")
runpy.run_module("stagebench.run", run_name="__main__")
"""


def _covered(spans: list[tuple[float, float]]) -> float:
    covered, reached = 0.0, 0.0
    for begin, end in sorted(spans):
        covered += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    return covered


def measure(arguments: Sequence[str]) -> dict[str, float]:
    """`outside` is the share of the time with no kernel running; `outside_per_core` counts every core."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "calls")
        log.touch()
        start = time.monotonic()
        subprocess.run([sys.executable, "-c", _WATCHED, log, *arguments, "--out", folder], check=True)
        wall = time.monotonic() - start
        lines = [line.split() for line in log.read_text().splitlines()]
    calls, audits = (
        [(float(a), float(b)) for kind, a, b in lines if kind == each] for each in ("kernels", "audit")
    )
    return {
        "wall_s": wall,
        "audit": _covered(audits) / wall,
        "outside": 1 - _covered(calls) / wall,
        "outside_per_core": 1 - sum(end - begin for begin, end in calls) / (usable_cores() * wall),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1:] or ["--compiled"])))
