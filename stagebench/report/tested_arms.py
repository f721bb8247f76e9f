"""What a finished study hands to the report, and the report's parts that follow from that alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagebench.findings import BENCH_REVISION, BENCH_VERSION
from stagebench.statistics import Pair, Rule, compare_family, rule_at_look
from stagebench.statistics.summary import Values
from stagebench.statistics.verdicts import DIRECTIONS

from . import schema

COSTS = ("parameters", "flops_per_step", "training_flops", "activation_bytes")


class ArmOutcome(schema.Idea):
    """`per_seed` is the test metric of `best_cfg`. None marks a diverged run, and NaN becomes None."""

    sweep: list[schema.SweepEntry]
    mechanism_signature: schema.MechanismSignature | None = None
    engine: str
    engine_note: str | None = None  # what ruled out a faster engine
    costs: dict[str, float | None]  # the means of COSTS over the compared runs, None where not counted
    wall_s: float  # of all the arm's runs
    # [seed][point] for the compared runs. Rows may differ in length, or be empty.
    train_curves: list[list[float | None]]  # a point an epoch
    validation_curves: list[list[float | None]]
    validation_epochs: list[list[float]]  # where its points are; an empty row means at each epoch

    @staticmethod
    def of(per_seed: Values, **fields: Any) -> "ArmOutcome":
        return ArmOutcome(**schema.Scores.figures(per_seed), **fields)

    @property
    def flops_to_target(self) -> float | None:
        """The run's FLOPs, in proportion to its steps."""
        flops, steps = self.costs["training_flops"], self.curve and self.curve.steps_to_target
        return round(flops * steps / self.curve.steps[-1]) if flops and steps and self.curve else None

    @property
    def grid(self) -> dict[str, list[Any]]:
        grid: dict[str, list[Any]] = {}
        for cfg in [trial.cfg for trial in self.sweep] or [self.best_cfg]:
            for key, value in cfg.items():
                if value not in grid.setdefault(key, []):
                    grid[key].append(value)
        return grid


@dataclass(frozen=True)
class Arms:
    """The first idea gives the headline verdict, and is the one that the controls are compared with."""

    baseline: ArmOutcome
    ideas: Sequence[ArmOutcome]
    controls: Sequence[ArmOutcome] = ()

    def by_key(self) -> dict[str, ArmOutcome]:
        """Every arm, under the key that it has in `runtime` and `protocol.grids`."""
        return {
            "baseline": self.baseline,
            "idea": self.ideas[0],
            **{f"idea:{arm.name}": arm for arm in self.ideas[1:]},
            **{f"control:{arm.name}": arm for arm in self.controls},
        }

    def runtime(self, **machine: Any) -> schema.Runtime:
        """`machine` has the fields that are not per arm."""
        arms = self.by_key()
        costs: Any = {cost: {key: _count(arm.costs[cost]) for key, arm in arms.items()} for cost in COSTS}
        return schema.Runtime(
            engine={key: arm.engine for key, arm in arms.items()},
            engine_notes={key: arm.engine_note for key, arm in arms.items() if arm.engine_note},
            arm_wall_s={key: _count(arm.wall_s) for key, arm in arms.items()},
            flops_to_target={key: arm.flops_to_target for key, arm in arms.items() if arm.curve},
            **machine | costs,
        )

    def compared(
        self,
        pairs: Sequence[Pair],
        rule: Rule,
        protocol: schema.Protocol,
        budgets: Sequence[schema.Budget] = (),
        **facts: Any,
    ) -> schema.BenchReport:
        """`pairs` are the ideas' and then the controls'. `facts` say what was tested, and where.

        The warnings are yet to be found.
        """
        baseline, (idea, *others) = self.baseline, self.ideas
        last_look = rule_at_look(rule, baseline.n) if protocol.looks else rule
        first, *rest = compare_family(pairs[: len(self.ideas)], last_look)
        of_controls = compare_family(pairs[len(self.ideas) :], rule)
        return schema.BenchReport(
            bench_version=BENCH_VERSION,
            bench_revision=BENCH_REVISION,
            metric_direction=DIRECTIONS[rule.higher_is_better],  # type: ignore[arg-type]
            n_seeds=baseline.n,
            baseline=schema.Baseline(**vars(baseline), full=baseline, budgets=list(budgets)),
            idea=idea,
            idea_sweep=idea.sweep,
            comparison=first,
            mechanism_signature=idea.mechanism_signature,
            protocol=protocol,
            other_ideas=[
                schema.OtherIdea(**vars(arm), comparison=c) for arm, c in zip(others, rest, strict=True)
            ],
            controls=[
                schema.Control(**vars(arm), comparison=c)
                for arm, c in zip(self.controls, of_controls, strict=True)
            ],
            warnings=[],
            **facts,
        )


def _count(value: float | None) -> float | None:
    return int(value) if value is not None and value.is_integer() else value
