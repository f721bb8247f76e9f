"""How a study is run: the flags of `python -m stagebench.run`, checked."""

import os
from dataclasses import dataclass
from pathlib import Path

from stagebench.training.recipe import ENGINES, PRECISIONS, check_count
from stagebench_kernels.errors import InputError, check_choice
from stagebench_kernels.resources import usable_cores

PROTOCOLS = ("stage2", "strict")
DEVICES = ("cpu", "cuda")
MOST_SEEDS = 10_000
# Each confirmation in a campaign has a stretch of so many seeds, past those of any study.
STRETCH, FIRST_STRETCH = 64, MOST_SEEDS
# The strict protocol tunes on seeds from here on, which no comparison reaches.
FIRST_TUNING_SEED = 1_000_000


@dataclass(frozen=True)
class Options:
    engine: str = "compiled"
    out: str | os.PathLike[str] | None = None
    seeds: int | str | None = None  # None is enough for the correction in use
    protocol: str | None = None  # None leaves it to the study
    controls: bool = False
    threads: int | None = None
    device: str = "cpu"
    resume: bool = False
    ray: str | None = None
    trust_saved: bool = False
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        check_choice("device", self.device, DEVICES)
        check_choice("precision", self.precision, PRECISIONS)
        if self.protocol is not None:
            check_choice("protocol", self.protocol, PROTOCOLS)
        if self.seeds not in (None, "auto") and (
            type(self.seeds) is not int or not 1 <= self.seeds <= MOST_SEEDS
        ):
            raise InputError(f"seeds takes a whole number from 1 to {MOST_SEEDS} or auto, not {self.seeds!r}")
        if self.threads is not None:
            check_count("threads", self.threads)
        if self.resume and self.out is None:
            raise InputError("there is nothing to resume from without an output folder")
        if self.trust_saved and not self.resume:
            raise InputError("trusting the saved runs only makes sense when resuming: add --resume")
        if self.device == "cuda" and self.engine == "native":
            raise InputError("the native engine runs on the CPU; on cuda choose from eager, vmap, compiled")
        if self.ray is not None and self.device != "cpu":
            raise InputError("Ray workers train on their CPUs: leave out either the device or Ray")

    @property
    def cores(self) -> int:
        return self.threads or usable_cores()

    def folder_of(self, name: str) -> Path | None:
        return None if self.out is None else Path(self.out, name)

    def chosen(self, *names: str) -> dict[str, object]:
        """Those of the named options that are not at their default."""
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Options, name)}
