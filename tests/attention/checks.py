"""Inputs, and the comparison with the reference, that the attention tests share."""

import torch

from stagebench_kernels.attention import Pattern, sparse_attention
from stagebench_kernels.attention.call import Call
from stagebench_kernels.attention.reference import reference_attention

# Errors allowed on values of order 1: a few dozen roundings of the sums, or two of a half-precision result.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def random_pattern(queries, keys, keys_per_query=4):
    return Pattern.from_mask(torch.rand(queries, keys) < keys_per_query / keys)


def random_operands(pattern, leading=(1, 2), d=8, dv=None, **options):
    queries, keys = pattern.shape
    shapes = (queries, d), (keys, d), (keys, dv or d)
    return [torch.randn(*leading, *shape, **options) for shape in shapes]


def window_with_global_tokens(length, radius, tokens):
    mask = Pattern.band(length, radius).to_mask()
    mask[:tokens] = mask[:, :tokens] = True
    return Pattern.from_mask(mask)


def on_kernel(pattern, scale=None, dropout_p=0.0):
    """With dropout, every call draws the same as `on_reference`."""

    def attend(q, k, v, bias=None):
        if dropout_p:
            torch.manual_seed(1)
        return sparse_attention(q, k, v, pattern, bias, scale, dropout_p=dropout_p)

    return attend


def on_reference(pattern, scale=None, dropout_p=0.0):
    def attend(q, k, v, bias=None):
        seeds = None
        if dropout_p:
            torch.manual_seed(1)
            seeds = torch.rand(q.shape[:-1], device=q.device)
        factor = q.shape[-1] ** -0.5 if scale is None else scale
        return reference_attention(Call(q, k, v, bias, seeds, pattern, factor, dropout_p))

    return attend


def with_gradients(attend, operands, grad_out):
    """The result, and the gradient of each operand. The operands keep their strides."""
    leaves = [x.detach().requires_grad_() for x in operands]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]


def assert_matches_reference(pattern, operands, grad_out=None, scale=None, slack=1, dropout_p=0.0):
    """Compares every element with the fp64 reference, and returns the kernel's result and gradients."""
    q, _, v = operands[:3]
    if grad_out is None:
        grad_out = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)
    got = with_gradients(on_kernel(pattern, scale, dropout_p), operands, grad_out)
    wanted = with_gradients(
        on_reference(pattern, scale, dropout_p), [x.double() for x in operands], grad_out.double()
    )
    assert [x.dtype for x in got] == [x.dtype for x in (q, *operands)]
    tolerance = slack * TOLERANCE[q.dtype]
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)
    return got
