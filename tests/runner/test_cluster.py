"""`--ray`, on a real cluster of two nodes that stays on 127.0.0.1."""

import os
import socket
import threading
import time

import pytest

from stagebench.run import main
from tests.runner.tiny import read_report, without_runtime, write_study

ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from stagebench.runner.cluster import LOOPBACK, PLAIN_NODE, loopback_only  # noqa: E402

# The metric runs on the workers. It leaves a mark on each node, and hangs until one is killed.
HELPER = """
import os, pathlib, time

def marking(model, x, y):
    if os.getpid() != int(os.environ["DRIVER"]):
        import ray

        mark = pathlib.Path(os.environ["MARKS"], ray.get_runtime_context().get_node_id())
        mark.touch()
        while not mark.with_name("killed").exists():
            time.sleep(0.05)
    return (model(x) - y).abs().mean()
"""


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Where Ray keeps its access token, which it makes once in a process."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp()))


def test_two_nodes_give_the_local_report_though_one_is_killed_midway(tmp_path, monkeypatch):
    edits = ("import torch\n", "import torch\nimport helper\n"), ("mse),", "mse, metric=helper.marking),")
    argv = [write_study(tmp_path / "study/idea.py", *edits), "--compiled", "--out"]
    (tmp_path / "study/helper.py").write_text(HELPER)
    monkeypatch.setenv("DRIVER", str(os.getpid()))
    assert main([*argv, str(tmp_path / "local")]) == 0

    marks = tmp_path / "marks"
    marks.mkdir()
    monkeypatch.setenv("MARKS", str(marks))
    with loopback_only():
        cluster = Cluster()
        try:
            impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
            head = cluster.add_node(_system_config=impatient, node_ip_address=LOOPBACK, **PLAIN_NODE)
            doomed = cluster.add_node(node_ip_address=LOOPBACK, **PLAIN_NODE)
            assert head.node_ip_address == doomed.node_ip_address == "127.0.0.1"
            assert "dashboard" not in head.all_processes

            def kill_once_both_work():
                deadline = time.monotonic() + 120
                while time.monotonic() < deadline and not all(
                    (marks / n.node_id).exists() for n in (head, doomed)
                ):
                    time.sleep(0.05)
                doomed.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
                (marks / "killed").touch()

            killer = threading.Thread(target=kill_once_both_work)
            killer.start()
            status = main([*argv, str(tmp_path / "ray"), "--ray", cluster.address])
            killer.join()
        finally:
            cluster.shutdown()
    assert status == 0
    assert (marks / head.node_id).exists() and (marks / doomed.node_id).exists()
    report = read_report(tmp_path / "ray")
    assert report["bench_report"]["runtime"]["engine"] == {"baseline": "native", "idea": "native"}
    assert without_runtime(report) == without_runtime(read_report(tmp_path / "local"))


def test_local_starts_ray_and_a_mistake_on_a_worker_comes_back_with_its_line(tmp_path, capsys):
    file = write_study(
        tmp_path / "idea.py", ("lambda: mlp(nn.Tanh, width)", "lambda seed: mlp(nn.Tanh, [8, 8][seed])")
    )
    assert main([file, "--ray", "local", "--threads", "1", "--out", str(tmp_path)]) == 2
    err = capsys.readouterr().err
    assert "on a Ray worker" in err and "IndexError" in err and "idea.py:27" in err
    assert not ray.is_initialized()


def test_runs_from_ray_resume_without_it_and_remember_a_file_that_only_workers_read(tmp_path, capsys):
    size = tmp_path / "size.txt"
    size.write_text("8")
    model = f"lambda seed: mlp(nn.Tanh, int(open({str(size)!r}).read()) if seed else 8)"
    file = write_study(tmp_path / "idea.py", ("lambda: mlp(nn.Tanh, width)", model))
    argv = [file, "--compiled", "--seeds", "2", "--threads", "1", "--out", str(tmp_path)]
    assert main([*argv, "--ray", "local"]) == 0
    assert main([*argv, "--resume"]) == 0
    runtime = read_report(tmp_path)["bench_report"]["runtime"]
    assert (runtime["runs_reused"], runtime["reused_from"]) == (8, [])
    size.write_text("4")
    assert main([*argv, "--resume"]) == 2
    assert "saved runs cannot be reused" in capsys.readouterr().err


def test_a_suite_with_a_script_gives_the_local_report(tmp_path):
    suite = """
        from stagebench import Suite

        own = Arm("own", run=lambda seed: {"validation": seed, "test": 1 / seed})
        study = Suite("both", [study(), Study("script", None, own, Arm("same"), higher_is_better=True)])
    """
    argv = [write_study(tmp_path / "idea.py", extra=suite), "--compiled", "--seeds", "2", "--out"]
    assert main([*argv, str(tmp_path / "here")]) == 0
    assert main([*argv, str(tmp_path / "ray"), "--ray", "local", "--threads", "1"]) == 0
    here, there = (read_report(tmp_path / out, "both") for out in ("here", "ray"))
    assert here["ideas"] == there["ideas"] and there["tasks"][1]["idea"]["per_seed"] == [None, 1]
    assert all(task["runtime"]["ray"] for task in there["tasks"])


def test_an_address_where_nothing_listens_is_refused(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with loopback_only():
            assert main([write_study(tmp_path / "idea.py"), "--ray", address, "--out", str(tmp_path)]) == 2
    assert f"cannot use the Ray cluster at {address}" in capsys.readouterr().err
