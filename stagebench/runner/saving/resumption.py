"""Decides whether a folder's saved runs belong to a study, and adds to them.

Hashes of the code, the settings and the data come first. Then some of the runs are trained again.
The versions of stagebench and of other packages are no part of what a study is. Each run keeps its own.
"""

import dataclasses
import functools
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stagebench.runner.progress import Display
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.saving import replay, upgrades
from stagebench.runner.saving.digests import data_digest
from stagebench.runner.saving.inputs import Clues
from stagebench.runner.saving.store import FACTS, FORMAT_VERSION, RUNS, Store
from stagebench.runner.selection import select_of
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Execute
from stagebench.spec import with_sources
from stagebench_kernels.errors import InputError

_DATA = "data of seed "
_AFRESH = "leave out --resume to set them aside and start afresh"


class SavedRuns:
    def __init__(self, store: Store, protocol: Protocol, provenance: Provenance, display: Display) -> None:
        self._store, self._protocol, self._display = store, protocol, display
        self._files, self._clues = provenance.study_files, Clues(protocol.given)
        self._earlier: dict[str, Any] = {}  # the facts of the runs that are taken up
        self._digested: set[int] = set()
        self._digest = functools.lru_cache(1)(data_digest)  # the seeds often share their data
        self.results: dict[str, Result] = {}
        self.is_resumed = False
        self.packages = self._clues.packages
        own, keywords = _settings(protocol), provenance.settings.get(protocol.given.name, {})
        # A keyword may share its name with a setting, as a loss's `margin` does.
        hidden = {f"the keyword {k}": v for k, v in keywords.items() if k in own and own[k] != v}
        self._settings = json.loads(json.dumps({**keywords, **hidden, **own}, default=repr))

    def resume(self, trusted: bool) -> None:
        """Takes up the saved runs, if any. Refuses if their hashes are another study's."""
        count = self._store.count()
        if not count:
            self._display.mention("no saved runs to resume, starting afresh")
            return
        facts, runs, version = self._store.read(FACTS), self._store.read(RUNS), self._store.format
        damaged = count - len(runs)
        if version < FORMAT_VERSION:
            facts = upgrades.facts_of(facts, runs, self._settings, self._protocol, trusted)
        self._check_hashes(facts, count)
        if version < FORMAT_VERSION and (
            dropped := len(runs) - len(runs := upgrades.runs_of(runs, version, self._protocol))
        ):
            self._display.say(f"{dropped} runs will be trained again, to score them on blocks of test rows")
        try:
            results = {key: Result(**run) for key, run in runs.items()}
        except TypeError as error:
            raise InputError(f"{self._store.path} is damaged ({error}): move it away") from None
        self.results = {key: run for key, run in results.items() if not run.has_crashed}
        if damaged:
            self._display.say(f"{self._store.path} is damaged: {damaged} of its runs will be trained again")
        if crashed := len(results) - len(self.results):
            self._display.mention(f"{crashed} runs that crashed will be tried again")
        self._display.mention(f"resuming with {len(self.results)} saved runs")
        self._earlier, self.is_resumed = facts, version == FORMAT_VERSION

    def begin(self, execute: Execute) -> None:
        """Checks the runs that were taken up, and readies the file for more."""
        suspects = self._clues.changed(self._earlier["clues"]) if "clues" in self._earlier else []
        changed: dict[str, Result] = {}
        if (problem := self._failed_replay(execute, suspects)) and self._protocol.options.trust_saved:
            changed = {key: dataclasses.replace(run, trusted=True) for key, run in self.results.items()}
            self.results |= changed
        elif problem:
            cause = (
                f"{_listed(suspects)} changed" if suspects else "something that the study uses has changed"
            )
            raise InputError(
                f"the {len(self.results)} saved runs cannot be reused, because {cause}: trained again, "
                f"{problem}. Undo the change, or {_AFRESH}. If nothing that matters has changed, add "
                f"--trust-saved (trust_saved=True in Python)"
            )
        if not self.is_resumed:
            changed = self.results
            if count := self._store.count():
                out = self._store.set_aside()
                way_back = f"to use them again, give --resume --out {shlex.quote(str(out))}"
                self._display.say(f"the file of {count} earlier runs is set aside in {out}; {way_back}")
        facts = {"settings": self._settings, **self._news({json.loads(key)[0] for key in changed})}
        self._store.write(facts, {k: vars(run) for k, run in changed.items()}, afresh=not self.is_resumed)

    def add(self, job: StudyJob, result: Result) -> None:
        """A run is saved together with the hashes of the files and the data that it may have used."""
        self._store.write(self._news({job.seed}), {job.key: vars(self._with_versions(result))})

    def _with_versions(self, result: Result) -> Result:
        return dataclasses.replace(result, versions=self.packages | result.versions)

    def _news(self, seeds: set[int]) -> dict[str, Any]:
        data = self._protocol.worker.data
        facts: dict[str, Any] = {f"{_DATA}{s}": self._digest(data(s)) for s in seeds - self._digested}
        self._digested |= seeds
        outputs = {name: None for name, digest in self._earlier.get("clues", {}).items() if digest is None}
        facts["clues"] = self._clues.digests() | outputs
        if self._files:
            facts["source"] = self._files.source
            facts["files"] = self._earlier.get("files", {}) | self._files.digests()
        return facts

    def _check_hashes(self, old: Mapping[str, Any], count: int) -> None:
        changes, flags, files = [], "", self._files
        edited = files.changed(old.get("files", {})) if files else []
        if edited or (files and old.get("source") not in (None, files.source)):
            changes.append("the code" if all(name.endswith(".py") for name in edited) else "a file")
        before, after = old.get("settings", {}), self._settings
        # No run depends on the margin.
        if keys := sorted(key for key in {*before, *after} - {"margin"} if before.get(key) != after.get(key)):
            changes.append(
                f"the settings ({'; '.join(f'{k}: {before.get(k)} -> {after.get(k)}' for k in keys)})"
            )
            flags = upgrades.way_back(before, keys, self._protocol)
        digests = {int(name.removeprefix(_DATA)): d for name, d in old.items() if name.startswith(_DATA)}
        if any(self._digest(self._protocol.worker.data(seed)) != digest for seed, digest in digests.items()):
            changes.append("the data")
        self._digested = set(digests)
        if changes:
            remedy = f"Add {flags} to bring them back" if flags and len(changes) == 1 else "Undo that"
            raise InputError(
                f"the {count} saved runs cannot be reused, because {' and '.join(changes)} changed"
                f"{f' ({_listed(edited)})' * bool(edited)}. {remedy}, or {_AFRESH}"
            )

    def _failed_replay(self, execute: Execute, suspects: Sequence[str]) -> str:
        """With a suspect, which may matter to a single config, a run of each is checked."""
        protocol, options = self._protocol, self._protocol.options
        arms = with_sources([*protocol.main_arms, *protocol.controls])
        chosen = list(replay.chosen_runs(self.results, arms, of_each_config=bool(suspects)))
        if not chosen:
            return ""
        self._display.mention(f"checking them: {len(chosen)} are trained again")

        def trained(jobs: Sequence[StudyJob]) -> dict[str, Result]:
            return {job.key: self._with_versions(run) for job, run in execute(jobs, lambda share: None)}

        def train(job: StudyJob) -> Result:
            return first.pop(job.key, None) or trained([job])[job.key]

        first = trained([job for job, _ in chosen])  # all at once, since one of each is usually enough
        for job, by_seed in chosen:
            saved, again = self.results[job.key], functools.partial(train, job)
            if problem := replay.disagreement(saved, again, by_seed, options, bool(suspects)):
                return f"{job} {problem}"
        return ""


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + ", ..." * (len(ordered) > 3)


def _settings(protocol: Protocol) -> dict[str, Any]:
    """What a saved run depends on, besides code and data. More seeds or controls only add runs."""
    study, arms, options = protocol.study, protocol.given.arms, protocol.options
    of_arms = {f"{key} of {arm.name!r}": values for arm in arms for key, values in arm.grid.items()}
    own = {key: getattr(study, key) for key in ("epochs", "batch_size", "margin", "protocol")}
    own |= {"select": select_of(study), "engine": options.engine, "device": options.device}
    # Only where they are set, so that runs saved without them still fit.
    copying = [arm.name for arm in arms if arm.copy_init]
    optional = {"steps": study.steps, "eval_every": study.eval_every, "copy_init": copying}
    own |= options.chosen("precision") | {key: value for key, value in optional.items() if value}
    return {**study.grid, **of_arms, **own, "higher_is_better": study.prefers_higher}
