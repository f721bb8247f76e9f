"""One run on several threads has the bits of one."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn

from stagebench.models import Gpt
from stagebench_kernels import _native
from stagebench_kernels.attention import Pattern, sparse_attention
from stagebench_kernels.compiler.cpu.binding import Binding, as_column, as_floats, evaluate
from stagebench_kernels.compiler.cpu.plan import build_plan
from stagebench_kernels.compiler.trace.recording import Step, record
from tests.native.harness import bound, weighed

ROWS = 102  # two slices of 51, or six of 17
NEIGHBOURS = Pattern.from_mask(torch.ones(5, 5).tril().triu(-2).bool())


def plain(model, x):
    return weighed(model(x))


def orderings(model, x):
    y = model(x)
    order = y.argsort(1)
    spread = torch.zeros(9, 50).index_add(0, order[:, 0] % 9, y).index_reduce(0, order[:, 1] % 9, y, "amax")
    noise = torch.randn_like(y) + torch.distributions.Gamma(y.exp(), 1.0, validate_args=False).rsample()
    found = torch.searchsorted(y.sort(1).values.detach(), x), y.argmax(1, keepdim=True)
    ranks = y * found[0][:, :1] * found[1], y.gather(1, order), y.cummax(1).values
    return weighed((*ranks, spread, y * noise, y.cumsum(1), y.cumprod(1), y.log_softmax(1), y.sum(1)))


def sparsely(model, x):
    q, k, v = model(x).chunk(3, 3)
    return weighed(sparse_attention(q, k, v, NEIGHBOURS, dropout_p=0.1))


def next_token(model, x):
    tokens = (x.abs() * 5).long() % 19
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def normed_by_hand(model, x):
    y = model[0](x)
    return weighed(model[1].weight * y * y.square().mean(-1, keepdim=True).rsqrt())


def images():
    first = nn.Conv2d(3, 34, 3, padding=1), nn.BatchNorm2d(34), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(34, 32, 2, groups=2), nn.AvgPool2d(1), nn.Flatten())


def layers():
    wide = nn.Linear(40, 300), nn.GELU(), nn.Linear(300, 270), nn.LayerNorm(270), nn.Dropout(0.2)
    return nn.Sequential(*wide, nn.Linear(270, 6))


CASES = {
    "layers": (layers, plain, (40,)),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), plain, (5, 32)),
    "modern transformer": (lambda: Gpt(19, 32, layers=1), next_token, (3,)),
    "norm by hand": (lambda: nn.ModuleList([nn.Linear(4, 50), nn.RMSNorm(50)]), normed_by_hand, (3, 4)),
    "recurrence": (lambda: nn.LSTM(3, 6, batch_first=True), lambda model, x: weighed(model(x)[0]), (4, 3)),
    "sparse attention": (lambda: nn.Linear(4, 24), sparsely, (3, 5, 4)),
    "images": (images, plain, (3, 6, 6)),
    "orderings": (lambda: nn.Linear(40, 50), orderings, (40,)),
}


def trained(binding, data, threads):
    """The losses and all state after two steps of clipped Adam."""
    arrays = [as_floats(tensor).copy() for tensor in binding.residents]
    slots = [(0.01, 0.1, np.zeros_like(a), np.zeros_like(a)) for a in arrays[: len(binding.parameters)]]
    optimizer = "adamw", 0.9, 0.99, 1e-8, 0.5, slots, np.zeros(len(slots), np.int64), np.ones(2)
    steps = [as_column(data)], np.arange(2 * ROWS) % ROWS, np.full(2, ROWS), np.zeros(2, np.float32), 7, 0
    losses = np.empty(2, np.float32)
    _native.train(
        [(binding.plan.native, arrays, binding.patterns)], steps, optimizer, losses, np.empty(0), threads
    )
    assert np.isfinite(losses).all() and losses[0] != losses[1]
    return [each.tobytes() for each in (losses, *arrays, *(slot[2] for slot in slots))]


def case(name, slices, precision="fp32"):
    torch.manual_seed(0)
    make_model, loss, sample = CASES[name]
    data = torch.randn(ROWS, *sample)
    return bound(make_model(), loss, (data,), slices, precision=precision), data


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("slices", "precision"), [(1, "fp32"), (2, "fp32"), (6, "fp32"), (3, "bf16")])
@pytest.mark.parametrize("name", CASES)
def test_any_number_of_threads_gives_the_same_bits(name, slices, precision, isa, always_divided):
    binding, data = case(name, slices, precision)
    alone = trained(binding, data, 1)
    for threads in (2, 3, 7):
        assert trained(binding, data, threads) == alone


def test_only_large_steps_ask_for_threads():
    def useful(width):
        model = nn.Sequential(nn.Linear(16, width), nn.Linear(width, width))
        return bound(model, plain, (torch.zeros(64, 16),)).plan.useful_threads

    assert useful(64) == 1 and useful(512) > 4


def test_a_forked_child_has_its_own_helpers(always_divided):
    binding, data = case("layers", 2)
    wanted = trained(binding, data, 3)

    def again():
        assert trained(binding, data, 3) == wanted

    child = multiprocessing.get_context("fork").Process(target=again, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_a_plan_without_gradients_gives_a_value_for_each_batch(threads, isa, always_divided):
    torch.manual_seed(0)
    model, x = images().eval(), torch.randn(3 * 34, 3, 6, 6)
    step = Step(lambda batch, _: weighed(model(*batch)), list(model.parameters()), [], (x,))
    recording = record(step, 34)
    binding = Binding.of(build_plan(recording.graph, gradients=False), recording)
    assert not any(binding.plan.has_gradient)
    wanted = torch.stack([weighed(model(batch)) for batch in x.split(34)])
    torch.testing.assert_close(evaluate(binding, [as_column(x)], np.arange(len(x)), threads=threads), wanted)
