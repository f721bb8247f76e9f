"""Every study and example, by the command, on a GPU. Without one, `make test-libraries` simulates it."""

import importlib.util
import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from stagebench import Arm
from stagebench.run import main
from stagebench.studies import NAMES
from stagebench.training import start
from stagebench_kernels.stacked import graphs
from tests.runner.tiny import bench_of, mlp, tiny_study
from tests.studies.small_files import write_small_files

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

EXAMPLES = {
    path.stem: str(path)
    for path in sorted((Path(__file__).parents[2] / "examples").rglob("*.py"))
    if path.stem != "attention_layer" and "campaign" not in path.stem
}
SMALL = ["--device", "cuda", "--protocol", "stage2", "--seeds", "2", "--threads", "1"]
FOUR_STEPS = ["--set", "lr=0.01", "epochs=4"]
SETTINGS = {
    **{name: ["n_train=8", "n_validation=8", "n_test=8"] for name in NAMES},
    "sparse_characters": ["context=16", "windows=16"],
    "hugging_face": ["windows=8"],
    "crop_and_flip": ["size=8", "shift=1"],
}
# The first one's masks branch on a tensor, and `grouped_mm` reads the second one's offsets on the host.
MAY_WAIT = ("hugging_face", "experts")
PACKAGES = {"hugging_face": "transformers", "lightning_module": "lightning"}
A_SHORT_LADDER = ["--device", "cuda", "--seeds", "2", "--threads", "1", "--set", "steps=4", "trials=1"]
SETTINGS["partitioned_trunk"].append("probe_epochs=1")


@pytest.mark.parametrize("name", [*NAMES, *EXAMPLES])
def test_its_steps_are_replayed_with_no_fallback(name, tmp_path, monkeypatch, capsys):
    if package := PACKAGES.get(name):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
        if importlib.util.find_spec("timm"):  # both import torchvision, which can need help
            importlib.import_module("tests.libraries.public_code")
    monkeypatch.chdir(write_small_files(tmp_path))
    for setting, small in {
        "WIDTHS": [16],
        "_VALIDATION_TOKENS": 1,
        "_TEST_TOKENS": 1,
        "_FEWEST_HELD_OUT": 2,
    }.items():
        monkeypatch.setattr(f"stagebench.workloads.ladder.{setting}", small)
    monkeypatch.setattr(graphs, "_STEPS_BEFORE_CAPTURE", 0)
    monkeypatch.setattr(start, "as_columns", lambda data, device: tuple(each[:8].to(device) for each in data))
    with mock.patch.object(graphs.Graphs, "_check", autospec=True, side_effect=graphs.Graphs._check) as check:
        flags = A_SHORT_LADDER if name.startswith("ladder") else [*SMALL, *FOUR_STEPS]
        assert main([EXAMPLES.get(name, name), *flags, *SETTINGS.get(name, [])]) == 0
    if name not in MAY_WAIT:
        assert check.called and "training without" not in "".join(capsys.readouterr())
    reports = [json.loads(path.read_text()) for path in tmp_path.rglob("report.json")]
    engines = [each["bench_report"]["runtime"]["engine"] for each in reports if "bench_report" in each]
    assert {engine for arms in engines for engine in arms.values()} == {"vmap"}


def test_a_script_calls_backward_after_a_model_arm_has():
    """Autograd refuses to work in the fork of a process that has used it."""
    device = "cuda" if torch.version.cuda else "cpu"  # the simulated one is not in the script's process

    def script(seed):
        (x := torch.ones((), device=device, requires_grad=True)).square().backward()
        return {"validation": 0, "test": x.grad + seed}

    study = tiny_study(baseline=Arm("net", mlp), idea=Arm("own", run=script), grid={})
    for place in ("cuda", "cpu"):
        assert bench_of(study, device=place, engine="compiled")["idea"]["per_seed"] == [2, 3]
