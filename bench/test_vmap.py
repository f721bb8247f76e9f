"""The vmap engine on stock modules, set-up included, against hand-written torch.func and the eager loop."""

import pytest

from bench.models import REFERENCE
from bench.peers import loops
from bench.peers.functional import functional
from bench.throughput import run_count

STEPS = {"MLP": 285, "GRU": 19, "transformer": 4}


@pytest.mark.parametrize("name", REFERENCE)
def test_against_functional_code(race, name):
    workload = REFERENCE[name]
    assert functional(workload, [0], 2)() == pytest.approx(loops.vmap(workload, [0], 2)(), rel=1e-3)
    seeds, steps = range(run_count(race)), STEPS[name] if race.timed else 1
    rivals = {"vmap": loops.vmap(workload, seeds, steps), "functional": functional(workload, seeds, steps)}
    seconds = race(rivals, rounds=2)
    ratio = seconds["functional"] / seconds["vmap"]
    race.record(f"vmap, {name}: against hand-written torch.func", ratio, target=0.7)


def test_against_the_eager_loop(race):
    seeds, steps = range(run_count(race)), STEPS["MLP"] if race.timed else 1
    seconds = race(
        {peer: peer(REFERENCE["MLP"], seeds, steps) for peer in (loops.vmap, loops.eager)}, rounds=2
    )
    race.record("vmap, MLP: against the eager loop", seconds[loops.eager] / seconds[loops.vmap], target=3)
