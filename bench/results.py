"""The versioned JSON that `make bench` writes, and that baselines and docs/performance.md come from."""

import json
import platform
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib import metadata
from pathlib import Path

FORMAT_VERSION = 1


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

    def lines(self) -> list[str]:
        marks = {True: "met", False: "MISSED", None: ""}
        ratios = [f"{name}: {r.value:.3g}  {r.goal} {marks[r.met]}" for name, r in self.ratios.items()]
        return ratios + [f"{name}: {value:.4g}" for name, value in self.notes.items()]

    def save(self, path: Path) -> None:
        self.machine = self.machine or this_machine()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        if stored.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {stored.get('format_version')}, not {FORMAT_VERSION}"
            )
        ratios = {name: Ratio(**ratio) for name, ratio in stored["ratios"].items()}
        return cls(stored["machine"], ratios, stored["notes"])


def this_machine() -> dict[str, str]:
    from stagebench_kernels import _native, resources

    return {
        "cpu": _cpu_name(),
        "isa": _native.active_isa(),
        "cores": str(resources.usable_cores()),
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        **{d.name: d.version for d in metadata.distributions() if d.name in ("torch", "jax")},
    }


def _cpu_name() -> str:
    import cpuinfo  # comes with pytest-benchmark

    info = cpuinfo.get_cpu_info()
    return f"{info.get('brand_raw', platform.machine())} (family {info.get('family', 'unknown')})"


def baseline_path(isa: str) -> Path:
    return Path(__file__).parent / "baselines" / f"{isa}.json"
