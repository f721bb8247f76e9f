import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from stagebench import Pattern
from stagebench.profile import main
from stagebench.profiling import attention_profile, measuring
from stagebench.profiling.forms import FORMS, GATHER, MASKED, OURS, SPARSE_KERNEL, Problem, Setup
from stagebench.profiling.patterns import random_pattern, read_pattern
from stagebench_kernels.attention import backends

SMALL = ["--batch", "1", "--heads", "2", "--head-size", "8"]
RAGGED = Pattern.band(12, 2).to_causal()


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(attention_profile, "TURN_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


def profiled(*argv):
    assert main(["attention", *argv, *SMALL, "--json", "out.json"]) == 0
    with open("out.json") as file:
        return json.load(file)


@pytest.mark.parametrize("pattern", [RAGGED, random_pattern((9, 14), 3)])
@pytest.mark.parametrize("form", [FORMS[GATHER], FORMS[OURS], SPARSE_KERNEL])
def test_the_forms_compute_masked_attention(form, pattern):
    problem = Problem(pattern, Setup(2, 3, 5))
    *operands, grad_out = problem.operands()
    outs = [each.build(problem)(*operands) for each in (form, FORMS[MASKED])]
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, operands, grad_out)] for out in outs))


def test_a_type_without_a_kernel_is_timed_on_the_reference(monkeypatch):
    monkeypatch.setattr(backends, "has_kernel", lambda q: False)  # as for fp64 on a GPU
    monkeypatch.delattr(backends, "sparse_backend")
    problem = Problem(RAGGED, Setup(2, 3, 5))
    operands = problem.operands()[:3]
    torch.testing.assert_close(*(form.build(problem)(*operands) for form in (SPARSE_KERNEL, FORMS[MASKED])))


def test_a_sweep_gives_a_table_json_and_a_plot(capsys, tmp_path):
    profile = profiled("--lengths", "20", "40", "--densities", "0.1", "1", "--plot", "out.png")
    assert [(each["keys"], each["pairs"]) for each in profile["patterns"]] == [
        (20, 40),
        (20, 400),
        (40, 160),
        (40, 1600),
    ]
    forms = profile["patterns"][0]["forms"]
    assert [form["flops"] for form in forms] == [12 * 16 * pairs for pairs in (400, 400, 40, 40)]
    assert [form["flops_saved"] for form in forms] == pytest.approx([0, 0, 0.9, 0.9])
    for form in forms:
        seconds = form["measured"]["forward"]["median"] + form["measured"]["backward"]["median"]
        assert form["measured"]["flops_per_s"] == pytest.approx(form["flops"] / seconds)
    assert [each["form"] for each in profile["crossovers"]] == [GATHER, OURS] * 2
    assert profile["format_version"] == 1
    text = capsys.readouterr().out
    assert all(word in text for word in [*FORMS, "90.0%", "±", "wins from density"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_peak_memory_is_the_results_and_the_weights_however_often_it_is_measured():
    problem = Problem(random_pattern((2048, 2048), 4), Setup(1, 2, 64))
    wanted = 4 * (4 * 2048 * 128 + 2 * 4 * 2048)
    assert [measuring.peak_bytes(FORMS[OURS], problem) for _ in range(2)] == [wanted] * 2
    assert measuring.peak_bytes(FORMS[MASKED], problem) > 4 * 2048**2


@pytest.mark.parametrize(("dense_seconds", "density"), [(70, 0.3), (1000, 1), (5, 0)])
def test_the_crossover_is_where_the_times_are_equal(monkeypatch, dense_seconds, density):
    def made_up_times(forms, problem, *turns):
        seconds = {"form": 10 + 200 * problem.pattern.density, MASKED: dense_seconds}
        return {name: SimpleNamespace(seconds=each) for name, each in seconds.items()}

    monkeypatch.setattr(attention_profile, "time_forms", made_up_times)
    found = attention_profile._crossover(SPARSE_KERNEL, Problem(Pattern.band(200, 1), Setup(1, 1, 1)))
    assert found == pytest.approx(density, abs=0.01)


def test_forms_that_are_too_large_are_left_out(monkeypatch, capsys):
    monkeypatch.setitem(attention_profile.MOST_FLOPS, "cpu", 12 * 16 * 200)
    profile = profiled("--lengths", "50", "--densities", "0.04", "--plot", "out.svg")
    assert [form["measured"] is None for form in profile["patterns"][0]["forms"]] == [
        True,
        True,
        False,
        False,
    ]
    assert [each["density"] for each in profile["crossovers"]] == [None, None]
    assert capsys.readouterr().out.count("too large") == 4


def test_every_kind_of_pattern_file(tmp_path):
    mask = RAGGED.to_mask()
    np.save("mask.npy", mask.numpy())
    np.save("edges.npy", RAGGED.pairs.flip(0).numpy())
    torch.save(mask.to_sparse(), "mask.pt")
    torch.save(RAGGED.pairs.flip(0), "edges.pt")
    scipy.sparse.save_npz("mask.npz", scipy.sparse.csr_array(mask.numpy()))
    scipy.io.mmwrite("mask.mtx", scipy.sparse.coo_array(mask.int().numpy()))
    assert [read_pattern(path) for path in tmp_path.iterdir()] == [RAGGED] * 6
    assert [each["pairs"] for each in profiled("mask.npz")["patterns"]] == [RAGGED.pair_count]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "subject"),
        (["memory"], "attention"),
        (["attention", "--lengths", "0"], "at least 1"),
        (["attention", "--densities", "nan"], "at most 1"),
        (["attention", "--lengths", "900000"], "lower --densities"),
        (["attention", "--batch", "1000000000"], "lower --batch"),
        (["attention", "--json", "additive.npy"], "ends in .json"),
        (["attention", "--plot", "absent/out.png"], "no folder absent"),
        (["attention", "additive.npy", "--lengths", "8"], "its own length"),
        (["attention", "absent.npy"], "cannot read absent.npy"),
        (["attention", "mask.txt"], ".npy, .npz, .mtx, .pt"),
        (["attention", "additive.npy"], "additive.npy: a mask holds"),
        (["attention", "empty.npy"], "no pairs"),
        (["attention", "words.npy"], "holds a;"),
        *((["attention", f"junk.{suffix}"], "one matrix") for suffix in ("npy", "npz", "mtx", "pt")),
        (["attention", "trap.pt"], "one matrix"),
        (["attention", "trap.npy"], "one matrix"),
    ],
)
def test_bad_input_gets_one_message(capsys, tmp_path, argv, message):
    np.save("additive.npy", np.array([[0, -np.inf]]))
    np.save("empty.npy", np.zeros((3, 3), bool))
    np.save("words.npy", np.array([["a", "b"]]))
    np.save("trap.npy", np.array([Trap()]))
    torch.save(Trap(), "trap.pt")
    for suffix in ("npy", "npz", "mtx", "pt"):
        (tmp_path / f"junk.{suffix}").write_text("junk\n")
    assert main(argv) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "sprung").exists()


def test_cuda_is_profiled_or_refused(capsys):
    if torch.cuda.is_available():
        assert profiled("--lengths", "64", "--device", "cuda")["patterns"][0]["forms"][-1]["measured"]
    else:
        assert main(["attention", "--device", "cuda"]) == 2
        assert "needs an NVIDIA GPU" in capsys.readouterr().err


def test_help_does_not_import_torch():
    script = (
        "import sys, stagebench.profile as p; p.main(['train', '--help']); sys.exit('torch' in sys.modules)"
    )
    assert "STUDY" in subprocess.check_output([sys.executable, "-c", script], text=True)
