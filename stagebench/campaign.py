"""Tests one idea after another against a baseline that the accepted ones replace."""

import argparse
import sys
from pathlib import Path
from typing import Any

from stagebench.command import BAD_INPUT, Parser, command, json_answer, print_error, printable
from stagebench.run import add_machine_flags, import_runner
from stagebench_kernels.errors import InputError

# Each action's operand, and the flags that it takes.
_TRAINING = ("engine", "seeds", "threads", "device", "precision")
_ACTIONS = {
    "test": ("IDEA.py", (*_TRAINING, "timeout")),
    "accept": ("NAME", ()),
    "board": (None, ()),
    "confirm": (None, (*_TRAINING, "resume")),
}


def _parser() -> Parser:
    parser = Parser("stagebench campaign", __doc__)
    add = parser.add_argument
    add("file", metavar="FILE", help="a .py file that defines `campaign`")
    add(
        "action",
        choices=_ACTIONS,
        help="test an idea; accept one that helps; show the board; or end with the verdict of the test split",
    )
    add(
        "operand", nargs="?", metavar="IDEA.py|NAME", help="a file that defines `idea`, or the name to accept"
    )
    add("--json", action="store_true", help="print one JSON object with the answer, or with the error")
    add("--timeout", type=float, metavar="SECONDS", help="an idea fails if it finishes no run for so long")
    add("--seeds", type=int, metavar="N", help="of a confirmation (default: more until it is clear)")
    add("--resume", action="store_true", help="go on with a confirm that was stopped")
    add_machine_flags(parser)
    return parser


@command
def main(argv: list[str]) -> int:
    with json_answer(argv) as answer:
        parser = _parser()
        flags = parser.parse_intermixed_args(argv)
        operand, taken = _ACTIONS[flags.action]
        if (operand is None) != (flags.operand is None):
            parser.error(f"{flags.action} takes {operand or 'nothing further'}")
        given = {
            name: value
            for name in (*_TRAINING, "timeout", "resume")
            if (value := getattr(flags, name)) != parser.get_default(name)
        }
        for name in given.keys() - {*taken}:
            parser.error(f"{flags.action} does not take --{name}")
        import_runner()  # only now, so that --help and a wrong flag are answered at once
        return _carry_out(flags, given, answer)


def _carry_out(flags: argparse.Namespace, options: dict[str, Any], answer: dict[str, Any]) -> int:
    from stagebench.campaigns.board import PAGE
    from stagebench.campaigns.campaign import Campaign
    from stagebench.runner import printout
    from stagebench.runner.loading import Origin

    if not (path := Path(flags.file).absolute()).is_file():
        raise InputError(f"there is no file {flags.file}")
    with (origin := Origin(flags.file, path, None)).importable():
        campaign = origin.defined("campaign", Campaign, path.read_bytes)
        answer["page"] = str(campaign.folder / PAGE)
        if flags.action == "test":
            tested = campaign.test(flags.operand, **options)
            answer.update(tested.row, seen=tested.seen)
            if tested.error:
                print_error(repr(tested))
                return BAD_INPUT
            print(printable(f"{tested!r}\n  report: {tested.folder}/report.html"))
        elif flags.action == "confirm":
            result = campaign.confirm(**options)
            answer.update(verdict=result.verdict, folder=str(result.folder), report=result.report)
            printout.show(result)
        else:
            if flags.action == "accept":
                campaign.accept(flags.operand)
            board = campaign.board()
            answer.update(baseline=board.baselines[-1], board=board.rows())
            printout.show(board)
    return 0


if __name__ == "__main__":
    sys.exit(main())
