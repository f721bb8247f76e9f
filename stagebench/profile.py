"""Times sparse attention beside its alternatives, or the operators of a study's training step."""

import argparse
import contextlib
import sys
from pathlib import Path

from stagebench.command import BAD_INPUT, Parser, command
from stagebench.studies import NAMES
from stagebench_kernels.errors import InputError

_LENGTHS = (64, 256, 1024)
_DENSITIES = (0.01, 0.05, 0.2)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31 - 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _density(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, not {text!r}")


def _attention_parser() -> Parser:
    parser = Parser("stagebench profile attention", "Compares sparse_attention with three other forms.")
    add = parser.add_argument
    add("pattern", nargs="?", type=Path, metavar="PATTERN", help="a .npy, .npz, .mtx or .pt file")
    add("--lengths", nargs="+", type=_count, metavar="N", help="without a file; default: 64 256 1024")
    add("--densities", nargs="+", type=_density, metavar="D", help="without a file; default: 0.01 0.05 0.2")
    add("--batch", type=_count, default=2, metavar="N", help="default: 2")
    add("--heads", type=_count, default=4, metavar="N", help="default: 4")
    add("--head-size", type=_count, default=32, metavar="N", help="default: 32")
    add("--dtype", default="float32", choices=("float32", "float64", "bfloat16", "float16"))
    add("--device", default="cpu", choices=("cpu", "cuda"))
    add("--threads", type=_count, metavar="N", help="default: all cores that this process may use")
    return parser


def _train_parser() -> Parser:
    parser = Parser("stagebench profile train", "Shows where each arm's training step spends its time.")
    add = parser.add_argument
    add("study", metavar="STUDY", help=f"a .py file, or one of {', '.join(NAMES)}")
    add("--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="as for `run`")
    add("--controls", action="store_true", help="also profile the control arms")
    add("--graph", action="store_true", help="also print the graph of each step on the native engine")
    return parser


_PARSERS = {"attention": _attention_parser, "train": _train_parser}


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    outer = Parser("stagebench profile", __doc__)
    outer.add_argument("subject", choices=_PARSERS, help="add --help after it for its options")
    subject = outer.parse_args(argv[:1]).subject
    parser = _PARSERS[subject]()
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to a .json file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")
    flags = parser.parse_args(argv[1:])
    _check_output("--json", flags.json, (".json",))
    _check_output("--plot", flags.plot, _PLOT_SUFFIXES)
    if subject == "attention" and flags.pattern and (flags.lengths or flags.densities):
        raise InputError("a pattern file has its own length and density: leave out --lengths and --densities")
    return subject, flags


def _check_output(flag: str, path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Before the work, and so that a pattern or a study is never taken for the output."""
    if path is not None and path.suffix not in suffixes:
        raise InputError(f"{flag} takes a file that ends in {' or '.join(suffixes)}, not {path}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"{flag}: there is no folder {path.parent}")


@command
def main(argv: list[str]) -> int:
    subject, flags = _parse(argv)

    from stagebench.profiling import (  # these import torch
        attention_profile,
        forms,
        output,
        patterns,
        step_profile,
    )

    profile: output.Profile | None
    if subject == "train":
        profile = step_profile.profile_study(flags.study, flags.set, flags.controls, flags.graph)
    else:
        if flags.pattern:
            chosen = [patterns.read_pattern(flags.pattern)]
        else:
            chosen = patterns.sweep(flags.lengths or _LENGTHS, flags.densities or _DENSITIES)
        setup = forms.Setup(flags.batch, flags.heads, flags.head_size, flags.dtype, flags.device)
        profile = attention_profile.profile_attention(chosen, setup, flags.threads)
    if profile is None:
        return BAD_INPUT
    output.publish(profile, flags.json, flags.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
