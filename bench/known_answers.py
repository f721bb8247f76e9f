"""The record: every idea of known_ideas.py on the default ladder, and some on the standard suite.

It goes on from where it was stopped, and prints the table of docs/ladder.md.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from bench.known_ideas import KNOWN, Known
from stagebench import ladder, standard_suite
from stagebench.report.ladders import multiplier_text
from stagebench.statistics.across_widths import Multiplier
from stagebench.workloads.recipe import ADAMW

Overalls = dict[str, dict[str, Any]]  # by idea, as in its report

MOST_FOR_A_NULL = 1.2  # the largest multiplier that an idea without an effect may get
_OPPOSITE = {"helps": "harms", "harms": "helps"}


def outcome(name: str, known: Known, on: str, flags: argparse.Namespace) -> dict[str, Any]:
    path = flags.out / on / name / "report.json"
    if not path.exists():
        if on == "ladder":
            suite = ladder(name, known.idea, known.baseline)
        else:
            suite = standard_suite(name, known.baseline or ADAMW, known.idea)
        print(suite.run(out=flags.out / on, resume=True, threads=flags.threads, quiet=True), flush=True)
    return json.loads(path.read_text(encoding="utf-8"))["ideas"][0]["overall"]


def table(on_ladder: Overalls, on_suite: Overalls) -> list[str]:
    lines = ["| idea | known | ladder | multiplier | standard suite |", "|---|---|---|---|---|"]
    for name, known in KNOWN.items():
        cells = ["", "", ""]
        if overall := on_ladder.get(name):
            is_miss = (
                known.sign != overall["verdict"] if known.sign in _OPPOSITE else _is_false_saving(overall)
            )
            cells[:2] = _marked(overall, is_miss), multiplier_text(Multiplier(**overall["per_width"][-1]))
        if overall := on_suite.get(name):
            is_miss = (
                known.sign != overall["verdict"] if known.sign in _OPPOSITE else overall["verdict"] == "helps"
            )
            cells[2] = _marked(overall, is_miss)
        lines += [f"| {' | '.join([known.title, known.sign, *cells])} |"] * any(cells)
    return lines


def _marked(overall: dict[str, Any], is_miss: bool) -> str:
    verdict = overall["verdict"].replace("_", " ")
    return f"**{verdict}**" if is_miss else verdict


def score(results: Overalls) -> str:
    signed = [
        (KNOWN[name].sign, each["verdict"]) for name, each in results.items() if KNOWN[name].sign != "none"
    ]
    nulls = [each for name, each in results.items() if KNOWN[name].sign == "none"]
    right, opposite = sum(a == b for a, b in signed), sum(_OPPOSITE[a] == b for a, b in signed)
    return (
        f"Of {len(signed)} ideas with a known sign, {right} get it and {opposite} the opposite. "
        f"Of {len(nulls)} without an effect, {sum(map(_is_false_saving, nulls))} are said to save over "
        f"{MOST_FOR_A_NULL} times."
    )


def _is_false_saving(overall: dict[str, Any]) -> bool:
    return (overall["multiplier"] or 0) > MOST_FOR_A_NULL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ideas", nargs="*", metavar="IDEA", help=f"default: all of {', '.join(KNOWN)}")
    parser.add_argument("--on", nargs="+", choices=("ladder", "suite"), default=("ladder", "suite"))
    parser.add_argument("--out", type=Path, default=Path("build/record"), help="default: build/record")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    if unknown := set(flags.ideas) - KNOWN.keys():
        parser.error(f"unknown idea {min(unknown)!r}")
    chosen = {name: KNOWN[name] for name in flags.ideas or KNOWN}
    on_ladder, on_suite = (
        {
            name: outcome(name, known, on, flags)
            for name, known in chosen.items()
            if on in flags.on and (on == "ladder" or known.on_the_suite)
        }
        for on in ("ladder", "suite")
    )
    print("\n".join(["", *table(on_ladder, on_suite), "", score(on_ladder)]))


if __name__ == "__main__":
    main()
