"""The examples that take a path, on small files: the engine, saved runs, the dry run and shipping to Ray."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from stagebench import graph_track, image_track, text_track
from stagebench.run import main
from stagebench.runner.saving.digests import data_digest
from stagebench.runner.seeding import make_data
from tests.studies.small_files import write_small_files

EXAMPLES = Path(__file__).parents[2] / "examples" / "own_data"
SMALL = ["--compiled", "--protocol", "stage2", "--seeds", "2", "--threads", "1", "--set", "lr=0.01"]
SETTINGS = {
    "sparse_patches": ["batch_size=12"],
    "sparse_nodes": ["epochs=8"],
    "sparse_characters": ["context=16", "windows=64"],
    "crop_and_flip": ["size=8", "shift=1", "batch_size=12"],
}


@pytest.fixture(autouse=True)
def beside_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(write_small_files(tmp_path))


def run(name, *flags):
    return main([str(EXAMPLES / f"{name}.py"), *SMALL, *SETTINGS[name], *flags])


@pytest.mark.parametrize("name", SETTINGS)
def test_an_example_learns_on_the_native_engine(name):
    assert run(name) == 0
    report = json.loads(Path("results", name, "report.json").read_text())["bench_report"]
    assert set(report["runtime"]["engine"].values()) == {"native"}
    assert not {"collapsed", "diverged"} & {found["code"] for found in report["warnings"]}


def drop_an_edge():
    graph = dict(np.load("cora.npz"))
    np.savez("cora.npz", **graph | {"edge_index": graph["edge_index"][:, 1:]})


def add_an_image():
    shutil.copy("cifar10/r/0.png", "cifar10/g/new.png")


@pytest.mark.parametrize(
    ("name", "change"), [("sparse_nodes", drop_an_edge), ("sparse_patches", add_an_image)]
)
def test_saved_runs_are_resumed_until_the_data_changes(name, change, capsys):
    assert [run(name, "epochs=1", *flags) for flags in (["--dry-run"], [], ["--resume"])] == [0, 0, 0]
    assert "resuming with 4 saved runs" in "".join(capsys.readouterr())
    change()
    assert run(name, "epochs=1", "--resume") == 2
    assert "the data changed" in capsys.readouterr().err


def test_the_tracks_survive_pickling():
    for track in (image_track("cifar10"), text_track("shakespeare.txt", windows=9), graph_track("cora.npz")):
        copy = pickle.loads(pickle.dumps(track))
        assert data_digest(make_data(copy, 0)) == data_digest(make_data(track, 0))
    scores = [each.loss(lambda x, edge_index: x[:, :3], *each.data.test) for each in (track, copy)]
    assert scores[0] == scores[1] and copy.data.inputs == 9


def test_a_crop_is_a_shifted_and_perhaps_mirrored_image():
    crop_and_flip = runpy.run_path(str(EXAMPLES / "crop_and_flip.py"))["crop_and_flip"]
    image = torch.arange(1.0, 25).view(1, 2, 3, 4)
    padded = [torch.nn.functional.pad(each[0], [1] * 4) for each in (image, image.flip(3))]
    every = torch.stack(
        [each[:, i : i + 3, j : j + 4] for each in padded for i in range(3) for j in range(3)]
    )
    torch.manual_seed(0)
    assert torch.equal(crop_and_flip(image.expand(300, -1, -1, -1), 1).unique(dim=0), every.unique(dim=0))
