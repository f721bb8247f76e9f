"""Keeps a `make bench` result as its CPU model's baseline, and writes docs/performance.md from it."""

import re
import sys
from pathlib import Path

import jinja2

from bench.models import CONVOLUTIONAL, MODERN, OTHERS, REFERENCE
from bench.results import ROOT, Results, baseline_path

PAGE = ROOT / "docs" / "performance.md"
MODELS = REFERENCE | MODERN | CONVOLUTIONAL
# Beside the table of MODELS and the missed targets, the page shows the ratios of these names, in this order.
HEADLINES = (
    r"^(all models|ten others)",
    r"^(the main job|the standard suite.*): (seconds|against)",
    r"in bf16: against (our|the best)",
    r"^one run of",
    r"^MLP with",
    r"^GCN",
    r"^attention \d+: against the fastest peer$",
    r"^gain-sparse.*wall-clock saved",
    r"^gain oracle",
    r"^permutation.*against (SciPy|NumPy)$",
)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def best_peer(results: Results, model: str) -> str:
    prefix = f"{model}: against "
    leads = {
        name[len(prefix) :]: each.value for name, each in results.ratios.items() if name.startswith(prefix)
    }
    return min(leads.keys() - {"the best peer"}, key=lambda peer: (leads[peer], peer))


def page(results: Results) -> str:
    """Shows whatever was measured, so a section may be missing or new. A missed target is listed once."""
    ratios = results.ratios
    missed = {name: ratio for name, ratio in ratios.items() if ratio.met is False}
    headlines = {
        name: ratio
        for pattern in HEADLINES
        for name, ratio in ratios.items()
        if name not in missed and re.search(pattern, name)
    }
    other_leads = [ratios.get(f"{model}: against eager per core") for model in OTHERS]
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
        headlines=headlines,
        models=[model for model in MODELS if f"{model}: share of peak" in ratios],
        best_peer=lambda model: best_peer(results, model),
        other_leads=[lead.value for lead in other_leads if lead],
        missed=missed,
    )


def main(source: Path) -> None:
    results = Results.load(source)
    text = page(results)
    results.save(baseline_path(results.machine))
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
