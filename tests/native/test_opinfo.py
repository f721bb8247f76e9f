"""PyTorch's own samples of its operators. `python -m tests.native.opinfo` says more."""

import re
import subprocess
import sys
from pathlib import Path


def test_most_operators_are_wholly_native_and_no_sample_is_wrong():
    command = [sys.executable, "-m", "tests.native.opinfo", "--one-isa"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "\n0 samples are wrong" in done.stdout, done.stdout + done.stderr
    assert int(re.search(r"(\d+) of \d+ operators are wholly native", done.stdout)[1]) >= 280
