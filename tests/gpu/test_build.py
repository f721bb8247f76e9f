"""The CUDA kernel compiles, and an install does without it where it cannot."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_cuda_file_compiles_without_spills(tmp_path):
    targets = [f"-gencode=arch=compute_80,code=sm_{number}" for number in (80, 90)]
    options = ["-std=c++20", "-Werror=all-warnings", "-Xptxas=--warn-on-spills", f"-I{CSRC}", "-c"]
    command = ["nvcc", *options, *targets, "-o", tmp_path / "step.o", CSRC / "cuda/stacked_step.cu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert b"stacked_step_kernel" in (tmp_path / "step.o").read_bytes()


@pytest.mark.parametrize(
    ("version", "cause"), [("3.25.1", "it needs CMake 3.25.2"), ("3.31.0", "it needs nvcc 12")]
)
def test_beside_a_gpu_old_tools_leave_the_kernel_out_unless_it_is_demanded(version, cause, tmp_path):
    tools = {"nvidia-smi": "echo 'GPU 0: A100'", "nvcc": "echo \"Value 'c++20' is not defined\" >&2; exit 1"}
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(trial CXX)\n"
        f'set(CMAKE_VERSION {version})\nadd_subdirectory("{CSRC / "cuda"}" cuda)\n'
    )

    def configure(choice):
        options = [f"-DSTAGEBENCH_CUDA={choice}", f"-DCMAKE_CUDA_COMPILER={tmp_path / 'nvcc'}"]
        environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        command = [CMAKE, "-S", tmp_path, "-B", tmp_path / "build", *options]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, " ".join(done.stderr.split())

    status, messages = configure("AUTO")
    assert status == 0 and f"Building without the CUDA kernel: {cause}" in messages
    status, messages = configure("ON")
    assert status != 0 and f"The CUDA kernel cannot be built: {cause}" in messages
