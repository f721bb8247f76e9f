"""Times two studies on one core and on two, each in a new process: 800 tiny runs, and one on eager.

    python -m bench.two_cores [tiny|eager ...]

The time is that of `study.run`, with its checks, the workers' start, the saved runs and the report. It needs
Linux, to pin the processes, and a quiet machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

OPTIONS = {"tiny": {"seeds": 394}, "eager": {"seeds": 24, "engine": "eager"}}


def time_study(name: str) -> None:
    from torch import nn

    from stagebench import Arm, Study, digits_track

    def mlp(activation):
        return lambda: nn.Sequential(nn.Linear(64, 32), activation(), nn.Linear(32, 10))

    arms = Arm("relu", mlp(nn.ReLU)), Arm("gelu", mlp(nn.GELU))
    study = Study(name, digits_track(), *arms, epochs={"tiny": 12, "eager": 16}[name])
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        report = study.run(out=out, quiet=True, **OPTIONS[name]).report["bench_report"]
        seconds = time.perf_counter() - started
    print(json.dumps([seconds, report["runtime"]["runs"], report["comparison"]["per_seed_diffs"]]))


def on_cores(name: str, count: int) -> list:
    cores = sorted(os.sched_getaffinity(0))[:count]
    command = [sys.executable, "-c", f"from bench.two_cores import time_study; time_study({name!r})"]
    return json.loads(subprocess.check_output(command, preexec_fn=lambda: os.sched_setaffinity(0, cores)))


def main() -> None:
    print("study  runs  one core s  two cores s  ratio")
    for name in sys.argv[1:] or OPTIONS:
        (one, runs, values), (two, _, again) = on_cores(name, 1), on_cores(name, 2)
        assert values == again, "the results depend on the number of cores"
        print(f"{name:5}  {runs:4}  {one:10.1f}  {two:11.1f}  {one / two:5.2f}", flush=True)


if __name__ == "__main__":
    main()
