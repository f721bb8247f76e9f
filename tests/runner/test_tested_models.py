"""`result.model` gives the model that a run's value came from."""

import pytest
import torch
from torch import nn

from stagebench import Arm, InputError
from stagebench.runner.seeding import make_data
from tests.runner.tiny import mlp, mse, tiny_study


class Counting(nn.Module):
    """Its output depends on a plain number, which putting back the best weights would miss."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = mlp(), 0

    def forward(self, x):
        self.calls += self.training
        return self.layers(x) + 0.05 * self.calls


def widen(run):
    run.train(epochs=1)
    run.replace(nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 1)))
    run.train()


IDEAS = {
    "best point": Arm("idea", lambda: mlp(nn.Tanh)),
    "state outside its weights": Arm("idea", Counting),
    "another model midway": Arm("idea", procedure=widen),
}


@pytest.mark.parametrize("kind", IDEAS)
def test_it_has_the_reported_value_also_after_a_resumption(kind, tmp_path):
    study = tiny_study(idea=IDEAS[kind], grid={"lr": [0.3]}, epochs=8)
    for resume in (False, True):
        result = study.run(out=tmp_path, seeds=2, quiet=True, resume=resume)
        idea = result.report["bench_report"]["idea"]
        for seed, value in enumerate(idea["per_seed"]):
            model = result.model("idea", seed)
            with torch.no_grad():
                assert not model.training and float(mse(model, *make_data(study.track, seed).test)) == value
    assert kind == "another model midway" or min(idea["best_epochs"]) < 8


def test_what_it_cannot_give_is_named():
    slope = [0.1]
    idea = Arm("idea", lambda: mlp(lambda: nn.LeakyReLU(slope[0])))
    result = tiny_study(idea=idea).run(out=None, seeds=2, quiet=True)
    with pytest.raises(InputError, match="relu"):
        result.model("rleu", 0)
    with pytest.raises(InputError, match="seeds 0 to 1, not on 2"):
        result.model("idea", 2)
    slope[0] = 0.2
    with pytest.raises(InputError, match="has changed since it ran"):
        result.model("idea", 0)
