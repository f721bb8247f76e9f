"""Runs the tests that need a GPU on the simulated device, in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.version.cuda is not None, reason="it stands in for CUDA in a PyTorch without")
@pytest.mark.parametrize("file", ["test_stacks.py", "test_studies.py"])
def test_they_pass_on_it(file):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu.simulated", "pytest", "-q", f"tests/gpu/{file}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
