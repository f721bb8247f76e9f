"""The scripts behind the tables of docs/studies.md, in short, on files of the test's own."""

import pytest

from bench import published, published_recipes, sparse_savings
from tests.studies.small_files import write_small_files


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_small_files(tmp_path_factory.mktemp("data"))


def rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


def test_native_and_the_plain_loop_follow_the_same_recipes(folder, capsys):
    published.main([str(folder), "--quick"])
    graph, *others = rows(capsys)
    assert graph[0].startswith("Cora") and len(others) == 5  # its dropout draws differently on native
    for cells in others:
        native, plain = (float(cell.rstrip("%")) for cell in cells[3:5])
        assert native == pytest.approx(plain, abs=0.2 if "%" in cells[3] else 0.002), cells[0]


def test_the_models_have_their_published_sizes(folder):
    for name, size in {"logistic": 410, "mlp": 15_210, "gru": 5_134, "cnn": 5_210}.items():
        model = published_recipes.RECIPES[name](folder).make_model()
        assert sum(weight.numel() for weight in model.parameters()) == size


def test_sparse_attention_saves_flops_in_each_study(folder, capsys):
    paths = [str(folder / name) for name in ("cifar10", "cora.npz", "shakespeare.txt")]
    sparse_savings.main([*paths, "--seeds", "1"])
    assert ["(−" in cells[1] for cells in rows(capsys)] == [True] * 3
