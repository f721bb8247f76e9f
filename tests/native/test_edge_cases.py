"""Steps that a compiler easily gets wrong. Each must stay on the native engine and match a plain loop."""

import math
import sys
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench_kernels.errors import Unsupported
from tests.native.corpus import Net
from tests.native.harness import assert_function_matches, bound
from tests.training.plain import assert_losses, assert_states, loop, mlp, mse, short, table


def assert_trains_like_the_loop(make_model, data, loss=mse, **options):
    (run,) = short(make_model, data, loss, engine="native", **options)
    model, losses = loop(make_model, data, loss, **options)
    assert run.engine == "native"
    assert_losses(run.losses, losses)
    assert_states(run.model, model)


@pytest.mark.parametrize("writes", [lambda rows: rows > 1, lambda rows: rows == 1], ids=["full", "short"])
def test_a_buffer_that_one_batch_size_writes_varies_for_the_other(writes):
    def forward(net, x):
        if writes(len(x)):
            net.scale.lerp_(x.square().mean(0), 0.5)
        return net.head(x / net.scale.sqrt())

    def make_model():
        model = Net(forward, head=nn.Linear(4, 2))
        model.register_buffer("scale", torch.full((4,), 9.0))
        return model

    assert_trains_like_the_loop(make_model, table(41), epochs=3)


def with_head(forward, width=4):
    return lambda: Net(
        lambda net, x: net.head(forward(net.body(x), x)), body=nn.Linear(4, 4), head=nn.Linear(width, 2)
    )


def test_minus_infinity_does_not_spread_backwards_through_cumsum():
    x, y = table(400)
    x[123, 2:] = 99.0
    make_model = with_head(lambda h, x: h.tanh().masked_fill(x == 99.0, -torch.inf).cumsum(1).exp())
    assert_trains_like_the_loop(make_model, (x, y), epochs=1)


INFINITIES = {
    "huber": lambda h: F.huber_loss(h, torch.zeros_like(h), reduction="none").clamp(max=3),
    "prelu": lambda h: F.prelu(h, h[0, :1].tanh()).clamp(max=3),
    "clamp": lambda h: (h - h * 2).clamp(min=-3).exp().nan_to_num(),
}


@pytest.mark.parametrize("name", INFINITIES)
def test_a_branch_that_is_not_taken_leaks_no_nan(name):
    x, y = table(400)
    x[123, 2] = 99.0
    make_model = with_head(lambda h, x: INFINITIES[name](h + torch.where(x == 99.0, torch.inf, 0.0)))
    assert_trains_like_the_loop(make_model, (x, y), epochs=1)


KINKS = {
    "clamp from below": lambda w: w.clamp(min=0),
    "clamp from above": lambda w: w.clamp(-1, 0),
    "clamp by a tensor": lambda w: w.clamp_min(w.flip(0) * 3),
    "clamp between tensors": lambda w: w.clamp(w.flip(0) * 3, torch.arange(4.0)),
    "maximum": lambda w: torch.maximum(w, w.flip(0) * 3),
    "amax": lambda w: (w * torch.arange(4.0)).amax(),
    "hardtanh": lambda w: F.hardtanh(w + 1) + F.relu6(w) + w,
    "hardswish": lambda w: F.hardswish(w + 3) + F.hardswish(w - 3) + F.hardsigmoid(w + 3),
    "leaky": lambda w: F.leaky_relu(w, 0.3) + F.elu(w, 2.0) + w.abs() + w.relu(),
    "norms": lambda w: w.norm() + w.std() + w.norm(1) + w,
    "normalize at eps": lambda w: F.normalize(w + torch.eye(4)[0], dim=0, eps=1.0),
    "normalize below eps": lambda w: F.normalize(w + 0.01, dim=0, eps=0.5),
    "cosine below eps": lambda w: F.cosine_similarity(w + 0.1, torch.arange(4.0), dim=0, eps=0.5),
}


@pytest.mark.parametrize("name", KINKS)
def test_weights_that_start_on_a_kink(name):
    def make_model():
        forward = lambda net, x: net.head(x * KINKS[name](net.w) + x)  # noqa: E731
        return Net(forward, w=nn.Parameter(torch.zeros(4)), head=nn.Linear(4, 2))

    (run,) = short(make_model, engine="native", optimizer="sgd", grid={"lr": [0.1]})
    model, losses = loop(make_model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert_losses(run.losses, losses)
    assert_states(run.model, model)


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.GroupNorm(1, 4)], ids=type)
def test_a_variance_that_overflows_diverges_as_in_the_loop(norm):
    x, y = table(400)
    x[123, 0] = 1e22
    make_model = lambda: nn.Sequential(nn.Linear(4, 4), deepcopy(norm), nn.Linear(4, 2))  # noqa: E731
    (run,) = short(make_model, (x, y), engine="native", epochs=1)
    _, losses = loop(make_model, (x, y), epochs=1)
    assert run.diverged and math.isnan(losses[15])
    assert_losses(run.losses[:16], losses[:16])


@pytest.mark.parametrize(
    "norm",
    [
        lambda h: F.rms_norm(h, (4,)),
        lambda h: F.normalize(h),
        lambda h: h / h.std(1, keepdim=True),
    ],
    ids=["rms", "normalize", "std"],
)
def test_a_huge_input_that_the_loop_survives(norm):
    x, y = table(400)
    x[123, 0] = 1e20
    assert_trains_like_the_loop(with_head(lambda h, _: norm(h)), (x, y), epochs=1)


def test_a_learned_target_of_zero_in_kl_div_diverges_if_the_loop_does():
    x, y = table(400)
    x[123, 2] = 99.0

    def loss(model, x, y):
        target = model(x.tanh()).masked_fill(x[:, 1:3] == 99.0, -torch.inf).softmax(1)
        return F.kl_div(y.log_softmax(1), target, reduction="batchmean")

    (run,) = short(mlp, (x, y), loss, engine="native", epochs=1)
    _, losses = loop(mlp, (x, y), loss, epochs=1)
    assert run.diverged == math.isnan(losses[-1])
    assert_losses(run.losses, losses[: len(run.losses)])


def test_a_last_batch_of_one_row_leaves_empty_slices():
    assert_trains_like_the_loop(with_head(lambda h, _: h * torch.cat([h[1:], h[:1]])), table(41))


def test_a_layer_that_only_sees_no_rows_has_a_gradient_of_zero():
    """Adam's momentum then moves it on, which it would not without a gradient."""

    def make_model():
        forward = lambda net, x: torch.cat([net.first(x[:1]), net.rest(x[1:])])  # noqa: E731
        return Net(forward, first=nn.Linear(4, 2), rest=mlp())

    assert_trains_like_the_loop(make_model, table(41))


def test_a_part_that_is_written_but_never_read_has_a_gradient_of_zero():
    def forward(net, x):
        both = torch.zeros(len(x), 2, 2)
        both[:, 0], both[:, 1] = net.first(x), net.second(x)
        return both[:, 1] if len(x) == 1 else both.sum(1)

    assert_trains_like_the_loop(lambda: Net(forward, first=mlp(), second=mlp()), table(41))


@pytest.mark.parametrize("number", [-1, 300, torch.tensor(-3)])
def test_a_number_wraps_around_before_it_meets_bytes(number):
    def compared(x):
        pixels = (x * 90).long().byte()
        return x * (pixels > number), x * (pixels // number)

    assert_function_matches(compared, [(8, 40)])


def test_no_class_of_byte_labels_is_taken_for_the_ignored_one():
    labels = torch.tensor([156, 3], dtype=torch.uint8)
    assert_function_matches(lambda x: F.nll_loss(x, labels), [(2, 200)])


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_is_not_lost_where_a_view_had_to_be_a_copy(written):
    def clipped(read, x):
        sums = x.t().cumsum(0)  # contiguous in PyTorch, and laid out like its input here
        aliases = sums, sums.view(-1)
        aliases[written].clamp_(max=0.5)
        return aliases[read]

    assert_function_matches(partial(clipped, written), [(4, 6)])
    with pytest.raises(Unsupported, match="changed in place through a `view`"):
        assert_function_matches(partial(clipped, 1 - written), [(4, 6)])


def test_integers_are_exact():
    x, y = table()
    data = x, y, torch.arange(5000, 5024), torch.arange(24) + 2**60
    loss = lambda model, x, y, n, big: mse(model, x * (n * n % 7 + big % 3)[:, None], y)  # noqa: E731
    assert_trains_like_the_loop(mlp, data, loss)


def test_a_counter_keeps_counting_past_2_to_the_24():
    def forward(net, x):
        net.count += 1
        return net.head(x * (net.count % 3))

    def make_model():
        model = Net(forward, head=nn.Linear(4, 2))
        model.register_buffer("count", torch.tensor(2**24 - 2))
        return model

    assert_trains_like_the_loop(make_model, table(41))


def test_a_variance_overflow_that_pytorch_may_survive_gives_the_loops_result():
    x, y = table(400)
    x[123, 0] = 1e20
    make_model = lambda: nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 2))  # noqa: E731
    (run,) = short(make_model, (x, y), epochs=1)
    _, losses = loop(make_model, (x, y), epochs=1)
    assert run.diverged == math.isnan(losses[-1])
    assert_losses(run.losses, losses[: len(run.losses)])


def test_a_cast_to_integers_in_a_config_that_explodes():
    make_model = with_head(lambda h, _: h * (h.long().clamp(-2, 2) + 3))
    calm, wild = short(make_model, engine="native", optimizer="sgd", grid={"lr": [0.01, 1e3]})
    for run in (calm, wild):
        _, losses = loop(make_model, optimizer=lambda m: torch.optim.SGD(m.parameters(), run.config["lr"]))  # noqa: B023
        assert_losses(run.losses, losses[: len(run.losses)])
    assert wild.diverged and not calm.diverged


def unrolled(style):
    def forward(net, x):
        state, states = torch.zeros(len(x), 4), []
        out = torch.zeros(*x.shape[:2], 4)
        inputs = net.inward(x)
        for t in range(x.shape[1]):
            state = (
                inputs[:, t] + net.around(out[:, t - 1].clone() if style == "read back" else state)
            ).tanh()
            if style == "stacked":
                states.append(state)
            else:
                out[:, t] = state
        return net.head((torch.stack(states, 1) if states else out).mean(1))

    return lambda: Net(forward, inward=nn.Linear(3, 4), around=nn.Linear(4, 4), head=nn.Linear(4, 2))


STYLES = ["stacked", "assigned", "read back"]


@pytest.mark.parametrize("style", STYLES)
def test_an_unrolled_loop(style):
    assert_trains_like_the_loop(unrolled(style), table(16, 40, 3))


@pytest.mark.parametrize("style", STYLES)
def test_planning_an_unrolled_loop_takes_linear_work_and_memory(style):
    def costs(length):
        lines = 0

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            plan = bound(unrolled(style)(), mse, table(8, length, 3), slices=2).plan
        finally:
            sys.settrace(before)
        return np.array([lines, plan.work, sum(buffer.size for buffer in plan.graph.buffers)])

    costs(2)
    assert (costs(200) < 10.5 * costs(20)).all()
