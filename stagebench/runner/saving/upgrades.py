"""What runs of formats 1 and 2 were trained with, in today's terms, and the flags that bring saved runs back.

Those releases copied the baseline's initial values unless an arm said not to, and under strict tested the
best of all epochs, on the whole test split alone.
"""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner.selection import MOST_VALIDATIONS
from stagebench.runner.study_protocol import STAGE2_EPOCHS, Protocol

_VERSIONS = {1: {"stagebench": "0.1.0"}}  # the only release that wrote format 1, which does not say so
_FLAGS = ("engine", "protocol", "device", "precision")
_SETTABLE = ("epochs", "steps", "batch_size", "select", "eval_every")


def runs_of(saved: Mapping[str, Any], version: int, protocol: Protocol) -> dict[str, Any]:
    """Without those whose test rows are now to be scored in blocks, which takes the model."""
    added = {"versions": _VERSIONS.get(version, {}), "cpu": None}
    return {
        key: added | run
        for key, run in saved.items()
        if not protocol.worker.scoring.blocks or json.loads(key)[0] >= FIRST_TUNING_SEED
    }


def facts_of(
    saved: Mapping[str, Any],
    runs: Mapping[str, Any],
    now: Mapping[str, Any],
    protocol: Protocol,
    trusted: bool,
) -> dict[str, Any]:
    """The hashes of format 2 that can still be checked are those of the study's text and of its files."""
    files = [file for name, file in saved.items() if name.startswith("file ") and file]
    hashes = {"source": saved.get("source"), "files": {file["from_study"]: file["digest"] for file in files}}
    settings = _settings_of(saved.get("settings", {}), runs, now, protocol)
    return {"settings": settings} | (hashes if "functions" in saved and not trusted else {})


def _settings_of(
    saved: Mapping[str, Any], runs: Mapping[str, Any], now: Mapping[str, Any], protocol: Protocol
) -> dict[str, Any]:
    """A default that has changed counts only where it changes these runs."""
    strict = saved.get("protocol") == "strict"
    implied: dict[str, Any] = {"select": "best" if strict else "last"}
    epochs = max(saved.get("epochs") or 0, *(arm.epochs or 0 for arm in protocol.study.arms))
    intervals = {run.get("epoch_steps") for run in runs.values()} - {None}
    if "eval_every" not in saved and strict and epochs > MOST_VALIDATIONS:
        implied["eval_every"] = intervals.pop() if len(intervals) == 1 else now.get("eval_every", "an epoch")
    names = {json.loads(key)[1] for key in runs}
    copying = [
        arm.name
        for arm in protocol.study.arms
        if arm.copy_init
        or (arm.copy_init is None and arm.name in names and protocol.worker.copying_matters(arm))
    ]
    if all(arm.run for arm in protocol.study.arms):  # scripts choose all this for themselves
        implied = {key: now.get(key) for key in ("select", "epochs")}
    implied |= {key: value for key, value in now.items() if key.startswith("the keyword ")}  # never saved
    return {**saved, **implied} | ({"copy_init": copying} if copying else {})


def way_back(before: Mapping[str, Any], changed: list[str], protocol: Protocol) -> str:
    """The flags that restore the saved runs' settings, or nothing if flags cannot."""
    if before.get("protocol") == "stage2" and "protocol" in changed:  # which brings its own defaults back
        own = {"epochs": STAGE2_EPOCHS, "select": "last"}
        changed = [
            k for k in changed if k not in own or before.get(k) != own[k] or getattr(protocol.given, k)
        ]
    flags: list[str] = []
    assignments: list[str] = []
    for key in changed:
        value = before.get(key)
        if key in _FLAGS:
            flags += ["--compiled"] if value == "compiled" else [f"--{key}", value or "fp32"]
        elif key == "copy_init":
            assignments.append(f"copy_init={str(bool(value)).lower()}")
        elif key in _SETTABLE and not isinstance(value, list):
            assignments.append(f"{key}={str(value).lower()}")
        else:
            return ""
    return shlex.join([*flags, *["--set"] * bool(assignments), *assignments])
