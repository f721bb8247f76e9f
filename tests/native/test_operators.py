import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagebench_kernels import _native
from tests.native.harness import assert_function_matches, assert_matches_autograd, bound, weighed
from tests.native.tables import TABLE


@pytest.mark.parametrize("name", TABLE)
def test_a_call_matches_autograd_whole_and_in_slices(name, isa):
    for slices in (1, 2):
        assert_function_matches(*TABLE[name], slices=slices)


def test_the_table_reaches_every_operator_that_other_tests_do_not():
    reached = set()
    for function, shapes in TABLE.values():
        model = nn.ParameterList(torch.ones(shape) for shape in shapes)
        loss = lambda model, x: weighed(function(x + model[0], *list(model)[1:]))  # noqa: B023, E731
        reached |= {each.op for each in bound(model, loss, (torch.ones(shapes[0]),)).plan.graph.instructions}
    draws = {"uniform", "normal", "dropout_mask", "permutation", "log_of_gamma", "gamma_slope", "beta_slope"}
    others = {"recurrent", "recurrent_backward", "pair", "python_float", "qr"}
    assert set(_native.operators) - reached == draws | others


lengths = st.integers(1, 70)


@settings(max_examples=60)
@given(
    m=lengths,
    k=st.one_of(lengths, st.integers(250, 420)),
    n=st.one_of(st.just(1), st.integers(1, 140)),
    relu=st.booleans(),
)
def test_linear_layers_of_any_size(isa, m, k, n, relu):
    def layer(x, weight, bias):
        result = nn.functional.linear(x, weight / k**0.5, bias)
        return result.relu() if relu else result

    assert_function_matches(layer, [(m, k), (n, k), (n,)])


@settings(max_examples=20)
@given(
    n=lengths, extra=st.integers(0, 20), scale=st.sampled_from([1.0, 1e-25, 1e25]), triangular=st.booleans()
)
def test_qr_of_any_size(isa, n, extra, scale, triangular):
    def factors(x):
        matrix = x.detach() + 4 * n**0.5 * torch.eye(n + extra, n) * x.detach().sign()
        q, r = torch.linalg.qr((matrix.triu() if triangular else matrix) * scale)
        return x * q, x[:n] * (r / scale)

    assert_function_matches(factors, [(n + extra, n)])


@settings(max_examples=8)
@given(m=st.integers(24, 400), k=st.integers(130, 540), n=st.integers(130, 200))
def test_products_of_several_blocks(isa, m, k, n):
    def layer(x, weight, bias, residual):
        return (nn.functional.linear(x.relu(), weight / k**0.5, bias) + residual.sign() * 9).relu()

    assert_function_matches(layer, [(m, k), (n, k), (n,), (m, n)])


@settings(max_examples=40)
@given(m=st.integers(6, 40), half_k=st.integers(7, 70) | st.integers(255, 258), n=st.integers(1, 9))
def test_products_with_few_columns(isa, m, half_k, n):
    k = 2 * half_k
    assert_function_matches(lambda x, w, b: nn.functional.linear(x, w / k**0.5, b), [(m, k), (n, k), (n,)])
    assert_function_matches(lambda x, y: x.T @ y / k**0.5, [(k, n), (k, m)])


@settings(max_examples=25)
@given(
    queries=st.integers(1, 150), keys=lengths | st.just(140), width=st.integers(1, 40), causal=st.booleans()
)
def test_attention_of_any_size(isa, queries, keys, width, causal):
    def attend(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    assert_function_matches(attend, [(2, 2, queries, width), (2, 2, keys, width), (2, 2, keys, width + 1)])


@settings(max_examples=20)
@given(size=st.integers(4, 9), channels=st.integers(1, 19), taps=st.integers(2, 3), stride=st.integers(1, 3))
def test_a_rectified_convolution_before_a_pooling(isa, size, channels, taps, stride):
    def layers(x, weight, bias):
        return nn.functional.max_pool2d(nn.functional.conv2d(x, weight, bias, 1, 1).relu(), taps, stride)

    assert_function_matches(layers, [(2, 2, size, size + 1), (channels, 2, 3, 3), (channels,)], slices=2)


@settings(max_examples=25)
@given(rows=lengths, width=st.integers(3, 150))
def test_row_operators_of_any_size(isa, rows, width):
    def along_rows(x, weight, bias):
        normalised = nn.functional.layer_norm(x, (width,), weight, bias)
        heads = nn.functional.rms_norm(x.repeat(1, 3).unflatten(1, (3, -1))[:, 1:], (width,), weight)
        picked = nn.functional.cross_entropy(x * 3, torch.arange(rows) % width, reduction="none")
        dots = (x * weight).sum(1), (x * x).sum(0)
        return (
            normalised,
            heads,
            picked,
            *dots,
            x.softmax(1),
            x.log_softmax(1),
            x.sum(0),
            x.sum(1),
            x.t().contiguous(),
        )

    assert_function_matches(along_rows, [(rows, width), (width,), (width,)])


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["GRU", "LSTM", "tanh", "relu"]),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 7), st.integers(1, 9), st.integers(1, 40)),
    layers=st.integers(1, 2),
    options=st.fixed_dictionaries(dict.fromkeys(["bias", "bidirectional", "batch_first"], st.booleans())),
    slices=st.sampled_from([1, 2]),
)
def test_recurrent_layers_of_any_size(isa, kind, sizes, layers, options, slices):
    half_batch, length, inputs, width = sizes
    torch.manual_seed(0)
    if kind in ("tanh", "relu"):
        model = nn.RNN(inputs, width, layers, nonlinearity=kind, **options)
    else:
        model = getattr(nn, kind)(inputs, width, layers, **options)

    def loss(model, x):
        states, last = model(x if options["batch_first"] else x.transpose(0, 1))
        return weighed(states) + weighed(last)

    assert_matches_autograd(model, loss, (torch.randn(2 * half_batch, length, inputs),), slices)


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_cells_in_a_python_loop(cell, isa):
    def loss(model, x):
        state = None
        for step in x.unbind(1):
            state = model(step, state)
        return weighed(state)

    torch.manual_seed(0)
    assert_matches_autograd(cell(3, 11), loss, (torch.randn(6, 4, 3),), slices=2)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", ["none", "causal", "padding", "per head"])
def test_multihead_attention(masks, need_weights, isa):
    torch.manual_seed(0)
    per_head = torch.randn(4 * 3, 7, 7)

    def loss(model, x):
        options = {
            "none": {},
            "causal": {"attn_mask": torch.ones(7, 7, dtype=torch.bool).triu(1)},
            "padding": {"key_padding_mask": x[..., 0] > 1},
            "per head": {"attn_mask": per_head},
        }[masks]
        output, weights = model(x, x * 2 if need_weights else x, x, need_weights=need_weights, **options)
        return weighed((output, weights) if need_weights else output)

    assert_matches_autograd(nn.MultiheadAttention(12, 3, batch_first=True), loss, (torch.randn(4, 7, 12),), 2)
