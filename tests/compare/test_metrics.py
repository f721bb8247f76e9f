"""`compare` knows which way a metric goes or asks, and tests a metric only against itself."""

import json

import pytest

from stagebench.compare.metrics import rises
from tests.compare.runs import EXPECTED, PAIRS, RUNS, VALUES, csv

HIGHER = (
    "accuracy|F1|cindex|C-index|concordance_index|mIoU|return|testAcc|eval/episode_reward|rollout/ep_rew_mean"
    "|metrics/mAP50-95(B)|Accuracy (%)|Accuracy/val|top-1|val_acc_top5|acc@1|pass@10|Hits@10|nDCG@10|ROUGE-L"
    "|rougeLsum|R²|R^2|r2_score|F1-score|f1_macro|roc_auc_ovr|AUPRC|average_precision|test_neg_log_loss"
    "|neg_mean_squared_error|log_likelihood|hellaswag/acc_norm|mean_per_class_accuracy|success_rate|PSNR (dB)"
    "|matthews_corrcoef|exact_match|cifar10_acc|novelty ↑"
)
LOWER = (
    "loss|valLoss|Loss/train|top5_error|error rate|RMSE|MSELoss|mean_absolute_error|ppl|WER|brier_score|FID"
    "|dice_loss|accuracy_loss|negative_log_likelihood|cross-entropy|bits_per_byte|fpr_at_95_tpr|latency_ms|x↓"
)
OPEN = (
    "value|score|result|test|objective|elbo|entropy|acc_drop|accuracy_gap|error_reduction|reduction in error"
    "|time_to_accuracy|steps_to_90_acc|1-accuracy|1 - AUC|1/loss|-loss|neg_loss|neg_reward|std_test_accuracy"
    "|acc_std|loss_scale|epoch_of_best_acc|attack_success_rate|mixed_precision|standard_error"
)


def test_a_name_gives_the_direction_only_where_it_is_sure():
    wanted = {
        n: way for way, names in {True: HIGHER, False: LOWER, None: OPEN}.items() for n in names.split("|")
    }
    assert {name: rises(name) for name in wanted} == wanted


def tables(metric):
    return {
        "long": csv(f"seed,arm,{metric}", RUNS),
        "wide": csv(f"seed,baseline_{metric},idea_{metric}", PAIRS),
        "wide, by the arms' own names": csv(f"seed,adam {metric},lion {metric}", PAIRS),
        "tidy": csv("seed,arm,value,metric", [(*run, metric) for run in RUNS]),
        "wide with a label": csv("seed,baseline,idea,metric", [(*pair, metric) for pair in PAIRS]),
        "files": {f"{a}_{metric}.csv": csv("seed,value", enumerate(own)) for a, own in VALUES.items()},
    }


@pytest.mark.parametrize("layout", tables(""))
def test_the_verdict_follows_the_metrics_name(command, layout):
    for metric in ("accuracy", "F1", "cindex"):
        assert ": idea worse (significant)" in command(tables(metric)[layout])[1]
    assert json.loads(command(tables("val_loss")[layout], "--json")[1]) == EXPECTED
    status, out, err = command(tables("foo")[layout])
    assert (status, out) == (2, "") and "add --higher-is-better or --lower-is-better" in err


def test_a_table_that_names_no_metric_needs_a_flag(command):
    table = csv("seed,baseline,idea", PAIRS)
    assert command(table)[0] == command(table, "--lower-is-better --higher-is-better")[0] == 2
    assert "idea better" in command(table, "--lower-is-better")[1]
    assert "idea worse" in command(table, "--higher-is-better")[1]


def test_a_flag_overrules_the_name(command):
    _, out, err = command(csv("seed,arm,forget_acc", RUNS), "--lower-is-better")
    assert "idea better" in out and "though 'forget_acc' suggests otherwise" in err


def test_arms_that_are_named_after_losses_give_no_direction(command):
    runs = [(s, {"adam": "old_loss", "lion": "new_loss"}[a], v) for s, a, v in RUNS]
    assert "which way is better" in command(csv("seed,method,value", runs))[2]
    runs = [(s, {"adam": "mse", "lion": "mae"}[a], v) for s, a, v in RUNS]
    assert "mae against mse: idea worse" in command(csv("seed,criterion,psnr", runs))[1]


@pytest.mark.parametrize("flags", ["", "--higher-is-better", "--lower-is-better"])
def test_each_task_may_have_its_own_metric(command, flags):
    rows = [
        (t, m, s, a, v if m == "rmse" else 1 - v)
        for t, m in (("a", "rmse"), ("b", "auc"))
        for s, a, v in RUNS
    ]
    table = csv("dataset,metric,seed,arm,value", rows)
    for more in ("", "--task-column metric"):
        assert command(table, f"{flags} {more}")[1].count("idea better") == 2


def relabelled(first, second):
    return [(s, first if a == "adam" else second, v) for s, a, v in RUNS]


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        *(
            (csv(f"seed,{names}", PAIRS), "")
            for names in (
                "train_loss,val_loss",
                "Loss/train,Loss/test",
                "train,test",
                "precision,recall",
                "top1,top5",
                "loss,seconds",
                "recon_loss,kl_loss",
                "loss,smoothed_loss",
                "best_acc,final_acc",
                "baseline_loss,idea_acc",
                "baseline_val_acc,idea_test_acc",
                "baseline,baseline_std",
            )
        ),
        (csv("seed,train_loss,val_loss", PAIRS), "--baseline train_loss"),
        (csv("seed,train_loss,val_loss", PAIRS), "--idea val_loss"),
        (csv("seed,variable,value", relabelled("train_loss", "val_loss")), ""),
        (csv("seed,metric,value", relabelled("mse", "mae")), ""),
        (csv("seed,split,loss", relabelled("train", "validation")), ""),
        (csv("seed,split,loss", relabelled("train", "test")), "--baseline train"),
        (csv("seed,arm,loss,split", [(*r, "val" if r[1] == "adam" else "test") for r in RUNS]), ""),
        (csv("seed,arm,value,metric", [(*r, "auc" if r[1] == "adam" else "acc") for r in RUNS]), ""),
        ({f"{n}/seed{s}.csv": csv("Step,Value", [(9, v)]) for s, n, v in relabelled("train", "val")}, ""),
        ({"a.csv": csv("seed,acc", [(0, 0.5)]), "b.csv": csv("seed,loss", [(1, 0.5)])}, ""),
    ],
    ids=lambda value: value.partition("\n")[0] if isinstance(value, str) else "files",
)
def test_one_metric_is_not_tested_against_another(command, files, flags):
    status, out, err = command(files, f"{flags} --lower-is-better")
    assert (status, out) == (2, "") and "one metric is not tested against another" in err


def test_splits_are_no_tasks(command):
    table = csv("dataset,seed,arm,loss", [(split, *run) for split in ("train", "test") for run in RUNS])
    assert "are splits, not tasks" in command(table)[2]


def test_arms_that_are_named_like_metrics_can_be_named(command):
    table, flags = csv("seed,mse,mae", PAIRS), "--baseline mse --idea mae --json"
    assert "which way is better" in command(table, flags)[2]
    assert json.loads(command(table, f"{flags} --lower-is-better")[1]) == EXPECTED


@pytest.mark.parametrize(
    "table",
    [
        csv("seed,baseline,idea,lion", [(*pair, pair[2] + 0.2) for pair in PAIRS]),
        csv("seed,arm,err", [*relabelled("baseline", "idea"), *((s, "lion", a) for s, a, _ in PAIRS)]),
    ],
    ids=["wide", "long"],
)
def test_every_arm_is_compared(command, table):
    assert list(json.loads(command(table, "--json --lower-is-better")[1])) == ["idea", "lion"]


def test_other_measurements_beside_the_arms_are_left_out(command):
    arms = ["idea", "focal_loss", "test_time_aug", "mixed_precision", "diff_transformer", "test"]
    others = [
        "seconds",
        "idea_std",
        "baseline_time",
        "idea_minus_baseline",
        "delta",
        "p_value",
        "Peak memory (GB)",
    ]
    rows = [(s, a, *[b] * len(arms + others), 64 + s % 2, 0.1) for s, a, b in PAIRS]
    _, out, err = command(
        csv(",".join(["seed,baseline", *arms, *others, "width,dropout"]), rows), "--json --lower-is-better"
    )
    assert list(json.loads(out)) == arms
    assert all(repr(name) in err for name in [*others, "width", "dropout"])


def test_a_baselines_metric_picks_the_ideas_column(command):
    table = csv("seed,baseline_acc,baseline_loss,idea_acc,idea_loss", [(s, b, a, a, b) for s, a, b in PAIRS])
    assert json.loads(command(table, "--baseline baseline_loss --json")[1]) == EXPECTED


def test_a_validation_column_of_unknown_direction_must_move_with_the_metric(command):
    def table(sign):
        return csv(
            "seed,arm,lr,objective,err",
            [(s, a, lr, sign * v * lr, v * lr) for s, a, v in RUNS for lr in (1, 2)],
        )

    flags = "--tune lr --select-on objective --value err --json"
    assert json.loads(command(table(1), flags)[1]) == EXPECTED
    assert "its direction is unclear" in command(table(-1), flags)[2]
    assert (
        json.loads(
            command(table(-1).replace("objective", "objective↑"), flags.replace("objective", "objective↑"))[1]
        )
        == EXPECTED
    )
