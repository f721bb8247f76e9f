import json
import random

import pytest

from stagebench import compare
from tests.report.outcomes import outcome

STUDY = outcome()
BASELINE, IDEA = STUDY.arms.baseline.per_seed, STUDY.arms.ideas[0].per_seed
WIDE = [
    {"seed": seed, "baseline": b, "idea": i} for seed, (b, i) in enumerate(zip(BASELINE, IDEA, strict=True))
]
LONG = [{"seed": row["seed"], "arm": arm, "value": row[arm]} for row in WIDE for arm in ("baseline", "idea")]
SHUFFLED = random.Random(0).sample(LONG, len(LONG))


def delimited(records, separator=",", header=None):
    rows = [header or records[0], *(record.values() for record in records)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "results"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        direction = [] if "--higher-is-better" in flags else ["--lower-is-better"]
        return compare.main([str(path), *flags, *direction]), *capsys.readouterr()

    return run


LAYOUTS = {
    "wide": [delimited(WIDE[::-1])],
    "wide without seeds": [
        delimited([{"idea": row["idea"], "Baseline": row["baseline"]} for row in WIDE], "\t")
    ],
    "wide with more columns": [delimited([{**row, "seconds": 3, "host": "a"} for row in WIDE])],
    "wide with a mean": [delimited(WIDE) + "mean,0.4,0.3\n"],
    "wide by name": [delimited(WIDE, header=["run", "relu", "gelu"]), "--idea", "GELU"],
    "long": [delimited(SHUFFLED)],
    "long, titled, with decimal commas": ["Results\n\n" + delimited(SHUFFLED, ";").replace(".", ",")],
    "long with other names": [
        delimited(SHUFFLED, header=["Seed", "activation", "mse"]).replace("baseline", "relu"),
        "--baseline",
        "relu",
    ],
    "long with two metrics": [
        delimited([{**row, "t": 1} for row in LONG], header=["seed", "arm", "mse", "t"]),
        "--value",
        "mse",
    ],
    "long with seeds as floats": [
        delimited([{**r, "seed": float(r["seed"])} if r["arm"] == "idea" else r for r in LONG])
    ],
    "long with 128-bit seeds": [delimited([{**row, "seed": 2**127 + row["seed"]} for row in SHUFFLED])],
    "json with half a surrogate pair": [[{**row, "host\ud800": "\udc00"} for row in WIDE]],
    "json columns": [{"metric": "MSE", "baseline": BASELINE, "idea": IDEA}],
    "json records": [WIDE],
    "json long in a wrapper": [{"results": SHUFFLED}],
    "json lines": ["\n".join(map(json.dumps, SHUFFLED))],
    "json by arm and seed": [{"baseline": dict(enumerate(BASELINE)), "idea": dict([*enumerate(IDEA)][::-1])}],
    "json by seed and arm": [{row["seed"]: row for row in WIDE}],
    "json rows": [{"columns": list(WIDE[0]), "data": [list(row.values()) for row in WIDE]}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_reports_comparison(run, layout):
    status, out, _ = run(*LAYOUTS[layout], "--json")
    assert (status, json.loads(out)) == (0, STUDY.report.to_dict()["bench_report"]["comparison"])


def test_the_direction_turns_the_verdict(run):
    assert "idea better (significant)" in run(WIDE)[1]
    assert "idea worse (significant)" in run(WIDE, "--higher-is-better")[1]


def test_several_ideas_are_holm_corrected(run):
    arms = {"baseline": BASELINE, "gelu": IDEA, "shuffled": BASELINE[::-1]}
    printed = json.loads(run(arms, "--json")[1])
    assert list(printed) == ["gelu", "shuffled"]
    assert (printed["gelu"]["p_value"], printed["gelu"]["p_holm"]) == (2 / 256, 4 / 256)
    assert json.loads(run(arms, "--json", "--idea", "gelu")[1])["p_holm"] is None


def test_five_pairs_cannot_reach_significance(run):
    status, out, _ = run(WIDE[:5])
    assert (status, "p = 0.0625" in out, "5 pairs cannot reach p < 0.05" in out) == (0, True, True)
    assert "cannot reach" in run(WIDE[:5], "--json")[2]


def test_an_assumed_baseline_is_announced_and_names_cannot_steer_the_terminal(run):
    _, out, err = run({"relu": BASELINE, "[red]gelu\a": IDEA})
    assert "[red]gelu\\x07 against relu" in out
    assert "'relu' is taken as the baseline" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([delimited([*WIDE, WIDE[2]])], "row 10: seed 2 is repeated; it is also in row 4"),
        ([delimited([*LONG, LONG[1]])], "row 18: seed 0 is repeated for 'idea'"),
        (
            [delimited(LONG[:-1])],
            "row 16: seed 7 has a value for 'baseline', but the one for 'idea' is missing",
        ),
        ([delimited(LONG[1:])], "row 2: seed 0 has a value for 'idea'"),
        ([delimited(LONG).replace(str(BASELINE[0]), "NaN")], "row 2, column 'value': 'NaN' is not"),
        ([delimited(WIDE).replace(str(IDEA[3]), "")], "row 5, column 'idea': the value is missing"),
        ([delimited(WIDE) + "best,0.1,0.1\n"], "row 10, column 'seed'"),
        ([{"baseline": BASELINE, "idea": IDEA[:-1]}], "row 8, column 'idea': the value is missing"),
        ([{"baseline": [1, True], "idea": [1, 2]}], "row 2, column 'baseline': 'true'"),
        (["arm,value\nbaseline,1\nidea,2\n"], "needs a column named 'seed'"),
        ([{"a": [1], "b": [2], "c": [3]}], "--baseline"),
        ([{"baseline": [1e308, -1e308], "idea": [-1e308, 1e308]}], "too large"),
        ([WIDE, "--idea", "gelu"], "choose from 'baseline', 'idea'"),
        ([WIDE, "--idea", "idea", "--baseline", "idea"], "both"),
        ([WIDE, "--margin", "nan"], "--margin"),
        (["[" * 100_000], "nested"),
        (["baseline,idea\n" + "1,2\n" * 100_001], "100,001 rows: the limit is 100,000 pairs"),
        ([WIDE, "--baseline", "\udcff("], "has no arm"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_the_verdict_says_what_it_covers(run):
    assert "covers the seeds alone" in run(WIDE)[1]
    assert "covers the seeds alone" in run(WIDE, "--json")[2]


def test_a_report_is_sent_to_audit(run):
    status, _, error = run(STUDY.report.model_dump_json())
    assert status == 2 and "stagebench audit" in error


def test_seeds_that_are_one_run_are_refused(run):
    status, _, err = run({"baseline": [0.4] * 8, "idea": [0.3] * 8})
    assert status == 2 and "the seeds are one run" in err
