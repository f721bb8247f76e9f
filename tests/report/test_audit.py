import copy
import json
import subprocess
import sys

import numpy as np
import pytest

from stagebench import audit
from stagebench.findings import audit_report
from stagebench.report.schema import SweepEntry
from stagebench.statistics import Rule
from tests.report.outcomes import arm, costs, full_outcome, outcome
from tests.statistics.references import REFERENCES


def codes(document):
    return sorted({finding.code for finding in audit_report(document)})


def own(study):
    return study.report.to_dict()


def sweep(means, rates=(0.001, 0.003, 0.01)):
    return [{"cfg": {"lr": lr}, "mean": mean} for lr, mean in zip(rates, means, strict=True)]


def foreign(name, baseline_sweep, **baseline):
    """A report as another harness writes it, on reference figures. The caller adds the idea's sweep."""
    r = REFERENCES[name]

    def results(values):
        return {"mean": np.mean(values), "std": np.std(values), "per_seed": list(values), "n": 8}

    diffs = np.subtract(r.idea, r.baseline)
    comparison = {"delta_mean": diffs.mean(), "per_seed_diffs": diffs.tolist(), "p_value": r.p_value}
    comparison |= {"verdict": r.verdict} | ({"mde": r.mde} if r.mde else {})
    bench = {
        "metric_direction": "lower is better",
        "baseline": {"sweep": baseline_sweep, "full": results(r.baseline), **baseline},
        "idea": results(r.idea),
        "comparison": comparison,
        "mechanism_signature": {"nested": {"confirmed": r.confirmed}},
    }
    headline = zip(("worked", "system_verdict", "practical_verdict", "mechanism_ok"), r.headline, strict=True)
    return json.loads(json.dumps({**dict(headline), "bench_report": bench}))


def test_a_number_in_quotes_is_an_error_and_is_still_used():
    report = foreign("gain_sparse", sweep([0.1986, 0.2029, 0.7486]), best_cfg={"lr": 0.001})
    report["bench_report"]["idea_sweep"] = sweep([0.1475, 0.1469, 0.2311])
    values = report["bench_report"]["idea"]["per_seed"]
    values[5] = str(values[5])
    assert [(f.code, f.severity, f.path) for f in audit_report(report)] == [
        ("type", "error", "bench_report.idea.per_seed[5]"),
        ("grid_edge", "warning", "bench_report.baseline.best_cfg"),
    ]


def test_the_spelling_with_configs_and_listed_grids():
    means = iter([0.28027, 0.280259, 0.30627, 0.307, 0.32765, 0.329])
    entries = [
        {"config": {"lr": lr, "wd": wd}, "mean_nll": next(means)}
        for lr in (0.003, 0.01, 0.03)
        for wd in (0, 1e-4)
    ]
    report = foreign("joint_missingness", entries, best_config={"lr": 0.01, "wd": 0.0})
    report["bench_report"]["idea"]["std"] = 0.045
    report["bench_report"]["protocol"] = {"idea_grid": [0.003, 0.01, 0.03]}
    assert codes(report) == ["arithmetic", "selection", "unequal_grids"]
    assert "states 0.045, but the per-seed values give 0.0403258" in audit_report(report)[0].message


def test_the_spelling_with_the_sweep_inside_the_idea():
    report = foreign("lyapunov_guard", sweep([1.07e-3, 4.82e-4, 4.43e-5]), best_cfg={"lr": 0.01})
    report["bench_report"]["idea"]["sweep"] = sweep([1.1e-3, 5.09e-4, 5.8e-5])
    assert [finding.code for finding in audit_report(report)] == ["grid_edge"] * 2


def test_the_spelling_with_the_sweep_inside_the_signature():
    report = foreign("partitioned_trunk", sweep([0.43043364, 0.40798735, 0.41518495]), best_cfg={"lr": 0.003})
    grid = {"0.001": {"mean": 0.43043364}, "0.003": {"mean": 0.40798734}, "0.01": {"mean": 0.41518494}}
    report["bench_report"]["mechanism_signature"] |= {"idea_grid": grid, "selected_idea_lr": 0.003}
    assert codes(report) == ["identical_arms"]
    report["bench_report"]["mechanism_signature"]["selected_idea_lr"] = 0.01
    assert "selection" in codes(report)


def test_the_spelling_with_results_inside_the_sweep():
    report = foreign("response_bottleneck", sweep([0.2947, 0.395, 0.6112]), best_cfg={"lr": 0.001})
    entries = [{"cfg": e["cfg"], "result": {"mean": e["mean"]}} for e in sweep([1.0918, 1.0943, 1.1015])]
    report["bench_report"]["idea_sweep"] = entries
    assert codes(report) == ["collapsed", "grid_edge"]
    entries[2]["result"]["mean"] = 1.2
    assert codes(report) == ["grid_edge"]


FLAT = [SweepEntry.of({"lr": lr}, [mean]) for lr, mean in ((0.001, 0.91), (0.003, 0.9), (0.01, 0.92))]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"n": 5}, ["underpowered"]),
        ({"n": 6}, []),
        ({"ideas": [arm(str(k), 0.3, seed=k) for k in range(2, 9)]}, ["underpowered"]),
        ({"ideas": [arm("copy", 0.4, seed=1)]}, ["identical_arms"]),
        ({"constant_prediction": 0.35}, ["collapsed"]),
        ({"ideas": [arm("flat", 0.9, sweep=FLAT)]}, ["collapsed"]),
        ({"ideas": [arm("wide", 0.3, costs=costs(6300))]}, ["unequal_cost"]),
        ({"ideas": [arm("near", 0.3, costs=costs(6200))]}, []),
        ({"ideas": [arm("taught", 0.3, costs=costs(5638, 2.1e6, 9e8))]}, ["unequal_cost"]),
        ({"ideas": [arm("short", 0.9, sweep=FLAT[1:2])]}, ["unequal_grids", "untuned"]),
        ({"controls": [arm("broken", 0.3, per_seed=[None] * 8)]}, ["diverged"]),
    ],
)
def test_a_run_lists_the_findings_of_its_own_report(changes, expected):
    report = own(outcome(**changes))
    assert codes(report) == sorted({w["code"] for w in report["bench_report"]["warnings"]}) == expected


def test_audit_alone_looks_for_faults_that_a_run_cannot_have():
    report = own(outcome(rule=Rule(higher_is_better=True), constant_prediction=0.1))
    assert (codes(report), report["bench_report"]["warnings"]) == (["selection"], [])
    report = foreign("joint_missingness", [])
    report["bench_report"]["idea"]["per_seed"] = [0.3] * 8
    report["bench_report"]["baseline"]["full"]["per_seed"] = [0.4] * 8
    assert "one_run" in codes(report)


def leaves(value, keys=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*keys, key))
    else:
        yield keys, value


# What the per-seed values do not determine.
FREE = {"cfg", "best_cfg", "grids", "seeds", "tuning_seeds", "epochs", "batch_size", "margin"}
FREE |= {"runtime", "observed", "confirmed", "math_check", "constant_prediction"}
FREE |= {"confidence", "bench_version", "bench_revision", "system_judged"}
OTHER_WORDS = {
    "verdict": "idea worse (significant)",
    "system_verdict": "failed",
    "practical_verdict": "harms",
}


@pytest.mark.parametrize("study", [outcome(protocol="stage2"), full_outcome()], ids=["stage2", "full"])
def test_any_single_changed_figure_is_caught(study):
    report, changed = own(study), 0
    assert codes(report) == []
    for keys, value in leaves(report):
        is_word = keys[-1] in OTHER_WORDS and keys != ("verdict",)
        if FREE & set(keys) or value is None or (isinstance(value, str) and not is_word):
            continue
        parent = tampered = copy.deepcopy(report)
        for key in keys[:-1]:
            parent = parent[key]
        change = {bool: lambda v: not v, int: lambda v: v + 1, float: lambda v: v * 1.001}
        parent[keys[-1]] = OTHER_WORDS[keys[-1]] if is_word else change[type(value)](value)
        assert "error" in {finding.severity for finding in audit_report(tampered)}, keys
        changed += 1
    assert changed > 75


@pytest.mark.parametrize("junk", [None, "x", [], {}, [[]], True, 10**400, -1, 1e308])
def test_junk_in_any_place_gives_findings_and_no_crash(junk):
    report = own(outcome(6, controls=[arm("wider", 0.3, 6)]))
    places = {keys[:depth] for keys, _ in leaves(report) for depth in range(1, len(keys) + 1)}
    for keys in places:
        if any(isinstance(key, int) and key > 0 for key in keys):
            continue
        parent = broken = copy.deepcopy(report)
        for key in keys[:-1]:
            parent = parent[key]
        parent[keys[-1]] = junk
        findings = audit_report(broken)
        if keys[-1] in ("per_seed", "p_value", "metric_direction") and "sweep" not in str(keys):
            assert "error" in {finding.severity for finding in findings}, keys


def in_blocks(name, level, seed):
    plain, noise = arm(name, level, seed=seed), np.random.default_rng(seed).normal(0, 0.003, 5)
    return arm(name, level, seed=seed, leave_outs=[value + noise for value in plain.per_seed])


@pytest.mark.parametrize("changed", [0.9, None, "x", [], [[]], 1e308])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_figures_follow_from_the_leave_outs_too(changed, depth):
    report = own(outcome(baseline=in_blocks("relu", 0.4, 1), ideas=[in_blocks("gelu", 0.3, 2)]))
    assert codes(report) == [] and report["bench_report"]["comparison"]["rows_se"] > 0
    parent, keys = report["bench_report"]["idea"], ["leave_outs", 0, 0][: depth + 1]
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = changed
    # A seed without leave-outs is allowed, and here all seeds have the same.
    assert codes(report) or (depth and changed in (None, []))


@pytest.mark.parametrize("key", ["metric_direction", "idea", "comparison"])
def test_a_missing_part_is_a_type_error(key):
    bench = own(outcome())["bench_report"]
    del bench[key]
    assert codes(bench) == ["type"]


def run(tmp_path, capsys, text, *flags):
    path = tmp_path / "report.json"
    path.write_text(text, encoding="utf-8")
    return audit.main([str(path), *flags]), *capsys.readouterr()


@pytest.mark.parametrize(
    ("printed", "status"),
    [("0.04", 0), ("0.0403", 0), ("4.03e-2", 0), ("0.0400", 1), ("0.041", 1), ("0", 1), ("NaN", 1)],
)
def test_a_figure_is_judged_by_its_printed_digits(tmp_path, capsys, printed, status):
    report = foreign("joint_missingness", [])
    report["bench_report"]["idea"]["std"] = "HERE"
    assert run(tmp_path, capsys, json.dumps(report).replace('"HERE"', printed))[0] == status


def test_a_report_that_rounds_every_figure_passes():
    text = json.dumps(foreign("partitioned_trunk", []))
    assert codes(json.loads(text, parse_float=lambda digits: round(float(digits), 5))) == []


def test_a_foreign_report_may_give_the_exact_p():
    report = foreign("lyapunov_guard", [])
    for p, expected in ((40 / 256, []), (0.1569, []), (0.1565, ["arithmetic"])):
        report["bench_report"]["comparison"]["p_value"] = p
        assert codes(report) == expected


@pytest.mark.parametrize(
    "wrapper",
    ["%s", "\ufeff%s", 'We used {"lr": ...} and {x} [1].\n```json\n%s\n```\nDone {}.', "Result: %s."],
)
@pytest.mark.parametrize("bare", [False, True])
def test_text_around_the_json_is_ignored(tmp_path, capsys, wrapper, bare):
    report = own(outcome(5))
    status, out, _ = run(
        tmp_path, capsys, wrapper % json.dumps(report["bench_report"] if bare else report), "--json"
    )
    ((entry,), path) = json.loads(out), "n_seeds" if bare else "bench_report.n_seeds"
    assert (status, entry["file"]) == (0, str(tmp_path / "report.json"))
    assert [(f["code"], f["severity"], f["path"]) for f in entry["findings"]] == [
        ("underpowered", "warning", path)
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-1], "not valid JSON"),
        (lambda text: text.replace("true", "True", 1), "not valid JSON at line 1"),
        (lambda text: text + "\n" + text, "2 reports"),
        (lambda text: text.replace('"confidence"', '"worked"'), "'worked' is repeated"),
        (lambda text: '{"a": 1}', "not a stage-2 report"),
        (lambda text: "[" * 1_000_000, "nested"),
        (lambda text: '{"bench_report":' * 100 + "1" + "}" * 100, "nested"),
        (lambda text: text.replace('"bench_version": 1', '"bench_version": 2'), "bench_version 2"),
        (lambda text: "", "empty"),
    ],
)
def test_an_unreadable_file_is_bad_input(tmp_path, capsys, damage, message):
    status, out, err = run(tmp_path, capsys, damage(json.dumps(own(outcome()))))
    assert (status, out) == (2, "")
    assert message in err


def test_a_huge_or_absent_file_does_not_stop_the_others(tmp_path, capsys):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(100_000_001)
    others = [str(tmp_path / name) for name in ("huge.json", "absent.json")]
    status, out, err = run(tmp_path, capsys, json.dumps(own(outcome())), *others)
    assert (status, "no findings" in out, "100 MB" in err, "No such file" in err) == (2, True, True, True)


@pytest.mark.parametrize("pairs", [8, 32, 64])
def test_audit_and_compare_import_nothing_slow(tmp_path, pairs):
    (tmp_path / "report.json").write_text(json.dumps(own(outcome(pairs))))
    (tmp_path / "pairs.csv").write_text("baseline_loss,idea_loss\n" + "2,1\n3,1\n" * (pairs // 2))
    script = (
        "import sys; from stagebench import audit, compare;"
        "assert audit.main(['report.json']) == compare.main(['pairs.csv']) == 0;"
        "assert not {'torch', 'scipy.stats', 'numba', 'pydantic', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
