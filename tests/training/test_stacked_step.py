"""The fused optimiser step of a stack. The host runs the same per-element code as a GPU."""

import dataclasses

import pytest
import torch

from stagebench.training.run import BuiltinOptimizer
from stagebench_kernels import _native
from stagebench_kernels.stacked.optimizer import fused_step, reference_step, sample_tensors

RUNS, STEPS = 5, 4


@pytest.mark.parametrize("lanes", [1, 256])
@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd"])
def test_the_kernel_matches_its_reference(rule, lanes, device):
    if device == "cuda" and not _native.HAS_CUDA:
        pytest.skip("built without nvcc")
    settings = BuiltinOptimizer(rule, momentum=0.8)
    found, expected = sample_tensors(device), sample_tensors("cpu")
    kernel = fused_step(settings, found, lanes)
    for index in range(STEPS):
        if index == 2:
            frozen = found.weights[1].clone()
        kernel()
        reference_step(settings, expected)
        found.cursor.add_(1)
        expected.cursor.add_(1)
    torch.testing.assert_close(vars(found), vars(expected), check_device=False, equal_nan=True)
    assert found.diverged.tolist() == [False, True, False, False, False]
    assert torch.equal(found.weights[1], frozen)
    assert torch.equal(found.weights[:, 260:300].cpu(), sample_tensors("cpu").weights[:, 260:300])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": torch.zeros(RUNS, 19000)}, "first has the wrong"),
        ({"weights": torch.zeros(19004, RUNS).T}, "weights has the wrong"),
        ({"lr": torch.zeros(RUNS, 4)}, "lr has the wrong"),
        ({"bounds": torch.tensor([0, 300, 260, 4, 19004])}, "bounds must rise"),
        ({"bounds": torch.tensor([0, 1, 260, 300, 19004])}, "multiples of 4"),
        ({"first": torch.zeros(RUNS * 19004 + 1)[1:].view(RUNS, -1)}, "aligned"),
    ],
)
def test_the_boundary_checks_every_tensor(change, message):
    with pytest.raises(ValueError, match=message):
        fused_step(BuiltinOptimizer("adam"), dataclasses.replace(sample_tensors("cpu"), **change))


def test_a_step_beyond_the_last_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        fused_step(
            BuiltinOptimizer("adam"), dataclasses.replace(sample_tensors("cpu"), cursor=torch.tensor([STEPS]))
        )()
