"""The operator under autograd, torch.func, torch.compile and autocast."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacrev, vmap
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from stagebench_kernels.attention import Pattern, autograd, compiled, cpu, sparse_attention
from stagebench_kernels.attention.pattern import table_tensor
from stagebench_kernels.attention.pattern_stack import PatternStack
from stagebench_kernels.errors import InputError
from tests.attention.checks import on_kernel, on_reference, random_operands, random_pattern, with_gradients

pytestmark = pytest.mark.filterwarnings("error:.*batching rule")
EVERYTHING = (0, 1, 2, 3)


def with_bias(pattern, leading=(1, 2), d=3, **options):
    bias = torch.randn(*leading[:-2], leading[-1], pattern.pair_count, **options)
    return [*random_operands(pattern, leading, d, **options), bias]


def loss_of(attend):
    return lambda *operands: attend(*operands).sin().sum()


@pytest.mark.parametrize("dropout_p", [0, 0.4])
def test_first_and_second_derivatives_match_finite_differences(dropout_p):
    pattern = random_pattern(4, 5, keys_per_query=2)
    operands = with_bias(pattern, dtype=torch.float64, requires_grad=True)
    for given in (operands, operands[:3]):
        assert gradcheck(on_kernel(pattern, None, dropout_p), given, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(on_kernel(pattern, None, dropout_p), given, fast_mode=True)


@pytest.mark.parametrize("transform", [grad, jacrev, hessian, lambda f: jacrev(jacrev(f))])
def test_derivatives_from_torch_func(transform):
    pattern = random_pattern(4, 5, keys_per_query=2)
    operands = with_bias(pattern)
    assert_close(*(transform(loss_of(on(pattern)))(*operands) for on in (on_kernel, on_reference)))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (2, None, None, None), (None, None, None, 1), (0, 0, 4)])
def test_vmap_of_grad_matches_a_loop(device, in_dims):
    pattern = random_pattern(5, 6, keys_per_query=2)
    stacks = with_bias(pattern, (3, 2, 2), device=device)[: len(in_dims)]
    given = [x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(stacks, in_dims, strict=True)]
    wanted = EVERYTHING[: len(in_dims)]
    got = vmap(grad(loss_of(on_kernel(pattern)), wanted), in_dims)(*given)
    for run in range(3):
        own = [x[0 if dim is None else run] for x, dim in zip(stacks, in_dims, strict=True)]
        assert_close([x[run] for x in got], grad(loss_of(on_reference(pattern)), wanted)(*own))


def test_nested_vmap_then_backward():
    pattern = random_pattern(5, 6)
    operands, grad_out = random_operands(pattern, (2, 3)), torch.randn(2, 3, 5, 8)
    assert_close(
        with_gradients(vmap(vmap(on_kernel(pattern))), operands, grad_out),
        with_gradients(on_reference(pattern), operands, grad_out),
    )


def shuffled(pattern):
    return Pattern.from_mask(pattern.to_mask()[torch.randperm(pattern.shape[0])])


@pytest.mark.parametrize(("same_count", "chunk_size"), [(True, None), (False, None), (True, 2)])
def test_each_run_of_a_vmap_has_its_own_pattern(device, same_count, chunk_size):
    first = random_pattern(5, 6, keys_per_query=2)
    patterns = [shuffled(first) if same_count else random_pattern(5, 6, keys) for keys in (1, 2, 3)]
    stack = PatternStack(patterns)
    operands = with_bias(first, (3, 2, 2), device=device)[: 4 if same_count else 3]
    wanted = EVERYTHING[: len(operands)]

    def gradients(run, *own):
        return grad(loss_of(on_kernel(stack.select(run))), wanted)(*own)

    got = vmap(gradients, chunk_size=chunk_size)(torch.arange(3), *operands)
    for run, pattern in enumerate(patterns):
        own = grad(loss_of(on_reference(pattern)), wanted)(*(x[run] for x in operands))
        assert_close([x[run] for x in got], own)


def test_stacked_patterns_under_an_inner_vmap_and_second_derivatives():
    patterns = [shuffled(Pattern.band(4, 1)) for _ in range(3)]
    stack, x = PatternStack(patterns), torch.randn(2, 4, 3)

    def curvature(attend):
        return grad(lambda x: grad(loss_of(vmap(attend)))(x, x, x).square().sum())(x)

    got = vmap(lambda run: curvature(on_kernel(stack.select(run))))(torch.arange(3))
    assert_close(got, torch.stack([curvature(on_reference(pattern)) for pattern in patterns]))
    masks = vmap(lambda run: stack.select(run).to_mask())(torch.arange(3))
    assert [Pattern.from_mask(mask) for mask in masks] == patterns


def test_a_bias_needs_stacked_patterns_of_one_size():
    stack, x = PatternStack([Pattern.band(4, 1), Pattern.band(4, 0)]), torch.randn(4, 3)
    with pytest.raises(InputError, match="number of pairs"):
        vmap(lambda run: sparse_attention(x, x, x, stack.select(run), torch.zeros(10)))(torch.arange(2))


def test_first_derivatives_stay_on_the_kernel(monkeypatch):
    monkeypatch.delattr(autograd, "reference_attention")
    monkeypatch.delattr("stagebench_kernels.attention.function.reference_attention")
    pattern = random_pattern(5, 5)
    assert vmap(grad(loss_of(on_kernel(pattern))))(*random_operands(pattern)).any()


@pytest.mark.parametrize("own_patterns", [False, True])
def test_vmap_of_grad_runs_the_forward_kernel_once(monkeypatch, own_patterns):
    calls, forward = [], cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda call: calls.append(call) or forward(call))
    stack = PatternStack([Pattern.band(5, radius) for radius in (0, 1, 3)])

    def gradient(run, *own):
        return grad(loss_of(on_kernel(stack.select(run) if own_patterns else stack.patterns[1])))(*own)

    vmap(gradient)(torch.arange(3), *random_operands(stack.patterns[0], (3, 2)))
    assert len(calls) == 1


def test_a_run_drops_the_same_pairs_whatever_is_stacked_with_it(device):
    patterns = [Pattern.band(9, radius) for radius in (1, 7, 2)]
    stack, operands = PatternStack(patterns), random_operands(patterns[0], (3, 2), device=device)

    def gradient(run, *own):
        return jacrev(loss_of(on_kernel(stack.select(run), None, 0.5)), (0, 1, 2))(*own)

    got = vmap(gradient, randomness="same")(torch.arange(3), *operands)
    for run, pattern in enumerate(patterns):
        own = [x[run] for x in operands]
        assert_close([x[run] for x in got], grad(loss_of(on_reference(pattern, None, 0.5)), (0, 1, 2))(*own))


def test_compile_with_dropout_and_grouped_queries():
    def attend(q, k, v):
        return sparse_attention(q, k, v, pattern, 0.5, dropout_p=0.3, enable_gqa=True)

    pattern, results = Pattern.band(9, 4), []
    operands, grad_out = [torch.randn(2, heads, 9, 3) for heads in (4, 2, 2)], torch.randn(2, 4, 9, 3)
    for function in (torch.compile(attend, fullgraph=True, backend="aot_eager"), attend):
        torch.manual_seed(1)
        results.append(with_gradients(function, operands, grad_out))
    assert_close(*results)


def test_compile_as_one_graph_with_changing_patterns_and_shapes():
    def attend(pattern, q, k, v, bias=None):
        return sparse_attention(2 * q, k, v, pattern, bias).tanh()

    fast = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for length, batch, count in [(9, 2, 4), (9, 2, 4), (12, 3, 3)]:
        pattern = random_pattern(length, length, keys_per_query=2)
        operands, grad_out = with_bias(pattern, (batch, 2))[:count], torch.randn(batch, 2, length, 3)
        assert_close(
            *(with_gradients(partial(f, pattern), operands, grad_out) for f in (fast, attend)),
            rtol=0,
            atol=1e-6,
        )


def test_compile_around_torch_func():
    pattern = random_pattern(5, 5)
    operands, gradient = random_operands(pattern), vmap(grad(loss_of(on_kernel(pattern))))
    assert_close(torch.compile(gradient, fullgraph=True, backend="eager")(*operands), gradient(*operands))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("radius", [1, 300])
def test_the_custom_operator_describes_its_results_truly(radius, dtype):
    pattern = Pattern.band(300, radius)
    operands = random_operands(pattern, d=128, dtype=dtype, requires_grad=True)
    arguments = (*operands, None, None, table_tensor(pattern), pattern.pair_count, 0.5, 0.0)
    torch.library.opcheck(compiled.forward, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_autocast_gives_the_type_that_dense_attention_gives(dropout_p):
    pattern = random_pattern(5, 5)
    q, k, v = random_operands(pattern)
    with torch.autocast("cpu", torch.bfloat16):
        out = on_kernel(pattern, None, dropout_p)(q, k, v.bfloat16())
    assert_close(out, on_reference(pattern, None, dropout_p)(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_function_mode_sees_one_call():
    class Listener(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.append((function, len(args), set(kwargs)))
            return function(*args, **kwargs)

    heard, pattern = [], random_pattern(5, 5)
    operands = random_operands(pattern)
    with Listener():
        sparse_attention(*operands, pattern)
    assert heard == [(sparse_attention, 4, {"bias", "scale"})]
