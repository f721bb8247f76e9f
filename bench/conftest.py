"""The `race` fixture, and the file of ratios that a timed run leaves."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from bench.race import Race
from bench.results import Results

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ratios", type=Path, help="write the measured ratios to this JSON file")
    parser.addoption("--cora", type=Path, help="an NPZ file of Cora, for test_graphs.py")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RESULTS] = Results()


@pytest.fixture
def race(benchmark, request: pytest.FixtureRequest) -> Iterator[Race]:
    race = Race(benchmark, request.config.stash[RESULTS], request.node.nodeid)
    yield race
    race.close()


def pytest_terminal_summary(terminalreporter, config: pytest.Config) -> None:
    results = config.stash[RESULTS]
    if config.getoption("benchmark_disable") or not (results.ratios or results.notes):
        return
    terminalreporter.section("ratios")
    for line in results.lines():
        terminalreporter.write_line(line)
    if path := config.getoption("--ratios"):
        results.save(path)
