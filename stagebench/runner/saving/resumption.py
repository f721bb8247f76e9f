"""Decides whether a folder's saved runs belong to a study, and adds to them.

The versions of stagebench and of other packages are no part of what a study is. Each run keeps its own.
"""

import contextlib
import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from stagebench.runner.progress import Display
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.saving import upgrades
from stagebench.runner.saving.digests import References, data_digest
from stagebench.runner.saving.inputs import InputFile, combined, user_modules
from stagebench.runner.saving.store import FACTS, FORMAT_VERSION, RUNS, Store
from stagebench.runner.selection import select_of
from stagebench.runner.study_protocol import Protocol
from stagebench.spec import StudySpec
from stagebench.training.interface import namespace
from stagebench_kernels.errors import InputError

_DATA, _FILE = "data of seed ", "file "


class SavedRuns:
    """A study file is known by its text. A script or a notebook, by what its functions refer to."""

    def __init__(self, store: Store, protocol: Protocol, provenance: Provenance, display: Display) -> None:
        study = protocol.given
        inputs, keywords = provenance.inputs, provenance.settings.get(study.name, {})
        self._store, self._study, self._inputs, self._data = store, study, inputs, protocol.worker.data
        self._protocol, self._is_built_in = protocol, provenance.is_built_in
        self._earlier_files: dict[str, Any] = {}  # that runs of an earlier format have used
        self._display = display
        self._digested: set[int] = set()
        self.results: dict[str, Result] = {}
        self.is_resumed = False
        # Before any of the study's functions has run, and has had the chance to change what they refer to.
        references = _references(study)
        settings = _settings(protocol)
        self.packages = _versions(references.packages)
        self._states = [references.digest]
        outside = {f"{name}={os.environ[name]}" for name in inputs.words & os.environ.keys()}
        # A keyword that a setting of its name hides, such as a loss's `margin`, also comes from outside.
        outside |= {
            f"{key}={value!r}" for key, value in keywords.items() if settings.get(key, value) != value
        }
        self._facts = {
            "settings": json.loads(json.dumps({**keywords, **settings}, default=repr)),
            "source": inputs.source,
            "functions": combined(references.code),
            "tensors": combined(references.tensors),
            "read": combined(inputs.heard),
            "environment": combined(outside),
        }
        # Importing a module that is imported already makes no event.
        imported = user_modules() if references.imports_late and inputs.source is None else {}
        for file in {*references.files, *(file for name, file in imported.items() if name[:2] != "__")}:
            inputs.add(file, is_code=True)

    def resume(self, trusted: bool) -> None:
        """Takes up the saved runs, if any. Refuses if they are of another study."""
        count = self._store.count()
        if not count:
            self._display.mention("no saved runs to resume, starting afresh")
            return
        facts, runs, version = self._store.read(FACTS), self._store.read(RUNS), self._store.format
        unchecked, damaged = version == 1, count - len(runs)
        if version < FORMAT_VERSION:
            facts = self._upgraded(facts, runs)
        if changes := self._changes(facts, version):
            raise InputError(
                f"the {count} saved runs cannot be reused, because {changes}. "
                f"{self._remedy(facts, changes)}, or leave out --resume to set them aside and start afresh"
            )
        if unchecked and not trusted:
            raise InputError(
                f"the {count} saved runs are from stagebench 0.1.0, whose record of the study's code and "
                f"data cannot be checked. If neither has changed since, add --trust-saved (trust_saved=True "
                f"in Python); else leave out --resume to set them aside and start afresh"
            )
        if version < FORMAT_VERSION:
            self._earlier_files = {name: file for name, file in facts.items() if name.startswith(_FILE)}
            if dropped := len(runs) - len(runs := upgrades.runs_of(runs, version, self._protocol)):
                self._display.say(
                    f"{dropped} runs will be trained again, to score them on blocks of test rows"
                )
        try:
            self.results = {key: Result(**run) for key, run in runs.items()}
        except TypeError as error:
            raise InputError(f"{self._store.path} is damaged ({error}): move it away") from None
        if damaged:
            self._display.say(f"{self._store.path} is damaged: {damaged} of its runs will be trained again")
        self._display.mention(f"resuming with {len(self.results)} saved runs")
        if not unchecked:
            self._states = list(dict.fromkeys([facts["values"][0], *self._states]))
        self.is_resumed = version == FORMAT_VERSION

    def _upgraded(self, facts: Mapping[str, Any], runs: Mapping[str, Any]) -> dict[str, Any]:
        settings = upgrades.settings_of(
            facts.get("settings", {}), runs, self._facts["settings"], self._protocol
        )
        is_same = self._is_built_in and facts.get("source") == upgrades.RELEASED_SOURCES.get(self._study.name)
        return {**facts, "settings": settings} | ({"source": self._facts["source"]} if is_same else {})

    def _remedy(self, old: Mapping[str, Any], changes: str) -> str:
        before = old.get("settings", {})
        is_all = changes.startswith("the settings") and " and the data" not in changes
        flags = is_all and upgrades.way_back(before, self._changed_settings(before), self._protocol)
        if not flags:
            return "Undo that"
        return f"Add {flags} to bring them back" + " (in Python, those keywords)" * (
            self._facts["source"] is None
        )

    def _changed_settings(self, before: Mapping[str, Any]) -> list[str]:
        """No run depends on the margin."""
        after = self._facts["settings"]
        return sorted(key for key in {*before, *after} - {"margin"} if before.get(key) != after.get(key))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Runs may be added inside the block."""
        self._inputs.renew()
        if not self.is_resumed:
            self._start()
        try:
            yield
        finally:
            if self._facts["source"] is None:
                # A notebook goes on from the values as training left them, such as a counter or a cache.
                self._store.write({"values": [*self._states, _references(self._study).digest]}, {})

    def _start(self) -> None:
        """Begins a new file, with the runs that were taken over from an earlier format, if any."""
        if count := self._store.count():
            out = self._store.set_aside()
            way_back = f"to use them again, give --resume --out {shlex.quote(str(out))}"
            self._display.say(f"the file of {count} earlier runs is set aside in {out}; {way_back}")
        seeds = {json.loads(key)[0] for key in self.results}
        facts = self._earlier_files | self._facts | {"values": self._states} | self._news(seeds)
        self._store.write(facts, {key: vars(result) for key, result in self.results.items()}, afresh=True)

    def add(self, job: StudyJob, result: Result) -> None:
        """A run is saved together with the files and the data that it may have used."""
        result = dataclasses.replace(result, versions=self.packages | result.versions)
        self._store.write(self._news({job.seed}), {job.key: vars(result)})

    def _news(self, seeds: set[int]) -> dict[str, Any]:
        facts: dict[str, Any] = {
            f"{_DATA}{s}": data_digest(self._data(s), with_groups=True) for s in seeds - self._digested
        }
        self._digested |= seeds
        return facts | {
            f"{_FILE}{path!a}": file and vars(file) for path, file in self._inputs.take_news().items()
        }

    def _changes(self, old: Mapping[str, Any], version: int) -> str:
        """What differs between the study that the store has runs of and this one."""
        new, changes = self._facts, []
        before, after = old.get("settings", {}), new["settings"]
        if keys := self._changed_settings(before):
            listed = "; ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys)
            changes.append(f"the settings ({listed})")
        if version == 1:
            return "".join(f"{change} changed" for change in changes)

        files = [InputFile(**file) for name, file in old.items() if name.startswith(_FILE) and file]
        files = [file for file in files if self._inputs.has_changed(file)]
        from_files = old.get("source") is not None and new["source"] is not None
        same_values = self._states[0] in old.get("values", ())
        code = "source" if from_files else "functions"
        if any(file.is_code for file in files) or (
            old.get(code) != new[code] and (from_files or not same_values)
        ):
            changes.insert(0, "the code")
        digests = {int(name.removeprefix(_DATA)): d for name, d in old.items() if name.startswith(_DATA)}
        if not all(file.is_code for file in files) or any(
            data_digest(self._data(seed), with_groups=version > 2) != digest
            for seed, digest in digests.items()
        ):
            changes.append("the data")
        # A file's values follow from its text, and may hold the time of day. Not so those from elsewhere.
        from_elsewhere = any(old.get(fact) != new[fact] for fact in ("tensors", "environment", "read"))
        if not changes and not same_values and (from_elsewhere or not from_files):
            changes.append("a value that the code refers to")
        names = sorted({file.searched or file.from_study for file in files})
        where = f" ({', '.join(names[:3])}{', ...' * (len(names) > 3)})" if names else ""
        return f"{' and '.join(changes)} changed{where}" if changes else ""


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


def _references(study: StudySpec) -> References:
    """The data function is left out, since what it returns is digested."""
    measure = study.signature and study.signature.measure
    roots: list[Any] = [study.track.loss, study.track.metric, study.metric, measure, *study.metrics.items()]
    for arm in study.arms:
        # A part that a later release adds leaves the digest alone, as long as the arm does not use it.
        parts = vars(arm) | {"grid": None, "source": arm.source and arm.source.name}
        parts["copy_init"] = arm.copy_init is not False  # as in format 2; the settings tell the rest
        roots.append({name: part for name, part in parts.items() if part is not None})
    return References(*roots)


def _versions(packages: set[str]) -> dict[str, str]:
    """Of the installed packages that the study's functions name."""
    named = sorted(packages - sys.stdlib_module_names)
    found = {name: namespace(sys.modules.get(name)).get("__version__") for name in named}
    return {name: version for name, version in found.items() if type(version) is str}
