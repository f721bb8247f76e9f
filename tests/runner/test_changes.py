"""An unchanged study resumes, and a changed one is refused with what changed."""

import linecache
import shutil
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

from stagebench import Arm, InputError, Splits, Track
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
    assert f"(the keyword {keyword}: 4 -> 5) changed" in resume(file, "--set", f"{keyword}=5")
    assert f"(the keyword {keyword}: 4 -> 8) changed" in resume(file)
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
    assert file in resume(project / "idea.py")
    assert resume(moved / "idea.py") == 4
    write(project, {file: "SCALE = 1"})
    write(moved, {file: "SCALE = 2"})
    assert file in resume(moved / "idea.py")


def test_a_changed_file_that_matters_to_one_config_has_each_config_checked(tmp_path, resume):
    model = "lambda lr: mlp(nn.Tanh, int(open('widths.txt').read().split()[lr > 0.02]))"
    file = write_study(tmp_path / "idea.py", ("lambda: mlp(nn.Tanh, width)", model))
    write(tmp_path, {"widths.txt": "8 8"})
    assert resume(file) == 0
    for widths in ("4 8", "8 4"):
        write(tmp_path, {"widths.txt": widths})
        assert "because widths.txt changed: trained again, seed 0 of arm 'tanh'" in resume(file)
    write(tmp_path, {"widths.txt": "8  8"})
    assert resume(file) == 4


def test_another_copy_of_a_module_on_the_import_path_counts(tmp_path, resume, monkeypatch):
    file = scaled_by(tmp_path / "idea.py", "from scale import SCALE")
    write(tmp_path, {"first/scale.py": "SCALE = 1", "second/scale.py": "SCALE = 2"})
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert resume(file) == 0
    monkeypatch.syspath_prepend(tmp_path / "second")
    assert "cannot be reused" in resume(file)


def test_what_a_study_writes_and_the_time_of_day_do_not_count(tmp_path, resume):
    statement = (
        "log = HERE / 'log.txt'; log.write_text(log.read_text() + str(STARTED)); "
        "torch.save(time.time(), HERE / 'last.pt'); SCALE = torch.load(HERE / 'last.pt') > 0"
    )
    file = scaled_by(tmp_path / "idea.py", statement, "STARTED = time.time_ns()")
    write(tmp_path, {"log.txt": ""})
    assert [resume(file), resume(file, "--seeds", "2"), resume(file, "--seeds", "2")] == [0, 4, 8]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("os.environ['EXP_SCALE']", "$EXP_SCALE changed"),
        ("[os.getenv('EXP_' + key) for key in ['SCALE']][0]", "$EXP_SCALE changed"),
        ("np.random.default_rng().random(())", "something that the study uses has changed"),
    ],
)
def test_a_value_that_does_not_follow_from_the_files_text_counts(tmp_path, resume, monkeypatch, value, cause):
    file = scaled_by(tmp_path / "idea.py", "pass", f"SCALE = {value}")
    monkeypatch.setenv("EXP_SCALE", "1")
    assert resume(file) == 0
    monkeypatch.setenv("EXP_SCALE", "2")
    assert cause in resume(file)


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


SCRIPTS = """
import concurrent.futures, os, random, subprocess, sys
from pathlib import Path
from stagebench import Arm, Study

def run(seed, shift=0):
    {statement}
    value = float(SCALE) + shift + random.Random(seed).random()
    return dict(validation=value, test=value)

idea = Arm("b", run=lambda seed: run(seed, 1))
study = Study("tiny", None, Arm("a", run=run), idea, higher_is_better=False)
"""
READS = {
    "os.system": "os.system(f'sh train.sh > {os.getpid()}.out'); SCALE = open(f'{os.getpid()}.out').read()",
    "a flag": "SCALE = subprocess.check_output(['sh', '-c', 'cat ${0#*=}', '--config=conf.yaml'])",
    "an optional file": "SCALE = Path('local.toml').read_text() if Path('local.toml').exists() else 1",
    "another process": "SCALE = subprocess.check_output('cat nested*', shell=True)",
}


@pytest.mark.parametrize(
    ("reads", "file", "text", "cause"),
    [
        ("os.system", "train.sh", "echo 1.01", "train.sh changed"),
        ("a flag", "conf.yaml", "1.01", "conf.yaml changed"),
        ("an optional file", "local.toml", "1.01", "local.toml changed"),
        ("another process", "nested.dat", "1.01", "something that the study uses has changed"),
    ],
)
def test_what_a_script_reads_in_any_way_counts(tmp_path, resume, reads, file, text, cause):
    study = SCRIPTS.format(statement=READS[reads])
    write(tmp_path, {"idea.py": study, "train.sh": "echo 1", "conf.yaml": "1", "nested.dat": "1"})
    assert (resume("idea.py"), resume("idea.py")) == (0, 2)
    write(tmp_path, {file: text})
    assert f"cannot be reused, because {cause}" in resume("idea.py")
    assert resume("idea.py", "--trust-saved") == 2
    assert "2 of the 2 runs were reused on trust" in read_report(tmp_path / "out")["limitations"]


def test_a_crashed_run_is_tried_again(tmp_path, resume):
    statement = "SCALE = Path('disk').read_text() if seed == 1 else 1"
    write(tmp_path, {"idea.py": SCRIPTS.format(statement=statement)})

    def values():
        return read_report(tmp_path / "out")["bench_report"]["baseline"]["full"]["per_seed"]

    assert resume("idea.py", "--seeds", "3") == 0 and values()[1] is None
    write(tmp_path, {"disk": "1"})
    assert resume("idea.py", "--seeds", "3") == 4 and None not in values()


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
    assert "because the module scale changed" in run("seeds=2, resume=True", tmp_path)


def test_a_study_without_a_file_is_checked_too(tmp_path):
    def study(weight=1.0, level=1.0):
        split = (torch.ones(4, 3), torch.full((4, 1), level))
        idea = Arm("scaled", loss=lambda model, x, y: weight * mse(model, x, y))
        return tiny_study(track=Track("flat", Splits(split, split, split), mse), idea=idea, protocol="stage2")

    bench_of(study(), out=tmp_path)
    assert bench_of(study(), out=tmp_path, resume=True)["runtime"]["runs_reused"] == 4
    with pytest.raises(InputError, match="cannot be reused"):
        bench_of(study(weight=2.0), out=tmp_path, resume=True)
    with pytest.raises(InputError, match="because the data changed"):
        bench_of(study(level=2.0), out=tmp_path, resume=True)


CELL = """
import dataclasses
SLOPE, MASK, CALLS = 0.1, torch.ones(3), []
@dataclasses.dataclass
class Sizes:
    hidden: int = 3
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, Sizes().hidden)
        CALLS.append(self)
    def forward(self, x):
        return (self.layer(x * MASK).relu() + SLOPE)[:, :1]
"""
EDITS = [("0.1", "0.1001"), ("ones", "zeros"), ("int = 3", "int = 4"), ("relu", "tanh")]


def test_a_notebook_is_known_by_what_it_trains(tmp_path, monkeypatch):
    def notebook(cell):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        name, names = f"<cell {hash(cell)}>", vars(main)
        names.update(torch=torch, nn=nn)
        linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
        exec(compile(cell, name, "exec"), names)
        return tiny_study(idea=Arm("cell", names["Net"]), protocol="stage2")

    def reused(study):
        return bench_of(study, out=tmp_path, resume=True)["runtime"]["runs_reused"]

    first = notebook(CELL)
    assert reused(first) == 0
    assert reused(first) == 4  # in the same kernel, where CALLS has grown
    assert reused(notebook("\n\n" + CELL + "def plot():\n    pass")) == 4
    for old, new in EDITS:
        with pytest.raises(InputError, match="cannot be reused") as refusal:
            reused(notebook(CELL.replace(old, new)))
        assert ("the function Net.forward changed" in str(refusal.value)) == (old == "relu")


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
    monkeypatch.setitem(globals(), "hostile", package)
    monkeypatch.setitem(globals(), "inspector", package.Inspector())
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
    with pytest.raises(InputError, match="cannot be reused"):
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
