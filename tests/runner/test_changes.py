"""An unchanged study resumes, and a changed one is refused with what changed."""

import functools
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from stagebench import Arm, InputError, Splits, Track, studies
from stagebench.run import main
from tests.runner.tiny import FILE, bench_of, mse, read_report, tiny_study, write_study

LOSS = "    return F.mse_loss(model(x), y)"
HERE = """
import importlib.util, os, time
from pathlib import Path
import numpy as np
HERE = Path(__file__).parent
"""


@pytest.fixture
def resume(tmp_path, capsys, monkeypatch):
    """Returns the refusal, or the number of reused runs."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it would hide an edit within the same second
    monkeypatch.chdir(tmp_path)

    def run(file, *flags):
        status = main([str(file), "--out", str(tmp_path / "out"), "--seeds", "1", "--resume", *flags])
        err = capsys.readouterr().err
        return err if status else read_report(tmp_path / "out")["bench_report"]["runtime"]["runs_reused"]

    return run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def scaled_by(path, statement, extra=""):
    """A study whose loss and metric are multiplied by the SCALE that the statement sets."""
    return write_study(path, (LOSS, f"    {statement}\n{LOSS} * float(SCALE)"), extra=HERE + extra)


def test_a_change_is_named_and_the_saved_runs_wait_for_its_undoing(tmp_path, resume):
    def edited(*edits):
        return write_study(tmp_path / "idea.py", *edits)

    assert resume(edited()) == 0
    assert "because the code changed" in resume(edited(("nn.Tanh", "nn.GELU")))
    assert "because the code and the data changed" in resume(edited((".abs()", ".sin()")))
    assert "because the settings (epochs: 2 -> 3) changed" in resume(edited(), "--set", "epochs=3")
    assert "because the settings (width: 8 -> 4) changed" in resume(edited(), "--set", "width=4")
    assert "because the settings (lr: [0.01, 0.03] -> [0.01]) changed" in resume(edited(), "--set", "lr=0.01")
    assert "(engine: compiled -> eager) changed. Add --compiled to" in resume(edited(), "--engine", "eager")
    assert "because the code changed" in resume(write_study(tmp_path / "copy.py", ("nn.Tanh", "nn.GELU")))
    assert resume(edited(), "--seeds", "2") == 4
    assert resume(write_study(tmp_path / "copy.py"), "--seeds", "2") == 8


@pytest.mark.parametrize("keyword", ["margin", "epochs", "lr"])
def test_a_keyword_counts_although_a_setting_has_its_name(tmp_path, resume, keyword):
    file = write_study(tmp_path / "idea.py", ("width=8", f"{keyword}=8"), ("width)),", f"{keyword})),"))
    assert resume(file, "--set", f"{keyword}=4") == 0
    assert "a value that the code refers to changed" in resume(file, "--set", f"{keyword}=5")
    assert "a value that the code refers to changed" in resume(file)
    assert resume(file, "--set", f"{keyword}=4") == 4


BY_LOCATION = (
    "spec = importlib.util.spec_from_file_location('any', HERE / 'lib/scale.py'); "
    "module = importlib.util.module_from_spec(spec); spec.loader.exec_module(module); SCALE = module.SCALE"
)
LATE_PACKAGE = {"lib/__init__.py": "def get():\n    from .scale import SCALE\n    return SCALE"}


@pytest.mark.parametrize(
    ("statement", "file", "others"),
    [
        ("from scale import SCALE", "scale.py", {}),
        ("import lib; SCALE = lib.get()", "lib/scale.py", LATE_PACKAGE),
        ("SCALE = importlib.import_module('sca' + 'le').SCALE", "scale.py", {}),
        ("from lib import scale; SCALE = scale.SCALE", "lib/scale.py", {}),
        (BY_LOCATION, "lib/scale.py", {}),
        ("SCALE = 1 if model.training else __import__('scale').SCALE", "scale.py", {}),
        ("SCALE = (HERE / 'scale.txt').read_text()[-1]", "scale.txt", {}),
        ("SCALE = np.loadtxt(HERE / 'scale.txt', usecols=2)", "scale.txt", {}),
    ],
    ids=["function", "relative", "importlib", "no __init__", "location", "scoring", "text", "numpy"],
)
def test_a_file_that_is_used_late_counts_wherever_the_project_lies(
    tmp_path, resume, monkeypatch, statement, file, others
):
    project, moved = tmp_path / "project", tmp_path / "moved"
    scaled_by(project / "idea.py", statement)
    write(project, {file: "SCALE = 1", "unused.py": "", **others})
    assert resume("project/idea.py") == 0

    write(project, {"unused.py": "# edited"})
    monkeypatch.chdir(tmp_path / "out")
    assert resume("../project/idea.py") == 4

    shutil.copytree(project, moved)
    write(project, {file: "SCALE = 2"})
    assert f"the {'code' if file.endswith('.py') else 'data'} changed ({file})" in resume(project / "idea.py")
    assert resume(moved / "idea.py") == 4
    write(project, {file: "SCALE = 1"})
    write(moved, {file: "SCALE = 2"})
    assert f"changed ({file})" in resume(moved / "idea.py")
    (project / file).unlink()
    assert f"changed ({file})" in resume(project / "idea.py")


def test_a_file_that_only_a_later_seed_uses_counts_from_then_on(tmp_path, resume):
    model = "lambda seed: mlp(nn.Tanh, int(open(f'{seed}.txt').read()))"
    file = write_study(tmp_path / "idea.py", ("lambda: mlp(nn.Tanh, width)", model))
    write(tmp_path, {"0.txt": "8", "1.txt": "8"})
    assert resume(file) == 0
    write(tmp_path, {"1.txt": "4"})
    assert resume(file, "--seeds", "2") == 4
    write(tmp_path, {"1.txt": "8"})
    assert "the data changed (1.txt)" in resume(file)


def test_another_copy_of_a_module_on_the_import_path_counts(tmp_path, resume, monkeypatch):
    file = scaled_by(tmp_path / "idea.py", "from scale import SCALE")
    write(tmp_path, {"first/scale.py": "SCALE = 1", "second/scale.py": "SCALE = 2"})
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert resume(file) == 0
    monkeypatch.syspath_prepend(tmp_path / "second")
    assert "the code changed (scale.py)" in resume(file)


def test_what_a_study_writes_and_the_time_of_day_do_not_count(tmp_path, resume):
    statement = (
        "log = HERE / 'log.txt'; log.write_text(log.read_text() + str(STARTED)); "
        "torch.save(time.time(), HERE / 'last.pt'); SCALE = torch.load(HERE / 'last.pt') > 0"
    )
    file = scaled_by(tmp_path / "idea.py", statement, "STARTED = time.time_ns()")
    write(tmp_path, {"log.txt": ""})
    assert [resume(file), resume(file, "--seeds", "2"), resume(file, "--seeds", "2")] == [0, 4, 8]


@pytest.mark.parametrize("value", ["os.environ['SCALE']", "np.random.default_rng().random(())"])
def test_a_value_that_does_not_follow_from_the_files_text_counts(tmp_path, resume, monkeypatch, value):
    file = scaled_by(tmp_path / "idea.py", "pass", f"SCALE = {value}")
    monkeypatch.setenv("SCALE", "1")
    assert resume(file) == 0
    monkeypatch.setenv("SCALE", "2")
    assert "a value that the code refers to changed" in resume(file)


@pytest.mark.parametrize(
    "loading",
    [
        "FACTOR = Path('k.txt').read_text() if Path('k.txt').exists() else 1",
        "FACTOR = 1 + sum(int(file.read_text()) for file in Path().glob('k*.txt'))",
        "Path('k.txt').exists() or Path('k.txt').write_text('1')\nFACTOR = Path('k.txt').read_text()",
        "FACTOR = os.popen('cat k.txt 2>/dev/null').read() or 1",
    ],
    ids=["optional", "one more", "written by the study", "from a command"],
)
def test_a_value_from_a_file_that_was_no_input_counts(tmp_path, resume, loading):
    file = scaled_by(tmp_path / "idea.py", "SCALE = FACTOR", loading + "\n")
    assert (resume(file), resume(file)) == (0, 4)
    write(tmp_path, {"k.txt": "5"})
    assert "cannot be reused" in resume(file)


def test_a_built_in_studys_own_source_counts(tmp_path, monkeypatch, capsys):
    name = "joint_missingness"
    argv = [
        name,
        "--compiled",
        "--seeds",
        "1",
        "--set",
        "epochs=1",
        "lr=0.01",
        "--resume",
        "--out",
        str(tmp_path),
    ]
    assert main(argv) == 0
    install = shutil.copytree(studies.__path__[0], tmp_path / "another install")
    monkeypatch.setattr(studies, "__file__", str(install / "__init__.py"))
    assert main(argv) == 0
    runtime = read_report(tmp_path, name)["bench_report"]["runtime"]
    assert runtime["runs_reused"] == runtime["runs"]
    with (install / f"{name}.py").open("a") as file:
        file.write("ENTROPY_BINS = 4\n")
    assert main(argv) == 2
    assert "because the code changed" in capsys.readouterr().err


def test_a_script_may_be_edited_to_resume_but_not_its_late_helper(tmp_path):
    def run(arguments, cwd):
        text = FILE.replace(LOSS, f"    from scale import SCALE\n    HERE.exists()\n{LOSS} * SCALE")
        call = f"study().run(engine='eager', out=HERE / 'out', {arguments})"
        write(tmp_path, {"script.py": f"{text}{HERE}import scale\n{call}"})
        script = "script.py" if cwd == tmp_path else "../script.py"
        return subprocess.run([sys.executable, "-B", script], cwd=cwd, capture_output=True, text=True).stderr

    write(tmp_path, {"scale.py": "SCALE = 1"})
    run("seeds=1", tmp_path)
    assert "resuming with 4 saved runs" in run("seeds=2, resume=True", tmp_path / "out")
    write(tmp_path, {"scale.py": "SCALE = 2"})
    assert "the code changed (scale.py)" in run("seeds=2, resume=True", tmp_path)


def test_a_study_without_a_file_is_checked_too(tmp_path):
    def study(weight=1.0, level=1.0):
        split = (torch.ones(4, 3), torch.full((4, 1), level))
        idea = Arm("scaled", loss=lambda model, x, y: weight * mse(model, x, y))
        return tiny_study(track=Track("flat", Splits(split, split, split), mse), idea=idea, protocol="stage2")

    bench_of(study(), out=tmp_path)
    assert bench_of(study(), out=tmp_path, resume=True)["runtime"]["runs_reused"] == 4
    with pytest.raises(InputError, match="a value that the code refers to changed"):
        bench_of(study(weight=2.0), out=tmp_path, resume=True)
    with pytest.raises(InputError, match="because the data changed"):
        bench_of(study(level=2.0), out=tmp_path, resume=True)


CELL = """
import collections, dataclasses, enum, logging, re, time, types
from random import choice
SLOPE, MASK, NAMES = 0.1, torch.ones(3), {"a", "b"}
SETTINGS = types.SimpleNamespace(depth=5, queue=collections.deque([6]), words=re.compile("seven"))
DROP, RANDOM, TABLE = nn.Dropout(0.25), np.random.default_rng(11), np.eye(12)[::2]
SPARSE, CALLS, LOG = torch.eye(13).to_sparse(), [], logging.getLogger("cell")
Kind = enum.Enum("Kind", "FIRST SECOND THIRD", module=__name__)
KINDS = {Kind.FIRST, Kind.SECOND}
@dataclasses.dataclass(slots=True)
class Options:
    steps: int
OPTIONS = Options(14)
DROP._hash = hash(time.time_ns())
@functools.cache
def size():
    return 3
@torch.no_grad()
def offset(by=15):
    CALLS.append(by)
    return SETTINGS, DROP, RANDOM, TABLE, SPARSE, KINDS, OPTIONS, LOG, choice([0])
class Net(nn.Module):
    gain = 2
    def __init__(self, bias=True):
        super().__init__()
        self.layer = nn.Linear(size(), len(NAMES), bias)
        offset()
    def forward(self, x):
        return (self.gain * self.layer(x * MASK).relu() + SLOPE)[:, :1]
model = functools.partial(Net, bias=False)
"""
EDITS = [
    ("0.1", "0.2"),
    ("ones", "zeros"),
    ('"b"', '"b", "c"'),
    ("return 3", "return 4"),
    ("gain = 2", "gain = 3"),
    ("relu", "tanh"),
    ("bias=False", "bias=None"),
    ("depth=5", "depth=6"),
    ("[6]", "[7]"),
    ("seven", "eight"),
    ("0.25", "0.5"),
    ("Dropout", "AlphaDropout"),
    ("rng(11)", "rng(12)"),
    ("[::2]", "[1::2]"),
    ("eye(13)", "eye(13).flip(0)"),
    ("Kind.SECOND", "Kind.THIRD"),
    ("Options(14)", "Options(15)"),
    ("by=15", "by=16"),
]


def test_a_notebook_is_known_by_whatever_its_model_refers_to(tmp_path):
    def notebook(cell):
        names = {"torch": torch, "nn": nn, "np": np, "functools": functools, "__name__": "notebook"}
        exec(cell, names)
        return tiny_study(idea=Arm("cell", names["model"]), protocol="stage2")

    def reused(study):
        return bench_of(study, out=tmp_path, resume=True)["runtime"]["runs_reused"]

    first = notebook(CELL)
    assert reused(first) == 0
    assert reused(first) == 4  # in the same kernel, where CALLS has grown
    assert reused(notebook("\n\n" + CELL)) == 4
    for old, new in EDITS:
        assert old in CELL
        with pytest.raises(InputError, match="cannot be reused"):
            reused(notebook(CELL.replace(old, new)))


HOSTILE = """
import torch

def refuse(*arguments, **keywords):
    raise SystemError("a package's object was asked about itself")

class Meta(type):
    __eq__ = __repr__ = __instancecheck__ = refuse
    __hash__ = type.__hash__

class Inspector(dict, metaclass=Meta):
    __getattribute__ = __reduce_ex__ = __repr__ = __eq__ = __iter__ = __len__ = refuse
    __hash__ = object.__hash__

class Linear(torch.nn.Linear):
    __reduce_ex__ = __getstate__ = refuse

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.__dict__.update(inspectors={Inspector(), Inspector()}, lazy=torch.nn.UninitializedParameter())

def __getattr__(name):
    if not name.startswith("__"):
        refuse()
    raise AttributeError(name)

__version__ = "1.0"
"""


def test_an_installed_packages_objects_are_not_asked_and_its_upgrade_is_reported(tmp_path, monkeypatch):
    package = types.ModuleType("hostile")
    package.__file__ = str(tmp_path / "site-packages/hostile.py")
    exec(compile(HOSTILE, package.__file__, "exec"), vars(package))
    monkeypatch.setitem(sys.modules, "hostile", package)
    teacher = package.Linear(3, 1)

    def metric(model, x, y):
        assert isinstance(teacher, package.Linear)
        return mse(model, x, teacher(x))

    def bench():
        study = tiny_study(metric=metric, higher_is_better=False, protocol="stage2")
        return bench_of(study, out=tmp_path, resume=True)

    assert bench()["runtime"]["versions"]["hostile"] == "1.0"
    package.__version__ = "2.0"
    assert bench()["runtime"]["reused_from"] == [
        {"runs": 4, "versions": {"hostile": "1.0"}, "trusted": False}
    ]
    nn.init.zeros_(teacher.weight)
    with pytest.raises(InputError, match="a value that the code refers to changed"):
        bench()


def test_other_groups_of_test_rows_are_other_data(tmp_path):
    def study(size):
        rows = (torch.ones(8, 3), torch.ones(8, 1))
        return tiny_study(
            track=Track("t", Splits(rows, rows, rows, test_groups=torch.arange(8) // size), mse)
        )

    bench_of(study(1), out=tmp_path)
    with pytest.raises(InputError, match="the data changed"):
        bench_of(study(2), out=tmp_path, resume=True)
