"""Native training against the peers, each in its best form and without its compile time."""

import statistics
from functools import partial
from importlib.util import find_spec

import pytest

from bench.models import CONVOLUTIONAL, MODERN, REFERENCE
from bench.peers import in_jax, loops
from bench.peers.functional import functional
from bench.peers.processes import Processes, usable_core_numbers
from bench.throughput import run_count, steps_to_last
from stagebench_kernels.precision import bf16_is_faster

PEERS = {
    "eager": loops.eager,
    "torch.func": functional,
    "torch.compile": loops.torch_compile,
    "JAX vmap": in_jax.jax_vmap,
    "JAX map": in_jax.jax_map,
}
CHANNELS_LAST = {
    "eager, channels last": partial(loops.eager, channels_last=True),
    "torch.compile, channels last": partial(loops.torch_compile, channels_last=True),
}
FINALISTS_WITHIN = 1.5  # of the fastest peer's time in the first round


@pytest.fixture(scope="module")
def forms():
    cores = usable_core_numbers()
    forms = {"": Processes([cores]), " per core": Processes([[core] for core in cores])}
    yield forms
    for processes in forms.values():
        processes.close()


def race_against(race, forms, name, workload, entries, target, rounds, precision="fp32"):
    """Every (peer, form) must train our model, and runs a first round. The fastest then race native."""
    runs, steps = run_count(race), {"native": steps_to_last(race, workload)}
    wanted, jobs = loops.engine("native", workload, [0], 2)(), {}
    for peer, form in entries:
        label = peer + form
        steps[label] = loops.steps_of_a_loop(steps["native"])
        if peer.startswith("JAX"):  # a call's fixed cost must not weigh on it
            steps[label] = loops.whole_epochs(max(steps["native"] / 10, 2))
        jobs[label] = forms[form].job(peer, (PEERS | CHANNELS_LAST)[peer], workload, runs, steps[label])
        assert jobs[label]()[:2] == pytest.approx(wanted, rel=1e-3)  # this call compiles

    def seconds_a_step(rivals, rounds):
        return {label: each / (runs * steps[label]) for label, each in race(rivals, rounds, False).items()}

    peers = seconds_a_step(jobs, 1)
    finalists = {each: jobs[each] for each in jobs if peers[each] < FINALISTS_WITHIN * min(peers.values())}
    peers |= seconds_a_step(
        {"native": loops.native(workload, range(runs), steps["native"], precision=precision)} | finalists,
        rounds,
    )
    ours = peers.pop("native")
    for label, seconds in peers.items():
        race.record(f"{name}: against {label}", seconds / ours, target=1)
    race.record(f"{name}: against the best peer", min(peers.values()) / ours, target=target)


@pytest.mark.skipif(not find_spec("jax"), reason="needs the bench extra")
@pytest.mark.parametrize("name", REFERENCE)
def test_reference_model(race, forms, name):
    """One torch.compile loop on all cores takes 1.5 to 2.2 times as long as one on each, so it stays out."""
    entries = [(peer, " per core") for peer in PEERS]
    entries += [(peer, "") for peer in PEERS if race.timed and peer != "torch.compile"]
    race_against(race, forms, name, REFERENCE[name], entries, target=1.4, rounds=3)


@pytest.mark.skipif(not find_spec("jax"), reason="needs the bench extra")
@pytest.mark.parametrize(
    ("width", "precision", "target"), [(32, "fp32", 3), (64, "fp32", 1.6), (64, "bf16", 2)]
)
def test_modern_transformer(race, forms, width, precision, target):
    """The peers stay in fp32."""
    if precision == "bf16" and not bf16_is_faster():
        pytest.skip("this CPU has no fast bf16 products")
    model = f"modern transformer of {width}"
    name = model if precision == "fp32" else f"{model} in bf16"
    peers = ["eager", "torch.compile", "JAX vmap", "JAX map"]
    entries = [(peer, " per core") for peer in peers if race.timed or "compile" not in peer]
    race_against(race, forms, name, MODERN[model], entries, target, rounds=3, precision=precision)


@pytest.mark.skipif(not find_spec("jax"), reason="needs the bench extra")
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_convolutional_net(race, long, forms, name):
    """Stacking runs makes a grouped convolution, which is slow in both libraries, so each goes alone."""
    workload = CONVOLUTIONAL[name]
    peers = ["eager", "torch.compile", "JAX map", *(CHANNELS_LAST if len(workload.sample) == 3 else ())]
    entries = [(peer, " per core") for peer in peers if race.timed or "compile" not in peer]
    race_against(race, forms, name, workload, entries, target=1.4, rounds=2)


def test_all_leads_together(race, long):
    """Of the sections above, if they have all run."""
    leads = [race.earlier(f"{name}: against the best peer") for name in REFERENCE | MODERN | CONVOLUTIONAL]
    if None in leads:
        pytest.skip("some models have not raced their peers")
    race.record(
        "all models: geometric mean of the lead over the best peer",
        statistics.geometric_mean(leads),
        target=2.5,
    )
    race.record("all models: the least lead over the best peer", min(leads), target=1.4)


def test_a_tiny_job(race):
    """Where we lose: too few steps to pay for recording and checking."""
    workload = REFERENCE["MLP"]
    seconds = race({"native": loops.native(workload, [0], 3), "eager": loops.eager(workload, [0], 3)}, 15)
    race.record("one MLP run of 3 steps: against eager", seconds["eager"] / seconds["native"])
