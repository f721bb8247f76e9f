"""Keeps a `make bench` result as its CPU model's baseline, and writes docs/performance.md from it."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import jinja2

from bench.models import CONVOLUTIONAL, MODERN, OTHERS, REFERENCE
from bench.results import ROOT, Ratio, Results, baseline_path

PAGE = ROOT / "docs" / "performance.md"
MODELS = REFERENCE | MODERN | CONVOLUTIONAL | OTHERS
# The names of the first table's ratios, in its order.
MAIN_TARGETS = (
    rf"^({'|'.join(REFERENCE | MODERN)}): share of peak",
    r"^ten others",
    rf"^({'|'.join(REFERENCE | MODERN)}): against the best peer",
    r"^all models",
    r"bf16",
    r"^one run of",
    r"full-batch",
    r"^the main job: share of time outside",
    r"^the standard suite",
)
TRAINING = ("bench/test_peak.py", "bench/test_peers.py")
ONLY_TRACKED = "bench/test_kernels.py"


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def best_peer(results: Results, model: str) -> str:
    prefix = f"{model}: against "
    leads = {
        name[len(prefix) :]: each.value for name, each in results.ratios.items() if name.startswith(prefix)
    }
    return min(leads.keys() - {"the best peer"}, key=lambda peer: (leads[peer], peer))


def page(results: Results) -> str:
    """Shows whatever was measured, so a section may be missing or new."""
    ratios = results.ratios
    main = {n: r for pattern in MAIN_TARGETS for n, r in ratios.items() if r.goal and re.search(pattern, n)}
    in_training_table = re.compile(rf"({'|'.join(MODELS)}): (share of peak|against .*)")
    by_file: dict[str, dict[str, Ratio]] = defaultdict(dict)
    for name, ratio in ratios.items():
        file = ratio.source.partition("::")[0]
        is_shown = name in main or (in_training_table.fullmatch(name) and file in TRAINING)
        if not is_shown and file != ONLY_TRACKED:
            by_file[file][name] = ratio
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "bench"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": figure, "percent": lambda share: f"{figure(100 * share)}%"}
    return environment.get_template("performance.md.jinja").render(
        **vars(results),
        baseline=baseline_path(results.machine).name,
        main=main,
        models=[model for model in MODELS if f"{model}: share of peak" in ratios],
        best_peer=lambda model: best_peer(results, model),
        missed={name: ratio for name, ratio in ratios.items() if ratio.met is False},
        by_file=by_file,
    )


def main(source: Path) -> None:
    results = Results.load(source)
    text = page(results)
    results.save(baseline_path(results.machine))
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
