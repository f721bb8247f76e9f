"""Seeded study outcomes for the tests of reports and findings."""

import numpy as np

from stagebench.report.schema import MechanismSignature, SweepEntry
from stagebench.report.study_outcome import (
    ArmOutcome,
    Costs,
    Curves,
    ProtocolOutcome,
    RuntimeOutcome,
    StudyOutcome,
)
from stagebench.statistics import Rule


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
        "costs": Costs(5638, 2.1e6, 4.8e8, 65536, 0.4),
        "curves": Curves(0.8 * decay * rng.normal(1, 0.05, (n, 12)), decay * rng.normal(1, 0.05, (n, 12))),
    }
    return ArmOutcome(name, **{**fields, **changes})


def outcome(n=8, protocol="strict", auto_seeds=False, **changes):
    """A clear win with nothing to warn about."""
    signature = MechanismSignature(
        prediction="Fewer dead units.",
        observed={"dead": np.float32(0.25), "each": np.arange(3)},
        confirmed=True,
    )
    fields = {
        "name": "gelu",
        "track": "table",
        "model": "mlp_tiny",
        "metric": "MSE",
        "rule": Rule(p_method="stage2" if protocol == "stage2" else "exact"),
        "protocol": ProtocolOutcome(protocol, range(n), range(100, 104), 12, 64, auto_seeds),
        "baseline": arm("relu", 0.4, n, seed=1),
        "ideas": [arm("gelu", 0.3, n, seed=2, signature=signature)],
        "runtime": RuntimeOutcome("avx2", 2, 1.5, {"stagebench": "0.1.0"}),
        "how_to_run": "python -m stagebench.run gelu.py",
        "constant_prediction": 1.0,
    }
    return StudyOutcome(**{**fields, **changes})


def full_outcome(n=16):
    """With every optional part: several ideas, controls, looks and a math check."""
    return outcome(
        n,
        auto_seeds=True,
        ideas=[*outcome(n).ideas, arm("silu", 0.39, n, seed=3)],
        controls=[arm("wider", 0.31, n, seed=4), arm("noise", 0.45, n, seed=5)],
        math_check={"passed": True, "error": 1e-7},
    )
