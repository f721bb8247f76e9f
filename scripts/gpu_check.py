"""Builds, tests and times the GPU path in under ten minutes, with no network and nothing installed first.

It goes on past a failure, and writes its log, results and ratios. See docs/gpu.md.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 580

_SOURCES = ("stagebench", "kernels", "csrc", "tests", "bench", "examples", "CMakeLists.txt", "pyproject.toml")
_RATIOS = "gpu-baseline.json"
_OFTEN_MISSING = ("greenlet", "pydantic")
_DESCRIBE = """
import json, platform, torch
from importlib import metadata
found = {d.name: d.version for d in metadata.distributions() if d.name in ("torch", "triton", "jax", "numpy")}
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu, "cuda": torch.version.cuda, "python": platform.python_version(), **found}))
"""
_IMPORT = "from stagebench_kernels import _native; assert _native.HAS_CUDA, 'built without the CUDA kernel'"


@dataclass
class Check:
    """Runs the stages in a copy of the sources, and keeps both files up to date."""

    out: Path
    work: Path
    deadline: float
    results: dict[str, Any] = field(default_factory=lambda: {"format_version": 1, "stages": {}, "ratios": {}})

    @property
    def bytecode(self) -> dict[str, str]:
        """Where PyTorch came without any and cannot write it, each process would compile it anew."""
        spec = find_spec("torch")
        if spec is None or Path(spec.cached).exists():
            return {}
        return {"PYTHONPYCACHEPREFIX": str(self.work / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def stage(self, name: str, limit: float, *commands: list[Any]) -> str:
        """Runs the commands until one fails, and returns their output."""
        start, status = time.monotonic(), "passed"
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            for command in commands:
                print("$", *command, file=output, flush=True)
                status = self._run(command, min(start + limit, self.deadline), output)
                if status != "passed":
                    break
            output.seek(0)
            text = output.read()
        seconds, lines = round(time.monotonic() - start, 1), text.splitlines()
        notable = [
            line for line in lines if line.startswith(("FAILED", "ERROR")) or "training without" in line
        ]
        self.results["stages"][name] = {
            "status": status,
            "seconds": seconds,
            "lines": notable[:50] + lines[-1:],
        }
        with (self.out / "gpu-check.log").open("a") as log:
            log.write(f"===== {name}: {status} after {seconds} s\n{text}\n")
        print(f"{name}: {status} after {seconds} s", flush=True)
        return text

    def passed(self, name: str) -> bool:
        return self.results["stages"][name]["status"] == "passed"

    def save(self) -> None:
        (self.out / "gpu-check.json").write_text(json.dumps(self.results, indent=1) + "\n")

    def _run(self, command: list[Any], deadline: float, output: Any) -> str:
        if time.monotonic() >= deadline:
            return "not started"
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (self.work, self.work / "site"))),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            **self.bytecode,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes three quarters of the GPU's memory
        }
        options = {"cwd": self.work, "env": environment, "stdout": output, "stderr": output}
        try:
            process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        except OSError as error:
            print(error, file=output, flush=True)
            return "failed"
        try:
            return "failed" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def copy_sources(work: Path) -> None:
    for name in _SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, work / name)
    (work / "site").mkdir()
    (work / "site" / "stagebench_kernels").symlink_to(work / "kernels")


def install_missing(check: Check, wheels: Path) -> None:
    if missing := [name for name in _OFTEN_MISSING if not find_spec(name)]:
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--find-links", wheels]
        check.stage("packages", 30, [*pip, "--target", check.work / "site", *missing])
        if not check.passed("packages"):
            print(f"{wheels} must hold wheels of {', '.join(missing)}: see docs/gpu.md")


def build(check: Check, whole: bool) -> None:
    """Unless `whole`, it builds one small target, and the extension that `make` has built serves the rest."""
    nanobind = find_spec("nanobind")
    configure = [
        *("cmake", "-GNinja", "-S.", "-Bbuild/native", f"-DPython_EXECUTABLE={sys.executable}"),
        f"-Dnanobind_DIR={Path(nanobind.origin).parent / 'cmake' if nanobind else ''}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={check.work / 'kernels'}",
    ]
    make = ["cmake", "--build", "build/native"]
    if not whole:
        check.stage("build", 60, [*configure, "-DSTAGEBENCH_CUDA=OFF"], [*make, "--target", "stacked_step"])
        return
    check.stage("build", SECONDS, [*configure, "-DSTAGEBENCH_CUDA=ON"], make, [sys.executable, "-c", _IMPORT])
    if not check.passed("build"):
        check.stage("build without the CUDA kernel", SECONDS, [*configure, "-DSTAGEBENCH_CUDA=OFF"], make)


def plan(dry: bool, simulated: bool) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """The stages that may share the machine, and those that are timed, each as (name, limit, command)."""
    module = [sys.executable, "-m", *["tests.gpu.simulated"] * simulated]

    def pytest(arguments: str, dry_arguments: str = "--collect-only") -> list[str]:
        """A dry run only lists the tests that `make test` runs, as far as a CPU can."""
        return [*module, "pytest", *shlex.split(f"-q -rfE --tb=short {arguments} {dry_arguments * dry}")]

    # Most of the tests' time goes to Triton's compiler.
    spread = "-n 3" if find_spec("xdist") and len(os.sched_getaffinity(0)) >= 12 and not dry else ""

    attention, ratios = "bench/test_attention.py -k on_a_gpu", f"--ratios {_RATIOS}"
    tests = [
        (
            "stacks",
            150,
            pytest(f"tests/gpu/test_kernels.py tests/gpu/test_stacks.py -k 'not compile' {spread}"),
        ),
        ("generated kernels", 150, pytest(f"tests/gpu/test_generated.py {spread}")),
        ("studies", 150, pytest(f"tests/gpu/test_studies.py {spread}", "-k mixup")),
        ("engines", 150, pytest("tests/training/test_vmap.py tests/training/test_stacked_step.py -k cuda")),
        ("attention", 150, pytest(f"tests/attention -k 'triton and not compile' {spread}")),
        ("attention's peers", 150, pytest(f"{attention} --benchmark-disable {spread}")),  # compiles them
    ]
    jobs = f"-s bench/test_gpu_jobs.py {ratios} -k"
    timings = [
        ("main job", 200, pytest(f"{jobs} main", "--benchmark-disable")),
        ("ladder", 200, pytest(f"{jobs} ladder")),
        ("against JAX", 240, pytest(f"bench/test_gpu.py {ratios}", "-k MLP-24 --benchmark-disable")),
        ("attention's speed", 130, pytest(f"{attention} {ratios}")),
    ]
    return (tests + timings, []) if dry else (tests, timings)


def gather_ratios(check: Check) -> None:
    if (path := check.work / _RATIOS).exists():
        check.results["ratios"] |= json.loads(path.read_text())["ratios"]
        shutil.copy(path, check.out)


def run(check: Check, flags: argparse.Namespace) -> int:
    copy_sources(check.work)
    described = check.stage("machine", 60, [sys.executable, "-c", _DESCRIBE])
    if not check.passed("machine"):
        print(f"PyTorch cannot be imported by {sys.executable}")
        return 2
    machine = json.loads(next(line for line in described.splitlines() if line.startswith('{"gpu"')))
    check.results |= {"dry": flags.dry, "machine": machine}
    if not (machine["gpu"] or flags.dry):
        print("PyTorch finds no GPU here, so nothing was checked. --dry tries this script on the CPU.")
        return 2
    install_missing(check, flags.wheels.resolve())
    build(check, whole=flags.link or not flags.dry)
    together, in_turn = plan(flags.dry, simulated=flags.dry and not machine["cuda"])
    if unknown := set(flags.only or ()) - {name for name, *_ in together + in_turn}:
        print(f"there is no stage {min(unknown)!r}: see docs/gpu.md")
        return 2
    together, in_turn = (
        [each for each in some if each[0] in (flags.only or each[:1])] for some in (together, in_turn)
    )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda stage: check.stage(*stage), together))
    for stage in in_turn:
        check.save()
        check.stage(*stage)
        gather_ratios(check)
    for name, ratio in check.results["ratios"].items():
        print(f"{name}: {ratio['value']:.3g}")
    return int(not all(map(check.passed, check.results["stages"])))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dry", action="store_true", help="go through every stage briefly on the CPU, and time nothing")
    add("--link", action="store_true", help="with --dry: build the whole extension with nvcc, and import it")
    add("--only", nargs="+", metavar="STAGE", help="after the build, only the stages of these names")
    add("--out", type=Path, default=ROOT / "build", metavar="DIR", help="for its files (default: build)")
    add("--wheels", type=Path, default=ROOT / "build" / "wheels", metavar="DIR", help="of missing packages")
    flags = parser.parse_args()
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        (flags.out / "gpu-check.log").write_text("")
    except OSError as error:
        parser.error(f"cannot write to {flags.out}: {error.strerror}")
    with tempfile.TemporaryDirectory() as work:
        check = Check(flags.out, Path(work), time.monotonic() + SECONDS)
        try:
            return run(check, flags)
        finally:
            check.save()
            print(f"wrote its results to {flags.out}")


if __name__ == "__main__":
    sys.exit(main())
