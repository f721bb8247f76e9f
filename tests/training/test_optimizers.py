"""The built-in optimisers against torch.optim, and optimisers and hooks of the user's own."""

import copy

import pytest
import torch

from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table

STOCK = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("adam", {"betas": (0.8, 0.9), "eps": 1e-3}), ("adamw", {}), ("sgd", {}), ("sgd", {"momentum": 0.9})],
)
def test_each_run_has_its_own_rate_decay_and_clip(engine, name, settings):
    grid = {"lr": [0.01, 0.05], "wd": [0, 0.3], "clip": [None, 0.2], **{k: [v] for k, v in settings.items()}}
    for run in short(grid=grid, optimizer=name, engine=engine):

        def stock(model, config=run.config):
            return STOCK[name](model.parameters(), config["lr"], weight_decay=config["wd"], **settings)

        assert_states(run.model, loop(optimizer=stock, clip=run.config["clip"])[0])


def test_groups_have_their_own_rates(engine):
    def groups(model, lr):
        return [{"params": model[0].parameters(), "lr": 3 * lr, "wd": 0.5}]

    def stock(model, lr=0.01):
        first = {"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.5}
        return torch.optim.AdamW([first, {"params": model[2].parameters()}], lr)

    expected = loop(optimizer=stock)[0]
    assert_states(short(optimizer="adamw", groups=groups, engine=engine)[0].model, expected)
    assert_states(short(optimizer=stock, engine=engine)[0].model, expected)


def test_frozen_and_unused_parameters_do_not_decay(engine):
    def make_model():
        model = mlp()
        model[0].bias.requires_grad_(False)
        model.unused = torch.nn.Parameter(torch.ones(3))
        return model

    [run] = short(make_model, grid={"lr": 0.01, "wd": 1.0}, optimizer="adamw", engine=engine)
    stock = loop(make_model, optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.01, weight_decay=1))
    assert_states(run.model, stock[0])
    assert run.model.unused.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.RMSprop(model.parameters(), 0.01),
        lambda model: torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.5), amsgrad=True),
        lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True),
        lambda model: torch.optim.Adam(model[2].parameters(), 0.01),
    ],
    ids=["rmsprop", "amsgrad", "nesterov", "head only"],
)
def test_the_users_optimiser_takes_the_step(engine, make):
    def schedule(step, steps):
        return 1 / (1 + step)

    for run in short(optimizer=make, grid={"clip": 0.5}, schedule=schedule, seeds=[0, 1], engine=engine):
        assert run.engine == engine
        assert_states(run.model, loop(optimizer=make, clip=0.5, schedule=schedule, seed=run.seed)[0])


def test_an_optimiser_class_gets_the_grid():
    [run] = short(optimizer=torch.optim.RMSprop, grid={"lr": 0.02, "wd": 0.1, "alpha": 0.5})
    model, _ = loop(optimizer=lambda m: torch.optim.RMSprop(m.parameters(), 0.02, 0.5, weight_decay=0.1))
    assert_states(run.model, model)


class Sam(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        closure()
        climbs = [0.5 * weight.grad for weight in weights]
        torch._foreach_add_(weights, climbs)
        closure()
        torch._foreach_sub_(weights, climbs)
        super().step()


def test_sam_gets_a_second_gradient_on_the_same_batch(engine):
    runs = short(optimizer=lambda model, lr: Sam(model.parameters(), lr), seeds=[0, 1], engine=engine)
    for run in runs:
        torch.manual_seed(run.seed)
        model, losses = mlp(), []
        for x, y in 2 * list(zip(*(column.split(8) for column in table()), strict=True)):
            losses.append(mse(model, x, y))
            climbed = copy.deepcopy(model)
            first = torch.autograd.grad(losses[-1], list(model.parameters()))
            torch._foreach_add_([each.data for each in climbed.parameters()], first, alpha=0.5)
            second = torch.autograd.grad(mse(climbed, x, y), list(climbed.parameters()))
            torch._foreach_sub_([each.data for each in model.parameters()], second, alpha=0.01)
        assert run.engine == engine
        assert_losses(run.losses, [loss.item() for loss in losses])
        assert_states(run.model, model, 1e-5)
        assert run.cost.training_flops == 2 * 6 * run.cost.flops_per_step


def test_muon_and_adam_share_a_model(engine):
    def both(model, lr=0.01):
        weights, biases = ([model[i].get_parameter(name) for i in (0, 2)] for name in ("weight", "bias"))
        return [torch.optim.Muon(weights, lr), torch.optim.Adam(biases, lr)]

    [run] = short(optimizer=both, engine=engine)
    assert run.engine == engine
    assert_losses(run.losses, loop(optimizer=both)[1], 1e-3)  # Muon rounds to bfloat16


def test_a_rate_for_two_optimisers_must_be_named():
    with pytest.raises(InputError, match="must name it"):
        short(optimizer=lambda model: [torch.optim.SGD(model[i].parameters()) for i in (0, 2)])


def test_a_rate_for_groups_that_differ_must_be_named():
    def groups(model):
        return torch.optim.RMSprop(
            [{"params": model[i].parameters(), "lr": lr} for i, lr in ((0, 1e-4), (2, 1e-2))]
        )

    with pytest.raises(InputError, match="must name it"):
        short(optimizer=groups)


def test_a_closure_sees_the_modes_that_the_optimiser_sets(capsys):
    class SecondLook(torch.optim.SGD):
        def __init__(self, model, lr):
            super().__init__(model.parameters(), lr)
            self.model = model

        def step(self, closure):
            with torch.no_grad():
                self.model[0].bias.add_(0.01)
            self.model.eval()
            closure()
            self.model.train()
            super().step()

    def make_model():
        return mlp().insert(1, torch.nn.BatchNorm1d(8))

    compiled, eager = (
        short(make_model, optimizer=lambda model, lr: SecondLook(model, lr), engine=engine)[0]
        for engine in ("compiled", "eager")
    )
    assert_states(compiled.model, eager.model)
    assert compiled.engine == "eager" and "before its closure" in capsys.readouterr().err


def test_a_parameter_outside_the_model_is_refused():
    loose = torch.ones(1, requires_grad=True)
    with pytest.raises(InputError, match="make it part of the model"):
        short(optimizer=lambda model: torch.optim.SGD([*model.parameters(), loose]))


def test_a_hook_keeps_an_average_of_the_weights(engine):
    def average(run, decay):
        if run.step == 1:
            run.evaluated = copy.deepcopy(run.model)
        torch._foreach_lerp_(list(run.evaluated.parameters()), list(run.model.parameters()), 1 - decay)

    for run in short(after_step=average, grid={"lr": 0.01, "decay": 0.5}, seeds=[0, 1], engine=engine):
        seen = []
        model, _ = loop(after_step=lambda m, seen=seen: seen.append(m[0].weight.clone()), seed=run.seed)
        expected = sum(weight / 2 ** (6 - max(step, 1)) for step, weight in enumerate(seen))
        assert run.engine == engine
        assert_states(run.model, model)
        torch.testing.assert_close(run.evaluated[0].weight, expected)


def clamp(model):
    model[0].weight.clamp_(-0.1, 0.1)


def follow_gradient(model):
    model[2].bias.sub_(model[2].bias.grad)


def freeze(model):
    model[0].weight.requires_grad_(False)


def rebind(model):
    model[0].weight.data = model[0].weight.data * 0.9


def swap_activation(model):
    model[1] = torch.nn.ReLU() if isinstance(model[1], torch.nn.Tanh) else torch.nn.Tanh()


@pytest.mark.parametrize("hook", [clamp, follow_gradient, freeze, rebind, swap_activation])
def test_a_hook_may_change_the_model(engine, hook):
    for run in short(after_step=hook, seeds=[0, 1], engine=engine):
        assert_states(run.model, loop(after_step=hook, seed=run.seed)[0])


def test_a_hook_with_state_sees_one_run_after_another(engine):
    seen = []
    short(after_step=lambda model, seed, step: seen.append((seed, step)), seeds=[5, 6], engine=engine)
    assert seen == [(seed, step) for seed in (5, 6) for step in range(6)]


@pytest.mark.parametrize(("kind", "decoupled"), [(torch.optim.AdamW, False), (torch.optim.SGD, True)])
def test_a_group_that_sets_the_kind_of_decay(kind, decoupled):
    def make(model):
        return kind(
            [{"params": model.parameters(), "decoupled_weight_decay": decoupled}], 0.01, weight_decay=0.5
        )

    assert_states(short(optimizer=make)[0].model, loop(optimizer=make)[0])
