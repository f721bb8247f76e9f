"""What a finished study hands to the report. Plain numbers; None or NaN marks a diverged run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stagebench.statistics import Rule
from stagebench.statistics.summary import Values

from .schema import MechanismSignature, SweepEntry


@dataclass(frozen=True)
class Curves:
    """[seed][epoch] for the compared runs. Rows may differ in length, and either part may be empty."""

    train_loss: Sequence[Values] = ()
    validation: Sequence[Values] = ()


@dataclass(frozen=True)
class Costs:
    """Means over an arm's compared runs, None where not counted. `wall_s` covers all the arm's runs."""

    parameters: float | None = None
    flops_per_step: float | None = None
    training_flops: float | None = None  # of a whole run, with its forks and teachers
    activation_bytes: float | None = None
    wall_s: float | None = None


@dataclass(frozen=True)
class ArmOutcome:
    """`per_seed` is the test metric of `best_cfg`, in the order of the protocol's seeds."""

    name: str
    best_cfg: dict[str, Any]
    sweep: list[SweepEntry]
    per_seed: Values
    engine: str
    engine_note: str | None = None  # what ruled out a faster engine
    costs: Costs = Costs()
    curves: Curves = Curves()
    signature: MechanismSignature | None = None  # of an idea
    best_epochs: list[int | None] | None = None  # per seed, where the best epoch is the one tested


@dataclass(frozen=True)
class ProtocolOutcome:
    """With `auto_seeds`, len(seeds) is one of LOOKS, and the report judges at that look's level."""

    name: str  # "stage2" or "strict"
    seeds: Sequence[int]
    tuning_seeds: Sequence[int]
    epochs: int
    batch_size: int
    auto_seeds: bool = False
    fixed_data: bool = False  # one data set for all seeds
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RuntimeOutcome:
    isa: str | None
    threads: int
    wall_s: float
    versions: dict[str, str]
    device: str = "cpu"
    details: Mapping[str, Any] = field(default_factory=dict)  # anything else that varies between runs


@dataclass(frozen=True)
class StudyOutcome:
    """The first idea gives the headline verdict, and is the one that the controls are compared with."""

    name: str
    track: str
    model: str
    metric: str  # as a reader would say it: "MSE", "accuracy"
    rule: Rule
    protocol: ProtocolOutcome
    baseline: ArmOutcome
    ideas: Sequence[ArmOutcome]
    runtime: RuntimeOutcome
    how_to_run: str
    controls: Sequence[ArmOutcome] = ()
    math_check: dict[str, Any] | None = None
    constant_prediction: float | None = None  # the test metric of a model that ignores its input
    limitations: str = ""  # the study's own; those of the protocol are added
    source_files: Sequence[str] = ()
