"""Native training against the peers, each in its best form and without its compile time."""

import math
import time
from functools import partial
from importlib.util import find_spec

import pytest

from bench.models import CONVOLUTIONAL, OTHERS, REFERENCE, WIDE_MLP
from bench.peers import in_jax, loops
from bench.peers.functional import functional
from bench.peers.processes import Processes, usable_core_numbers
from bench.throughput import run_count, steps_to_last

PEERS = {
    "eager": loops.eager,
    "vmap": loops.vmap,
    "torch.func": functional,
    "torch.compile": loops.torch_compile,
    "JAX vmap": in_jax.jax_vmap,
    "JAX map": in_jax.jax_map,
}
CHANNELS_LAST = {
    "eager, channels last": partial(loops.eager, channels_last=True),
    "torch.compile, channels last": partial(loops.torch_compile, channels_last=True),
}
# A peer gets a part of native's steps. Our vmap engine's time includes set-up, so it gets more.
PEER_STEPS = {"vmap": 0.5}
MOST_STEPS = {"eager": 190, "torch.compile": 190, "vmap": 1900}  # seconds of work, even on the smallest model


@pytest.fixture(scope="module")
def forms():
    cores = usable_core_numbers()
    forms = {"": Processes([cores]), " per core": Processes([[core] for core in cores])}
    yield forms
    for processes in forms.values():
        processes.close()


def race_against(race, forms, name, workload, entries):
    """Seconds per model-step for native and each (peer, form). All of them must train the same model."""
    runs, steps = run_count(race), {"native": steps_to_last(race, workload)}
    jobs, first_calls = {"native": loops.native(workload, range(runs), steps["native"])}, {}
    wanted = loops.engine("native", workload, [0], 2)()
    for peer, form in entries:
        label = peer + form
        share = min(
            steps["native"] * PEER_STEPS.get(peer, 0.1), MOST_STEPS.get(peer.partition(",")[0], math.inf)
        )
        steps[label] = loops.whole_epochs(max(share, 2))
        jobs[label] = forms[form].job(peer, (PEERS | CHANNELS_LAST)[peer], workload, runs, steps[label])
        start = time.perf_counter()
        losses = jobs[label]()
        first_calls[label] = time.perf_counter() - start
        assert "dropout" in name or losses[:2] == pytest.approx(wanted, rel=1e-3)
    seconds = race(jobs, rounds=3, warm_up=False)
    per_step = {label: seconds[label] / (runs * steps[label]) for label in jobs}
    race.note(f"{name}: µs a step beside the peers", per_step["native"] * 1e6)
    for label, first_call in first_calls.items():
        race.record(f"{name}: against {label}", per_step[label] / per_step["native"], target=1)
        race.note(f"{name}: µs a step, {label}", per_step[label] * 1e6)
        race.note(f"{name}: seconds to compile, {label}", max(first_call - seconds[label], 0))
    return per_step


@pytest.mark.skipif(not find_spec("jax"), reason="needs the bench extra")
@pytest.mark.parametrize("name", REFERENCE)
def test_reference_model(race, forms, name):
    entries = [(peer, form) for peer in PEERS for form in forms if race.timed or form]
    per_step = race_against(race, forms, name, REFERENCE[name], entries)
    ours = per_step.pop("native")
    race.record(f"{name}: against the best peer", min(per_step.values()) / ours, target=1.5)


@pytest.mark.skipif(not find_spec("jax"), reason="needs the bench extra")
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_convolutional_net(race, forms, name):
    """Stacking runs makes a grouped convolution, which is slow in both libraries, so each goes alone."""
    workload = CONVOLUTIONAL[name]
    peers = ["eager", "torch.compile", "JAX map", *(CHANNELS_LAST if len(workload.sample) == 3 else ())]
    entries = [(peer, " per core") for peer in peers if race.timed or "compile" not in peer]
    per_step = race_against(race, forms, name, workload, entries)
    ours = per_step.pop("native")
    race.record(f"{name}: against the best peer", min(per_step.values()) / ours, target=1.3)


@pytest.mark.parametrize("name", OTHERS)
def test_other_model(race, forms, name):
    race_against(race, forms, name, OTHERS[name], [("eager", " per core"), ("vmap", " per core")])


def test_one_wide_run(race):
    """Where we lose: a run has one core to itself, while PyTorch spreads a large product over all."""
    steps = 19 if race.timed else 1
    seconds = race(
        {"native": loops.native(WIDE_MLP, [0], steps), "eager": loops.eager(WIDE_MLP, [0], steps)}, 3
    )
    race.record("one run of an MLP of 1,024, batch 512: against eager", seconds["eager"] / seconds["native"])


def test_a_tiny_job(race):
    """Where we lose: too few steps to pay for recording and checking."""
    workload = REFERENCE["MLP"]
    seconds = race({"native": loops.native(workload, [0], 3), "eager": loops.eager(workload, [0], 3)}, 15)
    race.record("one MLP run of 3 steps: against eager", seconds["eager"] / seconds["native"])
