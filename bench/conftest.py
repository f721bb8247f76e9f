"""The `race` fixture, and the file of ratios to which a timed run adds each section as it ends."""

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from bench.race import Race
from bench.results import Results, this_machine

RESULTS = pytest.StashKey[Results]()
MEASURED = pytest.StashKey[Results]()  # by one section, which may yet fail


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ratios", type=Path, help="keep the ratios in this JSON file, and go on from it")
    parser.addoption("--trust-saved", action="store_true", help="go on from it although the code has changed")
    parser.addoption("--long", action="store_true", help="add the sections that take minutes each")
    parser.addoption("--cora", type=Path, help="an NPZ file of Cora, for test_graphs.py")


def file_of(config: pytest.Config) -> Path | None:
    return None if config.getoption("benchmark_disable") else config.getoption("--ratios")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RESULTS] = Results()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A section is a test that races. The other tests time nothing, and are left to `make bench-once`."""
    if not (path := file_of(config)):
        return
    say, results = config.get_terminal_writer().line, Results(this_machine())
    if path.exists():
        saved = Results.load(path)
        free = ("date", "code") if config.getoption("--trust-saved") else ("date",)
        if changed := [k for k, v in results.machine.items() if k not in free and saved.machine.get(k) != v]:
            older = path.replace(path.with_suffix(".old.json"))
            say(
                f"Starting again, since these changed: {', '.join(changed)}. The last figures are in {older}."
            )
        else:
            results = saved
            say(f"{len(saved.sections)} sections are in {path} already. Remove it to measure them again.")
    config.stash[RESULTS] = results
    items[:] = [item for item in items if "race" in item.fixturenames and item.nodeid not in results.sections]


@pytest.fixture
def race(benchmark, request: pytest.FixtureRequest) -> Iterator[Race]:
    measured = request.node.stash[MEASURED] = Results()
    race = Race(benchmark, measured, request.node.nodeid, request.config.stash[RESULTS])
    yield race
    race.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and report.passed and MEASURED in item.stash:
        results, measured = item.config.stash[RESULTS], item.stash[MEASURED]
        results.ratios |= measured.ratios
        results.notes |= measured.notes
        results.sections[item.nodeid] = round(report.duration, 1)
        results.captions[item.nodeid.partition("::")[0]] = (item.module.__doc__ or "").partition("\n")[0]
        if path := file_of(item.config):
            results.save(path)
    return report


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.stash[RESULTS].sections:
        session.exitstatus = pytest.ExitCode.OK


def pytest_terminal_summary(terminalreporter, config: pytest.Config) -> None:
    lines = config.stash[RESULTS].lines()
    if lines and not config.getoption("benchmark_disable"):
        terminalreporter.section("ratios")
        terminalreporter.write_line("\n".join(lines))


@pytest.fixture
def long(race, pytestconfig):
    """For a section that is timed only with `--long`, so that `make bench` stays under 20 minutes."""
    if race.timed and not pytestconfig.getoption("--long"):
        pytest.skip("it takes minutes, so it needs --long")
