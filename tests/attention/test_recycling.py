"""Results live on recycled memory, and must behave like any other tensors."""

import pytest
import torch

from stagebench_kernels.attention import Pattern, recycling, sparse_attention
from tests.attention.checks import assert_matches_reference, random_operands

PATTERN = Pattern.band(600, 1)
LEADING, HEAD_SIZE = (1, 2), 256


@pytest.fixture(autouse=True)
def nothing_idle():
    recycling.release()


def attend():
    return sparse_attention(*random_operands(PATTERN, LEADING, HEAD_SIZE), PATTERN)


@pytest.mark.parametrize(
    "holder",
    [lambda x: x, lambda x: x[0, 1], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack],
)
def test_memory_is_reused_only_once_nothing_refers_to_it(holder):
    out = attend()
    address, held = out.data_ptr(), holder(out)
    del out
    other = attend()
    assert other.data_ptr() != address
    del held
    assert attend().data_ptr() == address


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_a_block_held_before_never_shows(isa, dtype):
    pattern = Pattern(PATTERN.pairs[:, 30:], PATTERN.shape)  # some queries and keys have no pairs
    operands = [x.transpose(1, 2) for x in torch.randn(3, 1, 600, 2, HEAD_SIZE, dtype=dtype)]
    for result in assert_matches_reference(pattern, operands):
        result.fill_(torch.nan)
    del result
    assert_matches_reference(pattern, operands)


def test_a_result_can_be_changed_in_place_and_shared():
    q, k, v = random_operands(PATTERN, LEADING, HEAD_SIZE, requires_grad=True)
    sparse_attention(q, k, v, PATTERN).mul_(2)  # autograd would refuse this on a view
    (2 * sparse_attention(q, k, v, PATTERN)).sum().backward()
    wanted = v.grad.clone()
    v.grad.share_memory_()
    attend()
    assert torch.equal(v.grad, wanted)
    assert wanted.sum().item() == pytest.approx(2 * v.numel())


def test_idle_memory_is_bounded():
    results = [attend() for _ in range(recycling.MOST_IDLE_BLOCKS + 3)]
    del results
    assert len(recycling._Lease.idle) == recycling.MOST_IDLE_BLOCKS
