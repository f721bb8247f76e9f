import numpy as np
import pytest
import torch

from stagebench import train
from tests.native.corpus import CORPUS
from tests.native.plain_loop import plain_losses

BUDGET = {"epochs": 3, "batch_size": 16}


def compiled(case, **options):
    runs = train(
        case.make_model, case.data, case.loss, grid={"lr": [1e-3]}, shuffle=False, **BUDGET, **options
    )
    assert {run.engine for run in runs} == {case.engine}
    return runs


@pytest.mark.parametrize("name", [name for name, case in CORPUS.items() if not case.draws])
def test_matches_a_plain_loop(name):
    case = CORPUS[name]
    (run,) = compiled(case)
    losses, model = plain_losses(case.make_model, case.data, case.loss, **BUDGET)
    assert run.losses == pytest.approx(losses, rel=5e-5)
    torch.testing.assert_close(list(run.model.buffers()), list(model.buffers()), rtol=1e-2, atol=3e-3)


@pytest.mark.parametrize("name", [name for name, case in CORPUS.items() if case.draws])
def test_matches_a_plain_loop_in_distribution(name):
    """Both start from the same weights, so only the draws set them apart."""
    case, seeds = CORPUS[name], range(24)
    ours = np.array([run.losses for run in compiled(case, seeds=seeds)])
    plain = np.array(
        [plain_losses(case.make_model, case.data, case.loss, seed=s, **BUDGET)[0] for s in seeds]
    )
    gaps = (ours - plain).mean(1)
    assert np.all(ours != plain)
    assert abs(gaps.mean()) < 4 * gaps.std(ddof=1) / len(seeds) ** 0.5
    # An epoch later the batch is the same and the weights nearly so: what differs is the noise.
    our_noise, plain_noise = (np.std(losses[:, 3:] - losses[:, :-3]) for losses in (ours, plain))
    assert our_noise == pytest.approx(plain_noise, rel=0.35)
