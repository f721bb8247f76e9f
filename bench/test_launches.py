"""Launches in a stacked step for a GPU, counted on the simulated device. No GPU takes part."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.version.cuda is not None, reason="the simulator needs a PyTorch without CUDA")
def test_launches_of_a_stacked_step(race):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu.simulated", "bench.launches"]
    counts = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    for name, (few, more) in counts.items():
        assert few == more, f"the {name}'s launches grow with the number of runs"
        race.record(f"{name}: launches in a stacked step", few, at_most=100 if name == "GRU" else None)
    assert counts["GRU"][0] <= 100
