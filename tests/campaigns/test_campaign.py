"""Campaigns as users run them, on scripts that take no time and on a tiny track."""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from stagebench import Arm, Campaign, InputError, Splits, Study, Suite, Track
from stagebench.audit import main as audit
from stagebench.campaign import main
from tests.campaigns.driver import status_of
from tests.runner.tiny import mlp, mse

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(loss, calls="calls.log"):
    def run(seed, bonus=0.0):
        with open(calls, "a") as log:
            print(loss, seed, file=log)
        value = loss - bonus + random.Random(f"{loss} {bonus} {seed}").gauss(0, 0.002)
        return {"validation": value, "test": value + 100, "test_accuracy": 123.456}

    return run


def on_scripts(loss=1.0, **keywords):
    return Campaign("night", None, Arm("first", run=script(loss)), higher_is_better=False, **keywords)


def calls():
    return [
        (float(loss), int(seed)) for loss, seed in map(str.split, Path("calls.log").read_text().splitlines())
    ]


def test_a_night_of_ideas(capfd):
    campaign = on_scripts()
    assert campaign.test(Arm("worse", run=script(1.5))).verdict == "harms"
    assert campaign.test(Arm("nothing")).verdict == "no_effect"
    assert len(calls()) == 8 + 2 + 2  # the baseline's, once, and two seeds each

    screened = {seed for _, seed in calls()}
    good, better = (
        campaign.test(Arm(name, run=script(loss))) for name, loss in [("good", 0.9), ("<b>", 0.8)]
    )
    assert (good.verdict, better.verdict, good.report["practical_verdict"]) == ("helps",) * 3
    first, second = ({*each.report["bench_report"]["protocol"]["seeds"]} for each in (good, better))
    assert not first & second and not (first | second) & screened
    assert audit([str(each / "report.json") for each in sorted(Path("results/night/ideas").iterdir())]) == 0

    count = len(calls())
    again = on_scripts().test(Arm("renamed", run=script(0.9)))
    assert (again.seen, again.name, again.verdict, len(calls())) == (True, "good", "helps", count)

    campaign.accept("good")
    for name, cause in [("nothing", "no_effect"), ("<b>", "earlier baseline"), ("unknown", "no idea named")]:
        with pytest.raises(InputError, match=cause):
            campaign.accept(name)
    on_top = on_scripts().test(Arm("good", grid={"bonus": [0.3]}))
    assert (on_top.verdict, on_top.row["values"]) == ("helps", {"night": pytest.approx(0.6, abs=0.01)})
    assert on_top.row["baseline_runs"] == on_top.row["seeds"]  # those of the screen are the accepted idea's
    campaign.accept("good")

    assert "cannot be sent to worker processes" not in capfd.readouterr().err
    assert [row["number"] for row in campaign.leaderboard()] == [5, 4, 3, 2, 1]
    page = Path("results/night/board.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and "still sealed" in page
    kept = b"".join(path.read_bytes() for path in Path("results").rglob("*") if path.is_file())
    assert b'"test_accuracy":' not in kept and not re.search(rb'"value": 10\d\.', kept)

    final = campaign.confirm(quiet=True)
    means = (
        final.report["bench_report"]["baseline"]["full"]["mean"],
        final.report["bench_report"]["idea"]["mean"],
    )
    assert final.verdict == "helps" and means == pytest.approx((101, 100.6), abs=0.01)
    assert campaign.test(Arm("worse", run=script(1.5))).seen
    with pytest.raises(InputError, match="has ended"):
        campaign.test(Arm("late", run=script(0.1)))


def test_a_changed_baseline_or_bound_is_refused_and_a_harmless_edit_is_not():
    on_scripts().test(Arm("nothing"))
    with pytest.raises(InputError, match="have changed since the campaign began"):
        on_scripts(0.99).test(Arm("other", run=script(2)))
    with pytest.raises(InputError, match=r"began with the fdr 0\.1"):
        on_scripts(fdr=0.2).leaderboard()
    edited = Campaign("night", None, Arm("first", run=script(1.0, "other.log")), higher_is_better=False)
    assert edited.test(Arm("other", run=script(2))).row["baseline_runs"] == 1
    assert len(edited.leaderboard()) == 2


def fixed_track():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 128, 3, generator=generator)
    y = x[..., :1].abs() + 0.05 * torch.randn(3, 128, 1, generator=generator)
    return Track("abs", Splits(*zip(x.clone(), y.clone(), strict=True)), mse)


def on_a_track(track=None, **keywords):
    keywords = {"grid": {"lr": [0.03]}, "steps": 60, "select": "last"} | keywords
    return Campaign("night", track or fixed_track(), Arm("linear", lambda: nn.Linear(3, 1)), **keywords)


def idea_file(text, name="idea.py"):
    Path(name).write_text(f"import os, time, torch\nfrom torch import nn\nfrom stagebench import Arm\n{text}")
    return name


def test_the_test_split_is_neither_scored_nor_handed_over():
    track = fixed_track()
    track.data.test[0].fill_(777)

    def metric(model, x, y):
        assert not (x == 777).any()
        return mse(model, x, y)

    def peeking(split):
        return Arm("peeks", loss=lambda model, x, y: mse(model, *split))

    campaign = on_a_track(track, metric=metric, higher_is_better=False)
    won = campaign.test(Arm("network", mlp))
    assert (won.verdict, won.report["bench_report"]["protocol"]["noise"]) == ("helps", "seeds and test rows")
    for split in (track.data.test, track.data.validation):
        assert "never sees the test split" in campaign.test(peeking(split)).error


def test_a_bad_idea_costs_only_its_own_test():
    campaign = on_a_track()
    # The first test trains the baseline, whose runs all the later ones use.
    zeroing = (
        "nn.Linear.forward = lambda self, x: 1e3 + 0 * x @ self.weight.T\nos.chdir('/')\nidea = Arm('patch')"
    )
    assert campaign.test(idea_file(zeroing)).verdict != "helps"
    failures = {
        "idea.py:4: ZeroDivisionError": "1 / 0",
        "must define `idea`": "",
        "ended by signal 9": "idea = Arm('dies', lambda: os.kill(os.getpid(), 9))",
        "its timeout": "idea = Arm('hangs', lambda: time.sleep(1000))",
    }
    for cause, text in failures.items():
        result = campaign.test(idea_file(text), timeout=1 if "sleep" in text else None)
        assert result.verdict == "failed" and cause in result.error
    after = campaign.test(Arm("nothing"))
    assert (after.verdict, after.row["gain"], after.row["baseline_runs"]) == ("no_effect", 0, 0)
    assert os.getcwd() != "/"


def test_a_fault_of_the_baseline_is_no_verdict_on_the_idea():
    campaign = Campaign("night", fixed_track(), Arm("wrong", lambda: nn.Linear(5, 1)), steps=2)
    with pytest.raises(InputError, match="the baseline: arm 'wrong'"):
        campaign.test(Arm("network", mlp))
    assert on_scripts(out="other").leaderboard() == []


def test_an_accepted_file_is_kept_and_its_side_effects_spare_the_first_baseline():
    campaign = on_a_track()
    bent = "forward = nn.Linear.forward\nnn.Linear.forward = lambda self, x: forward(self, x.abs())\n"
    assert campaign.test(idea_file(f"{bent}idea = Arm('bent')")).verdict == "helps"
    campaign.accept("bent")
    assert campaign.test(idea_file("idea = Arm('nothing')")).row["gain"] == 0
    assert campaign.confirm(quiet=True).verdict == "helps"
    assert nn.Linear.forward.__name__ == "forward"


def two_tasks(name, baseline, idea):
    keywords = {"grid": {"lr": [0.03]}, "steps": 60, "select": "last"}
    return Suite(name, [Study(task, fixed_track(), baseline, idea, **keywords) for task in ("one", "two")])


def test_a_campaign_on_a_suite():
    campaign = Campaign("night", two_tasks, Arm("linear", lambda: nn.Linear(3, 1)))
    won = campaign.test(Arm("network", mlp))
    assert (won.verdict, won.report["practical_verdict"], [*won.row["values"]]) == (
        "helps",
        "helps",
        ["one", "two"],
    )
    assert audit([str(won.folder / "report.json")]) == 0
    campaign.accept("network")
    assert campaign.test(Arm("nothing")).verdict == "no_effect"
    assert [*campaign.confirm(quiet=True).studies] == ["one", "two"]


def test_without_a_budget_the_first_baselines_holds_throughout():
    campaign = on_a_track(steps=None, select=None)
    protocols = [
        campaign.test(Arm(str(wd), grid={"wd": [wd]})).report["bench_report"]["protocol"] for wd in (5, 9)
    ]
    assert protocols[0]["epochs"] == protocols[1]["epochs"] == protocols[0]["budgets_tried"][-1]
    assert campaign.leaderboard()[1]["baseline_runs"] == 0


CAMPAIGN_FILE = """\
from stagebench import Arm, Campaign

print("chatter")


def run(seed, bonus=0.0):
    return {"validation": 1 - bonus + (seed * 7 + bonus * 100) % 5 / 1000, "test": 1 - bonus + seed / 1000}


campaign = Campaign("night", None, Arm("first", run=run), higher_is_better=False)
"""
STALLS = """\
def run(seed):
    if seed == 10_005 and not os.path.exists("stalled"):
        with open("pid", "w") as file:
            print(os.getpid(), file=file)
        os.rename("pid", "stalled")
        time.sleep(1000)
    return {"validation": 0.5 + seed % 3 / 1000, "test": 0.5 + seed / 1000}
idea = Arm("stalls", run=run)
"""


def answer(capfd, *words):
    Path("night.py").write_text(CAMPAIGN_FILE)
    status = main(["night.py", *words, "--json"])
    return status, json.loads(capfd.readouterr().out)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def test_two_commands_at_once_train_the_baseline_once_and_get_seeds_of_their_own(capfd):
    assert answer(capfd, "test", idea_file(""))[0] == 2  # this starts the nursery, which the threads share
    files = [idea_file(f"idea = Arm('{b}', grid=dict(bonus=[0.{b}]))", f"{b}.py") for b in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(status_of, (["night.py", "test", file] for file in files))] == [[0], [0]]
    rows = answer(capfd, "board")[1]["board"][:2]
    assert [(row["name"], row["verdict"]) for row in rows] == [("2", "helps"), ("1", "helps")]
    assert sorted(row["baseline_runs"] - row["seeds"] for row in rows) == [0, 8]
    reports = [json.loads(Path(row["folder"], "bench_report.json").read_text()) for row in rows]
    assert not set.intersection(*({*report["protocol"]["seeds"]} for report in reports))


def test_the_command_takes_up_a_test_that_was_killed(capfd):
    assert answer(capfd, "board")[1]["board"] == []
    with ThreadPoolExecutor(1) as thread:
        command = thread.submit(status_of, ["night.py", "test", idea_file(STALLS), "--threads", "1"])
        wait_until(lambda: Path("stalled").exists() or command.done())
        os.kill(int(Path("driver").read_text()), signal.SIGKILL)
    wait_until(lambda: not is_running(int(Path("stalled").read_text())))
    capfd.readouterr()
    assert [row["verdict"] for row in answer(capfd, "board")[1]["board"]] == ["unfinished"]

    status, tested = answer(capfd, "test", "idea.py")
    assert (status, tested["verdict"], tested["number"], tested["error"]) == (0, "helps", 1, None)
    assert tested["runs"] == tested["seeds"] - 5
    assert answer(capfd, "accept", "stalls")[1]["baseline"] == "stalls"
    assert answer(capfd, "confirm")[1]["verdict"] == "helps"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["test"], "test takes IDEA.py"),
        (["test", "missing.py"], "cannot read missing.py"),
        (["test", "night.py"], "must define `idea`"),
        (["test", "night.py", "--timeout", "-1"], "timeout is"),
        (["board", "--threads", "2"], "does not take --threads"),
        (["accept", "it"], "no idea named"),
        (["confirm"], "nothing to confirm"),
    ],
)
def test_a_mistake_is_one_object_too(capfd, words, cause):
    status, printed = answer(capfd, *words)
    assert status == 2 and cause in printed["error"]


def test_a_ledger_of_format_1_opens_whole_and_goes_on(capfd):
    shutil.copytree(RELEASED / "format-1", "results/night", ignore=shutil.ignore_patterns("*.json"))
    rows = answer(capfd, "board")[1]["board"]
    then = json.loads((RELEASED / "format-1/board.json").read_text())
    assert [{key: row[key] for key in old} for row, old in zip(rows, then, strict=True)] == then
    tested = answer(capfd, "test", idea_file("idea = Arm('next', grid={'bonus': [0.4]})"))[1]
    assert (tested["verdict"], tested["baseline"], tested["number"]) == ("helps", "bonus", len(then) + 1)
    assert tested["baseline_runs"] <= tested["seeds"] + 1


@pytest.mark.parametrize("damage", ["PRAGMA user_version = 2", "UPDATE facts SET value = '{'"])
def test_a_later_or_damaged_ledger_is_named_and_left_alone(damage):
    on_scripts().leaderboard()
    database = sqlite3.connect(path := Path("results/night/campaign.sqlite"), isolation_level=None)
    database.execute(damage)
    database.close()
    before = path.read_bytes()
    with pytest.raises(InputError, match=r"campaign\.sqlite"):
        on_scripts().leaderboard()
    assert path.read_bytes() == before
