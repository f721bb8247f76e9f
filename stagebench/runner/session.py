"""Runs one study from its checks to its report."""

import contextlib
import functools
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from stagebench.report.build import build_report
from stagebench.report.files import write_index, write_report
from stagebench.runner.data import data_of
from stagebench.runner.inputs import Inputs
from stagebench.runner.ledger import Execute, ResultLedger
from stagebench.runner.loading import LOADING
from stagebench.runner.options import Options
from stagebench.runner.preflight import check_device, check_study
from stagebench.runner.protocol import Protocol
from stagebench.runner.reporting import (
    Effort,
    Provenance,
    checked_math,
    constant_prediction,
    doubts,
    reuse_notes,
    study_outcome,
)
from stagebench.runner.result import StudyResult
from stagebench.runner.saved import SavedRuns
from stagebench.runner.store import Store, writing
from stagebench.runner.terminal import Display
from stagebench.runner.trainer import StudyTrainer
from stagebench.study import Study
from stagebench_kernels.errors import InputError


def run_study(
    study: Study, options: Options, provenance: Provenance, inputs: Inputs, quiet: bool = False
) -> StudyResult:
    started = time.perf_counter()
    check_device(options.device, options.engine)
    protocol = Protocol.of(study, options)
    study = protocol.study
    folder = None if options.out is None else Path(options.out, study.name)
    display = Display(study.name, quiet)
    if options.controls and not study.controls:
        display.say("this study has no controls to run")
    trainer = StudyTrainer(study, options, data_of(study.track), display.say)
    with contextlib.ExitStack() as stack:
        saved = None
        if folder is not None:
            store = stack.enter_context(contextlib.closing(Store(folder)))
            settings = _settings(protocol, provenance)
            saved = SavedRuns(store, study, settings, inputs, trainer.data, display)
            if options.resume:
                saved.resume(options.trust_saved)
        ledger = ResultLedger(display, saved)
        if saved is None or not saved.is_resumed or options.controls:
            check_study(trainer, [*protocol.main_arms, *protocol.controls])
        math_check = checked_math(study)
        constant_prediction(study, trainer.data, [0])
        execute = stack.enter_context(_executor(trainer, inputs))
        if saved is not None:
            if not saved.is_resumed:
                saved.start()
            stack.callback(saved.finish)

        with display.showing(sum(protocol.planned_runs().values())):
            evidence = protocol.carry_out(functools.partial(ledger.obtain, execute=execute))

        seconds = time.perf_counter() - started
        effort = Effort(
            list(ledger.results.values()), ledger.reused, seconds, saved.packages if saved else {}
        )
        for doubt in (*doubts(protocol, evidence), *reuse_notes(effort)):
            display.mention(doubt)
        outcome = study_outcome(protocol, evidence, trainer.data, provenance, effort, math_check)
        if folder is None:
            return StudyResult(outcome, build_report(outcome), None)
        with writing(folder):
            for draft in folder.glob(".*report.*.tmp"):  # of a process that was killed while it wrote
                draft.unlink()
            report = write_report(outcome, folder)
            write_index(folder.parent)
        return StudyResult(outcome, report, folder)


def run_from_python(study: Study, options: Options, quiet: bool) -> StudyResult:
    if LOADING.get():
        raise InputError(
            'the command runs the study itself: put this call under `if __name__ == "__main__":`'
        )
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script is not None and sys.modules["__main__"].__spec__ is None:
        provenance = Provenance(shlex.join(["python", *sys.argv]), [sys.argv[0]])
    else:
        chosen = ("engine", "seeds", "protocol", "controls", "device")
        arguments = [
            f"{key}={value!r}" for key in chosen if (value := getattr(options, key)) != getattr(Options, key)
        ]
        provenance = Provenance(f"study.run({', '.join(arguments)})")
    inputs = Inputs(Path(script).parent if script else Path())
    with contextlib.nullcontext() if options.out is None else inputs.watching():
        return run_study(study, options, provenance, inputs, quiet)


def _settings(protocol: Protocol, provenance: Provenance) -> dict[str, Any]:
    """What a saved run depends on, besides code and data. More seeds or controls only add runs."""
    study = protocol.study
    of_arms = {f"{key} of {arm.name!r}": values for arm in study.arms for key, values in arm.grid.items()}
    grids = {**study.grid, **of_arms}
    own = {key: getattr(study, key) for key in ("epochs", "batch_size", "margin", "protocol")}
    machine = {"engine": protocol.options.engine, "device": protocol.options.device}
    return {**provenance.settings, **grids, **own, **machine, "higher_is_better": study.prefers_higher}


def _executor(trainer: StudyTrainer, inputs: Inputs) -> contextlib.AbstractContextManager[Execute]:
    if trainer.options.ray is None:
        return contextlib.nullcontext(trainer.execute)
    from stagebench.runner.cluster import on_cluster

    return on_cluster(trainer, inputs)
