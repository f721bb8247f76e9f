"""Measures the kernels again, and fails if one has lost more than noise against the saved baseline."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from bench.results import Ratio, Results, baseline_named, baseline_path, find_baseline, this_machine

# Each ratio of these is a kernel against the peak, and higher is better. A lead over a peer is left out:
# the peers' page faults alone move it by more than the losses to be found.
TRACKED = ("bench/test_kernels.py", "bench/test_peak.py::test_reference_model")
# On a GPU, the leads over the peers in which the host's noise has no part.
TRACKED_ON_A_GPU = (", the steps alone", ", in a CUDA graph")
# A kernel that takes 25% longer loses 20%. Noise passes, so a loss has to show in every attempt.
NOISE = 0.12
ATTEMPTS = 3


def measure(tests: Iterable[str]) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratios.json")
        command = [sys.executable, "-m", "pytest", "-q", f"--ratios={path}", *tests]
        finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{finished.stdout}{finished.stderr}the benchmarks failed")
        return Results.load(path)


def is_tracked(name: str, ratio: Ratio) -> bool:
    return ratio.source.startswith(TRACKED) or any(way in name for way in TRACKED_ON_A_GPU)


def best_changes(baseline: Results, measure: Callable[[list[str]], Results]) -> dict[str, float]:
    """Each tracked ratio's relative change, at its best attempt. One that is no longer measured is -1."""
    tracked = {name: ratio for name, ratio in baseline.ratios.items() if is_tracked(name, ratio)}
    changes = dict.fromkeys(tracked, -1.0)
    for _ in range(ATTEMPTS):
        if tests := sorted({tracked[name].source for name, change in changes.items() if change < -NOISE}):
            for name, ratio in measure(tests).ratios.items():
                if name in tracked:
                    gain = (ratio.value / tracked[name].value) ** (1 if ratio.at_most is None else -1)
                    changes[name] = max(changes[name], gain - 1)
    return changes


def save(path: Path) -> None:
    if path.exists():
        sys.exit(f"{path} exists: remove it, or name another file")
    # One slow or lucky spell must not become the standard.
    attempts = [measure(TRACKED) for _ in range(ATTEMPTS)]
    ratios = {
        name: replace(ratio, value=statistics.median(each.ratios[name].value for each in attempts))
        for name, ratio in attempts[0].ratios.items()
    }
    Results(attempts[0].machine, ratios).save(path)
    print(f"Saved {len(ratios)} ratios as {path}.")


def compare_with(path: Path, machine: dict[str, str]) -> None:
    baseline = Results.load(path)
    if any(
        baseline.machine.get(key, machine[key]) != machine[key] for key in ("cpu", "model", "isa", "cores")
    ):
        origin = "{cores} cores of {cpu} with {isa}".format(**baseline.machine)
        print(f"The baseline is from {origin}, so the machine may explain a loss.")
    if not (changes := best_changes(baseline, measure)):
        sys.exit(f"{path} has none of the ratios that are tracked")
    for name, change in changes.items():
        print(f"{change:+7.1%}  {name}")
    if lost := [name for name, change in changes.items() if change < -NOISE]:
        sys.exit("Slower than the baseline:\n  " + "\n  ".join(lost))
    print(f"None of {len(changes)} ratios has lost more than {NOISE:.0%}.")


def main(argv: list[str] | None = None) -> None:
    machine = this_machine()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", nargs="?", type=Path, help="by default, those of this CPU and GPU")
    parser.add_argument(
        "--save", action="store_true", help="measure what is tracked, and keep it as that baseline"
    )
    flags = parser.parse_args(argv)
    if flags.save:
        return save(flags.baseline or baseline_path(machine))
    found = find_baseline(machine), baseline_named(machine["gpu"]) if "gpu" in machine else None
    if not (paths := [flags.baseline] if flags.baseline else [x for x in found if x and x.is_file()]):
        cpu = "{cpu}, model {model}, with {isa} kernels".format(**machine)
        command = f"{os.path.relpath(sys.executable)} -m bench.check --save"
        sys.exit(f"There is no baseline for {cpu}. Save one, on code that you trust, with `{command}`.")
    for path in paths:
        compare_with(path, machine)


if __name__ == "__main__":
    main()
