import numpy as np
import pytest
import torch

from stagebench import train
from tests.native.corpus import CORPUS
from tests.training.plain import adam, loop

BUDGET = {"epochs": 3, "batch_size": 16}


def plain_loop(case, seed=0):
    return loop(case.make_model, case.data, case.loss, seed=seed, optimizer=lambda m: adam(m, 1e-3), **BUDGET)


def compiled(case, **options):
    options["engine"] = "vmap" if case.engine == "vmap" else "compiled"  # which stacks no single run
    runs = train(
        case.make_model, case.data, case.loss, grid={"lr": [1e-3]}, shuffle=False, **BUDGET, **options
    )
    assert {run.engine for run in runs} == {case.engine}
    return runs


@pytest.mark.parametrize("name", [name for name, case in CORPUS.items() if not case.draws])
def test_matches_a_plain_loop(name):
    case = CORPUS[name]
    (run,) = compiled(case)
    model, losses = plain_loop(case)
    assert run.losses == pytest.approx(losses, rel=5e-5)
    torch.testing.assert_close(list(run.model.buffers()), list(model.buffers()), rtol=1e-2, atol=3e-3)


@pytest.mark.parametrize("name", [name for name, case in CORPUS.items() if case.draws])
def test_matches_a_plain_loop_in_distribution(name):
    """Both start from the same weights, so only the draws set them apart."""
    case, seeds = CORPUS[name], range(24)
    ours = np.array([run.losses for run in compiled(case, seeds=seeds)])
    plain = np.array([plain_loop(case, seed)[1] for seed in seeds])
    gaps = (ours - plain).mean(1)
    assert np.all(ours != plain)
    assert abs(gaps.mean()) < 4 * gaps.std(ddof=1) / len(seeds) ** 0.5
    # An epoch later the batch is the same and the weights nearly so: what differs is the noise.
    our_noise, plain_noise = (np.std(losses[:, 3:] - losses[:, :-3]) for losses in (ours, plain))
    assert our_noise == pytest.approx(plain_noise, rel=0.35)
