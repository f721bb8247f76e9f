"""Other people's optimisers behave as they do in a plain loop."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from stagebench import Arm, InputError, Study, track_from_arrays
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Signed(torch.optim.SGD):
    def step(self, closure=None):
        for weight in weights_of(self):
            weight.grad.sign_()
        return super().step(closure)


def clipped_in_a_hook(model, lr=0.01):
    def clip(optimizer, args, kwargs):
        nn.utils.clip_grad_value_(weights_of(optimizer), 0.01)

    optimizer = torch.optim.SGD(model.parameters(), lr)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def listed_twice(model, lr=0.01):
    return torch.optim.Adam([*model.parameters(), model[0].weight], lr)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "make", [lambda model: Signed(model.parameters(), 0.01), clipped_in_a_hook, listed_twice]
)
def test_a_step_is_the_loops(engine, make):
    for run in short(optimizer=make, seeds=[0, 1], engine=engine):
        assert run.engine == engine
        assert_states(run.model, loop(optimizer=make, seed=run.seed)[0], 1e-5)


class LateSam(torch.optim.SGD):
    """Its closure is optional by its signature, and it has moved the weights before it finds that out."""

    @torch.no_grad()
    def step(self, closure=None):
        climbs = [0.5 * weight.grad for weight in weights_of(self)]
        torch._foreach_add_(weights_of(self), climbs)
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(weights_of(self), climbs)
        super().step()


class Polyak(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        self.param_groups[0]["lr"] = (
            0.1 * float(loss.detach()) / sum(w.grad.square().sum() for w in weights_of(self)).item()
        )
        super().step()


def normalised():
    return mlp().insert(1, nn.BatchNorm1d(8))


@pytest.mark.parametrize(
    ("kind", "make_model", "first"),
    [(LateSam, normalised, True), (Polyak, mlp, False), (torch.optim.LBFGS, mlp, False)],
)
def test_a_closure_goes_to_those_that_need_it(engine, kind, make_model, first):
    def make(model):  # with more iterations, LBFGS amplifies rounding a thousandfold
        return kind(model.parameters(), 0.05, **({"max_iter": 2} if kind is torch.optim.LBFGS else {}))

    for run in short(make_model, optimizer=make, grid={}, seeds=[0, 1], engine=engine):
        torch.manual_seed(run.seed)
        optimizer = make(model := make_model())
        for batch in 2 * list(zip(*(column.split(8) for column in table()), strict=True)):

            def closure(model=model, batch=batch):
                model.zero_grad()
                (loss := mse(model, *batch)).backward()
                return loss

            if first:
                closure()
            optimizer.step(closure)
        assert run.engine == engine
        assert_states(run.model, model, 1e-5)


class Curved(torch.optim.SGD):
    period = 1

    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        weights = weights_of(self)
        if self.calls % self.period == 0:
            gradients = [weight.grad for weight in weights]
            bends = torch.autograd.grad(gradients, weights, list(map(torch.ones_like, weights)))
            for weight, bend in zip(weights, bends, strict=True):
                weight.grad = weight.grad.detach() / (1 + bend.abs())
        super().step()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "attributes", [{}, {"period": 3, "create_graph": True}, {"period": 3, "is_second_order": True}]
)
def test_gradients_keep_their_graph_where_the_optimiser_asks(attributes, capsys):
    kind = type("Curved", (Curved,), attributes)

    def with_graph(model, x, y):
        loss = mse(model, x, y)
        loss.backward = lambda: torch.Tensor.backward(loss, create_graph=True)
        return loss

    [run] = short(normalised, optimizer=lambda model, lr: kind(model.parameters(), lr))
    assert_states(
        run.model, loop(normalised, loss=with_graph, optimizer=lambda m: kind(m.parameters(), 0.01))[0]
    )
    assert "the optimiser differentiates the gradients" in capsys.readouterr().err


def test_one_that_needs_the_graph_only_later_is_told_how_to_ask():
    with pytest.raises(InputError, match=r"test_plain_optimizers.py:\d+: .*`create_graph = True`"):
        short(optimizer=lambda model, lr: type("Curved", (Curved,), {"period": 3})(model.parameters(), lr))


class Shifted(torch.optim.SGD):
    """Trains weights that lie beside those that it puts forward, as schedule-free methods do."""

    training = False

    def shift(self, training):
        if training != self.training:
            torch._foreach_add_([weight.data for weight in weights_of(self)], 0.25 if training else -0.25)
        self.training = training

    def train(self):
        self.shift(True)

    def eval(self):
        self.shift(False)

    def step(self):
        assert self.training
        super().step()


def test_it_trains_in_one_mode_and_is_returned_in_the_other(engine):
    made = []

    def started(model):
        made.append(Shifted(model.parameters(), 0.01))
        made[0].train()
        return made[0]

    model, losses = loop(optimizer=started)
    made[0].eval()
    for procedure in (None, lambda run: (run.train(2), run.fork().train(), run.train())):
        [run] = short(optimizer=Shifted, procedure=procedure, engine=engine)
        assert_losses(run.losses, losses)
        assert_states(run.model, model)


def test_it_is_validated_in_the_other_mode():
    seen = []

    def metric(model, x, y):
        seen.append(model.bias.abs().max().item())
        return mse(model, x, y)

    class Zero(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            nn.init.zeros_(self.bias)

    arms = Arm("plain", Zero, optimizer="sgd"), Arm("shifted", optimizer=Shifted)
    options = {"grid": {"lr": [1e-6]}, "epochs": 2, "metric": metric, "higher_is_better": False}
    Study("modes", track_from_arrays(*table(60)), *arms, **options).run(out=None, seeds=2, quiet=True)
    assert seen and max(seen) < 0.01


@pytest.mark.parametrize("stepped", [False, True])
def test_a_scheduler_that_is_never_stepped_gets_a_line(stepped, capsys):
    def optimizer(model, lr):
        made = torch.optim.Adam(model.parameters(), lr)
        model.__dict__["scheduler"] = torch.optim.lr_scheduler.LinearLR(made, 0.01)
        return made

    short(
        optimizer=optimizer,
        after_step=(lambda model: model.scheduler.step()) if stepped else None,
        seeds=[0, 1],
    )
    assert capsys.readouterr().err.count("scheduler, but its rate never changed") == (not stepped)


def test_a_loss_that_reads_the_optimisers_state():
    def optimizer(model, lr=0.01):
        model.__dict__["memory"] = (made := torch.optim.Adam(model.parameters(), lr)).state
        return made

    def loss(model, x, y):
        mean = model.memory.get(model[0].weight, {}).get("exp_avg", 0)
        return mse(model, x, y) + 10 * (mean * model[0].weight).sum()

    for run in short(loss=loss, optimizer=optimizer, seeds=[0, 1], epochs=5):
        assert_losses(run.losses, loop(loss=loss, optimizer=optimizer, seed=run.seed, epochs=5)[1])


def test_a_loss_that_reads_the_learning_rate_sees_the_schedule(capsys):
    def optimizer(model, lr=0.01):
        model.__dict__["optimizer"] = torch.optim.Adam(model.parameters(), lr)
        return model.optimizer

    def loss(model, x, y):
        return mse(model, x, y) + 100 * model.optimizer.param_groups[0]["lr"] * model[0].weight.square().sum()

    options = {"loss": loss, "optimizer": optimizer, "schedule": lambda step, steps: 1 - step / steps}
    for run in short(**options, seeds=[0, 1]):
        assert_losses(run.losses, loop(**options, seed=run.seed)[1])
    assert "the step can read the learning rate" in capsys.readouterr().err
    assert short(loss=loss, optimizer=optimizer)[0].engine == "native"


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
def test_global_hooks_are_called_once_a_step(engine, optimizer):
    calls = itertools.count()

    def shrink(optimizer, args, kwargs):
        next(calls)
        torch._foreach_mul_([weight.data for weight in weights_of(optimizer)], 0.9)

    with register_optimizer_step_post_hook(shrink):
        assert_states(short(optimizer=optimizer, engine=engine)[0].model, loop()[0])
    assert next(calls) == 12


class Whitened(torch.optim.SGD):
    def step(self):
        weight = weights_of(self)[0]
        torch.linalg.cholesky(weight.grad @ weight.grad.T + torch.eye(8) * weight.grad.square().sum())
        super().step()


def overflowing(model, x):
    return model(x) * model(x).sum() - model(x + 1) * model(x + 1).sum()


def probabilities(model, x, y):
    return F.binary_cross_entropy(overflowing(model, x).sigmoid(), (y > 0).float())


def likelihood(model, x, y):
    return -torch.distributions.Normal(overflowing(model, x), 1).log_prob(y).mean()


@pytest.mark.parametrize("loss", [probabilities, likelihood])
@pytest.mark.parametrize("engine", ["eager", "compiled"])
@pytest.mark.parametrize("staged", [False, True])
def test_a_config_that_explodes_where_pytorch_raises_is_marked_diverged(loss, engine, staged):
    def procedure(run):
        run.train(1)
        run.set(loss=lambda model, x, y: loss(model, x, y))
        run.train()

    calm, wild = short(
        loss=loss, grid={"lr": [0.001, 1e30]}, engine=engine, procedure=procedure if staged else None
    )
    assert wild.diverged and not math.isfinite(wild.losses[-1]) and not calm.diverged


def test_an_optimiser_that_raises_on_an_exploded_gradient_marks_the_run_diverged():
    def make_model():
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))

    calm, wild = short(make_model, optimizer=Whitened, grid={"lr": [0.001, 1e9]})
    assert wild.diverged and not calm.diverged


def test_a_mistake_at_a_later_step_is_still_a_mistake():
    calls = itertools.count()
    x, y = table()
    x[:, 3] = math.nan

    def loss(model, x, y):
        return mse(model, x.nan_to_num(), y[:, : 2 if next(calls) < 4 else 0].reshape(8, 2))

    with pytest.raises(InputError, match="invalid for input"):
        short(data=(x, y), loss=loss, engine="eager")


def basis_of(gradient):
    return torch.linalg.eigh(gradient @ gradient.T)[1]


class Rotated(torch.optim.SGD):
    def step(self):
        for weight in weights_of(self):
            if weight.ndim == 2:
                basis = self.state[weight].setdefault("basis", basis_of(weight.grad))
                weight.grad = basis @ (basis.T @ weight.grad).sign()
        super().step()


def test_an_optimiser_that_takes_a_basis_gets_pytorchs_first_gradient():
    options = {"optimizer": lambda model: Rotated(model.parameters(), lr=0.01), "data": table(8), "epochs": 1}
    plain = short(engine="eager", seeds=range(20), **options)
    for ours, expected in zip(short(engine="native", seeds=range(20), **options), plain, strict=True):
        assert_states(ours.model, expected.model, 1e-6)
