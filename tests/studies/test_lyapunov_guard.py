from math import prod

import pytest
import torch
from torch import nn

from stagebench import train
from stagebench.studies import lyapunov_guard
from stagebench.studies.lyapunov_guard import Guard, judge
from tests.studies.running import configured, signature_of

GUARD = Guard(iterations=8)


def descend(curvatures, procedure, steps=240):
    """Cyclic gradient descent at a base rate of 0.1 on ½ Σ h w², from near the minimum."""
    (run,) = train(
        lambda: nn.ParameterDict({"w": nn.Parameter(torch.full([len(curvatures)], 1e-6))}),
        (torch.tensor([curvatures]),),
        loss=lambda model, h: (h * model["w"].square()).sum() / 2,
        seeds=[0],
        grid={"lr": [0.1]},
        epochs=steps,
        optimizer="sgd",
        schedule=GUARD.schedule,
        procedure=procedure,
    )
    return run


def guarded_run(run):
    GUARD.train(run, target=0.95)


def radius(curvature):
    return abs(prod(1 - 0.1 * phase * curvature for phase in (1, 1.5, 1, 0.5)))


def test_the_guard_tames_a_quadratic_that_diverges_without_it():
    curvatures = [2.0, 8.0, 25.0]
    assert radius(25) > 1.5
    unguarded, guarded = descend(curvatures, None), descend(curvatures, guarded_run)
    assert unguarded.losses[-1] > 1e6 * unguarded.losses[0]
    assert guarded.losses[-1] < 1e-6 * guarded.losses[0]
    assert guarded.notes["final_scale"] == pytest.approx(0.95 / radius(25), rel=0.01)
    assert judge([], [guarded.notes])[1]


def test_a_stable_quadratic_is_left_alone_and_confirms_nothing():
    guarded = descend([2.0, 8.0], guarded_run, steps=24)
    assert guarded.notes["final_scale"] == 1
    assert guarded.losses == descend([2.0, 8.0], None, steps=24).losses  # the checks ran on forks
    assert not judge([], [guarded.notes])[1]


def test_one_probe_misses_an_instability_that_the_iteration_finds():
    def probe(run):
        run.notes.update({n: Guard(iterations=n).phase_gains(run, 1.0) for n in (1, 4)})

    gains = descend([2.0] * 999 + [30.0], probe).notes
    assert prod(gains[1]) < 0.95
    assert gains[4] == pytest.approx([2, 3.5, 2, 0.5], rel=0.01)


def test_phase_gains_are_in_the_cycles_order_wherever_the_check_falls():
    gains = descend([30.0], lambda run: Guard(checks=3, lowest_scale=1).train(run, 0.95), steps=4).notes
    for at_check in gains["phase_gains"]:
        assert at_check == pytest.approx([2, 3.5, 2, 0.5], rel=0.01)
    assert len(gains["phase_gains"]) == 3


def test_an_explosion_takes_the_scale_to_its_floor():
    assert descend([60.0], guarded_run, steps=6).notes["final_scale"] == 0.1


def test_blind_decay_is_what_the_guard_does_at_a_gain_of_one():
    curvatures = [0.0, 3.0]  # a flat direction, which the iteration converges to
    guarded = descend(curvatures, guarded_run, steps=12)
    assert guarded.notes["final_scale"] == pytest.approx(0.95**2, rel=1e-4)
    blind = descend(curvatures, lambda run: GUARD.decay_blindly(run, 0.95), steps=12)
    assert blind.losses == pytest.approx(guarded.losses, rel=1e-3, abs=0)


def test_signature_is_false_on_a_network():
    observed, confirmed = signature_of(configured("lyapunov_guard", lr=0.003, epochs=2, n_train=384))
    assert not confirmed
    assert min(observed["median_gamma_at_each_check"]) > 0.99


def test_math_check():
    check = lyapunov_guard.math_check()
    assert check["passed"]
    assert check["estimated_gamma"] == pytest.approx(radius(26), rel=0.01)
