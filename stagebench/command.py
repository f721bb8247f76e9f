"""What every command shares: bad input is one message and exit status 2, never a traceback."""

import argparse
import contextlib
import functools
import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from stagebench_kernels.errors import InputError

BAD_INPUT = 2
INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
CLOSED_PIPE = 141  # 128 + SIGPIPE

# Users' text must not steer the terminal: control characters other than tab and newline are spelled out.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


class Main(Protocol):
    def __call__(self, argv: Sequence[str] | None = None) -> int: ...


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are InputErrors."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def printable(text: str) -> str:
    """`text` without control characters, for the terminal."""
    return text.translate(_ESCAPES)


def print_error(message: object) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr)


def print_note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def json_answer(argv: Sequence[str]) -> Iterator[dict[str, Any]]:
    """With --json, the dict is all that reaches stdout, however the block ends. It always has `error`."""
    answer: dict[str, Any] = {"error": None}
    if "--json" not in argv or {"-h", "--help"} & {*argv}:
        yield answer
        return
    try:
        with _stdout_to_stderr():
            yield answer
    except BaseException as error:
        plain = "interrupted" if isinstance(error, KeyboardInterrupt) else f"{type(error).__name__}: {error}"
        answer["error"] = str(error) if isinstance(error, InputError) else plain
        raise
    finally:
        print(json.dumps(answer, allow_nan=False), flush=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also what C code and other processes print."""
    stdout, descriptor = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


def command(body: Callable[[list[str]], int]) -> Main:
    """Turns `body(argv) -> status` into a module's `main(argv=None) -> status`."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr: the locale may lack a name's letters
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return body(list(sys.argv[1:] if argv is None else argv))
        except InputError as error:
            print_error(error)
            return BAD_INPUT
        except SystemExit as stop:  # argparse, after --help
            if not isinstance(stop.code, int):
                raise
            return stop.code
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
        except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return CLOSED_PIPE

    return main
