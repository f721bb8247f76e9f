"""The format of report.json. `python -m stagebench.report.schema` prints it as the JSON Schema that ships."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, model_validator

from stagebench.grids import Range
from stagebench.statistics import Comparison, mean_of
from stagebench.statistics.across_tasks import AcrossTasks, Estimate, Overall
from stagebench.statistics.across_widths import AcrossWidths, Multiplier, Trend
from stagebench.statistics.sequential import Look
from stagebench.statistics.summary import Values, std_of

Config = dict[str, Any]
Covered = Literal["seeds", "seeds and their data", "seeds and test rows"]
# With its fields that are at their default too, as `compare --json` prints it.
_WHOLE = PlainSerializer(dataclasses.asdict)


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _fit_for_json(cls, fields: Any) -> Any:
        return _plain(fields)

    def to_dict(self) -> dict[str, Any]:
        """As in the file: an optional part that the study lacks is left out."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _plain(value: Any) -> Any:
    """What strict JSON can hold, so that no figure a study returns can cost it its report."""
    if isinstance(value, _Part):
        return value
    if isinstance(
        value, Comparison | Look | AcrossTasks | Estimate | Range | AcrossWidths | Multiplier | Trend
    ):
        value = vars(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    # A file name that is not UTF-8 reaches Python with lone surrogates, which no file can hold.
    return str(getattr(value, "__name__", value)).encode(errors="backslashreplace").decode()


class SweepEntry(_Part):
    """One config, on the tuning seeds that it got. Null marks a diverged run and what depends on it."""

    cfg: Config
    mean: float | None
    per_seed: list[float | None]

    @staticmethod
    def of(cfg: Mapping[str, Any], values: Values) -> "SweepEntry":
        return SweepEntry(cfg=dict(cfg), mean=mean_of(values), per_seed=list(values))


class Scores(_Part):
    """A test metric on the compared seeds. The standard deviation divides by n."""

    mean: float | None
    std: float | None
    per_seed: list[float | None]
    n: int = Field(ge=1)

    @staticmethod
    def figures(values: Values) -> dict[str, Any]:
        return {"mean": mean_of(values), "std": std_of(values), "per_seed": list(values), "n": len(values)}


class Curve(_Part):
    """The compared runs' mean validation value after each of `steps`. The target is the baseline's best."""

    steps: list[int]
    epoch_steps: int
    validation: list[float]
    steps_to_target: int | None


class Results(Scores):
    """Of the metric that decides. `metrics` has the further ones.

    `leave_outs` has each seed's test metric without each block of the test rows, where the seeds share these.
    """

    best_epochs: list[int | None] = []
    curve: Curve | None = None
    metrics: dict[str, Scores] = {}
    leave_outs: list[list[float | None]] = []


class Budget(Scores):
    """On a ladder, the baseline's tuned config trained for another number of steps."""

    steps: int
    training_flops: float | None
    leave_outs: list[list[float | None]] = []


class Baseline(_Part):
    name: str
    best_cfg: Config
    sweep: list[SweepEntry]
    full: Results
    budgets: list[Budget] = []


class Idea(Results):
    name: str
    best_cfg: Config


class MechanismSignature(_Part):
    prediction: str
    observed: dict[str, Any]
    confirmed: bool


class OtherIdea(Idea):
    """A further idea, compared with the same baseline."""

    sweep: list[SweepEntry]
    comparison: Annotated[Comparison, _WHOLE]
    mechanism_signature: MechanismSignature | None


class Control(Idea):
    """In `comparison` the control takes the baseline's place: differences are idea - control."""

    sweep: list[SweepEntry]
    comparison: Annotated[Comparison, _WHOLE]


class Protocol(_Part):
    """`stopping_rule` and `looks` are there when seeds were added in stages.

    `epochs` and `batch_size` are null where every arm has `run`, and `epochs` also where there are `steps`.
    `arm_epochs` and `arm_steps` have the arms with their own. `budgets_tried` is there if the budget was
    found. `noise` is what p and the interval cover. `grids` has the values that were tried, and `ranges`
    what was searched. `width` is there on a ladder.
    """

    name: Literal["stage2", "strict"]
    seeds: list[int]
    tuning_seeds: list[int]
    epochs: int | None
    batch_size: int | None
    grids: dict[str, dict[str, list[Any]]]
    settings: dict[str, Any]
    stopping_rule: str = ""
    looks: list[Look] = []
    precision: str | None = None
    eval_every: int | None = None
    arm_epochs: dict[str, int] = {}
    inherits: dict[str, list[str]] = {}
    steps: int | None = None
    arm_steps: dict[str, int] = {}
    budgets_tried: list[int] = []
    select: Literal["best", "last"] | None = None
    noise: Covered | None = None
    ranges: dict[str, dict[str, Annotated[Range, _WHOLE]]] = {}
    width: int | None = None


class ReportWarning(_Part):
    code: str
    message: str


class Runtime(_Part):
    """Whatever can vary between two runs of one command. Arms are baseline, idea, idea:NAME, control:NAME."""

    model_config = ConfigDict(extra="allow")

    engine: dict[str, str]
    engine_notes: dict[str, str]
    isa: str | None
    device: str
    threads: int
    wall_s: float
    versions: dict[str, str]
    parameters: dict[str, int | float | None]
    flops_per_step: dict[str, int | float | None]
    training_flops: dict[str, int | float | None]
    activation_bytes: dict[str, int | float | None]
    arm_wall_s: dict[str, int | float | None]
    flops_to_target: dict[str, int | float | None] = {}


class BenchReport(_Part):
    """Also the whole of bench_report.json."""

    bench_version: Literal[1]
    bench_revision: Literal[1, 2] = 1
    study: str
    track: str
    model: str
    metric: str
    metric_direction: Literal["lower is better", "higher is better"]
    n_seeds: int = Field(ge=1)
    baseline: Baseline
    idea: Idea
    idea_sweep: list[SweepEntry]
    comparison: Annotated[Comparison, _WHOLE]
    mechanism_signature: MechanismSignature | None
    math_check: dict[str, Any] = {}
    constant_prediction: float | None
    protocol: Protocol
    other_ideas: list[OtherIdea] = []
    controls: list[Control] = []
    warnings: list[ReportWarning]
    runtime: Runtime

    @property
    def ideas(self) -> list[Idea]:
        return [self.idea, *self.other_ideas]

    @property
    def higher_is_better(self) -> bool:
        return self.metric_direction == "higher is better"

    @property
    def ranking(self) -> list[tuple[Idea, Comparison]]:
        """The ideas, the best mean first."""
        sign, pairs = -1 if self.higher_is_better else 1, zip(self.ideas, self.comparisons, strict=False)
        return sorted(pairs, key=lambda pair: math.inf if pair[0].mean is None else sign * pair[0].mean)

    @property
    def comparisons(self) -> list[Comparison]:
        """Of the ideas, and then of the controls."""
        return [self.comparison, *(arm.comparison for arm in self.other_ideas + self.controls)]


class Metrics(_Part):
    baseline: str
    idea: str
    comparison: str


class Report(_Part):
    """A stage-2 report: does the idea beat a tuned baseline?"""

    worked: bool
    confidence: int = Field(ge=1, le=10)
    verdict: str
    metrics: Metrics
    how_to_run: str
    files: list[str]
    limitations: str
    system_verdict: Literal["worked", "partial", "failed"]
    practical_verdict: Literal["helps", "harms", "no_effect", "inconclusive"]
    mechanism_ok: Literal[0, 1]
    system_judged: bool
    bench_report: BenchReport


class SuiteIdea(_Part):
    name: str
    overall: Annotated[AcrossTasks, _WHOLE]


class SuiteReport(_Part):
    """The report.json of a suite. `practical_verdict` is the first idea's."""

    suite_version: Literal[1, 2]
    suite: str
    practical_verdict: Overall
    verdict: str
    how_to_run: str
    limitations: str
    ideas: list[SuiteIdea]
    warnings: list[ReportWarning]
    tasks: list[BenchReport]

    @property
    def ranking(self) -> list[SuiteIdea]:
        """The ideas, the likeliest to improve on the baseline first."""
        return sorted(self.ideas, key=lambda idea: -(idea.overall.probability_of_improvement.value or 0))


class LadderIdea(_Part):
    name: str
    overall: Annotated[AcrossWidths, _WHOLE]


class LadderReport(_Part):
    """The report.json of a ladder: a suite's, with a task for each of `widths`, and another `overall`."""

    suite_version: Literal[2]
    suite: str
    practical_verdict: Literal["helps", "harms", "no_effect", "inconclusive"]
    verdict: str
    how_to_run: str
    limitations: str
    widths: list[int]
    ideas: list[LadderIdea]
    warnings: list[ReportWarning]
    tasks: list[BenchReport]

    @property
    def ranking(self) -> list[LadderIdea]:
        """The ideas, the largest multiplier first."""
        return sorted(self.ideas, key=lambda idea: -(idea.overall.multiplier or 0))


AnySuite = SuiteReport | LadderReport


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
