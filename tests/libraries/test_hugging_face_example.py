import json
from pathlib import Path

from stagebench.run import main
from tests.libraries import public_code  # noqa: F401  (it lets transformers import torchvision)
from tests.studies.small_files import write_small_files

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_data" / "hugging_face.py"


def test_gpt2_needs_no_wrapper_and_learns_on_the_native_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(write_small_files(tmp_path))
    small = ["--protocol", "stage2", "--seeds", "2", "--threads", "1", "--set", "lr=0.01", "windows=320"]
    assert main([str(EXAMPLE), "--compiled", *small]) == 0
    report = json.loads(Path("results/hugging_face/report.json").read_text())["bench_report"]
    assert set(report["runtime"]["engine"].values()) == {"native"}
    assert not {"identical_arms", "collapsed", "diverged"} & {found["code"] for found in report["warnings"]}
