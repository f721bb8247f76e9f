"""The record: every idea of known_ideas.py on the default ladder, and some on the standard suite.

It goes on from where it was stopped, and prints the tables of docs/ladder.md.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from bench.known_ideas import KNOWN, Known
from stagebench import ladder, standard_suite
from stagebench.workloads.recipe import ADAMW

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


def multiplier_text(found: dict[str, Any], with_interval: bool) -> str:
    if found["value"] is None:
        return "diverged"
    ends = " ({:.2f} to {:.2f})".format(*found["ci95"]) if found["ci95"] and with_interval else ""
    return f"{found['bound'] or ''} {found['value']:.2f}{ends}".strip()


def ladder_table(results: dict[str, dict[str, Any]]) -> list[str]:
    lines = ["| idea | known | ours | multiplier | at 16 and 24 | trend |", "|---|---|---|---|---|---|"]
    for name, overall in results.items():
        *narrower, widest = overall["per_width"]
        known, verdict = KNOWN[name], overall["verdict"]
        is_miss = known.sign != verdict if known.sign in _OPPOSITE else _is_false_saving(overall)
        cells = [
            known.title,
            known.sign,
            f"`{verdict}`" + " **(miss)**" * is_miss,
            multiplier_text(widest, with_interval=True),
            ", ".join(multiplier_text(found, with_interval=False) for found in narrower),
            overall["trend"]["direction"] if overall["trend"] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def suite_table(results: dict[str, dict[str, Any]]) -> list[str]:
    lines = ["| idea | known | ours | interquartile mean gain |", "|---|---|---|---|"]
    for name, overall in results.items():
        iqm = overall["iqm"]
        gain = "{:+.1%} ({:+.1%} to {:+.1%})".format(iqm["value"], *iqm["ci95"]) if iqm["ci95"] else ""
        lines.append(f"| {KNOWN[name].title} | {KNOWN[name].sign} | `{overall['verdict']}` | {gain} |")
    return lines


def score(results: dict[str, dict[str, Any]]) -> str:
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
    chosen, lines = {name: KNOWN[name] for name in flags.ideas or KNOWN}, []
    if "ladder" in flags.on:
        results = {name: outcome(name, known, "ladder", flags) for name, known in chosen.items()}
        lines += ["", *ladder_table(results), "", score(results)]
    if "suite" in flags.on:
        suited = {name: known for name, known in chosen.items() if known.on_the_suite}
        lines += [
            "",
            *suite_table({name: outcome(name, known, "suite", flags) for name, known in suited.items()}),
        ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
