"""The user's code does in a worker what it does at home. Each case is a script, and so is sent to one."""

import textwrap

import numpy as np
import pytest
import torch

from stagebench.run import main
from stagebench.runner.pickling import pickled, unpickled
from stagebench.runner.pool.parcels import written
from tests.runner.tiny import read_report

TRAIN = """
import functools, threading, torch

RATE, LOCK = 1, threading.Lock()

def main():
    return RATE

def locked():
    with LOCK:
        return 7

@functools.cache
def loaded():
    return 7

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 7 * gradient

class Net(torch.nn.Linear):
    pass
"""
STUDY = """
import io, pickle, torch
from stagebench import Arm, Study
{top}
SEVEN = 7

def value():
{body}

study = Study("tiny", None, Arm("a", run=lambda seed: dict(validation=0, test=value())), Arm("b"),
              higher_is_better=True)
"""
CASES = {
    "a module's global is set from outside": ("import train", "train.RATE = 7\nreturn train.main()"),
    "it was set before": ("import train\ntrain.RATE = 7", "from train import main\nreturn main()"),
    "a global is looked up by a string": ("", "return globals()['SEV' + 'EN']"),
    "a cached function": ("from train import loaded", "return loaded()"),
    "a late module wants more of an early one": (
        "from train import main",
        "import late\nreturn main() * late.x",
    ),
    "a package": ("import lib.inner", "lib.inner.RATE = 7\nfrom lib.inner import main\nreturn main()"),
    "a model is pickled": (
        "from train import Net",
        "return pickle.loads(pickle.dumps(Net(7, 1))).in_features",
    ),
    "a custom gradient": (
        "from train import Twice",
        "Twice.apply(x := torch.ones((), requires_grad=True)).backward()\nreturn x.grad",
    ),
    "what cannot be pickled": ("import train", "return train.locked()"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_script_finds_its_modules_as_they_are(case, tmp_path, capsys):
    (tmp_path / "lib").mkdir()
    top, body = CASES[case]
    files = {"train": TRAIN, "lib/inner": TRAIN, "late": "from train import loaded\nx = loaded()"}
    for name, text in (files | {"own": STUDY.format(top=top, body=textwrap.indent(body, "    "))}).items():
        (tmp_path / f"{name}.py").write_text(text)
    assert main([str(tmp_path / "own.py"), "--seeds", "1", "--threads", "1", "--out", str(tmp_path)]) == 0
    assert read_report(tmp_path)["bench_report"]["idea"]["per_seed"] == [7]
    assert ("cannot be sent" in capsys.readouterr().err) == (case == "what cannot be pickled")


def test_tensors_keep_their_layout_and_what_they_share_and_the_file_stays_as_it_is(tmp_path):
    table, file = torch.arange(40_000.0).reshape(200, 200), tmp_path / "tokens.bin"
    np.arange(10**6, dtype=np.uint16).tofile(file)
    values = [
        table,
        table.T[3:],
        table[:0],
        table[0].bfloat16(),
        np.arange(9.0),
        np.memmap(file, np.uint16, "r"),
    ]
    parcel = written(pickled(values, shares_files=True), tmp_path)
    assert parcel.spans[-1][1] < 1.1 * table.nbytes
    for _ in range(2):
        copies = unpickled(parcel.read())
        assert all((a == b).all() and a.dtype == b.dtype for a, b in zip(values, copies, strict=True))
        copies[0].zero_()
        assert not copies[1].any() and copies[1].stride() == (1, 200)
    del parcel
    assert list(tmp_path.iterdir()) == [file]
