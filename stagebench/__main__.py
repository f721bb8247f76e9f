"""The `stagebench` console script: the commands, and `--version`."""

import importlib
import sys

from stagebench import __version__
from stagebench.command import command
from stagebench_kernels.errors import InputError

COMMANDS = {
    "run": "train a study's arms, compare them and write the report",
    "campaign": "test one idea after another against a baseline that the winners replace",
    "compare": "compare per-seed results from tables and trackers' exports",
    "audit": "check reports for errors and weak spots",
    "export": "write a study's table, runs, curves or figures for a paper",
    "profile": "time sparse attention, or the operators of a study's training step",
}


@command
def main(argv: list[str]) -> int:
    if not argv:
        raise InputError(f"name a command: {', '.join(COMMANDS)} (see `stagebench --help`)")
    if argv[0] in ("-h", "--help"):
        print(_help())
    elif argv[0] == "--version":
        print(_version())
    elif argv[0] in COMMANDS:
        return importlib.import_module(f"stagebench.{argv[0]}").main(argv[1:])
    else:
        raise InputError(f"unknown command {argv[0]!r}; choose from {', '.join(COMMANDS)}")
    return 0


def _help() -> str:
    commands = "".join(f"  {name:10}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: stagebench [--help] [--version] COMMAND ...\n\n"
        "Tells in seconds whether a training idea beats a tuned baseline.\n\n"
        f"commands:\n{commands}\n`stagebench COMMAND --help` describes a command."
    )


def _version() -> str:
    from stagebench_kernels import _native

    try:
        isa = _native.active_isa()
    except (ValueError, RuntimeError) as error:  # STAGEBENCH_ISA names one that this machine lacks
        raise InputError(str(error)) from None
    return (
        f"stagebench {__version__}\n"
        f"instruction set: {isa} (this machine has {', '.join(_native.supported_isas())})\n"
        "engines: eager, vmap, native"
    )


if __name__ == "__main__":
    sys.exit(main())
