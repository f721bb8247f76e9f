"""The fused optimiser step of a stack. The host runs the same per-element code as a GPU."""

import dataclasses
import math
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from stagebench.training.engines.vmap.optimizer import StackTensors, fused_step, reference_step
from stagebench.training.state import BuiltinOptimizer
from stagebench_kernels import _native

CSRC = Path(__file__).parents[2] / "csrc"
RUNS, STEPS = 5, 4


def random_stack(device="cpu"):
    """Run 1 diverges at step 2, runs 2 and 3 are clipped, and the third segment has no gradient."""
    torch.manual_seed(0)
    bounds = torch.tensor([0, 1, 258, 300, 9001])
    gradients, weights, first, second = torch.randn(4, RUNS, 9001)
    gradients[:, 258:300] = 0
    losses = torch.ones(STEPS, RUNS)
    losses[2, 1] = math.nan
    tensors = {
        "bounds": bounds,
        "active": torch.tensor([True, True, False, True]),
        "lr": torch.rand(RUNS, 4).double() / 10,
        "wd": torch.rand(RUNS, 4).double(),
        "counts": torch.randint(50, (RUNS, 4)),
        "lr_factors": torch.rand(STEPS, RUNS).double(),
        "clip": torch.tensor([math.inf, math.inf, 3, 1e6, math.inf]),
        "losses": losses,
        "diverged": torch.zeros(RUNS, dtype=torch.bool),
        "gradients": gradients,
        "weights": weights,
        "first": first,
        "second": second.square() + 0.1,
    }
    return StackTensors(**{name: tensor.to(device) for name, tensor in tensors.items()})


@pytest.mark.parametrize("lanes", [1, 256])
@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd"])
def test_the_kernel_matches_its_reference(rule, lanes, device):
    if device == "cuda" and not _native.HAS_CUDA:
        pytest.skip("built without nvcc")
    settings = BuiltinOptimizer(rule, momentum=0.8)
    found, expected = random_stack(device), random_stack()
    kernel = fused_step(settings, found)
    for index in range(STEPS):
        if index == 2:
            frozen = found.weights[1].clone()
        kernel.step(index, lanes=lanes)
        reference_step(settings, expected, index)
    torch.testing.assert_close(vars(found), vars(expected), check_device=False, equal_nan=True)
    assert found.diverged.tolist() == [False, True, False, False, False]
    assert torch.equal(found.weights[1], frozen)
    assert torch.equal(found.weights[:, 258:300].cpu(), random_stack().weights[:, 258:300])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": torch.zeros(RUNS, 9000)}, "first has the wrong"),
        ({"weights": torch.zeros(9001, RUNS).T}, "weights has the wrong"),
        ({"lr": torch.zeros(RUNS, 4)}, "lr has the wrong"),
        ({"bounds": torch.tensor([0, 300, 258, 1, 9001])}, "bounds must rise"),
    ],
)
def test_the_boundary_checks_every_tensor(change, message):
    with pytest.raises(ValueError, match=message):
        fused_step(BuiltinOptimizer("adam"), dataclasses.replace(random_stack(), **change))


def test_a_step_beyond_the_last_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        fused_step(BuiltinOptimizer("adam"), random_stack()).step(STEPS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_cuda_file_compiles(tmp_path):
    targets = [f"-gencode=arch=compute_80,code=sm_{number}" for number in (80, 90)]
    command = [
        "nvcc",
        "-std=c++20",
        "-Werror=all-warnings",
        *targets,
        f"-I{CSRC}",
        "-c",
        "-o",
        tmp_path / "step.o",
    ]
    done = subprocess.run([*command, CSRC / "cuda/stacked_step.cu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert b"stacked_step_kernel" in (tmp_path / "step.o").read_bytes()
