"""The studies of one command: all load before any trains, and one that fails does not stop the others."""

import contextlib
import difflib
import functools
import itertools
import shlex
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stagebench.command import BAD_INPUT, INTERRUPTED, print_error
from stagebench.options import Options
from stagebench.runner import cluster, printout
from stagebench.runner.blame import blame
from stagebench.runner.dry_run import plan_table
from stagebench.runner.loading import Origin, locate
from stagebench.runner.pool.scheduler import pool_of
from stagebench.runner.provenance import Provenance, of_command
from stagebench.runner.session import StudyResult, run_study
from stagebench.runner.settings import configure, parse_assignments
from stagebench.runner.suite_session import SuiteResult, run_suite
from stagebench.spec import StudySpec, SuiteSpec
from stagebench.training.interface import resolve_device
from stagebench_kernels.errors import InputError


class Batch:
    def __init__(self, arguments: Sequence[str], assignments: Sequence[str], options: Options) -> None:
        """A setting goes to those of the studies that have it, and must fit at least one."""
        resolve_device(options.device)
        texts = parse_assignments(assignments)
        origins = [locate(argument) for argument in dict.fromkeys(arguments)]
        self._options, self._is_single = options, len(origins) == 1
        self._failed: list[str] = []
        self._errors: list[str] = []
        self._results: dict[str, StudyResult | SuiteResult] = {}
        self._loaded: list[tuple[Origin, StudySpec | SuiteSpec, Provenance]] = []
        keys: set[str] = set()
        problems: dict[str, object] = {}
        for origin in origins:
            try:
                with origin.importable():
                    definition = origin.load()
                    with blame(origin.argument, definition):
                        study, settings, known = configure(definition, texts)
                    if origin.files:
                        origin.files.loaded()
            except InputError as error:
                cause = str(error).removeprefix(f"{origin.argument}: ")
                problems[cause] = cause if cause in problems else error  # a bad setting fails them all alike
                self._failed.append(origin.argument)
            else:
                keys |= known
                assigned = {key: text for key, text in texts.items() if key in known}
                self._loaded.append((origin, study, of_command(origin, assigned, settings, options)))
        for problem in problems.values():
            self._complain(str(problem))
        if not self._failed:
            _check_keys(texts, sorted(keys))
        for name, count in Counter(study.name.casefold() for _, study, _ in self._loaded).items():
            if count > 1:
                raise InputError(f"two studies are named {name!r}, and would write to the same folder")

    @property
    def studies(self) -> Iterator[tuple[Origin, StudySpec, Provenance]]:
        for origin, study, provenance in self._loaded:
            if isinstance(study, SuiteSpec):
                raise InputError(f"{origin.argument} has a suite; this command takes a single study")
            yield origin, study, provenance

    def run(self, dry: bool) -> int:
        options, status = self._options, 0
        try:
            # One connection for all studies, since each new one gets new workers, which import torch again.
            with cluster.connected(options) if self._loaded and not dry else contextlib.nullcontext():
                # Two files cannot be importable at once, so only built-in studies overlap.
                for is_built_in, group in itertools.groupby(self._loaded, lambda each: each[0].is_built_in):
                    calls = {each[1].name: functools.partial(self._run_one, *each, dry) for each in group}
                    for together in [calls] if is_built_in else [{name: calls[name]} for name in calls]:
                        self._run_together(together, dry)
        except KeyboardInterrupt:
            advice = "" if dry else ": the finished runs are saved, and --resume goes on from them"
            print(f"interrupted{advice}", file=sys.stderr)
            self._errors.append(f"interrupted{advice}")
            status = INTERRUPTED
        if self._failed and not self._is_single:
            print(f"not done: {shlex.join(self._failed)}", file=sys.stderr)
        return status or (BAD_INPUT if self._failed else 0)

    def _run_together(self, calls: Mapping[str, Callable[[], None]], dry: bool) -> None:
        try:
            with pool_of(self._options, 1 if dry else len(calls)) as pool:
                if len(calls) > 1:
                    pool.overlapping(calls)
                else:  # it may be a suite, whose own studies overlap
                    next(iter(calls.values()))()
        finally:
            for name in filter(self._results.__contains__, calls):
                self._results[name] = self._results.pop(name)  # in the order that they were named
                printout.show(self._results[name])

    def _run_one(
        self, origin: Origin, study: StudySpec | SuiteSpec, provenance: Provenance, dry: bool
    ) -> None:
        with origin.importable(), self._surviving(study.name):
            if dry:
                printout.show(plan_table(study, self._options))
            elif isinstance(study, SuiteSpec):
                self._results[study.name] = run_suite(study, self._options, provenance)
            else:
                self._results[study.name] = run_study(study, self._options, provenance)

    def summary(self) -> dict[str, Any]:
        """For --json. `verdict` is that of the only study."""
        studies = [
            {"name": name, "verdict": each.verdict, "folder": str(each.folder), "report": each.report}
            for name, each in self._results.items()
        ]
        verdict = studies[0]["verdict"] if studies and self._is_single else None
        return {"error": "\n".join(self._errors) or None, "verdict": verdict, "studies": studies}

    def _complain(self, message: str) -> None:
        print_error(message)
        self._errors.append(message)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._complain(f"{name}: {error}")
            self._failed.append(name)
        except Exception as error:  # a fault of ours, not of the input, so the traceback is the message
            traceback.print_exc()
            self._errors.append(f"{name}: {type(error).__name__}: {error}")
            self._failed.append(name)


def _check_keys(texts: Mapping[str, str], keys: list[str]) -> None:
    for key in texts:
        if key not in keys:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(key, keys, n=1))
            raise InputError(f"unknown setting {key!r}; choose from {', '.join(keys)}.{hint}")
