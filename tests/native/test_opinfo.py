"""PyTorch's own samples of its operators. `python -m tests.native.opinfo` says more."""

import re
import subprocess
import sys
from pathlib import Path


def opinfo(*arguments):
    command = [sys.executable, "-m", "tests.native.opinfo", "--one-isa", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "\n0 samples are wrong" in done.stdout, done.stdout + done.stderr
    return done.stdout


def test_a_result_is_a_view_only_where_pytorchs_is():
    assert "3 of 3 operators" in opinfo("float", "sum_to_size", "einsum", "--trials", "overwritten")


def test_most_operators_are_wholly_native_and_no_sample_is_wrong():
    summary = opinfo("--samples", "200")  # the poolings have thousands
    assert int(re.search(r"(\d+) of \d+ operators are wholly native", summary)[1]) >= 370
