"""Updates that call linear algebra or read a tensor's value run without Python between the steps."""

import math

import pytest
import torch
from torch import optim

from stagebench import InputError
from tests.training.plain import counting_python_steps, line_of, loop, short, table
from tests.training.test_updates import check, of


class Stepping(optim.Optimizer):
    """`direction(state, gradient)` is the step of each matrix."""

    def __init__(self, parameters, lr, direction):
        super().__init__(parameters, {"lr": lr})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            step = self.direction(self.state[weight], weight.grad) if weight.ndim == 2 else weight.grad
            weight -= self.param_groups[0]["lr"] * step


def gram(g):
    return g @ g.T + 0.1 * torch.eye(len(g))


def polar(state, g):
    u, s, vh = torch.linalg.svd(g, full_matrices=False)
    return u * (s / (s + 0.1)) @ vh


def shampoo_in_doubles(state, g):
    state["sum"] = 0.9 * state.get("sum", 0.0) + gram(g).double()
    values, vectors = torch.linalg.eigh(state["sum"])
    return (vectors * values.clamp(min=1e-60).pow(-0.25) @ vectors.T).float() @ g


def power_iteration(state, g):
    state["step"] = state.get("step", -1) + 1
    if state["step"] % 4 == 0:
        state["basis"] = torch.linalg.qr(gram(g) @ state.get("basis", torch.eye(len(g)))).Q
    return state["basis"] @ (state["basis"].T @ g).tanh()


def normalised(state, g):
    size = math.sqrt(g.square().mean().item())
    return g * (min(1.0, 0.1 / size) + max([size, 0.2, 0.1]) ** 2)


def with_a_running_float(state, g):
    state["size"] = 0.9 * state.get("size", 1.0) + 0.1 * float(g.norm())
    return g / torch.tensor(state["size"])


def beyond_float32(state, g):
    """In single precision the first term would overflow, and the second be lost."""
    size = g.norm().item()
    return g * (size * 1e60 / 1e60 + (1e10 + size - 1e10))


def skipping_the_impossible(state, g):
    if not g.isfinite().all() or g.norm().item() > 1e6:
        return torch.zeros_like(g)
    return g


def until_the_sum_is_large(state, g):
    state["sum"] = state.get("sum", 0.0) + 1 + g.norm().item() / 100
    return g if state["sum"] < 15.9 else -g


def turned_in_place(state, g):
    return torch.linalg.solve(gram(g.transpose_(0, 1)), g).t_()


DIRECTIONS = [
    turned_in_place,
    polar,
    shampoo_in_doubles,
    power_iteration,
    lambda state, g: torch.cholesky_solve(g, torch.linalg.cholesky(gram(g))),
    normalised,
    with_a_running_float,
    beyond_float32,
    skipping_the_impossible,
    until_the_sum_is_large,
]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_optimiser_is_recorded(direction, capsys):
    assert not check(capsys, most_plain=12, optimizer=of(Stepping, direction=direction))


def test_qr_of_a_singular_matrix_gives_a_whole_basis(capsys):
    def there_and_back(state, g):
        basis = torch.linalg.qr(g @ g.T).Q
        return basis @ (basis.T @ g)

    assert not check(capsys, optimizer=of(Stepping, direction=there_and_back))


def test_adafactor(capsys):
    assert not check(capsys, optimizer=of(optim.Adafactor))


def test_a_hook_sets_a_fused_optimisers_rate_from_the_weights():
    def adam(model):
        model.optimizer = optim.Adam(model.parameters())
        return model.optimizer

    def hook(run):
        run.model.optimizer.param_groups[0]["lr"] = 0.01 / run.model[0].weight.norm().item()

    with counting_python_steps() as steps:
        [native] = short(optimizer=adam, grid={}, after_step=hook, epochs=10, engine="native")
    [eager] = short(optimizer=adam, grid={}, after_step=hook, epochs=10, engine="eager")
    assert native.losses == pytest.approx(eager.losses, 1e-4) and steps.call_count < 8


def test_a_path_that_keeps_changing_goes_to_python(capsys):
    def flipping(state, g):
        state["sign"] = -state.get("sign", torch.ones(2))
        return g if state["sign"].sum() > 0 else g / 2  # flips

    said = check(capsys, optimizer=of(Stepping, direction=flipping))
    assert "keeps changing" in said and line_of(__file__, "flips") in said


def shrinking(state):
    state["margin"] = state.get("margin", torch.full((2,), 19.5)) - 1
    return state["margin"]


def failing_in_pytorch(state, g):
    torch.linalg.cholesky(shrinking(state).diag())  # in PyTorch
    return g


def failing_in_python(state, g):
    math.sqrt(shrinking(state).sum().item())  # in Python
    return g


def failing_in_a_kernel(state, g):
    return g * g.flatten().gather(0, (shrinking(state) > 0).long() - 1).mean()  # in a kernel


@pytest.mark.parametrize(
    ("direction", "line"),
    [
        (failing_in_a_kernel, "in a kernel"),
        (failing_in_pytorch, "in PyTorch"),
        (failing_in_python, "in Python"),
    ],
)
def test_an_error_at_a_later_step_is_the_users(direction, line):
    with pytest.raises(InputError, match=line_of(__file__, line)):
        short(optimizer=of(Stepping, direction=direction), epochs=10, engine="native")


def test_a_step_that_fails_half_way_is_taken_again_whole(capsys):
    """The built-in optimiser and BatchNorm have done their part by the time that the hook's call fails."""

    def hook(model):
        model.margin -= 1
        try:
            torch.linalg.cholesky(model.margin.diag())
        except torch.linalg.LinAlgError:
            model.margin.fill_(100)
            model[1].weight.mul_(0.5)

    def make_model():
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
        model.register_buffer("margin", torch.full((2,), 19.5))
        return model

    options = {"make_model": make_model, "data": table(20), "epochs": 10}
    with counting_python_steps() as steps:
        [run] = short(after_step=lambda run: hook(run.model), engine="native", **options)
    model, losses = loop(after_step=hook, **options)
    assert run.losses == pytest.approx(losses, 1e-4) and steps.call_count < 15
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use", [round, int, str, lambda x: x // 1, lambda x: x.is_integer()])
def test_python_that_needs_the_value_itself_makes_the_update(use, capsys):
    def direction(state, g):
        return g * (1 + len(repr(use(g.norm().item() * 10))) // 50)

    assert "Python reads a tensor's value" in check(capsys, optimizer=of(Stepping, direction=direction))
