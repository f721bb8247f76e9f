"""Keeps a `make bench` result as its instruction set's baseline, and writes docs/performance.md from it."""

import sys
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from bench.results import Results, baseline_path

BENCH = Path(__file__).parent
DOCS = BENCH.parent / "docs"


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def step_times(results: Results) -> dict[str, dict[str, float]]:
    """Microseconds per model-step, by model and then by engine or peer."""
    times: dict[str, dict[str, float]] = {}
    for name, value in results.notes.items():
        model, found, engine = name.partition(": µs a step, ")
        if found:
            times.setdefault(model, {})[engine] = value
    return times


def page(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(BENCH),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["figure"] = figure
    environment.filters["percent"] = "{:.0%}".format
    return environment.get_template("performance.md.jinja").render(**vars(results), times=step_times(results))


def plot(results: Results, path: Path) -> None:
    times = step_times(results)
    ours = [100 * results.ratios[f"{model}: share of peak"].value for model in times]
    speedups = [
        min(results.ratios[f"{model}: against {peer}"].value for peer in each if peer != "native")
        for model, each in times.items()
    ]
    peers = [share / speedup for share, speedup in zip(ours, speedups, strict=True)]
    canvas = Figure(figsize=(8, 5), layout="constrained")
    axes = canvas.subplots()
    axes.grouped_bar({"native": ours, "best peer": peers}, tick_labels=list(times), orientation="horizontal")
    axes.set(xlim=(0, 100), xlabel="% of the fp32 multiply-add peak")
    axes.yaxis.set_inverted(True)
    canvas.legend(loc="outside upper right", ncols=2, frameon=False)
    canvas.savefig(path, dpi=100)


def main(source: Path) -> None:
    results = Results.load(source)
    text = page(results)  # fails on a partial run, before anything is replaced
    results.save(baseline_path(results.machine["isa"]))
    (DOCS / "performance.md").write_text(text)
    plot(results, DOCS / "images/performance.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
