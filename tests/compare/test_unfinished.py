"""A run that did not finish is no result, whatever value its tracker last saw."""

import json

import pytest

from tests.compare.runs import EXPECTED, PAIRS, RUNS, csv, expected, lines

WITHOUT_SEED_3 = expected([0, 1, 2, 4, 5, 6, 7])


def with_a_crash(good, bad):
    return [(s, a, 9, bad) if (s, a) == (3, "lion") else (s, a, v, good) for s, a, v in RUNS]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        *(("State", "finished", bad) for bad in ("crashed", "running", "killed", "failed", "Preempted")),
        ("state", "COMPLETE", "PRUNED"),
        ("state", "TrialState.COMPLETE", "TrialState.FAIL"),
        ("status", "FINISHED", "SCHEDULED"),
        ("trial_status", "TERMINATED", "ERROR"),
        ("State", "COMPLETED", "CANCELLED by 1000"),
        ("info.status", "ok", "error: out of memory"),
        ("finished", "True", "False"),
        ("crashed", "", "yes"),
        ("exit_code", 0, 137),
        ("lifecycle_stage", "active", "deleted"),
    ],
)
def test_it_is_left_out_with_its_partner(command, column, good, bad):
    _, out, err = command(csv(f"seed,arm,loss,{column}", with_a_crash(good, bad)), "--json")
    assert json.loads(out) == WITHOUT_SEED_3
    assert f"left out as unfinished: 1 row in which {column!r} is '{bad}'" in err
    assert "leaves out 1 pair in which only one of the two runs finished" in err


@pytest.mark.parametrize(
    "files",
    [
        csv("seed,baseline_loss,idea_loss,status", [(*p, "failed" if p[0] == 3 else "done") for p in PAIRS]),
        csv(
            "Name,loss,State",
            [(f"{a}-seed{s}", *rest) for s, a, *rest in with_a_crash("finished", "crashed")],
        )
        + "calm-sun-7,,failed\n",
        lines(
            {"config": {"seed": s, "arm": a}, "loss": v, "state": t}
            for s, a, v, t in with_a_crash("ok", "oom")
        ),
    ],
    ids=["wide", "seeds in the names", "json"],
)
def test_in_every_layout(command, files):
    assert json.loads(command(files, "--json")[1]) == WITHOUT_SEED_3


def test_a_run_that_was_started_again_loses_no_pair(command):
    rows = [(3, "lion", 9, "crashed"), ("", "", "", "failed"), *((*run, "finished") for run in RUNS)]
    _, out, err = command(csv("seed,arm,loss,State", rows), "--json")
    assert json.loads(out) == EXPECTED and "leaves out" not in err


def test_one_ideas_crash_costs_another_no_pair(command):
    rows = [*with_a_crash("finished", "crashed"), *((s, "muon", b, "finished") for s, _, b in PAIRS)]
    rows += [(s, "soap", "", "running") for s in range(8)]
    _, out, err = command(csv("seed,arm,loss,State", rows), "--json --baseline adam")
    assert {name: each["n_pairs"] for name, each in json.loads(out).items()} == {"lion": 7, "muon": 8}
    assert "none of their runs has finished: 'soap'" in err


def test_where_says_which_states_count(command):
    table = csv("seed,arm,loss,State", [(*run, "stale" if run[0] == 3 else "finished") for run in RUNS])
    assert "'stale' may not count as finished" in command(table)[2]
    assert json.loads(command(table, "--json --where State=finished --where State=stale")[1]) == EXPECTED
    table = csv("seed,arm,loss,State", with_a_crash("finished", "stale"))
    for flags in ("--where State=finished", "--where State!=stale"):
        assert json.loads(command(table, f"--json {flags}")[1]) == WITHOUT_SEED_3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(*run, "crashed") for run in RUNS], "no run in runs.csv has finished"),
        (
            [(*run, "crashed" if run[1] == "lion" else "finished") for run in RUNS],
            "no run of 'lion' has finished",
        ),
        (
            [(s, a, v, "crashed" if s % 2 == (a == "lion") else "ok") for s, a, v in RUNS],
            "never both finished",
        ),
        (
            [row for row in with_a_crash("ok", "crashed") if row[:2] != (5, "lion")],
            "seed 5 has a value for 'adam'",
        ),
    ],
)
def test_what_is_left_may_be_too_little(command, rows, message):
    status, out, err = command(csv("seed,arm,loss,State", rows))
    assert (status, out) == (2, "") and message in err


def test_a_status_in_unknown_words_is_asked_about(command):
    table = csv("seed,arm,loss,status", with_a_crash("good", "bad"))
    assert "'good' may not count as finished" in command(table)[2]


def test_other_columns_called_state_are_no_states(command):
    table = csv("random_state,arm,loss,state", [(*run, "Ohio") for run in RUNS])
    assert json.loads(command(table, "--json")[1]) == EXPECTED


def test_a_pruned_trial_cannot_win_a_sweep(command):
    """As Optuna writes it. At the largest rate only one lucky seed was not pruned."""
    header = ",number,value,params_lr,params_optimizer,params_seed,user_attrs_test_loss"
    header += ",system_attrs_search_space,state"
    trials = [(v + lr - 1, lr, a, s, v + lr - 1, "COMPLETE") for s, a, v in RUNS for lr in (1, 2)]
    trials += [(0, 3, a, s, 0, "PRUNED" if s else "COMPLETE") for s, a, _ in RUNS]
    rows = [(i, i, *trial[:-1], "{'lr': [1]}", trial[-1]) for i, trial in enumerate(trials)]
    _, out, err = command(csv(header, rows), "--tune lr --select-on value --value test_loss --json")
    assert json.loads(out)["per_seed_diffs"] == pytest.approx(EXPECTED["per_seed_diffs"]), err


@pytest.mark.parametrize(("last", "flags"), [(True, ""), (False, "--where step=2")])
def test_rays_done_marks_the_last_step_or_none(command, last, flags):
    rows = [(s, a, n, v + 2 - n, last and n == 2) for s, a, v in RUNS for n in (1, 2)]
    out = command(csv("seed,arm,step,loss,done", rows), f"--json {flags}")[1]
    assert json.loads(out)["per_seed_diffs"] == pytest.approx(EXPECTED["per_seed_diffs"])
