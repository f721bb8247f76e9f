"""Hands a profile over: as tables, and on request as JSON and as a plot."""

import dataclasses
import json
from pathlib import Path

import torch

from stagebench.profiling.attention_profile import AttentionProfile
from stagebench.profiling.step_profile import TrainingProfile
from stagebench.profiling.text_tables import attention_tables, training_tables
from stagebench.runner.printout import show
from stagebench_kernels import _native
from stagebench_kernels.errors import InputError

FORMAT_VERSION = 1

Profile = AttentionProfile | TrainingProfile


def publish(profile: Profile, json_path: Path | None, plot_path: Path | None) -> None:
    """The tables come first, so that a file that cannot be written loses nothing."""
    show(attention_tables(profile) if isinstance(profile, AttentionProfile) else training_tables(profile))
    try:
        if json_path is not None:
            _write_json(profile, json_path)
        if plot_path is not None:
            _write_plot(profile, plot_path)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None


def _write_json(profile: Profile, path: Path) -> None:
    facts = {"format_version": FORMAT_VERSION, "torch": torch.__version__, "isa": _native.active_isa()}
    path.write_text(json.dumps(facts | dataclasses.asdict(profile), indent=2, allow_nan=False) + "\n")


def _write_plot(profile: Profile, path: Path) -> None:
    from stagebench.profiling import plots  # matplotlib takes a second to import

    figure = plots.attention(profile) if isinstance(profile, AttentionProfile) else plots.training(profile)
    figure.savefig(path)
