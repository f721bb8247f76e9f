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

_FORMAT_1 = {"versions": {"stagebench": "0.1.0"}, "trusted": True}  # the only release that wrote it
# The digests of the built-in studies' files in format 2. They differ from today's in their defaults alone.
RELEASED_SOURCES = {
    "gain_sparse": "6f93f11b5977a5503c535576752ef40026db21f5849f24365a4af0d03ff81e41",
    "joint_missingness": "67cb8faeacaaca83b0b1fb4f2dd372d8b6bb8f5da6f435cba8e88e1fcab8b13f",
    "lyapunov_guard": "694b5d72a40eb1528c954cd1b1f53e2c906fae520203582e8c3848604e3601bc",
    "partitioned_trunk": "fd5542f5dcd43169d07312bb8587acebee15d03526e18fdca6fbb99fdeaec9a3",
    "response_bottleneck": "6926c79b7e31b2abe9efcef03f814593e3be7881dbbfc43933b4d711245fa7d1",
}
_FLAGS = ("engine", "protocol", "device", "precision")
_SETTABLE = ("epochs", "steps", "batch_size", "select", "eval_every")


def runs_of(saved: Mapping[str, Any], version: int, protocol: Protocol) -> dict[str, Any]:
    """Without those whose test rows are now to be scored in blocks, which takes the model."""
    added = _FORMAT_1 if version == 1 else {}
    return {
        key: run | added
        for key, run in saved.items()
        if not protocol.worker.scoring.blocks or json.loads(key)[0] >= FIRST_TUNING_SEED
    }


def settings_of(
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
