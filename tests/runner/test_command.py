"""`python -m stagebench.run` and the console script."""

import shlex
import subprocess
import sys

import pytest
import torch

from stagebench import __main__ as console
from stagebench import __version__
from stagebench.run import main
from stagebench_kernels import _native
from tests.runner.tiny import read_report, without_runtime, write_study


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_users_file_gets_its_reports_and_a_closing_table(tmp_path, capsys):
    assert main([write_study(tmp_path / "idea.py"), "--seeds", "2"]) == 0
    out, err = capsys.readouterr()
    bench = read_report(tmp_path / "results")["bench_report"]
    assert {"report.html", "bench_report.json"} < {
        path.name for path in (tmp_path / "results/tiny").iterdir()
    }
    assert bench["runtime"]["engine"] == {"baseline": "native", "idea": "native"}
    assert "training 8 runs" in err
    assert bench["comparison"]["verdict"] in out and "warning underpowered" in out and "training" not in out


def test_settings_reach_the_study_and_how_to_run_repeats_it(tmp_path):
    file = write_study(tmp_path / "my idea.py")
    assert main(["--seeds", "2", "--set", "width=4", "rows=20", "--set", "lr=0.1,0.2", "epochs=1", file]) == 0
    report = read_report(tmp_path / "results")
    protocol = report["bench_report"]["protocol"]
    assert (protocol["epochs"], protocol["settings"]) == (1, {"rows": 20, "width": 4})
    assert protocol["grids"]["idea"] == {"lr": [0.1, 0.2]}
    assert report["bench_report"]["runtime"]["parameters"]["idea"] == 21
    assert main([*shlex.split(report["how_to_run"])[3:], "--out", "again"]) == 0
    assert without_runtime(read_report(tmp_path / "again")) == without_runtime(report)


def test_compiled_runs_both_arms_on_native_whatever_the_threads(tmp_path):
    file = write_study(tmp_path / "idea.py")
    for threads in "12":
        assert main([file, "--compiled", "--protocol", "strict", "--threads", threads, "--out", threads]) == 0
    one, two = (read_report(tmp_path / threads) for threads in "12")
    assert one["bench_report"]["runtime"]["engine"] == {"baseline": "native", "idea": "native"}
    assert without_runtime(one) == without_runtime(two)


def test_a_slower_engine_is_announced_once_with_the_users_line(tmp_path, capsys):
    branching = "loss=lambda model, x, y: mse(model, x, y) * x.abs().mean().tolist()),"
    file = write_study(tmp_path / "idea.py", ("nn.Tanh, width)),", f"nn.Tanh, width), {branching}"))
    assert main([file, "--compiled", "--seeds", "2"]) == 0
    assert sum("idea.py:27" in line for line in capsys.readouterr().err.splitlines()) == 1
    runtime = read_report(tmp_path / "results")["bench_report"]["runtime"]
    assert runtime["engine"] == {"baseline": "native", "idea": "eager"}
    assert list(runtime["engine_notes"]) == ["idea"]


def test_a_dry_run_counts_the_runs_and_writes_nothing(tmp_path, capsys):
    assert main([write_study(tmp_path / "idea.py"), "--dry-run"]) == 0
    rows = {words[0]: words[1:] for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    assert rows["relu"][:2] == rows["tanh"][:2] == ["native", "12"]
    assert rows["total"][0] == "24"
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gain_dense", "choose from gain_sparse, response_bottleneck"),
        ("missing.py", "no file missing.py"),
        ("idea.py --engine turbo", "choose from eager, vmap, native"),
        ("idea.py --engine eager --compiled", "not both"),
        ("idea.py --protocol loose", "choose from stage2, strict"),
        ("idea.py --device tpu", "choose from cpu, cuda"),
        ("--device cuda --engine native", "runs on the CPU"),
        ("--set epochs=x", "error: --set epochs takes"),
        ("idea.py --seeds 0", "or auto"),
        ("idea.py --seeds many", "or auto"),
        ("idea.py --threads 0", "threads"),
        (
            "idea.py --set epoch=1",
            "choose from batch_size, clip, copy_init, epochs, eval_every, lr, margin, rows",
        ),
        ("idea.py --set epochs", "KEY=VALUE"),
        ("idea.py --set epochs=1.5", "whole number"),
        ("idea.py --set epochs=1 steps=1", "epochs or steps, not both"),
        ("idea.py --set select=first", "choose from best, last"),
        ("idea.py --set margin=5", "0.05 for 5%"),
        ("idea.py --set epochs=0", "from 1 up"),
        ("idea.py --set lr=fast", "lr must be a finite number"),
        ("idea.py --set lr=0.1,-1", "lr must be a finite number"),
        ("idea.py --set rows=0", "split is empty"),
        ("idea.py --out idea.py", "cannot write to"),
        ("idea.py --fast", "unrecognized arguments"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(tmp_path, capsys, arguments, message):
    write_study(tmp_path / "idea.py")
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert message in err and err.count("error:") == 1 and "Traceback" not in err
    assert not out


def test_cuda_without_a_gpu_is_refused_once_and_before_anything_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["--device", "cuda"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: the device cuda needs an NVIDIA GPU")
    assert not any(tmp_path.iterdir())


def test_controls_and_auto_seeds_reach_the_report_and_the_closing_table(tmp_path, capsys):
    controls = 'controls=[Arm("frozen", grid={"lr": [0]}), Arm("plain")], margin=1, epochs=1,'
    file = write_study(tmp_path / "idea.py", ("epochs=2,", controls))
    assert main([file, "--compiled", "--controls", "--seeds", "auto"]) == 0
    out, bench = capsys.readouterr().out, read_report(tmp_path / "results")["bench_report"]
    frozen, plain = bench["controls"]
    assert plain["per_seed"] == bench["baseline"]["full"]["per_seed"] != frozen["per_seed"]
    assert plain["comparison"]["per_seed_diffs"] == bench["comparison"]["per_seed_diffs"]
    assert "control: frozen" in out and "(Holm)" in out and "significant here means p < 0.01" in out


IDEA = 'Arm("tanh", lambda: mlp(nn.Tanh, width)),'
SIGNATURE = 'protocol="stage2", signature=Signature("", {}, {}),'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torhc\n", "torhc"),
        ("def mse(model, x, y):", "def mse(model, x, y)", "SyntaxError"),
        ("import torch\n", "raise SystemExit(3)\n", "SystemExit"),
        ("y = x[:, :1].abs()", "y = x[:, 7]", "IndexError"),
        ("    return Splits((x[:rows],", "    return Splits((x[:rows].log(),", "nan at index"),
        (IDEA, 'Arm("tanh", lambda: mlp(nn.Tanhh, width)),', "Tanhh"),
        (IDEA, 'Arm("tanh", loss=lambda model, x, y: model(x.T).sum()),', "shapes"),
        (IDEA, 'Arm("tanh", loss=lambda model, x, y: model(x) - y),', "scalar"),
        (IDEA, 'Arm("tanh", loss=lambda m, x, y: F.cross_entropy(m(x), (y[:, 0] + 5).long())),', "out of"),
        (IDEA, 'Arm("tanh", lambda k: mlp(nn.Tanh, 8 // k), grid={"k": [1, 2, 0]}),', "ZeroDivisionError"),
        (IDEA, 'Arm("tanh", loss=nn.L1Loss()),', "lambda model, x, y"),
        (IDEA, 'Arm("tanh", loss=F.l1_loss),', "lambda model, x, y"),
        (IDEA, 'Arm("tanh", procedure=lambda run: (run.train(), 1 / 0)),', "ZeroDivisionError"),
        ("epochs=2,", "epochs=2, higher_is_better=True, metric=lambda model, x, y: model(x),", "[16, 1]"),
        ('protocol="stage2",', SIGNATURE.format("lambda run, data: run.modle", "print"), "modle"),
        ('protocol="stage2",', SIGNATURE.format("lambda run, data: {}", "lambda a, b: a[0]['gap']"), "gap"),
        ("epochs=2,", "epochs=2, math_check=lambda: {}['bound'],", "bound"),
    ],
)
def test_a_mistake_is_shown_with_its_line_before_any_training(tmp_path, capsys, old, new, message):
    file = tmp_path / "idea.py"
    assert main([write_study(file, (old, new))]) == 2
    line = 1 + next(
        i for i, text in enumerate(file.read_text().splitlines()) if text.lstrip().startswith(new.strip())
    )
    err = capsys.readouterr().err
    assert message in err and f"idea.py:{line}" in err
    assert "Traceback" not in err and "tiny: training" not in err


@pytest.mark.parametrize(
    ("edits", "extra", "message"),
    [
        ([("def study(", "def experiment(")], "", "must define `study`"),
        ([], "study().run()", "__main__"),
        (
            [("x = torch.randn(", "import os; torch.manual_seed(hash(os.urandom(8))); x = torch.randn(")],
            "",
            "paired",
        ),
    ],
)
def test_a_file_that_cannot_work_is_told_why(tmp_path, capsys, edits, extra, message):
    assert main([write_study(tmp_path / "idea.py", *edits, extra=extra)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "status"), [(["--compiled"], 0), (["--engine", "native"], 2)])
def test_a_stock_model_on_a_ready_made_loss_is_refused_at_its_own_line(tmp_path, capsys, flags, status):
    layers = "nn.Linear(3, 4), nn.Unflatten(1, (1, 2, 2)), nn.FractionalMaxPool2d(1, 1), nn.Flatten()"
    edits = ("mlp(nn.Tanh, width)", f"nn.Sequential({layers})"), ("mse),", "supervised.mse),")
    file = write_study(tmp_path / "idea.py", *edits, extra="from stagebench.tracks import supervised")
    assert main([file, *flags, "--seeds", "1", "--controls"]) == status
    err = capsys.readouterr().err
    assert "fractional_max_pool2d" in err and "(idea.py:27)" in err and "supervised.py" not in err
    assert "Traceback" not in err and "no controls" in err


def test_a_failing_study_does_not_stop_the_others(tmp_path, capsys):
    unloadable = write_study(tmp_path / "a.py", ("import torch\n", "import torhc\n"))
    failing = write_study(tmp_path / "b.py", ('"tiny"', '"failing"'), ("nn.Tanh", "nn.Tanhh"))
    assert main([unloadable, failing, write_study(tmp_path / "c.py"), "--seeds", "2"]) == 2
    out, err = capsys.readouterr()
    assert err.count("error:") == 2 and "not done:" in err
    assert read_report(tmp_path / "results")["practical_verdict"] in out


def test_each_file_imports_its_own_neighbours(tmp_path):
    files = []
    for name, width in (("narrow", 2), ("broad", 4)):
        edits = ('"tiny"', repr(name)), ("def study(width=8):", "def study():\n    from sizes import width\n")
        files.append(write_study(tmp_path / name / "idea.py", *edits))
        (tmp_path / name / "sizes.py").write_text(f"width = {width}")
    assert main([*files, "--seeds", "1"]) == 0
    reports = [read_report(tmp_path / "results", name)["bench_report"] for name in ("narrow", "broad")]
    assert [report["runtime"]["parameters"]["idea"] for report in reports] == [11, 21]
    assert "sizes" not in sys.modules


def test_the_console_script_names_its_version_and_its_commands(capsys):
    assert console.main(["--version"]) == 0
    out = capsys.readouterr().out
    assert f"stagebench {__version__}" in out and f"set: {_native.active_isa()}" in out and "native" in out
    assert console.main(["train"]) == 2
    assert "choose from run, campaign, compare, audit, export, profile" in capsys.readouterr().err


def test_help_and_version_import_neither_torch_nor_scipy_stats():
    script = (
        "import sys; from stagebench.__main__ import COMMANDS, main\n"
        "for argv in (['--version'], ['--help'], *([name, '--help'] for name in COMMANDS)):\n"
        "    assert main(argv) == 0, argv\n"
        "    assert not {'torch', 'scipy.stats'} & set(sys.modules), argv"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--dry-run" in done.stdout
