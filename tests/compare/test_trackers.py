"""`compare` on files as experiment trackers and data frames write them."""

import json
import subprocess
import sys

import numpy as np
import pytest

from stagebench.statistics import Rule
from stagebench.statistics.across_tasks import Task, compare_across
from tests.compare.runs import EXPECTED, PAIRS, RUNS, VALUES, as_json, csv, lines


@pytest.fixture
def run(command):
    return lambda files, flags="": command(
        files, flags if "higher" in flags else f"{flags} --lower-is-better"
    )


EXPORTS = {
    "mlflow": [
        csv(
            "run_id,experiment_id,params.seed,params.model,metrics.err",
            [(f"e{i}f", 0, *r) for i, r in enumerate(RUNS)],
        )
    ],
    "mlflow with numbered runs, a parent and a failed run": [
        csv(
            "run_id,status,params.lr,params.random_state,params.optimizer,metrics.err",
            [(i, "FINISHED", 0.1, *r) for i, r in enumerate(RUNS)]
            + [(20, "FAILED", 0.1, 0, "lion", ""), (21, "FINISHED", "", "", "", "")],
        ),
        "--where status=finished --where optimizer!=",
    ],
    "the table of W&B": [
        csv(
            '"Name","State","Notes","Runtime","activation","seed","_step","test/loss"',
            [(f"calm-sun-{i}", "finished", "-", 30 + i, a, s, 99 + i, v) for i, (s, a, v) in enumerate(RUNS)],
        ),
        "--value loss",
    ],
    "the API of W&B, through pandas": [
        csv(
            ",summary,config,name",
            [
                (
                    i,
                    f'"{ {"loss": v, "best": float("nan")} }"',
                    f'"{ {"seed": s, "opt": {"name": a}} }"',
                    f"r{i}",
                )
                for i, (s, a, v) in enumerate(RUNS)
            ],
        ),
        "--value loss --arm-column opt.name",
    ],
    "runs that are named after their seeds": [csv("Name,err", [(f"{a}_seed{s}", v) for s, a, v in RUNS])],
    "nested JSON Lines": [
        lines({"config": {"seed": s, "algo": a}, "metrics": {"err": v, "secs": s}} for s, a, v in RUNS),
        "--value metrics.err",
    ],
    "a result.json of Ray Tune for each trial": [
        {
            f"trial_{i:02}/result.json": lines(
                {
                    "loss": v + 3 - n,
                    "done": n == 3,
                    "training_iteration": n,
                    "config": {"seed": s, "model": a},
                }
                for n in (1, 2)
            )
            + lines([{"loss": v, "done": True, "training_iteration": 3, "config": {"seed": s, "model": a}}])
            for i, (s, a, v) in enumerate(RUNS)
        },
        "--where done=True",
    ],
    "a download of TensorBoard for each run": [
        {
            f"{a}/seed_{s}/loss.csv": csv("Wall time,Step,Value", [(1.7e9, 500, 9), (1.7e9 + s, 1000, v)])
            for s, a, v in RUNS
        },
        "--where Step=1e3",
    ],
    "an object for each run": [
        {
            f"{i}.json": json.dumps(
                {"config": {"seed": s, "arm": a}, "test": {"err": v}, "curve": [3, 2]}, indent=1
            )
            for i, (s, a, v) in enumerate(RUNS)
        }
    ],
    "a bare metric for each run": [{f"{a}-seed={s}.json": json.dumps({"err": v}) for s, a, v in RUNS}],
    "a file for each arm, one of them European": [
        {
            "out/adam.csv": csv("seed,err", enumerate(VALUES["adam"])),
            "out/lion.csv": csv("seed,err", enumerate(VALUES["lion"])).replace(",", ";").replace(".", ","),
        }
    ],
    "a file for each arm's column": [
        {f"{i}.csv": csv(f"seed,{arm}", enumerate(VALUES[arm])) for i, arm in enumerate(VALUES)},
        "--baseline adam",
    ],
    "the seeds in two files": [
        {
            "a.csv": csv("seed,adam,lion", PAIRS[4:]),
            "b.jsonl": lines({"lion": c, "seed": a, "adam": b} for a, b, c in PAIRS[:4]),
        }
    ],
    "columns that only a flag can name": [
        csv("k,how,x,y", [(s, int(a == "lion"), v, 1) for s, a, v in RUNS]),
        "--seed-column k --arm-column how --value x",
    ],
    "a block of summaries": [
        csv(",adam,lion", [*PAIRS, *((label, 1, 2) for label in ("count", "Mean", "Std. dev.", "max"))])
    ],
    "pandas' description": [
        csv(
            ",adam,lion", [*PAIRS, *((x, 1, 2) for x in ("count", "mean", "std", "min", "25%", "75%", "max"))]
        )
    ],
    "a summary behind the rows' numbers": [
        csv(",case,adam,lion", [*((s, f"c{s}", a, b) for s, a, b in PAIRS), (8, "Mean", 1, 2)])
    ],
    "percentages above a summary": [
        csv("case,adam,lion", [*((f"{s}0%", a, b) for s, a, b in PAIRS), ("Mean", 1, 2)]),
        "--baseline adam --idea lion",
    ],
    "a last row that is only named like a summary": [
        csv("case,adam,lion", [("max" if s == 7 else f"c{s}", a, b) for s, a, b in PAIRS])
    ],
    "random_state": [csv("random_state,adam,lion", [(s * 7, a, b) for s, a, b in PAIRS])],
    "indices of pandas": [
        csv("seed,Unnamed: 0,Unnamed: 0.1,adam,lion", [(s, s % 3, 9 - s, a, b) for s, a, b in PAIRS])
    ],
    "a column that counts the rows": [csv("n,adam,lion", PAIRS)],
    "settings beside the arms": [
        csv("seed,epoch,lr,adam,lion", [(s, 9 + s, 0.1, a, b) for s, a, b in PAIRS])
    ],
    "one value of a filter": [
        csv("width,seed,adam,lion", [(w, s, a * w, b) for w in (1, 2) for s, a, b in PAIRS]),
        "--where width=1.0",
    ],
    "arms that are named like other columns": [csv("seed,benchmark,fixed_seed", PAIRS), "--idea fixed_seed"],
    "an idea that is named like a step": [csv("adam,step", [p[1:] for p in PAIRS]), "--idea step"],
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_gives_the_comparison_of_its_values(run, export):
    files, *flags = EXPORTS[export]
    status, out, err = run(files, " ".join([*flags, "--json"]))
    assert (status, json.loads(out or "null")) == (0, EXPECTED), err


CURVES = [(s, a, epoch, v + 2 - epoch) for s, a, v in RUNS for epoch in (1, 2)]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        *(
            (csv(f"{step},baseline,idea", PAIRS), "", f"each '{step}', and the points of one curve are no")
            for step in ("Step", "epoch", "trainer/global_step", "_step", "iteration", "tokens_seen")
        ),
        (csv("index,Step,baseline,idea", [(p[0], *p) for p in PAIRS]), "", "points of one curve"),
        (csv("Step,baseline,idea", PAIRS), "--seed-column step", "points of one curve"),
        (csv("step,arm,value", RUNS), "", "points of one curve"),
        ({f"{a}.csv": csv("Step,Value", enumerate(v)) for a, v in VALUES.items()}, "", "points of one curve"),
        (
            csv("seed,arm,epoch,err", CURVES),
            "",
            "points of one curve: keep one with --where, such as 'epoch=2'",
        ),
        (csv("seed,arm,depth,err", CURVES), "--value err", "differ in 'depth': keep one value with --where"),
        (csv("run_id,arm,err", [(i, *r[1:]) for i, r in enumerate(RUNS)]), "", "or --seed-column"),
        (csv("data_seed,init_seed,a,b", [(-p[0], *p) for p in PAIRS]), "", "choose with --seed-column"),
        (
            {name: csv("seed,baseline,idea", PAIRS) for name in ("a.csv", "b.csv")},
            "",
            "b.csv, row 2: seed 0 is repeated; it is also in a.csv, row 2. The rows differ in 'file'",
        ),
        (
            {"a.csv": csv("a,b", [(1, 2)]), "b.csv": csv("a,b", [(1, 2), (3, "x")])},
            "",
            "b.csv, row 3, column 'b'",
        ),
        *(
            (csv(f"seed,arm,{other},acc", [(s, a, len(a), f"tensor({v})") for s, a, v in RUNS]), "", message)
            for other, message in [("epoch", "column 'acc': 'tensor("), ("seconds", "--value")]
        ),
        (csv("a,b", [(1, 2)]), "./runs.csv", "given twice"),
        (
            csv("seed,arm,err", RUNS),
            "--where arm=adam --where arm=loin",
            "'arm' is 'loin'; it has 'adam', 'lion'",
        ),
        (csv("seed,arm,err", RUNS), "--where arm", "COLUMN=VALUE"),
        (csv("seed,arm,err", RUNS), "--where lr=1", "no column 'lr'"),
        (csv("seed,arm,err", RUNS), "--tune err", "give both"),
        (csv("seed,arm,err", RUNS), "--seed-column arm --arm-column arm", "two roles"),
        (csv("seed,a,b", PAIRS), "--tune a --select-on b", "--tune is for a table with an arm column"),
        (
            csv("seed,arm,lr,val,err", [(s, a, 1, "", v) for s, a, v in RUNS]),
            "--tune lr --select-on val --value err",
            "every config",
        ),
        (
            csv("task,seed,arm,err", [(t, *r) for t in "ab" for r in RUNS][:-1]),
            "",
            f"seed {RUNS[-1][0]} of task 'b' has a value",
        ),
        pytest.param("a,b\n" + "1,2\n" * 1_000_000, "", "1,000,001 lines: the limit", id="a million rows"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "files",
)
def test_what_cannot_be_paired_is_refused_with_its_cause(run, files, flags, message):
    status, out, err = run(files, flags)
    assert (status, out) == (2, "")
    assert message in err


def test_an_empty_metric_does_not_yield_to_another_column(run):
    assert "name the column of values" in run(csv("seed,arm,seconds,err", [(*r, "") for r in RUNS]))[2]


@pytest.mark.parametrize("name", ["^a$", "*", "^($", "^.*$"])
def test_a_name_is_never_a_pattern(run, name):
    rows = [(name, s, f"{name}{a}", v, "{'^k$': 1}", "ok") for s, a, v in RUNS]
    header = f"dataset,seed,arm,{name},^b$,state"
    files = {
        "a.csv": csv(header, rows[:9]),
        "b.csv": csv(header, rows[9:]).replace(",", ";").replace(".", ","),
    }
    files["b.csv"] = files["b.csv"].replace("^,*$", "^.*$")
    flags = f"--baseline {name}adam --value {name} --where ^k$=1 --json"
    assert json.loads(run(files, flags)[1]) == EXPECTED
    assert json.loads(run(csv(f"seed,adam,{name}", PAIRS), "--json")[1]) == EXPECTED


TASKS = {
    name: np.random.default_rng(i).normal([[1], [0.9]], 0.05, (2, 8)) * 10**i for i, name in enumerate("abc")
}
TASK_RUNS = [
    (t, arm, s, v) for t, own in TASKS.items() for k, arm in enumerate(VALUES) for s, v in enumerate(own[k])
]


def across(seeds=8, same_seeds=True):
    tasks = [Task(t, *own[:, :seeds].tolist(), Rule()) for t, own in TASKS.items()]
    return as_json(compare_across([tasks], same_seeds and seeds > 1)[0])


@pytest.mark.parametrize(
    ("files", "flags", "seeds"),
    [
        (csv("task,algorithm,seed,score", TASK_RUNS), "", 8),
        (csv("where,algorithm,seed,score", TASK_RUNS[::-1]), "--task-column where --baseline adam", 8),
        (csv("dataset,classifier,accuracy", [(t, a, v) for t, a, s, v in TASK_RUNS if s == 0]), "", 1),
        (csv("dataset,adam,lion", [(t, *own[:, 0]) for t, own in TASKS.items()]), "", 1),
        ({f"{t}.csv": csv("adam,lion", own.T) for t, own in TASKS.items()}, "--task-column file", 8),
        (
            lines(
                {"cfg": {"env": t, "agent": a, "seed": s}, "metrics": {"err": v}} for t, a, s, v in TASK_RUNS
            ),
            "",
            8,
        ),
    ],
    ids=["long", "named", "one value each", "wide", "files", "nested"],
)
def test_tasks_get_the_verdict_of_a_suite(run, files, flags, seeds):
    assert json.loads(run(files, f"{flags} --json")[1]) == across(seeds, same_seeds="file" not in flags)


@pytest.mark.parametrize(
    "table",
    [
        csv("dataset,baseline,idea", [(f"d{n}", n, n + 0.5) for n in range(6)]),
        csv("task,seed,baseline,idea", [(n % 2, n, n, n + 0.5) for n in range(6)]),
        csv(
            "task,seed,arm,err",
            [("ab"[n % 2], n, a, n + d) for n in range(6) for a, d in [("baseline", 0), ("idea", 0.5)]],
        ),
    ],
)
def test_tasks_are_tasks_even_where_the_rows_would_pair_without_them(run, table):
    found = json.loads(run(table, "--json")[1])
    assert (found["verdict"], len(found["per_task"]) > 1) == ("harms", True)


def test_tasks_that_share_their_seeds_luck_are_no_further_evidence(run):
    luck = [-0.3, -0.2, -0.2, -0.1, -0.1, 0.1, 0.1, 0.15]
    rows = [(task, seed, 1, 1 + luck[seed] + task / 1000) for task in range(12) for seed in range(8)]
    assert "idea against baseline: inconclusive" in run(csv("task,seed,baseline,idea", rows))[1]
    assert "leave out '7' with --where" in run(csv("task,seed,baseline,idea", rows[:-1]))[2]


def test_a_task_that_no_arm_can_move_is_not_one_run(run):
    rows = [*TASK_RUNS, *(("d", arm, seed, 0) for arm in VALUES for seed in range(8))]
    assert "lion against adam: helps" in run(csv("task,arm,seed,err", rows))[1]
    rows = [(t, a, s, int(a == "lion") if t == "d" else v) for t, a, s, v in rows]
    assert "on d, each arm has one value" in run(csv("task,arm,seed,err", rows))[2]


def test_a_harm_on_one_task_is_named_and_one_task_can_be_selected(run):
    rows = [(t, a, s, v * (2 if (t, a) == ("c", "lion") else 1)) for t, a, s, v in TASK_RUNS]
    table = csv("task,algorithm,seed,err", rows)
    out = run(table)[1]
    assert "lion against adam: mixed" in out and "significantly worse on c" in out
    assert "lion against adam: idea worse" in run(table, "--where task=c")[1]


def sweep(validation):
    """The worse a config's validation value, the better its test value."""
    best = {"adam": 0.001, "lion": 0.01}
    return [
        (
            s,
            a,
            lr if s % 2 else f"{lr:e}",
            "" if a == "adam" else 0.9,
            validation(lr == best[a], lr),
            v - (lr != best[a]),
        )
        for s, a, v in RUNS
        for lr in (0.001, 0.01, 0.1)
        if s < 3 or lr == best[a]
    ]


@pytest.mark.parametrize(
    ("name", "validation"),
    [
        ("val", lambda best, lr: 1 - best),
        ("val_acc", lambda best, lr: int(best)),
        ("val_loss", lambda best, lr: 5 if best else "NaN" if lr == 0.1 else "inf"),
    ],
)
def test_a_sweep_is_selected_on_validation(run, name, validation):
    table = csv(f"seed,arm,params.lr,beta,{name},test", sweep(validation))
    _, out, err = run(table, f"--tune lr --tune beta --select-on {name} --json")
    assert json.loads(out) == EXPECTED
    assert "adam is compared at lr=0.001, which of 3 configs" in err and "lr=0.01, beta=0.9" in err
    assert err.count("warning") == 1 and "adam is best at lr=0.001, the smallest of the 3" in err


def test_configs_are_chosen_on_the_seeds_that_most_of_them_have(run):
    """Seed 0 alone, which is all that a crashed config has, would choose otherwise. So would all seeds."""
    rows = [(s, a, lr, 9 if s > 2 else val, v) for s, a, lr, _, val, v in sweep(lambda best, lr: 1 - best)]
    rows = [(s, a, lr, 2 if s == val == 0 else val, v) for s, a, lr, val, v in rows] + [(0, "adam", 5, 3, 3)]
    assert (
        json.loads(run(csv("seed,arm,lr,val,test", rows), "--tune lr --select-on val --json")[1]) == EXPECTED
    )


@pytest.mark.parametrize("gain", [0, 1])
def test_the_luckiest_of_many_equal_configs_does_not_win(run, gain):
    noise = np.random.default_rng(0).normal(size=(40, 8)) * 0.1
    luckiest = noise[noise.mean(axis=1).argmin()]
    rows = [(s, "baseline", 0, 2 + luckiest[s] + 0.02 + s / 1000) for s in range(8)]
    rows += [(s, "idea", config, 2 - gain + own[s]) for config, own in enumerate(noise) for s in range(8)]
    out = run(csv("seed,arm,trick,err", rows), "--tune trick --select-on err --value err")[1]
    assert ("idea better" in out, "mean over the configs that tie" in out) == (bool(gain), not gain)


def test_each_task_has_its_own_best_config(run):
    rows = [(t, a, s, lr, lr != t, v + (lr != t)) for t, a, s, v in TASK_RUNS for lr in "abc"]
    table = csv("task,arm,seed,mode,val,err", rows).replace("True", "1").replace("False", "0")
    assert json.loads(run(table, "--tune mode --select-on val --json")[1]) == across()


@pytest.mark.parametrize(
    ("table", "flags", "code"),
    [
        (csv("seed,arm,err,lr", [(*r, len(r[1] * 2) + (r[1] == "adam")) for r in RUNS]), "", "untuned"),
        (csv("seed,baseline,x,y", [(*p, p[2]) for p in PAIRS]), "", "identical_arms"),
        (
            csv("seed,arm,mode,val,err", [(s, a, m, v, v) for s, a, v in RUNS for m in set(a + "a")]),
            "--tune mode --select-on val --value err",
            "unequal_grids",
        ),
        (csv("task,arm,seed,err", [run for run in TASK_RUNS if run[2] < 6]), "", "underpowered"),
    ],
    ids=lambda value: value[:17],
)
def test_doubts_follow_the_verdict(run, table, flags, code):
    warnings = [line for line in run(table, flags)[1].splitlines() if line.startswith("warning: ")]
    assert {line.rpartition(" ")[2] for line in warnings} == {f"[{code}]"}


def test_the_command_imports_nothing_slow(tmp_path):
    (path := tmp_path / "runs.csv").write_text(csv("task,algorithm,seed,loss", TASK_RUNS))
    script = (
        f"import sys; from stagebench import compare; assert compare.main([{str(path)!r}]) == 0; "
        "assert not {'torch', 'scipy.stats', 'numba', 'pydantic', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
