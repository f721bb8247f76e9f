"""The versioned JSON that `make bench` writes, and that baselines and docs/performance.md come from."""

import hashlib
import json
import platform
import re
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib import metadata
from pathlib import Path

FORMAT_VERSION = 2  # version 1 lacks the sections, the captions, and the machine's `model` and `code`
ROOT = Path(__file__).parents[1]
BASELINES = ROOT / "bench" / "baselines"


@dataclass(frozen=True)
class Ratio:
    value: float
    target: float | None
    at_most: float | None
    source: str

    @property
    def met(self) -> bool | None:
        if self.target is not None:
            return self.value >= self.target
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def goal(self) -> str:
        if self.target is not None:
            return f"at least {self.target:g}"
        return "" if self.at_most is None else f"at most {self.at_most:g}"


@dataclass
class Results:
    machine: dict[str, str] = field(default_factory=dict)
    ratios: dict[str, Ratio] = field(default_factory=dict)
    notes: dict[str, float] = field(default_factory=dict)
    sections: dict[str, float] = field(default_factory=dict)  # the tests that ended, and their seconds
    captions: dict[str, str] = field(default_factory=dict)  # by file

    def lines(self) -> list[str]:
        marks = {True: "met", False: "MISSED", None: ""}
        ratios = [f"{name}: {r.value:.3g}  {r.goal} {marks[r.met]}" for name, r in self.ratios.items()]
        return ratios + [f"{name}: {value:.4g}" for name, value in self.notes.items()]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) not in (1, FORMAT_VERSION):
                raise ValueError(f"it has format version {version}, and the latest is {FORMAT_VERSION}")
            ratios = {name: Ratio(**ratio) for name, ratio in stored["ratios"].items()}
            return cls(
                stored["machine"],
                ratios,
                stored["notes"],
                *(stored.get(k, {}) for k in ("sections", "captions")),
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"cannot read benchmark results from {path}: {error}") from None


def this_machine() -> dict[str, str]:
    import cpuinfo  # comes with pytest-benchmark
    import torch

    from stagebench_kernels import _native, resources

    cpu = cpuinfo.get_cpu_info()
    return {
        "cpu": f"{cpu.get('brand_raw', platform.machine())} (family {cpu.get('family', 'unknown')})",
        "model": str(cpu.get("model", "unknown")),  # a virtual machine's brand and family span generations
        **({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}),
        "isa": _native.active_isa(),
        "cores": str(resources.usable_cores()),
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        **{d.name: d.version for d in metadata.distributions() if d.name in ("torch", "jax")},
        "code": _digest_of_the_product(),
    }


def _digest_of_the_product() -> str:
    patterns = ("stagebench/**/*.py", "kernels/**/*.py", "csrc/**/*.*")
    files = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def baseline_path(machine: dict[str, str]) -> Path:
    """By CPU model and instruction set. Version 1 knew no model, and went by instruction set alone."""
    name = "{cpu} model {model} {isa}".format(**machine) if "model" in machine else machine["isa"]
    return baseline_named(name)


def baseline_named(name: str) -> Path:
    return BASELINES / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"


def find_baseline(machine: dict[str, str]) -> Path | None:
    own, older = baseline_path(machine), baseline_path({"isa": machine["isa"]})
    if own.is_file():
        return own
    return older if older.is_file() and Results.load(older).machine["cpu"] == machine["cpu"] else None
