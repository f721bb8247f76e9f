"""Installs the last commit from an sdist, a wheel and a git URL, and runs the main job from each.

Each goes into a new environment outside the checkout. Arguments are passed on to `stagebench run`.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = ["stagebench/py.typed", "stagebench_kernels/py.typed", "stagebench/report/report.schema.json"]


def run(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def check(source: str | Path, folder: Path) -> None:
    venv.create(folder, with_pip=True)
    run(
        folder / "bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source, cwd=folder
    )
    (packages,) = folder.glob("lib/python*/site-packages")
    if missing := [name for name in SHIPPED if not (packages / name).is_file()]:
        sys.exit(f"{source} does not ship {', '.join(missing)}")
    run(folder / "bin/stagebench", "--version", cwd=folder)
    run(folder / "bin/stagebench", "run", "--compiled", *sys.argv[1:], cwd=folder)
    reports = [json.loads(path.read_text()) for path in folder.glob("results/*/report.json")]
    engines = {
        engine for report in reports for engine in report["bench_report"]["runtime"]["engine"].values()
    }
    if engines != {"native"}:
        sys.exit(f"from {source}, the main job ran on {sorted(engines)}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=work)
        run(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", "clone", cwd=work)
        (sdist,), (wheel,) = work.glob("dist/*.tar.gz"), work.glob("dist/*.whl")
        for kind, source in {"sdist": sdist, "wheel": wheel, "git URL": f"git+{ROOT.as_uri()}"}.items():
            with tempfile.TemporaryDirectory() as folder:
                check(source, Path(folder))
            print(f"{kind}: the main job ran on native", flush=True)


if __name__ == "__main__":
    main()
