"""What the pool's workers do for a study."""

import contextlib
import functools
import io
import resource
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stagebench.runner import scripts, shipping
from stagebench.runner.blame import StudyError
from stagebench.runner.pickling import unpickled
from stagebench.runner.pool.keeper import Link
from stagebench.runner.pool.parcels import Parcel
from stagebench.runner.runs import Candidate, Result, StudyJob
from stagebench.runner.worker import Worker
from stagebench.tracks.track import Splits
from stagebench.training.interface import Indivisible, Job, Run, Share, run_jobs
from stagebench_kernels.errors import InputError

_REPORT_EVERY_S = 0.2
_SEEDS_KEPT = 32
_PROBED_STEPS = 2
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# The studies that could not be shipped, by id. A fork of the command's process finds them here.
unshipped: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


class Printed(NamedTuple):
    stream: str  # its name in `sys`
    text: str


class Announced(NamedTuple):
    line: str


class Advanced(NamedTuple):
    runs: float


class Probed(NamedTuple):
    figures: "bytes | Changes"
    run_bytes: int


class Stacks:
    """The runs must train together."""


class Changes(NamedTuple):
    """The runs have changed Python state of this name, which the command's process would not see."""

    name: str


@dataclass(frozen=True)
class Shipment:
    study: Parcel | int  # or its key in `unshipped`
    data: Mapping[int, Parcel]  # by seed

    def opened(self) -> Worker:
        if isinstance(self.study, int):
            return unshipped[self.study]
        worker = _worker(self.study)
        worker.data = {seed: _splits(parcel) for seed, parcel in self.data.items()}.__getitem__
        return worker


@functools.cache
def _worker(parcel: Parcel) -> Worker:
    return shipping.unpacked(parcel.read())


@functools.lru_cache(_SEEDS_KEPT)
def _splits(parcel: Parcel) -> Splits:
    return unpickled(parcel.read())


def call_script(shipment: Shipment, call: scripts.Call, link: Link) -> Result | StudyError:
    return scripts.answer(shipment.opened(), call)


def train(
    shipment: Shipment, jobs: Sequence[StudyJob], share: Share, link: Link
) -> dict[str, Result] | Stacks | Changes:
    """The results by their jobs' keys."""
    worker, arm = shipment.opened(), jobs[0].candidate.arm
    worker.announce = lambda line: link.tell(Announced(line))
    state, done, told_at = worker.shared_state(arm), 0.0, time.monotonic()

    def advance(runs: float) -> None:
        nonlocal done, told_at
        done += runs
        if time.monotonic() > told_at + _REPORT_EVERY_S:
            link.tell(Advanced(done))
            done, told_at = 0.0, time.monotonic()

    with (
        contextlib.redirect_stdout(_Relay("stdout", link)),
        contextlib.redirect_stderr(_Relay("stderr", link)),
    ):
        try:
            finished = worker.train(jobs, advance, replace(share, cores=link.cores))
            results = {job.key: result for job, result in finished}
        except Indivisible:
            return Stacks()
    if name := state.change():
        state.restore()  # other arms go on in this process
        return Changes(name)
    return results


def probe(shipment: Shipment, job: StudyJob, link: Link) -> Probed:
    worker, before = shipment.opened(), _peak_bytes()
    return Probed(first_figures(worker, job), _peak_bytes() - before)


def first_figures(worker: Worker, job: StudyJob) -> bytes | Changes:
    """The losses and the score of a very short run, which every process must agree on to the bit."""
    state, figures = worker.shared_state(job.candidate.arm), []

    def shortened(candidate: Candidate) -> Run:
        arm = worker.arms[candidate.arm]
        sources = {job.seed: shortened(candidate.source)} if candidate.source else {}
        [(recipe, jobs)] = worker.recipes(arm, sources, [Job(candidate.config, job.seed)], epochs=1)
        recipe = replace(recipe, epochs=1, steps=_PROBED_STEPS, procedure=None)
        quietly: dict[str, Any] = {"engine": "eager", "threads": 1, "announce": lambda line: None}
        [(_, run)] = run_jobs(recipe, [jobs[0]], **quietly)
        return run

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(InputError),  # the arm may need its procedure, or a source that is really trained
    ):
        figures += (run := shortened(job.candidate)).losses
        figures.append(worker.evaluator(worker.arms[job.candidate.arm]).validated(run.evaluated, job.seed))
    if name := state.change():
        state.restore()
        return Changes(name)
    return np.array(figures).tobytes()


def _peak_bytes() -> int:
    return _RSS_UNIT * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Relay(io.TextIOBase):
    """What a run prints goes where it would in the command's process, as into a notebook's cell."""

    def __init__(self, stream: str, link: Link) -> None:
        self._stream, self._link, self._line = stream, link, ""

    def write(self, text: str) -> int:
        self._line += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._line:
            self._link.tell(Printed(self._stream, self._line))
            self._line = ""
