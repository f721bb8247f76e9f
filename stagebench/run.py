"""Trains a study's arms for many seeds and configs, compares them, and writes the report."""

import argparse
import ctypes
import dataclasses
import gc
import importlib
import platform
import sys
from typing import Any

from stagebench.command import Parser, command, json_answer
from stagebench.options import Options
from stagebench.studies import NAMES
from stagebench_kernels.errors import InputError


def _parser() -> Parser:
    parser = Parser("stagebench run", __doc__)
    add = parser.add_argument
    add(
        "studies",
        nargs="*",
        metavar="STUDY",
        help=f"a .py file with a study or a suite, or one of {', '.join(NAMES)} (default: these)",
    )
    add("--compiled", action="store_true", help="the default: each arm gets the fastest engine that is right")
    add("--out", default="results", metavar="DIR", help="each study writes to DIR/<name> (default: results)")
    add(
        "--seeds",
        metavar="N|auto",
        help="auto adds seeds until the verdict is clear (default: 8, or what several ideas need)",
    )
    add("--protocol", metavar="stage2|strict", help="default: strict, unless the study says otherwise")
    add(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="as in epochs=5 lr=0.001,0.01",
    )
    add("--controls", action="store_true", help="also compare the study's control arms with the idea")
    add(
        "--dry-run",
        action="store_true",
        help="check the study, and show its engines, runs and estimated time",
    )
    add_machine_flags(parser)
    add("--resume", action="store_true", help="reuse the runs saved in DIR, and train only what is missing")
    add(
        "--trust-saved",
        action="store_true",
        help="with --resume: reuse runs that now train to another result",
    )
    add("--ray", metavar="ADDRESS", help="spread the runs over a Ray cluster; local starts one here")
    add("--json", action="store_true", help="print one JSON object with the reports, or with the error")
    return parser


def add_machine_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--engine", metavar="eager|vmap|native", help="use this engine or fail")
    add("--threads", type=int, metavar="N", help="default: all cores that this process may use")
    add("--device", default="cpu", metavar="cpu|cuda", help="cuda trains on the vmap engine (default: cpu)")
    add("--precision", default="fp32", metavar="fp32|bf16", help="of the operands of matrix products")


def _options(flags: argparse.Namespace) -> Options:
    if flags.compiled and flags.engine is not None:
        raise InputError("give either --compiled or --engine, not both")
    engine = Options.engine if flags.engine is None else flags.engine
    seeds = int(flags.seeds) if flags.seeds and flags.seeds.isdecimal() else flags.seeds
    given = {option.name: getattr(flags, option.name) for option in dataclasses.fields(Options)}
    given.update(engine=engine, seeds=seeds)
    return Options(**given)


def _keep_freed_pages() -> None:
    """glibc hands large blocks back at once, and faulting them in again doubles a model's evaluation time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def import_runner() -> None:
    """What torch's import creates lives until the exit, so the garbage collector need never look at it."""
    if "torch" not in sys.modules:  # else the process is not ours
        _keep_freed_pages()
        gc.disable()
        importlib.import_module("stagebench.runner.batch")
        gc.freeze()
        gc.enable()


@command
def main(argv: list[str]) -> int:
    with json_answer(argv) as answer:
        return _run(_parser().parse_intermixed_args(argv), answer)


def _run(flags: argparse.Namespace, answer: dict[str, Any]) -> int:
    options = _options(flags)
    if flags.json and flags.dry_run:
        raise InputError("a dry run has no report to print: give either --json or --dry-run, not both")
    # `--set` takes several words, and so may have swallowed a study that was named after it.
    late = [word for word in flags.set if "=" not in word and (word in NAMES or word.endswith(".py"))]
    assignments = [word for word in flags.set if word not in late]

    import_runner()  # only now, so that --help and a wrong flag are answered at once
    from stagebench.runner.batch import Batch

    batch = Batch([*flags.studies, *late] or NAMES, assignments, options)
    status = batch.run(flags.dry_run)
    answer.update(batch.summary() if flags.json else {})
    return status


if __name__ == "__main__":
    sys.exit(main())
