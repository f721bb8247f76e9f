"""Hands a profile over: as tables, and on request as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from stagebench.profiling.attention_profile import AttentionProfile
from stagebench.profiling.step_profile import TrainingProfile
from stagebench.profiling.text_tables import attention_tables, training_tables
from stagebench.runner.printout import show
from stagebench.runner.saving.store import writing
from stagebench_kernels import _native

FORMAT_VERSION = 1

Profile = AttentionProfile | TrainingProfile


def publish(profile: Profile, json_path: Path | None, plot_path: Path | None) -> None:
    """The tables come first, so that a file that cannot be written loses nothing."""
    show(attention_tables(profile) if isinstance(profile, AttentionProfile) else training_tables(profile))
    if json_path is not None:
        facts = {"format_version": FORMAT_VERSION, "torch": torch.__version__, "isa": _native.active_isa()}
        with writing(json_path):
            json_path.write_text(json.dumps(facts | asdict(profile), indent=2, allow_nan=False) + "\n")
    if plot_path is not None:
        from stagebench.profiling import plots  # matplotlib takes a second to import

        figure = (
            plots.attention(profile) if isinstance(profile, AttentionProfile) else plots.training(profile)
        )
        with writing(plot_path):
            figure.savefig(plot_path)
