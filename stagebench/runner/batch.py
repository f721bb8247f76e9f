"""The studies of one command: all load before any trains, and one that fails does not stop the others."""

import contextlib
import difflib
import shlex
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType

from stagebench.command import BAD_INPUT, INTERRUPTED, print_error
from stagebench.options import Options
from stagebench.runner import cluster, printout
from stagebench.runner.blame import blame
from stagebench.runner.dry_run import plan_table
from stagebench.runner.loading import Origin, locate
from stagebench.runner.preflight import check_device
from stagebench.runner.provenance import Provenance, of_command
from stagebench.runner.session import run_study
from stagebench.runner.settings import Configured, configure, parse_assignments
from stagebench_kernels.errors import InputError


@dataclass(frozen=True)
class Prepared:
    studies: list[tuple[Origin, Configured, Provenance]]
    failed: list[str]


def prepare(arguments: Sequence[str], assignments: Sequence[str], options: Options) -> Prepared:
    """A setting goes to those of the studies that have it, and must fit at least one."""
    check_device(options.device, options.engine)
    texts = parse_assignments(assignments)
    origins = [locate(argument) for argument in dict.fromkeys(arguments)]
    prepared = Prepared([], [])
    problems: dict[str, object] = {}
    for origin in origins:
        try:
            with origin.importable():
                definition = origin.load()
                with blame(origin.argument, definition):
                    configured = configure(definition, texts)
            origin.inputs.loaded(origin.path)
        except InputError as error:
            cause = str(error).removeprefix(f"{origin.argument}: ")
            problems[cause] = cause if cause in problems else error  # a bad setting fails them all alike
            prepared.failed.append(origin.argument)
        else:
            assigned = {key: text for key, text in texts.items() if key in configured.keys}
            prepared.studies.append(
                (origin, configured, of_command(origin, assigned, configured.settings, options))
            )
    for problem in problems.values():
        print_error(problem)
    if not prepared.failed:
        _check_keys(texts, sorted({key for _, configured, _ in prepared.studies for key in configured.keys}))
    folders = [configured.study.name.casefold() for _, configured, _ in prepared.studies]
    for name in folders:
        if folders.count(name) > 1:
            raise InputError(f"two studies are named {name!r}, and would write to the same folder")
    return prepared


def run_all(prepared: Prepared, options: Options, dry_run: bool) -> int:
    failed = list(prepared.failed)
    tables: list[RenderableType] = []
    status = 0
    on_ray = options.ray is not None and prepared.studies and not dry_run
    try:
        # One connection for all studies, since each new one gets new workers, which import torch again.
        with cluster.connected(options) if on_ray else contextlib.nullcontext():
            for origin, configured, provenance in prepared.studies:
                with origin.importable(), _surviving(configured.study.name, failed):
                    if dry_run:
                        tables.append(plan_table(configured.study, options))
                    else:
                        tables.append(run_study(configured.study, options, provenance))
    except KeyboardInterrupt:
        advice = "" if dry_run else ": the finished runs are saved, and --resume goes on from them"
        print(f"interrupted{advice}", file=sys.stderr)
        status = INTERRUPTED
    if tables:
        printout.show(Group(*tables))
    if failed and len(prepared.studies) + len(prepared.failed) > 1:
        print(f"not done: {shlex.join(failed)}", file=sys.stderr)
    return status or (BAD_INPUT if failed else 0)


@contextlib.contextmanager
def _surviving(name: str, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print_error(f"{name}: {error}")
        failed.append(name)
    except Exception:  # a fault of ours, not of the input, so the traceback is the message
        traceback.print_exc()
        failed.append(name)


def _check_keys(texts: Mapping[str, str], keys: list[str]) -> None:
    for key in texts:
        if key not in keys:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(key, keys, n=1))
            raise InputError(f"unknown setting {key!r}; choose from {', '.join(keys)}.{hint}")
