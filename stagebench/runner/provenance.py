"""How a study was asked for. What cannot change the result is left out: folder, threads, Ray and resuming."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stagebench.options import Options
from stagebench.runner.loading import Origin
from stagebench.runner.saving.inputs import StudyFiles


@dataclass(frozen=True)
class Provenance:
    how_to_run: str
    files: Sequence[str] = ()
    settings: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # by study name
    study_files: StudyFiles | None = None  # a script, a notebook or a built-in study is not known by its text


def of_command(
    origin: Origin, assigned: Mapping[str, str], settings: Mapping[str, dict[str, Any]], options: Options
) -> Provenance:
    argument = f"./{origin.argument}" if origin.argument.startswith("-") else origin.argument
    words = ["python", "-m", "stagebench.run", argument]
    for flag, value in options.chosen("engine", "seeds", "protocol", "device", "precision").items():
        words += [f"--{flag}", str(value)]
    words += ["--controls"] * options.controls
    for key, text in assigned.items():
        words += ["--set", f"{key}={text}"]
    file = f"stagebench/studies/{origin.path.name}" if origin.is_built_in else origin.argument
    return Provenance(shlex.join(words), [file], settings, origin.files)


def of_call(options: Options) -> Provenance:
    """For `Study.run`, in a script or a notebook."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script is not None and sys.modules["__main__"].__spec__ is None:
        return Provenance(shlex.join(["python", *sys.argv]), [sys.argv[0]])
    chosen = options.chosen("engine", "seeds", "protocol", "controls", "device", "precision")
    return Provenance(f"study.run({', '.join(f'{key}={value!r}' for key, value in chosen.items())})")
