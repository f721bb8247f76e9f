"""Runs the tests of a stack on the simulated device, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.version.cuda is not None, reason="it stands in for CUDA in a PyTorch without")
def test_the_stacks_tests_pass_on_it():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu.simulated", "pytest", "-q", "tests/gpu/test_stacks.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
