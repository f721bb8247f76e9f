"""Seeded study outcomes for the tests of reports and findings."""

from typing import NamedTuple

import numpy as np

from stagebench.report.prose import STOPPING_RULE, build_report
from stagebench.report.schema import MechanismSignature, Protocol, Report, SweepEntry
from stagebench.report.tested_arms import COSTS, ArmOutcome, Arms
from stagebench.statistics import Pair, Rule
from stagebench.statistics.comparison import paired_leave_outs
from stagebench.statistics.sequential import looks_taken
from tests.statistics.references import STAGE2

MACHINE = {"isa": "avx2", "device": "cpu", "threads": 2, "wall_s": 1.5, "versions": {"stagebench": "0.1.0"}}


class Outcome(NamedTuple):
    report: Report
    arms: Arms


def costs(*figures):
    return dict.fromkeys(COSTS) | dict(zip(COSTS, figures, strict=False))


def arm(name, level, n=8, seed=0, **changes):
    """Its metric scatters around `level`, and the middle one of three learning rates is its best."""
    rng = np.random.default_rng(seed)
    decay = level * (1 + 3 * np.exp(-np.arange(12) / 2))
    fields = {
        "best_cfg": {"lr": 0.003},
        "sweep": [
            SweepEntry.of({"lr": lr}, level * factor * rng.normal(1, 0.01, 4))
            for lr, factor in ((0.001, 1.3), (0.003, 1.0), (0.01, 1.6))
        ],
        "per_seed": (level * rng.normal(1, 0.05, n)).tolist(),
        "engine": "native",
        "costs": costs(5638, 2.1e6, 4.8e8, 65536),
        "wall_s": 0.4,
        "train_curves": 0.8 * decay * rng.normal(1, 0.05, (n, 12)),
        "validation_curves": decay * rng.normal(1, 0.05, (n, 12)),
        "validation_epochs": [],
    }
    return ArmOutcome.of(name=name, **{**fields, **changes})


def pair(reference, idea):
    return Pair(reference.per_seed, idea.per_seed, paired_leave_outs(reference.leave_outs, idea.leave_outs))


def outcome(n=8, protocol="strict", auto_seeds=False, machine=MACHINE, **changes):
    """A clear win with nothing to warn about."""
    signature = MechanismSignature(
        prediction="Fewer dead units.",
        observed={"dead": np.float32(0.25), "each": np.arange(3)},
        confirmed=True,
    )
    arms = Arms(
        changes.pop("baseline", arm("relu", 0.4, n, seed=1)),
        changes.pop("ideas", [arm("gelu", 0.3, n, seed=2, mechanism_signature=signature)]),
        changes.pop("controls", []),
    )
    rule = changes.pop("rule", STAGE2 if protocol == "stage2" else Rule())
    pairs = [pair(arms.baseline, idea) for idea in arms.ideas]
    of_controls = [pair(control, arms.ideas[0]) for control in arms.controls]
    followed = Protocol(
        name=protocol,
        seeds=range(n),
        tuning_seeds=range(100, 104),
        epochs=12,
        batch_size=64,
        grids={key: each.grid for key, each in arms.by_key().items()},
        settings={},
        stopping_rule=STOPPING_RULE if auto_seeds else "",
        looks=looks_taken(pairs, rule) if auto_seeds else [],
    )
    command, limits = changes.pop("how_to_run", "python -m stagebench.run gelu.py"), changes.pop("limits", "")
    facts = {
        "study": "gelu",
        "track": "table",
        "model": "mlp_tiny",
        "metric": "MSE",
        "constant_prediction": 1.0,
    }
    bench = arms.compared(
        pairs + of_controls, rule, followed, runtime=arms.runtime(**machine), **facts | changes
    )
    return Outcome(build_report(bench, command, limits=limits), arms)


def full_outcome(n=16):
    """With every optional part: several ideas, controls, looks and a math check."""
    return outcome(
        n,
        auto_seeds=True,
        ideas=[*outcome(n).arms.ideas, arm("silu", 0.39, n, seed=3)],
        controls=[arm("wider", 0.31, n, seed=4), arm("noise", 0.45, n, seed=5)],
        math_check={"passed": True, "error": 1e-7},
    )
