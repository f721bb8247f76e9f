"""Imports point one way and make no circle, also those inside functions and under TYPE_CHECKING."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"stagebench": "stagebench", "stagebench_kernels": "kernels"}

# A module belongs to the longest entry that matches it. It may import from there, and from earlier rows.
LAYERS = [
    ["stagebench_kernels", "stagebench.version", "stagebench.studies"],  # the last has only their names
    ["stagebench_kernels.attention", "stagebench_kernels.permutation"],
    ["stagebench_kernels.compiler", "stagebench.user_code", "stagebench.grids"],
    ["stagebench_kernels.stacked", "stagebench.flops"],
    ["stagebench.command", "stagebench.statistics", "stagebench.gain", "stagebench.models"],
    ["stagebench.training", "stagebench.tables", "stagebench.findings"],
    ["stagebench.tracks", "stagebench.report", "stagebench.options"],
    ["stagebench.spec"],
    ["stagebench.runner"],
    ["stagebench.study", "stagebench.profiling", "stagebench.exporting"],
    ["stagebench.workloads", "stagebench.campaigns"],
    ["stagebench"],
    ["stagebench.studies.", "stagebench.run", "stagebench.compare", "stagebench.audit", "stagebench.profile"],
    ["stagebench.export", "stagebench.campaign"],
    ["stagebench.__main__"],
]
ROWS = {entry: row for row, entries in enumerate(LAYERS) for entry in entries}


def imported_by(source, package, modules):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in modules else base


@pytest.fixture(scope="module")
def imports():
    files = {}
    for name, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            parts = [name, *path.relative_to(ROOT / folder).with_suffix("").parts]
            files[".".join(parts).removesuffix(".__init__")] = path.read_bytes(), ".".join(parts[:-1])
    return {module: (set(imported_by(*files[module], files)) & files.keys()) - {module} for module in files}


def entry_of(module):
    matches = [entry for entry in ROWS if module == entry or module.startswith(entry.rstrip(".") + ".")]
    entry = max(matches, key=len)
    assert entry != "stagebench" or module == entry, f"give {module} a place in LAYERS"
    return entry


def test_imports_make_no_circle(imports):
    assert "stagebench.runner.session" in imports["stagebench.study"]  # a lazy one
    graphlib.TopologicalSorter(imports).prepare()


def test_imports_point_one_way(imports):
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if entry_of(other) != entry_of(module) and ROWS[entry_of(other)] >= ROWS[entry_of(module)]
    ]
    assert not upward


def test_the_runner_knows_training_by_its_interface_alone(imports):
    used = set().union(
        *(others for module, others in imports.items() if entry_of(module) == "stagebench.runner")
    )
    assert {other for other in used if entry_of(other) == "stagebench.training"} == {
        "stagebench.training.interface"
    }
