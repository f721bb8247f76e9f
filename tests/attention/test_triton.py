"""The Triton kernels compile. test_kernels.py runs them."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest


def test_they_compile_for_sm_80_and_sm_90_without_atomics(tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_triton.py")
    lines = subprocess.check_output([sys.executable, script], env=environment, text=True).splitlines()
    builds = [json.loads(line) for line in lines]
    targets = Counter((build["kernel"], re.search(r"\.target (sm_\d+)", build["ptx"])[1]) for build in builds)
    kernels = ("forward", "backward_queries", "backward_keys")
    assert targets == {(kernel, target): 3 for kernel in kernels for target in ("sm_80", "sm_90")}
    assert all(build["cubin"] > 0 for build in builds)
    assert not any(re.search(r"\b(atom|red)\.", build["ptx"]) for build in builds)
